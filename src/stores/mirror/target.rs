//! `mirror.url`, in the forms that dsh-storage took.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use sqlx::mysql::MySqlConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{ConnectOptions, Executor};

use super::{Dialect, Driver, MirrorError, sqlserver, url_options};

/// Has no `Debug`, since it holds a password.
pub struct Target {
    database: Database,
    /// The PostgreSQL schema, which Prisma names in the URL.
    pub(super) schema: Option<String>,
    /// What the URL asks for in vain. They name options, and never a value.
    pub warnings: Vec<String>,
}

enum Database {
    Sqlite(PathBuf),
    Postgres(Box<url_options::Postgres>),
    MySql(Box<MySqlConnectOptions>),
    SqlServer(Box<tiberius::Config>),
}

impl Target {
    /// The error never repeats the URL.
    pub fn parse(url: &str, data_dir: &Path) -> Result<Self, String> {
        let (mut schema, mut warnings) = (None, Vec::new());
        let database = match url.split_once(':') {
            _ if url.is_empty() => Database::Sqlite(data_dir.join("mirror.db")),
            Some(("sqlite" | "file", rest)) => {
                let path = rest.strip_prefix("//").unwrap_or(rest).split('?').next().unwrap_or_default();
                Database::Sqlite(percent_decode_str(path).decode_utf8_lossy().as_ref().into())
            }
            Some(("postgres" | "postgresql", _)) => {
                let mut postgres = url_options::postgres(url, &mut warnings)?;
                schema = postgres.schema.take();
                Database::Postgres(postgres.into())
            }
            Some(("mysql" | "mariadb", _)) => Database::MySql(url_options::mysql(url, &mut warnings)?.into()),
            Some(("sqlserver", rest)) => {
                Database::SqlServer(sqlserver::config(rest.trim_start_matches('/'), &mut warnings)?.into())
            }
            _ => return Err("must start with sqlite:, file:, postgres://, postgresql://, mysql://, mariadb:// or sqlserver://".into()),
        };
        Ok(Self { database, schema, warnings })
    }

    pub(super) async fn connect(&self) -> Result<(Box<dyn Driver>, Dialect), MirrorError> {
        // Whatever goes wrong here, it is not the fault of a row.
        let failed = |error: sqlx::Error| MirrorError::Failed(format!("cannot connect: {error}"));
        Ok(match &self.database {
            Database::Sqlite(path) => {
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
            Database::Postgres(postgres) => {
                let options = postgres.options.clone().disable_statement_logging();
                let mut connection = options.connect().await.map_err(failed)?;
                if postgres.keeps_statements {
                    // A plan that was made for empty tables would go on scanning them. Before 12 there is no such setting.
                    let replan = "SELECT set_config(name, 'force_custom_plan', false) FROM pg_settings WHERE name = 'plan_cache_mode'";
                    Executor::execute(&mut connection, replan).await.map_err(failed)?;
                }
                (Box::new(connection), Dialect::Postgres)
            }
            Database::MySql(options) => {
                let mut connection =
                    options.clone().disable_statement_logging().connect().await.map_err(failed)?;
                // Otherwise a value that does not fit is silently cut.
                let strict = "SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')";
                Executor::execute(&mut connection, strict).await.map_err(failed)?;
                (Box::new(connection), Dialect::MySql)
            }
            Database::SqlServer(config) => {
                (Box::new(sqlserver::connect(config).await?), Dialect::SqlServer)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugins_urls_are_understood_and_never_repeated() {
        let parse = |url| Target::parse(url, Path::new("/data")).map(|target| target.database);
        for (url, path) in [
            ("", "/data/mirror.db"),
            ("file:/a/x.db", "/a/x.db"),
            ("sqlite:///a%20b.db?mode=rwc", "/a b.db"),
            ("file:./x.db", "./x.db"),
        ] {
            assert!(
                matches!(parse(url), Ok(Database::Sqlite(found)) if found == Path::new(path)),
                "{url}"
            );
        }
        let server = parse("sqlserver://db:1444;database=d;user=u;password=50%;encrypt=true");
        assert!(
            matches!(server, Ok(Database::SqlServer(config)) if config.get_addr() == "db:1444")
        );
        assert!(
            matches!(parse("mariadb://u:p@db/d"), Ok(Database::MySql(options)) if options.get_host() == "db")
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
