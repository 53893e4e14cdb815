//! Rules on values that their types do not express.

use std::collections::HashSet;
use std::path::PathBuf;

use reqwest::header::{HeaderName, HeaderValue};
use url::Url;

use super::{Config, ConfigError, Traces};

impl Config {
    /// Makes paths absolute and gives URLs one spelling.
    pub(super) fn normalize(&mut self) -> Result<(), ConfigError> {
        if self.data_dir.as_os_str().is_empty() {
            let platform = dirs::data_dir().ok_or_else(|| {
                ConfigError::value("data_dir", "must be set, since this user has no home folder")
            })?;
            self.data_dir = platform.join("dsh-relay");
        }
        absolute("data_dir", &mut self.data_dir)?;
        absolute("dsh.home", &mut self.dsh.home)?;
        absolute("agent.workspace", &mut self.agent.workspace)?;
        // A bare name is looked up on PATH.
        if self.dsh.command.components().count() > 1 {
            absolute("dsh.command", &mut self.dsh.command)?;
        }
        if !self.server.public_url.is_empty() {
            let url = web_url("server.public_url", &self.server.public_url)?;
            self.server.public_url = url.as_str().trim_end_matches('/').to_owned();
        }
        for origin in &mut self.server.allowed_origins {
            *origin = web_url("server.allowed_origins", origin)?.origin().ascii_serialization();
        }
        self.a2a.base_path = format!("/{}", self.a2a.base_path.trim_matches('/'));
        Ok(())
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let path = &self.a2a.base_path;
        let plain = |c: char| c.is_ascii_alphanumeric() || "/-_.".contains(c);
        require(path.len() > 1 && path.chars().all(plain), "a2a.base_path", "must be like /a2a")?;
        if !self.dsh.url.is_empty() {
            web_url("dsh.url", self.dsh.url.expose())?;
            let launches = !self.dsh.command.as_os_str().is_empty();
            require(!launches, "dsh.url", "cannot be set together with dsh.command")?;
        }
        for (key, limit) in [
            ("limits.body_bytes", self.limits.body_bytes),
            ("limits.open_streams", self.limits.open_streams),
            ("limits.open_webhooks", self.limits.open_webhooks),
            ("limits.live_sessions", self.limits.live_sessions),
        ] {
            require((1..=1 << 30).contains(&limit), key, "must be 1 to 1073741824")?;
        }
        require(!self.agent.name.trim().is_empty(), "agent.name", "must not be empty")?;
        self.check_tracing()?;
        let mut seen = HashSet::new();
        for (index, entry) in self.auth.tokens.iter().enumerate() {
            let key = |field| format!("auth.tokens[{index}].{field}");
            let token = entry.token.expose();
            require(!entry.name.trim().is_empty(), &key("name"), "must not be empty")?;
            let sendable = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
            require(sendable, &key("token"), "must be ASCII without spaces, and not empty")?;
            require(seen.insert(token), &key("token"), "is the same as an earlier token")?;
        }
        Ok(())
    }

    fn check_tracing(&self) -> Result<(), ConfigError> {
        web_url("langfuse.base_url", &self.langfuse.base_url)?;
        if !self.otlp.endpoint.is_empty() {
            web_url("otlp.endpoint", &self.otlp.endpoint)?;
        }
        for (name, value) in &self.otlp.headers {
            let valid =
                HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value.expose()).is_ok();
            require(valid, "otlp.headers", "has a name or a value that HTTP does not allow")?;
        }
        let Traces { environment, max_payload_bytes, trace_name, prices, .. } = &self.traces;
        let plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-' || b == b'_';
        let rule = "must be at most 40 of a-z, 0-9, - and _";
        require(
            environment.len() <= 40 && environment.bytes().all(plain),
            "traces.environment",
            rule,
        )?;
        // A root span holds four payloads, and Langfuse takes 5 MB at a time.
        require(
            (64..=1 << 20).contains(max_payload_bytes),
            "traces.max_payload_bytes",
            "must be 64 to 1048576",
        )?;
        require(!trace_name.is_empty(), "traces.trace_name", "must not be empty")?;
        let amounts = prices
            .values()
            .flat_map(|p| [Some(p.input), Some(p.output), p.cache_read, p.cache_write]);
        require(
            amounts.flatten().all(|amount| amount.is_finite() && amount >= 0.0),
            "traces.prices",
            "must not be negative",
        )
    }
}

fn require(holds: bool, key: &str, problem: &str) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::value(key, problem)) }
}

fn web_url(key: &str, text: &str) -> Result<Url, ConfigError> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| ConfigError::value(key, "must be a URL that starts with http:// or https://"))
}

fn absolute(key: &str, path: &mut PathBuf) -> Result<(), ConfigError> {
    if let (Ok(rest), Some(home)) = (path.strip_prefix("~"), dirs::home_dir()) {
        *path = home.join(rest);
    }
    if !path.as_os_str().is_empty() {
        *path = std::path::absolute(&*path)
            .map_err(|error| ConfigError::value(key, error.to_string()))?;
    }
    Ok(())
}
