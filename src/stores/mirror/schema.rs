//! Makes the tables that are missing, and checks those that are there.

use super::{Dialect, MirrorDb, MirrorError};

struct Table {
    name: &'static str,
    /// The columns that the relay gives a value when it inserts a row.
    written: &'static str,
    /// Those that it only reads, or sets later.
    read: &'static str,
    /// In the order of [`Dialect`].
    definitions: [&'static str; 4],
}

macro_rules! table {
    ($name:literal, $written:expr, $read:literal) => {
        Table {
            name: $name,
            written: $written,
            read: $read,
            definitions: [
                include_str!(concat!("../../../migrations/sqlite/", $name, ".sql")),
                include_str!(concat!("../../../migrations/postgres/", $name, ".sql")),
                include_str!(concat!("../../../migrations/mysql/", $name, ".sql")),
                include_str!(concat!("../../../migrations/sqlserver/", $name, ".sql")),
            ],
        }
    };
}

pub const MESSAGE_COLUMNS: &str = "id, session_id, type, created_at, content, thoughts, model, tokens, tool_calls, agent_id, metadata, updated_at";
pub const ROLLUP_COLUMNS: &str = "id, session_id, title, message_count, total_tokens, first_message_at, last_message_at, metadata";

const TABLES: [Table; 3] = [
    table!("ai_chat_histories", ROLLUP_COLUMNS, "deleted_at"),
    table!("ai_messages", MESSAGE_COLUMNS, "history_id, deleted_at"),
    table!("dsh_relay_cursors", "journal_id, last_position", "journal_id"),
];

impl MirrorDb {
    /// Checks the tables that exist, and returns the names of the others.
    pub async fn missing_tables(&mut self) -> Result<Vec<&'static str>, MirrorError> {
        let mut missing = Vec::new();
        for table in &TABLES {
            match self.columns(table.name).await? {
                columns if columns.is_empty() => missing.push(table.name),
                columns => table.check(&columns)?,
            }
        }
        Ok(missing)
    }

    pub async fn prepare(&mut self) -> Result<(), MirrorError> {
        let missing = self.missing_tables().await?;
        if missing.is_empty() {
            return Ok(());
        }
        self.begin().await?;
        for table in TABLES.iter().filter(|table| missing.contains(&table.name)) {
            let created = self.driver.script(table.definitions[self.dialect as usize]).await;
            created.map_err(|error| {
                MirrorError::Schema(format!("cannot create {}: {error}", table.name))
            })?;
        }
        // Tables that are there are never changed.
        let are_new = TABLES[..2].iter().all(|table| missing.contains(&table.name));
        if self.dialect == Dialect::SqlServer && are_new {
            self.driver.script(include_str!("../../../migrations/sqlserver/unicode.sql")).await?;
        }
        self.has_varchar = self.finds_varchar().await?;
        self.end(Ok(())).await
    }

    pub(super) async fn finds_varchar(&mut self) -> Result<bool, MirrorError> {
        let query = self.sql(
            "SELECT name FROM sys.columns WHERE name = 'session_id' AND TYPE_NAME(system_type_id) = 'varchar'
             AND object_id IN (OBJECT_ID('ai_messages'), OBJECT_ID('ai_chat_histories'))",
        );
        Ok(self.dialect == Dialect::SqlServer && !self.query(query).await?.is_empty())
    }

    pub fn warning(&self) -> Option<&'static str> {
        self.has_varchar.then_some(
            "its tables store text outside their code page as ?, in titles and session ids; \
             stop the relay and run migrations/sqlserver/unicode.sql",
        )
    }

    /// Each column's name, and whether an insert must give it a value.
    async fn columns(&mut self, table: &str) -> Result<Vec<(String, bool)>, MirrorError> {
        let query = match self.dialect {
            Dialect::Sqlite => self.sql("SELECT name, CAST(\"notnull\" AND dflt_value IS NULL AS TEXT) FROM pragma_table_info(").text(table).then(")"),
            Dialect::Postgres => self
                .sql(
                    "SELECT attname::text, (attnotnull AND NOT atthasdef AND attidentity = '')::int::text
                     FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped AND attrelid = to_regclass(",
                )
                .text(table)
                .then(")"),
            Dialect::MySql => self
                .sql(
                    "SELECT CAST(column_name AS CHAR),
                         CAST(is_nullable = 'NO' AND column_default IS NULL AND extra = '' AS CHAR)
                     FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = ",
                )
                .text(table),
            Dialect::SqlServer => self
                .sql(
                    "SELECT name, CASE WHEN is_nullable = 0 AND default_object_id = 0 AND is_identity = 0
                         AND is_computed = 0 THEN N'1' ELSE N'0' END
                     FROM sys.columns WHERE object_id = OBJECT_ID(",
                )
                .text(table)
                .then(")"),
        };
        let column = |row: Vec<Option<String>>| match row.as_slice() {
            [Some(name), required] => Some((name.to_lowercase(), required.as_deref() == Some("1"))),
            _ => None,
        };
        Ok(self.query(query).await?.into_iter().filter_map(column).collect())
    }
}

impl Table {
    /// A column that takes no row would otherwise have every row set aside.
    fn check(&self, columns: &[(String, bool)]) -> Result<(), MirrorError> {
        const ALWAYS_SET: &str = "id session_id type content created_at updated_at agent_id metadata \
            message_count total_tokens journal_id last_position";
        let table = self.name;
        let mut needed = self.written.split(", ").chain(self.read.split(", "));
        if let Some(absent) = needed.find(|name| columns.iter().all(|(column, _)| column != name)) {
            return Err(MirrorError::Schema(format!("{table} has no column {absent}; add it")));
        }
        match columns
            .iter()
            .find(|(name, required)| *required && !ALWAYS_SET.split(' ').any(|set| set == name))
        {
            Some((name, _)) => Err(MirrorError::Schema(format!(
                "{table}.{name} is NOT NULL and has no default, and the relay has no value for it; \
                 give it a default or allow NULL"
            ))),
            None => Ok(()),
        }
    }
}
