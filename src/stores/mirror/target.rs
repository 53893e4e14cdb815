//! `mirror.url`, in the forms that dsh-storage took.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use sqlx::mysql::MySqlConnectOptions;
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{ConnectOptions, Executor};
use tiberius::{AuthMethod, EncryptionLevel};
use url::Url;

use super::{Dialect, Driver, MirrorError, sqlserver};

/// Has no `Debug`, since it holds a password.
#[derive(Clone)]
pub enum Target {
    Sqlite(PathBuf),
    Postgres(Box<PgConnectOptions>),
    MySql(Box<MySqlConnectOptions>),
    SqlServer(Box<tiberius::Config>),
}

impl Target {
    /// The error never repeats the URL.
    pub fn parse(url: &str, data_dir: &Path) -> Result<Self, String> {
        let invalid = |error: &dyn std::error::Error| format!("is not a valid URL: {error}");
        let parsed = || Url::parse(url).map_err(|error| invalid(&error));
        match url.split_once(':') {
            _ if url.is_empty() => Ok(Self::Sqlite(data_dir.join("mirror.db"))),
            Some(("sqlite" | "file", rest)) => {
                let path = rest.strip_prefix("//").unwrap_or(rest).split('?').next().unwrap_or_default();
                Ok(Self::Sqlite(percent_decode_str(path).decode_utf8_lossy().as_ref().into()))
            }
            Some(("postgres" | "postgresql", _)) => {
                let mut url = parsed()?;
                // Prisma names the schema in the URL.
                let (schema, rest): (Vec<_>, Vec<_>) = url.query_pairs().into_owned().partition(|(key, _)| key == "schema");
                url.query_pairs_mut().clear().extend_pairs(rest);
                let options = PgConnectOptions::from_url(&url).map_err(|error| invalid(&error))?;
                let search_path = schema.iter().map(|(_, name)| ("search_path", format!("\"{name}\"")));
                let options = if schema.is_empty() { options } else { options.options(search_path) };
                Ok(Self::Postgres(Box::new(options)))
            }
            Some(("mysql" | "mariadb", _)) => {
                let options = MySqlConnectOptions::from_url(&parsed()?).map_err(|error| invalid(&error))?;
                Ok(Self::MySql(Box::new(options)))
            }
            Some(("sqlserver", rest)) => sqlserver_config(rest.trim_start_matches('/')).map(Self::SqlServer),
            _ => Err("must start with sqlite:, file:, postgres://, postgresql://, mysql://, mariadb:// or sqlserver://".into()),
        }
    }

    pub(super) async fn connect(&self) -> Result<(Box<dyn Driver>, Dialect), MirrorError> {
        // Whatever goes wrong here, it is not the fault of a row.
        let failed = |error: sqlx::Error| MirrorError::Failed(format!("cannot connect: {error}"));
        Ok(match self {
            Self::Sqlite(path) => {
                let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
                // So that what is erased is overwritten.
                let options = options.pragma("secure_delete", "ON");
                // A file that the user brought keeps its own journal mode.
                let options = if path.exists() {
                    options
                } else {
                    options.journal_mode(SqliteJournalMode::Wal)
                };
                (
                    Box::new(options.disable_statement_logging().connect().await.map_err(failed)?),
                    Dialect::Sqlite,
                )
            }
            Self::Postgres(options) => {
                let options = options.clone().disable_statement_logging();
                (Box::new(options.connect().await.map_err(failed)?), Dialect::Postgres)
            }
            Self::MySql(options) => {
                let mut connection =
                    options.clone().disable_statement_logging().connect().await.map_err(failed)?;
                // Otherwise a value that does not fit is silently cut.
                let strict = "SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')";
                Executor::execute(&mut connection, strict).await.map_err(failed)?;
                (Box::new(connection), Dialect::MySql)
            }
            Self::SqlServer(config) => {
                (Box::new(sqlserver::connect(config).await?), Dialect::SqlServer)
            }
        })
    }
}

/// `host:port;database=d;user=u;password=p;encrypt=true;trustServerCertificate=true`
fn sqlserver_config(text: &str) -> Result<Box<tiberius::Config>, String> {
    let (address, settings) = text.split_once(';').unwrap_or((text, ""));
    let pairs = settings.split(';').filter_map(|setting| setting.split_once('='));
    let settings: HashMap<_, _> = pairs
        .map(|(key, value)| {
            (key.trim().to_lowercase(), percent_decode_str(value).decode_utf8_lossy())
        })
        .collect();
    let required = |key: &str| settings.get(key).ok_or_else(|| format!("needs ;{key}=…"));
    let is_on = |key: &str| settings.get(key).is_some_and(|value| value == "true");
    let (host, port) = address.rsplit_once(':').unwrap_or((address, "1433"));

    let mut config = tiberius::Config::new();
    config.host(host);
    config.port(port.parse().map_err(|_| "has a port that is not a number")?);
    config.database(required("database")?);
    config
        .authentication(AuthMethod::sql_server(required("user")?, required("password")?.as_ref()));
    config.encryption(if is_on("encrypt") {
        EncryptionLevel::Required
    } else {
        EncryptionLevel::NotSupported
    });
    if is_on("trustservercertificate") {
        config.trust_cert();
    }
    Ok(Box::new(config))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugins_urls_are_understood_and_never_repeated() {
        let parse = |url| Target::parse(url, Path::new("/data"));
        for (url, path) in [
            ("", "/data/mirror.db"),
            ("file:/a/x.db", "/a/x.db"),
            ("sqlite:///a%20b.db?mode=rwc", "/a b.db"),
            ("file:./x.db", "./x.db"),
        ] {
            assert!(
                matches!(parse(url), Ok(Target::Sqlite(found)) if found == Path::new(path)),
                "{url}"
            );
        }
        let server = parse("sqlserver://db:1444;database=d;user=u;password=50%;encrypt=true");
        assert!(matches!(server, Ok(Target::SqlServer(config)) if config.get_addr() == "db:1444"));
        assert!(
            matches!(parse("mariadb://u:p@db/d"), Ok(Target::MySql(options)) if options.get_host() == "db")
        );
        for wrong in [
            "sqlserver://db;user=u;password=hunter2",
            "oracle://u:hunter2@db",
            "postgres://u:hunter2@db:x/d",
        ] {
            assert!(parse(wrong).is_err_and(|error| !error.contains("hunter2")), "{wrong}");
        }
    }
}
