//! The rows that the events of several sessions make, written in one trip to the connection's thread.
//!
//! Rows go in as JSON arrays, so a statement is the same for any number of them and is prepared once.

use std::collections::HashMap;

use serde::Serialize;
use sha2::{Digest as _, Sha256};
use sqlx::{QueryBuilder, Sqlite, SqliteConnection};

use super::JournalError;
use super::logs::Log;
use crate::domain::journal::digest::{Digest, SessionState};
use crate::dsh::event::RawEvent;
use crate::ids::SessionId;
use crate::time::Timestamp;

/// A shorter text is not worth a row of its own.
const MIN_SHARED_BYTES: usize = 512;

/// The JSON of an event of `journal`, with its shared text back in place.
macro_rules! whole_json {
    () => {
        "coalesce((SELECT substr(json, 1, shared_at) || text || substr(json, shared_at + 3)
            FROM shared_texts WHERE sha256 = shared_sha256), json)"
    };
}

pub(super) use whole_json;

#[derive(Default)]
pub(super) struct NewRows {
    logs: Array,
    seen: Array,
    shared_texts: HashMap<String, String>,
    journal: Events,
    waiting: Events,
    progress: Array,
}

/// The id, the session, when it was made, whether that is estimated, and the header.
pub(super) type LogRow<'a> = (i64, &'a SessionId, i64, bool, String);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    id: i64,
    next_seq: i64,
    has_gap: bool,
    has_moved: bool,
    followed: bool,
    title: Option<String>,
    tokens: u32,
    state: Option<SessionState>,
    active_at: i64,
    now: i64,
}

impl NewRows {
    pub fn put_log(&mut self, row: &LogRow) -> Result<(), JournalError> {
        self.logs.push(row)
    }

    /// `sinks` are all that it has been given to.
    pub fn see(&mut self, log: &Log, event: &RawEvent, sinks: i32) -> Result<(), JournalError> {
        self.seen.push(&(log.id, event.seq, event.time, &event.kind, sinks))
    }

    pub fn journal(&mut self, log: &Log, event: &RawEvent, sinks: i32) -> Result<(), JournalError> {
        let Some(part) = event.repeated_array().filter(|part| part.len() >= MIN_SHARED_BYTES)
        else {
            return self.journal.push(log, event, sinks, &[&event.json], None);
        };
        let (before, text, after) =
            (&event.json[..part.start], &event.json[part.clone()], &event.json[part.end..]);
        let sha256 = hex::encode(Sha256::digest(text));
        let shared = Some((sha256.as_str(), before.chars().count()));
        self.journal.push(log, event, sinks, &[before, "[]", after], shared)?;
        self.shared_texts.entry(sha256).or_insert_with(|| text.to_owned());
        Ok(())
    }

    pub fn hold_back(
        &mut self,
        log: &Log,
        event: &RawEvent,
        sinks: i32,
    ) -> Result<(), JournalError> {
        self.waiting.push(log, event, sinks, &[&event.json], None)
    }

    /// Returns the tokens that it counts.
    pub fn advance(
        &mut self,
        log: &Log,
        (next_seq, has_gap): (u64, bool),
        Digest { title, tokens, state, active_at }: Digest,
        now: Timestamp,
    ) -> Result<u32, JournalError> {
        let tokens = tokens.try_into().unwrap_or(u32::MAX);
        self.progress.push(&Progress {
            id: log.id,
            next_seq: next_seq.cast_signed(),
            has_gap,
            has_moved: next_seq != log.next_seq,
            followed: log.followed,
            title,
            tokens,
            state,
            active_at,
            now: now.0,
        })?;
        Ok(tokens)
    }

    /// A log may advance once between two writes.
    pub async fn write(
        &mut self,
        db: &mut SqliteConnection,
        now: Timestamp,
    ) -> Result<(), JournalError> {
        let Self { logs, seen, shared_texts, journal, waiting, progress } = std::mem::take(self);
        let mut sql = QueryBuilder::new("");
        logs.select_into(
            &mut sql,
            "INSERT INTO logs (id, session_id, created_at, estimated, header)
             SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4",
            "WHERE TRUE ON CONFLICT (id) DO UPDATE
             SET created_at = excluded.created_at, estimated = 0, header = excluded.header",
        );
        seen.select_into(
            &mut sql,
            "INSERT OR REPLACE INTO seen
             SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4, 1",
            "",
        );
        for (sha256, text) in shared_texts {
            sql.push("INSERT OR IGNORE INTO shared_texts VALUES (").push_bind(sha256);
            sql.push(", ").push_bind(text).push(");");
        }
        if !journal.rows.0.is_empty() {
            sql.push(
                "INSERT INTO journal (received_at, shared_sha256, shared_at, log_id, seq, time, type, sinks, json)
                 SELECT ",
            );
            journal.select_into(sql.push_bind(now.0).push(", value ->> 7, value ->> 8, "));
        }
        if !waiting.rows.0.is_empty() {
            waiting.select_into(sql.push("INSERT INTO waiting SELECT "));
        }
        // Each gap gets the whole timeout, counted from when it became the first.
        progress.select_into(
            &mut sql,
            "UPDATE logs SET next_seq = value ->> 'nextSeq', touched_at = value ->> 'now',
                 gap_since = CASE WHEN NOT value ->> 'hasGap' THEN NULL WHEN value ->> 'hasMoved' THEN value ->> 'now'
                     ELSE coalesce(gap_since, value ->> 'now') END,
                 title = coalesce(value ->> 'title', title), tokens = tokens + (value ->> 'tokens'),
                 state = coalesce(value ->> 'state', state), active_at = max(active_at, created_at, value ->> 'activeAt'),
                 followed = followed OR value ->> 'followed'",
            "WHERE logs.id = value ->> 'id'",
        );
        sql.build().execute(db).await?;
        Ok(())
    }
}

