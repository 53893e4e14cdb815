//! Reads and writes single rows of the two tables.

use serde_json::Value;

use super::schema::{MESSAGE_COLUMNS, ROLLUP_COLUMNS};
use super::{MirrorDb, MirrorError, Row, Sql};
use crate::a2a::Metadata;
use crate::domain::mirror::{MessageRow, Rollup};
use crate::time::Timestamp;

/// SQL Server takes 2,100 parameters.
pub const ROWS_PER_STATEMENT: usize = 128;

/// Which of a session's rollups.
#[derive(Clone, Copy)]
pub enum Rollups {
    /// No message points at them, so they count what is still going on.
    Active,
    Archived,
    /// Archived or deleted.
    Closed,
}

impl MirrorDb {
    /// `condition` adds what follows `WHERE`.
    pub(super) async fn messages(
        &mut self,
        condition: impl FnOnce(Sql) -> Sql + Send,
    ) -> Result<Vec<MessageRow>, MirrorError> {
        let columns = "id, type, content, thoughts, model, tokens, tool_calls, agent_id, metadata, created_at, deleted_at";
        let select =
            self.sql(&format!("SELECT {} FROM ai_messages WHERE", self.dialect.as_text(columns)));
        let message = |row| {
            let mut cells = Cells::new(row);
            MessageRow {
                id: cells.key(),
                kind: cells.text().unwrap_or_default(),
                content: cells.text().unwrap_or_default(),
                thoughts: cells.json(),
                model: cells.text(),
                tokens: cells.json(),
                tool_calls: cells.json(),
                agent_id: cells.text(),
                metadata: cells.metadata(),
                created_at: cells.time().unwrap_or_default(),
                deleted: cells.text().is_some(),
            }
        };
        Ok(self.query(condition(select)).await?.into_iter().map(message).collect())
    }

    /// What was said in the session and is not deleted, oldest first.
    pub async fn conversation(&mut self, session_id: &str) -> Result<Vec<MessageRow>, MirrorError> {
        let said = " AND deleted_at IS NULL AND type IN ('user', 'model')";
        let mut rows = self.messages(|sql| sql.of_session(session_id).then(said)).await?;
        rows.sort_by_key(MessageRow::recency);
        Ok(rows)
    }

    pub(super) async fn insert_messages(
        &mut self,
        session_id: &str,
        rows: &[&MessageRow],
    ) -> Result<(), MirrorError> {
        let now = Timestamp::now();
        for chunk in rows.chunks(ROWS_PER_STATEMENT) {
            let insert = self.sql(&format!("INSERT INTO ai_messages ({MESSAGE_COLUMNS}) VALUES "));
            let insert = insert.each(chunk, |sql, row| {
                let sql = sql
                    .then("(")
                    .key(&row.id)
                    .then(", ")
                    .text(session_id)
                    .then(", ")
                    .text(&*row.kind);
                message_values(sql.then(", ").message_time(row.created_at), row, now, |_| {
                    ", ".into()
                })
                .then(")")
            });
            self.execute(insert).await?;
        }
        Ok(())
    }

    pub(super) async fn update_message(&mut self, row: &MessageRow) -> Result<(), MirrorError> {
        let update = self.sql("UPDATE ai_messages SET type = ").text(&*row.kind);
        let update =
            message_values(update, row, Timestamp::now(), |column| format!(", {column} = "));
        self.execute(update.then(" WHERE id = ").key(&row.id)).await.map(drop)
    }

    /// The one with the newest message first. Nothing keeps a session from having several.
    pub(super) async fn rollups(
        &mut self,
        session_id: &str,
        which: Rollups,
    ) -> Result<Vec<Rollup>, MirrorError> {
        let columns = self.dialect.as_text(&ROLLUP_COLUMNS.replace("session_id, ", ""));
        let archived = "EXISTS (SELECT 1 FROM ai_messages WHERE ai_messages.history_id = ai_chat_histories.id)";
        let query = self
            .sql(&format!("SELECT {columns} FROM ai_chat_histories WHERE"))
            .of_session(session_id);
        let query = query.then(&match which {
            Rollups::Active => format!(" AND deleted_at IS NULL AND NOT {archived}"),
            Rollups::Archived => format!(" AND deleted_at IS NULL AND {archived}"),
            Rollups::Closed => format!(" AND (deleted_at IS NOT NULL OR {archived})"),
        });
        let rollup = |row| {
            let mut cells = Cells::new(row);
            Rollup {
                id: cells.key(),
                title: cells.text(),
                message_count: cells.number(),
                total_tokens: cells.number(),
                first_message_at: cells.time(),
                last_message_at: cells.time(),
                metadata: cells.metadata(),
            }
        };
        let mut rollups: Vec<_> = self.query(query).await?.into_iter().map(rollup).collect();
        rollups.sort_by(|a, b| (b.last_message_at, &b.id).cmp(&(a.last_message_at, &a.id)));
        Ok(rollups)
    }

