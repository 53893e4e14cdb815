//! Reads and writes the rows of the two tables.

use serde_json::Value;

use super::schema::{MESSAGE_COLUMNS, ROLLUP_COLUMNS};
use super::{MirrorDb, MirrorError, Row, Sql};
use crate::a2a::Metadata;
use crate::domain::mirror::{MessageRow, Rollup};
use crate::time::Timestamp;

/// SQL Server takes 2,100 parameters.
pub const ROWS_PER_STATEMENT: usize = 128;

/// One session's rollups, each list with the newest message first. Nothing keeps it from having several of a kind.
#[derive(Default)]
pub struct Rollups {
    /// No message points at them, so they count what is still going on.
    pub active: Vec<Rollup>,
    pub archived: Vec<Rollup>,
    pub deleted: Vec<Rollup>,
}

impl MirrorDb {
    /// `condition` adds what follows `WHERE`.
    pub(super) async fn messages(
        &mut self,
        condition: impl FnOnce(Sql) -> Sql + Send,
    ) -> Result<Vec<MessageRow>, MirrorError> {
        Ok(self.query(condition(self.select_messages())).await?.into_iter().map(message).collect())
    }

    fn select_messages(&self) -> Sql {
        let columns = "id, type, content, thoughts, model, tokens, tool_calls, agent_id, metadata, created_at, deleted_at, session_id";
        self.sql(&format!("SELECT {} FROM ai_messages WHERE", self.dialect.as_text(columns)))
    }

    /// For each of the sessions, its rows whose key is not the hash.
    pub(super) async fn old_keyed_messages(
        &mut self,
        session_ids: &[&str],
    ) -> Result<Vec<Vec<MessageRow>>, MirrorError> {
        let short = format!(" {} < 36 AND", self.dialect.length_of("id"));
        let found = self.by_session(self.select_messages().then(&short), session_ids).await?;
        Ok(found.into_iter().map(|rows| rows.into_iter().map(message).collect()).collect())
    }

    /// The rows of each of the sessions. `select` has `session_id` as its last column, and ends before a condition.
    async fn by_session(
        &mut self,
        select: Sql,
        session_ids: &[&str],
    ) -> Result<Vec<Vec<Row>>, MirrorError> {
        let mut all = Vec::new();
        // A VARCHAR column may not give back the id that it was given.
        for ids in session_ids.chunks(if self.has_varchar { 1 } else { ROWS_PER_STATEMENT }) {
            let mut found = vec![Vec::new(); ids.len()];
            for mut row in self.query(select.clone().of_sessions(ids)).await? {
                let stored = row.pop().flatten();
                let is_its = |id: &&str| ids.len() == 1 || stored.as_deref() == Some(id);
                if let Some(index) = ids.iter().position(is_its) {
                    found[index].push(row);
                }
            }
            all.append(&mut found);
        }
        Ok(all)
    }

    /// What was said in the session and is not deleted, oldest first.
    pub async fn conversation(&mut self, session_id: &str) -> Result<Vec<MessageRow>, MirrorError> {
        let said = " AND deleted_at IS NULL AND type IN ('user', 'model')";
        let mut rows = self.messages(|sql| sql.of_session(session_id).then(said)).await?;
        rows.sort_by_key(MessageRow::recency);
        Ok(rows)
    }

    /// Each row comes with its session's id.
    pub(super) async fn insert_messages(
        &mut self,
        rows: &[(&str, &MessageRow)],
    ) -> Result<(), MirrorError> {
        let now = Timestamp::now();
        for chunk in rows.chunks(ROWS_PER_STATEMENT) {
            let insert = self.sql(&format!("INSERT INTO ai_messages ({MESSAGE_COLUMNS})"));
            let insert = insert.rows(chunk, |sql, (session_id, row)| {
                let sql = sql.key(&row.id).then(", ").text(*session_id).then(", ").text(&*row.kind);
                message_values(sql.then(", ").message_time(row.created_at), row, now, |_| {
                    ", ".into()
                })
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

    /// Those of each of the sessions.
    pub(super) async fn rollups(
        &mut self,
        session_ids: &[&str],
    ) -> Result<Vec<Rollups>, MirrorError> {
        let kind = "CASE WHEN deleted_at IS NOT NULL THEN 'deleted' \
            WHEN EXISTS (SELECT 1 FROM ai_messages WHERE ai_messages.history_id = ai_chat_histories.id) THEN 'archived' END";
        let columns = format!("{}, {kind}, session_id", ROLLUP_COLUMNS.replace("session_id, ", ""));
        let select =
            format!("SELECT {} FROM ai_chat_histories WHERE", self.dialect.as_text(&columns));
        let sort = |rows: Vec<Row>| {
            let (mut found, mut rollups) =
                (Vec::from_iter(rows.into_iter().map(rollup)), Rollups::default());
            found.sort_by(|(a, _), (b, _)| {
                (b.last_message_at, &b.id).cmp(&(a.last_message_at, &a.id))
            });
            for (rollup, kind) in found {
                match kind.as_deref() {
                    None => rollups.active.push(rollup),
                    Some("archived") => rollups.archived.push(rollup),
                    Some(_) => rollups.deleted.push(rollup),
                }
            }
            rollups
        };
        Ok(self.by_session(self.sql(&select), session_ids).await?.into_iter().map(sort).collect())
    }

    /// Each comes with its session's id.
    pub(super) async fn insert_rollups(
        &mut self,
        rollups: &[(&str, Rollup)],
    ) -> Result<(), MirrorError> {
        for chunk in rollups.chunks(ROWS_PER_STATEMENT) {
            let insert = self.sql(&format!("INSERT INTO ai_chat_histories ({ROLLUP_COLUMNS})"));
            let insert = insert.rows(chunk, |sql, (session_id, rollup)| {
                let sql = sql.key(&rollup.id).then(", ").text(*session_id).then(", ");
                rollup_values(sql.text(rollup.title.as_deref()), rollup, |_| ", ".into())
            });
            self.execute(insert).await?;
        }
        Ok(())
    }

    pub(super) async fn update_rollup(&mut self, rollup: &Rollup) -> Result<(), MirrorError> {
        let update =
            self.sql("UPDATE ai_chat_histories SET title = ").text(rollup.title.as_deref());
        let update = rollup_values(update, rollup, |column| format!(", {column} = "));
        self.execute(update.then(" WHERE id = ").key(&rollup.id)).await.map(drop)
    }
}

fn message(row: Row) -> MessageRow {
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
}

/// With its kind, unless it is active.
fn rollup(row: Row) -> (Rollup, Option<String>) {
    let mut cells = Cells::new(row);
    let rollup = Rollup {
        id: cells.key(),
        title: cells.text(),
        message_count: cells.number(),
        total_tokens: cells.number(),
        first_message_at: cells.time(),
        last_message_at: cells.time(),
        metadata: cells.metadata(),
    };
    (rollup, cells.text())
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