/// A JSON array without its brackets.
#[derive(Default)]
struct Array(String);

impl Array {
    fn push(&mut self, row: &impl Serialize) -> Result<(), JournalError> {
        self.0.push_str(if self.0.is_empty() { "" } else { "," });
        self.0.push_str(&serde_json::to_string(row)?);
        Ok(())
    }

    /// Adds a statement whose `FROM` is these rows, if there are any.
    fn select_into(
        self,
        sql: &mut QueryBuilder<Sqlite>,
        before: &'static str,
        after: &'static str,
    ) {
        if !self.0.is_empty() {
            sql.push(before).push(" FROM jsonb_each(").push_bind(format!("[{}]", self.0));
            sql.push(") ").push(after).push(";");
        }
    }
}

/// The events' texts stand apart from their rows, so that nothing has to escape or parse them.
#[derive(Default)]
struct Events {
    rows: Array,
    texts: Vec<u8>,
}

impl Events {
    fn push(
        &mut self,
        log: &Log,
        event: &RawEvent,
        sinks: i32,
        pieces: &[&str],
        shared: Option<(&str, usize)>,
    ) -> Result<(), JournalError> {
        let (start, (sha256, at)) = (self.texts.len(), shared.unzip());
        pieces.iter().for_each(|piece| self.texts.extend_from_slice(piece.as_bytes()));
        let (first, length) = (start + 1, self.texts.len() - start);
        self.rows.push(&(
            log.id,
            event.seq,
            event.time,
            &event.kind,
            sinks,
            first,
            length,
            sha256,
            at,
        ))
    }

    /// Ends a `SELECT` with the log's id, seq, time, type, sinks and JSON.
    fn select_into(self, sql: &mut QueryBuilder<Sqlite>) {
        sql.push("value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4, CAST(substr(");
        self.rows.select_into(
            sql.push_bind(self.texts),
            ", value ->> 5, value ->> 6) AS TEXT)",
            "",
        );
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::domain::journal::{Batch, Sink, Tracing, webhook};
    use crate::stores::RelayDb;
    use crate::stores::journal::JournalStore;
    use crate::time::Timestamp;

    const PROMPT_BYTES: usize = 30_000;

    fn first_events(session: &str) -> Batch {
        let content = json!([{"type": "text", "text": "é\"会".repeat(PROMPT_BYTES / 7)}]);
        let data = json!({"note": format!("😀 of {session}"), "message": {"content": content, "role": "system"}});
        let body = json!({
            "session": {"id": session, "createdAt": 1},
            "events": [
                {"type": "system/message", "seq": 0, "time": 2, "data": data},
                {"type": "request/header", "seq": 1, "time": 3, "data": {"header": {"tools": [session]}}},
            ],
        });
        let batch = webhook::parse(&body.to_string(), None).unwrap().remove(0);
        Batch { tracing: Tracing::All, ..batch }
    }

    #[actix::test]
    async fn a_system_prompt_is_stored_once_read_whole_and_goes_with_its_last_session() {
        let folder = tempfile::tempdir().unwrap();
        let db = RelayDb::open(&folder.path().join("relay.db")).await.unwrap();
        let store = JournalStore::open(db).await.unwrap();
        let prompts = async || store.measure().await.unwrap().bytes as usize / PROMPT_BYTES;
        let read = async || {
            let query = sqlx::query_scalar(concat!("SELECT ", whole_json!(), " FROM journal"));
            let texts: Vec<String> = query.fetch_all(&store.db.readers).await.unwrap();
            let batch = store.read(Sink::Traces, 0, 0, Timestamp::now()).await.unwrap();
            assert_eq!(batch.entries.len(), texts.len());
            texts
        };
        let sent = |batches: &[Batch]| {
            Vec::from_iter(batches.iter().flat_map(|it| &it.events).map(|it| it.json.to_string()))
        };
        let batches = ["a", "b", "c"].map(first_events);
        store.append(&[&batches[0], &batches[1]], Timestamp(4)).await.unwrap();
        store.append(&[&batches[2]], Timestamp(5)).await.unwrap();
        assert_eq!((read().await, prompts().await), (sent(&batches), 1));

        let ids = batches.each_ref().map(|batch| batch.header.id.clone());
        store.remove_content(&ids[..2]).await.unwrap();
        assert_eq!((read().await, prompts().await), (sent(&batches[2..]), 1));
        store.remove_content(&ids[2..]).await.unwrap();
        assert_eq!(store.measure().await.unwrap().bytes, 0);
    }
}