    pub(super) async fn insert_rollup(
        &mut self,
        session_id: &str,
        rollup: &Rollup,
    ) -> Result<(), MirrorError> {
        let insert =
            self.sql(&format!("INSERT INTO ai_chat_histories ({ROLLUP_COLUMNS}) VALUES ("));
        let insert = insert
            .key(&rollup.id)
            .then(", ")
            .text(session_id)
            .then(", ")
            .text(rollup.title.as_deref());
        self.execute(rollup_values(insert, rollup, |_| ", ".into()).then(")")).await.map(drop)
    }

    pub(super) async fn update_rollup(&mut self, rollup: &Rollup) -> Result<(), MirrorError> {
        let update =
            self.sql("UPDATE ai_chat_histories SET title = ").text(rollup.title.as_deref());
        let update = rollup_values(update, rollup, |column| format!(", {column} = "));
        self.execute(update.then(" WHERE id = ").key(&rollup.id)).await.map(drop)
    }
}

/// The values that an insert and an update share. `lead` gives what goes before each.
fn message_values(sql: Sql, row: &MessageRow, now: Timestamp, lead: fn(&str) -> String) -> Sql {
    let sql = sql.then(&lead("content")).text(&*row.content);
    let sql = sql.then(&lead("thoughts")).json(row.thoughts.as_ref());
    let sql = sql.then(&lead("model")).text(row.model.as_deref());
    let sql = sql.then(&lead("tokens")).json(row.tokens.as_ref());
    let sql = sql.then(&lead("tool_calls")).json(row.tool_calls.as_ref());
    let sql = sql.then(&lead("agent_id")).text(row.agent_id.as_deref());
    let sql = sql.then(&lead("metadata")).json(Some(&row.metadata.clone().into()));
    sql.then(&lead("updated_at")).message_time(now)
}

fn rollup_values(sql: Sql, rollup: &Rollup, lead: fn(&str) -> String) -> Sql {
    let sql = sql.then(&lead("message_count")).integer(rollup.message_count);
    let sql = sql.then(&lead("total_tokens")).integer(rollup.total_tokens);
    let sql = sql.then(&lead("first_message_at")).time(rollup.first_message_at);
    let sql = sql.then(&lead("last_message_at")).time(rollup.last_message_at);
    sql.then(&lead("metadata")).json(Some(&rollup.metadata.clone().into()))
}

/// Takes a row's values from left to right.
pub(super) struct Cells(std::vec::IntoIter<Option<String>>);

impl Cells {
    pub fn new(row: Row) -> Self {
        Self(row.into_iter())
    }

    pub fn text(&mut self) -> Option<String> {
        self.0.next().flatten()
    }

    /// `CHAR(36)` pads a shorter id with spaces.
    pub fn key(&mut self) -> String {
        self.text().unwrap_or_default().trim_end().to_owned()
    }

    fn number(&mut self) -> i64 {
        self.text().and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// Text that is not JSON is kept as a string, so that writing the row back loses nothing.
    fn json(&mut self) -> Option<Value> {
        self.text().map(|text| serde_json::from_str(&text).unwrap_or(Value::String(text)))
    }

    pub fn metadata(&mut self) -> Metadata {
        match self.json() {
            Some(Value::Object(metadata)) => metadata,
            None | Some(Value::Null) => Metadata::new(),
            Some(other) => Metadata::from_iter([("value".to_owned(), other)]),
        }
    }

    /// Prisma reads epoch milliseconds too. A time without a zone is in UTC.
    pub fn time(&mut self) -> Option<Timestamp> {
        let text = self.text()?;
        let dated = || text.parse().or_else(|_| format!("{text}Z").parse::<jiff::Timestamp>()).ok();
        text.parse().ok().or_else(|| dated().map(|time| time.as_millisecond())).map(Timestamp)
    }
}
