//! SQLite, PostgreSQL and MySQL or MariaDB.

use async_trait::async_trait;
use sqlx::error::ErrorKind;
use sqlx::mysql::MySqlDatabaseError;
use sqlx::{AssertSqlSafe, MySqlConnection, PgConnection, Row as _, SqliteConnection};

use super::{Driver, MirrorError, Param, Row, Sql};

/// SQLSTATE classes: bad data, a broken constraint, a limit, and an error raised by a trigger.
const REFUSALS: [&str; 5] = ["22", "23", "54", "45", "P0"];
/// MySQL files these under a general state: text that the column's character set lacks, and a check.
const MYSQL_REFUSALS: [u16; 2] = [1366, 3819];
/// A value that is too big, and a trigger's `RAISE`.
const SQLITE_REFUSALS: [&str; 2] = ["18", "1811"];

impl From<sqlx::Error> for MirrorError {
    fn from(error: sqlx::Error) -> Self {
        let Some(cause) = error.as_database_error() else { return Self::Failed(error.to_string()) };
        let code = cause.code().unwrap_or_default();
        let refused = cause.kind() != ErrorKind::Other
            || (code.len() == 5 && REFUSALS.iter().any(|class| code.starts_with(class)))
            || SQLITE_REFUSALS.contains(&&*code)
            || cause
                .try_downcast_ref::<MySqlDatabaseError>()
                .is_some_and(|e| MYSQL_REFUSALS.contains(&e.number()));
        let message = cause.message().to_owned();
        if refused { Self::Refused(message) } else { Self::Failed(message) }
    }
}

/// The three differ only in types that would take a page of bounds to be generic over.
macro_rules! driver {
    ($connection:ty) => {
        #[async_trait]
        impl Driver for $connection {
            async fn script(&mut self, sql: &str) -> Result<(), MirrorError> {
                sqlx::Executor::execute(self, sqlx::raw_sql(AssertSqlSafe(sql.to_owned()))).await?;
                Ok(())
            }

            async fn execute(&mut self, sql: Sql) -> Result<u64, MirrorError> {
                Ok(driver!(@bind sql).execute(self).await?.rows_affected())
            }

            async fn query(&mut self, sql: Sql) -> Result<Vec<Row>, MirrorError> {
                let rows = driver!(@bind sql).fetch_all(self).await?;
                let cells = rows.iter().map(|row| (0..row.len()).map(|at| row.try_get_unchecked(at)).collect());
                Ok(cells.collect::<Result<_, _>>()?)
            }
        }
    };
    (@bind $sql:ident) => {
        $sql.params.into_iter().fold(sqlx::query(AssertSqlSafe($sql.text)), |query, param| match param {
            Param::Text(text) => query.bind(text),
            Param::Integer(number) => query.bind(number),
        })
    };
}

driver!(SqliteConnection);
driver!(PgConnection);
driver!(MySqlConnection);
