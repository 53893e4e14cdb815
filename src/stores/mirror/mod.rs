//! The mirror's database. The statements are written once, and a [`Dialect`] spells them.
//!
//! A connection that has failed is not used again, and closing it rolls back what it had begun.

mod archive;
mod dialect;
mod erase;
mod forget;
mod schema;
mod sqlserver;
mod sqlx_drivers;
mod tables;
mod target;
#[cfg(test)]
mod tests;
mod url_options;
mod write;

use async_trait::async_trait;

use dialect::{Dialect, Param, Sql};
pub use erase::OwnedRollup;
pub use target::Target;
pub use write::SessionChanges;

#[derive(Clone, Debug, thiserror::Error)]
pub enum MirrorError {
    /// The database will not take these values, and never will.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Schema(String),
    #[error("{0}")]
    Failed(String),
}

/// Every value is read as text, which each database can cast anything to.
type Row = Vec<Option<String>>;

#[async_trait]
trait Driver: Send {
    /// Statements without parameters, any number of them.
    async fn script(&mut self, sql: &str) -> Result<(), MirrorError>;

    /// Returns the number of rows that it matched.
    async fn execute(&mut self, sql: Sql) -> Result<u64, MirrorError>;

    async fn query(&mut self, sql: Sql) -> Result<Vec<Row>, MirrorError>;
}

pub struct MirrorDb {
    driver: Box<dyn Driver>,
    dialect: Dialect,
    /// MySQL drops the connection on a longer statement, which would look like an outage.
    max_statement_bytes: usize,
    /// SQL Server's tables are from before `unicode.sql`.
    has_varchar: bool,
    /// PostgreSQL's is set for each transaction, since a pooler keeps nothing between them.
    schema: Option<String>,
    is_in_transaction: bool,
}

impl MirrorDb {
    fn new(driver: Box<dyn Driver>, dialect: Dialect) -> Self {
        let (max_statement_bytes, has_varchar, is_in_transaction) = (usize::MAX, false, false);
        Self { driver, dialect, max_statement_bytes, has_varchar, schema: None, is_in_transaction }
    }

    /// Changes nothing in the database.
    pub async fn connect(target: &Target) -> Result<Self, MirrorError> {
        let (driver, dialect) = target.connect().await?;
        let mut db = Self { schema: target.schema.clone(), ..Self::new(driver, dialect) };
        if dialect == Dialect::MySql {
            let limit = db.number(db.sql("SELECT CAST(@@max_allowed_packet AS CHAR)")).await?;
            db.max_statement_bytes =
                limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        }
        db.has_varchar = db.finds_varchar().await?;
        Ok(db)
    }

    fn sql(&self, text: &str) -> Sql {
        Sql::new(self.dialect, self.has_varchar, text)
    }

    /// A statement takes PostgreSQL two round trips, which only a transaction keeps on one connection of a pooler.
    fn needs_transaction(&self) -> bool {
        self.dialect == Dialect::Postgres && !self.is_in_transaction
    }

    async fn execute(&mut self, sql: Sql) -> Result<u64, MirrorError> {
        if sql.bytes() > self.max_statement_bytes {
            let limit = self.max_statement_bytes;
            return Err(MirrorError::Refused(format!(
                "the row is larger than max_allowed_packet ({limit})"
            )));
        }
        if !self.needs_transaction() {
            return self.driver.execute(sql).await;
        }
        self.begin().await?;
        let count = self.driver.execute(sql).await;
        self.end(count).await
    }

    async fn query(&mut self, sql: Sql) -> Result<Vec<Row>, MirrorError> {
        if !self.needs_transaction() {
            return self.driver.query(sql).await;
        }
        self.begin().await?;
        let rows = self.driver.query(sql).await;
        self.end(rows).await
    }

    async fn number(&mut self, sql: Sql) -> Result<Option<i64>, MirrorError> {
        let rows = self.query(sql).await?;
        Ok(rows.first().and_then(|row| row.first()?.as_ref()?.parse().ok()))
    }

    async fn begin(&mut self) -> Result<(), MirrorError> {
        let quoted = self.schema.as_ref().map(|name| name.replace('"', "\"\""));
        let setting = quoted.map(|name| format!("; SET LOCAL search_path TO \"{name}\""));
        self.is_in_transaction = true;
        self.driver
            .script(&format!("{}{}", self.dialect.begin(), setting.unwrap_or_default()))
            .await
    }

    /// Commits, or after a refusal rolls back so that the connection can go on.
    async fn end<T>(&mut self, outcome: Result<T, MirrorError>) -> Result<T, MirrorError> {
        self.is_in_transaction = false;
        match &outcome {
            Ok(_) => self.driver.script("COMMIT").await?,
            Err(MirrorError::Refused(_)) => self.driver.script(self.dialect.rollback()).await?,
            Err(_) => {}
        }
        outcome
    }
}
