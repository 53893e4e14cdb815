//! Reads the file, lays the environment over it, and says where a mistake is.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use toml::{Table, Value};

use super::Config;
use crate::text;

const ENV_PREFIX: &str = "DSH_RELAY__";
pub const DEFAULT_FILE: &str = "config.toml";

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is not UTF-8 text; save it as UTF-8", .0.display())]
    Encoding(PathBuf),
    #[error("{}, line {line}: {problem}", path.display())]
    Syntax { path: PathBuf, line: usize, problem: String },
    #[error("{place}: {problem}")]
    Value { place: String, problem: String },
}

impl ConfigError {
    pub(super) fn value(place: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Value { place: place.into(), problem: problem.into() }
    }
}

/// Loads `file`, or `./config.toml` if there is one, with this process's environment on top.
pub fn load(file: Option<&Path>) -> Result<Config, ConfigError> {
    let path = file.unwrap_or(Path::new(DEFAULT_FILE));
    let bytes = match std::fs::read(path) {
        Err(error) if file.is_none() && error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read.map_err(|source| ConfigError::Read { path: path.to_owned(), source })?,
    };
    let environment = std::env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    let mut config = parse(path, &bytes, environment)?;
    config.file = path.to_owned();
    config.take_langfuse_variables(|name| std::env::var(name).ok());
    config.normalize()?;
    config.check()?;
    Ok(config)
}

pub(super) fn parse(
    path: &Path,
    bytes: &[u8],
    environment: impl IntoIterator<Item = (String, String)>,
) -> Result<Config, ConfigError> {
    let text = text::decode(bytes).ok_or_else(|| ConfigError::Encoding(path.to_owned()))?;
    // toml's own rendering quotes the line, which may hold a token.
    let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        ConfigError::Syntax { path: path.to_owned(), line, problem: error.message().to_owned() }
    })?;
    let mut config = typed(&table, &path.display().to_string())?;
    let defaults = Value::try_from(Config::default()).expect("the defaults are valid TOML");
    for (name, value) in environment {
        if let Some(key) = name.strip_prefix(ENV_PREFIX) {
            let key = key.to_lowercase();
            let keys: Vec<_> = key.split("__").collect();
            overlay(&mut table, &keys, from_environment(&defaults, &keys, value));
            config = typed(&table, &name)?;
        }
    }
    Ok(config)
}

/// A key whose default is text takes the value as it is, so `007` stays `007`. Others are TOML.
fn from_environment(defaults: &Value, keys: &[&str], value: String) -> Value {
    match keys.iter().try_fold(defaults, |table, key| table.get(key)) {
        Some(Value::String(_)) => Value::String(value),
        _ => value.trim().parse().unwrap_or(Value::String(value)),
    }
}

fn overlay(table: &mut Table, keys: &[&str], value: Value) {
    let [key, rest @ ..] = keys else { return };
    if rest.is_empty() {
        table.insert((*key).to_owned(), value);
        return;
    }
    let mut inner: Table =
        table.remove(*key).and_then(|inner| inner.try_into().ok()).unwrap_or_default();
    overlay(&mut inner, rest, value);
    table.insert((*key).to_owned(), Value::Table(inner));
}

fn typed(table: &Table, source: &str) -> Result<Config, ConfigError> {
    // serde repeats a value of the wrong type, and that value may be a token in the wrong place.
    static WRONG_TYPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)^(invalid type: [a-z ]+) ["`].*["`](, expected)"#)
            .expect("a valid pattern")
    });
    serde_path_to_error::deserialize(with_agent_names(table.clone())).map_err(|error| {
        let problem = WRONG_TYPE.replace(error.inner().message(), "$1$2");
        ConfigError::value(format!("{source}: {}", error.path()), problem)
    })
}

/// One of `[[agents]]` that has no name is called by its id.
fn with_agent_names(mut table: Table) -> Table {
    let agents = table.get_mut("agents").and_then(Value::as_array_mut).into_iter().flatten();
    for agent in agents.filter_map(Value::as_table_mut) {
        if let Some(id) = agent.get("id").filter(|id| id.is_str()).cloned() {
            agent.entry("name").or_insert(id);
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(file: &str, environment: &[(&str, &str)]) -> Result<Config, String> {
        let environment = environment.iter().map(|(k, v)| ((*k).to_owned(), (*v).to_owned()));
        parse(Path::new("c.toml"), file.as_bytes(), environment).map_err(|error| error.to_string())
    }

    #[test]
    fn the_shipped_file_shows_every_key_at_its_default() {
        let shipped = include_str!("../../config.toml");
        assert_eq!(with(shipped, &[]).unwrap(), Config::default());
        let defaults = toml::to_string(&Config::default()).unwrap();
        for (key, _) in defaults.lines().filter_map(|line| line.split_once(" = ")) {
            let forms = [format!("{key} = "), format!(".{key}]]"), format!("[[{key}]]")];
            assert!(forms.iter().any(|form| shipped.contains(form)), "{key}");
        }
    }

    #[test]
    fn the_environment_overrides_the_file_by_the_keys_type() {
        let config = with(
            "[server]\nport = 1\nhost = 'localhost'",
            &[
                ("DSH_RELAY__SERVER__PORT", "2"),
                ("DSH_RELAY__AGENT__NAME", "007"),
                ("DSH_RELAY__AUTH__TOKENS", "[{name = 'a', token = 'b'}]"),
            ],
        )
        .unwrap();
        assert_eq!((config.server.port, &*config.server.host), (2, "localhost"));
        assert_eq!(config.agent.name, "007");
        assert_eq!(config.auth.tokens[0].token.expose(), "b");
    }

    #[test]
    fn mistakes_are_named_with_their_source() {
        let unknown = with("[server]\nprot = 1", &[]).unwrap_err();
        assert!(unknown.starts_with("c.toml: server.prot: unknown field"), "{unknown}");
        let wrong = with("", &[("DSH_RELAY__SERVER__PORT", "high")]).unwrap_err();
        assert!(wrong.starts_with("DSH_RELAY__SERVER__PORT: server.port: invalid type"), "{wrong}");
        assert!(with("\n\nport 1", &[]).unwrap_err().starts_with("c.toml, line 3"));
    }

    #[test]
    fn no_mistake_repeats_a_token() {
        for file in [
            "[[auth.tokens]]\nname = 'a'\ntoken = \"98765",
            "[[auth.tokens]]\nname = 'a'\ntoken = 98765",
            "[[auth.tokens]]\nname = 'a'\ntoken = x98765",
            "[auth]\ntokens = ['98765']",
            "[auth]\ntokens = '98765'",
        ] {
            let error = with(file, &[]).unwrap_err();
            assert!(!error.contains("98765"), "{error}");
        }
    }

    #[test]
    fn files_from_windows_editors_read_the_same() {
        let text = "\u{feff}[agent]\r\nname = 'Zoë'\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            assert_eq!(parse(Path::new("c"), bytes, []).unwrap().agent.name, "Zoë");
        }
        assert!(matches!(parse(Path::new("c"), b"# Zo\xeb", []), Err(ConfigError::Encoding(_))));
    }
}
