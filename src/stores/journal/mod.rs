//! The journal, in `relay.db`: dsh's events, which each sink reads at its own pace.

mod append;
mod browse;
mod logs;
mod release;
mod removal;
mod rows;
mod spans;
mod traces;
mod upkeep;

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::TryStreamExt;

use super::RelayDb;
use crate::domain::journal::{Entry, SetAside, Sink};
use crate::dsh::event::{Event, EventType, RawEvent};
use crate::dsh::frames::Header;
use crate::ids::SessionId;
use crate::offload::if_large;
use crate::time::Timestamp;
pub use browse::{LoggedSession, SessionQuery};
use rows::whole_json;
pub use spans::{SpanBacklog, WaitingSpan};
pub use traces::{TraceCommit, TraceState};

/// What a sink takes at a time.
const READ_EVENTS: u32 = 2000;
const READ_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, thiserror::Error)]
#[error("the journal failed: {0}")]
pub struct JournalError(pub String);

impl From<sqlx::Error> for JournalError {
    fn from(error: sqlx::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<serde_json::Error> for JournalError {
    fn from(error: serde_json::Error) -> Self {
        Self(format!("a stored value is not valid: {error}"))
    }
}

type EventRow = (u64, i64, String, String);

fn raw_event((seq, time, kind, json): EventRow) -> RawEvent {
    RawEvent { seq, time, kind, json: json.into() }
}

fn event(row: EventRow) -> Event {
    raw_event(row).decode()
}

/// As a JSON array, for `json_each`.
fn names(types: &[EventType]) -> String {
    serde_json::Value::from_iter(types.iter().copied().map(EventType::name)).to_string()
}

/// What a sink got, and the position that it has reached with it.
pub struct JournalBatch {
    pub entries: Vec<Entry>,
    pub end: i64,
    /// Nothing more was there to be read.
    pub is_current: bool,
}

#[derive(Clone)]
pub struct JournalStore {
    db: RelayDb,
    pub id: Arc<str>,
    pub created_at: Timestamp,
    /// Held for a step of the exporter, which would write back what it has read of a session that is erased.
    pub exporting: Arc<tokio::sync::Mutex<()>>,
}

impl JournalStore {
    pub async fn open(db: RelayDb) -> Result<Self, JournalError> {
        let query = sqlx::query_as("SELECT id, created_at FROM journal_identity");
        let (id, created_at): (String, i64) = query.fetch_one(&db.readers).await?;
        Ok(Self { db, id: id.into(), created_at: Timestamp(created_at), exporting: Arc::default() })
    }

    /// The newest position, also when its entry has been trimmed.
    pub async fn head(&self) -> Result<i64, JournalError> {
        let query = sqlx::query_scalar(
            "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'journal'",
        );
        Ok(query.fetch_one(&self.db.readers).await?)
    }

    /// The entries for `sink` after the position `after`, as far as they were received by `until`.
    /// `head` is a position that is known to have been written.
    pub async fn read(
        &self,
        sink: Sink,
        after: i64,
        head: i64,
        until: Timestamp,
    ) -> Result<JournalBatch, JournalError> {
        let query = sqlx::query_as(concat!(
            "SELECT position, received_at, log_id, header, seq, time, type, CASE WHEN sinks & ?1 THEN ",
            whole_json!(),
            " END
             FROM journal CROSS JOIN logs ON logs.id = log_id
             WHERE position > ?2 AND (?4 IS NULL OR type IN (SELECT value FROM json_each(?4)))
             ORDER BY position LIMIT ?3"
        ));
        type Row = (i64, i64, i64, String, u64, i64, String, Option<String>);
        let query = query.bind(sink as i32).bind(after).bind(READ_EVENTS + 1);
        let mut rows = query.bind(sink.event_types().map(names)).fetch(&self.db.readers);
        let mut headers: HashMap<i64, Arc<Header>> = HashMap::new();
        let (mut found, mut end, mut count, mut bytes) = (Vec::new(), after, 0, 0);
        let (mut is_cut, mut is_current) = (false, true);
        while let Some::<Row>((position, received_at, log_id, header, seq, time, kind, json)) =
            rows.try_next().await?
        {
            // A time in the future is from before the clock was set back.
            let is_too_new = received_at > until.0 && received_at <= Timestamp::now().0;
            if is_too_new || count == READ_EVENTS || bytes >= READ_BYTES {
                (is_cut, is_current) = (true, is_too_new);
                break;
            }
            (end, count) = (position, count + 1);
            let Some(json) = json else { continue };
            // The mirror makes a snapshot of the whole conversation for each, so a batch ends with one.
            let is_compaction = sink == Sink::Mirror
                && EventType::from_name(&kind) == Some(EventType::CompactionEnd);
            bytes += if is_compaction { READ_BYTES } else { json.len() + header.len() };
            let header = match headers.get(&log_id) {
                Some(header) => header.clone(),
                None => headers.entry(log_id).or_insert(serde_json::from_str(&header)?).clone(),
            };
            found.push((position, log_id, header, (seq, time, kind, json)));
        }
        drop(rows);
        let entry =
            |(position, log_id, header, row)| Entry { position, log_id, header, event: event(row) };
        let entries = if_large(bytes, move || found.into_iter().map(entry).collect()).await;
        // Whatever else lay before the head has been trimmed, or is of another type.
        Ok(JournalBatch { entries, end: if is_cut { end } else { end.max(head) }, is_current })
    }

    /// The newest `limit` message events that came before `entry` in its log, oldest first. Where dsh
    /// reused a seq after a crash, only the event that it went on from counts.
    pub async fn messages_before(
        &self,
        entry: &Entry,
        limit: u32,
    ) -> Result<Vec<Event>, JournalError> {
        let query = sqlx::query_as(concat!(
            "SELECT seq, time, type, ",
            whole_json!(),
            " FROM journal AS event
             WHERE log_id = ?1 AND seq < ?2 AND type IN (SELECT value FROM json_each(?5))
                 AND NOT EXISTS (
                     SELECT 1 FROM journal WHERE log_id = ?1 AND seq = event.seq
                         AND time > event.time AND time <= ?3 AND type NOT LIKE 'relay/%'
                 ) AND time <= ?3
             ORDER BY seq DESC LIMIT ?4"
        ));
        let query =
            query.bind(entry.log_id).bind(entry.event.seq.cast_signed()).bind(entry.event.time);
        let types = names(&EventType::MESSAGES);
        let mut rows: Vec<EventRow> =
            query.bind(limit).bind(types).fetch_all(&self.db.readers).await?;
        rows.dedup_by_key(|row| row.0);
        Ok(rows.into_iter().rev().map(event).collect())
    }

    /// Whether every event before `entry` in its log is there to be read.
    pub async fn holds_all_before(&self, entry: &Entry) -> Result<bool, JournalError> {
        let query = sqlx::query_scalar(
            "SELECT count(DISTINCT seq) = ?2 FROM journal
             WHERE log_id = ?1 AND seq < ?2 AND type NOT LIKE 'relay/%'",
        );
        let query = query.bind(entry.log_id).bind(entry.event.seq.cast_signed());
        Ok(query.fetch_one(&self.db.readers).await?)
    }

    /// For the replies at these positions, the tool results that follow each in its log, but reached
    /// the journal before it.
    pub async fn early_results(
        &self,
        replies: &[i64],
    ) -> Result<HashMap<i64, Vec<Event>>, JournalError> {
        let mut results = HashMap::<_, Vec<_>>::new();
        if replies.is_empty() {
            return Ok(results);
        }
        let query = sqlx::query_as(
            "SELECT reply.position, result.seq, result.time, result.type, result.json
             FROM journal AS reply CROSS JOIN journal AS result INDEXED BY journal_by_log
             WHERE reply.position IN (SELECT value FROM json_each(?1))
                 AND result.log_id = reply.log_id AND result.seq > reply.seq AND result.time >= reply.time
                 AND result.position < reply.position AND result.type = ?2
                 AND result.seq < coalesce((
                     SELECT seq FROM journal WHERE log_id = reply.log_id AND seq > reply.seq
                         AND time >= reply.time AND type = ?3 ORDER BY seq LIMIT 1
                 ), 1 << 62)
             ORDER BY result.time, result.seq",
        );
        let query = query.bind(serde_json::to_string(replies)?);
        let rows = query
            .bind(EventType::ToolResult.name())
            .bind(EventType::AssistantMessage.name())
            .fetch_all(&self.db.readers)
            .await?;
        for (reply, seq, time, kind, json) in rows {
            results.entry(reply).or_default().push(event((seq, time, kind, json)));
        }
        Ok(results)
    }

    /// Whether the start of the log was trimmed, and has not come again.
    pub async fn was_trimmed(&self, header: &Header) -> Result<bool, JournalError> {
        let query = sqlx::query_scalar(
            "SELECT coalesce(max(kept), 1) = 0 FROM logs JOIN seen ON log_id = logs.id
             WHERE session_id = ? AND created_at = ? AND seq = 0 AND type NOT LIKE 'relay/%'",
        );
        Ok(query.bind(&header.id).bind(header.created_at).fetch_one(&self.db.readers).await?)
    }

    /// The header of the log that holds `event` and everything before it, if there is one.
    pub async fn log_through(
        &self,
        session_id: &SessionId,
        event: &RawEvent,
    ) -> Result<Option<(Header, bool)>, JournalError> {
        let query = sqlx::query_as(
            "SELECT header, estimated FROM logs JOIN seen ON log_id = logs.id
             WHERE session_id = ? AND seq = ? AND time = ? AND type = ? AND kept AND seq < next_seq",
        );
        let query =
            query.bind(session_id).bind(event.seq.cast_signed()).bind(event.time).bind(&event.kind);
        query.fetch_optional(&self.db.readers).await?.map(parse_header).transpose()
    }

    /// The header of the log that holds one of `events` as the first behind a gap, if there is one.
    pub async fn log_with_gap_in(
        &self,
        session_id: &SessionId,
        events: &[Event],
    ) -> Result<Option<(Header, bool)>, JournalError> {
        let query = sqlx::query_as(
            "SELECT header, estimated, min(seq), time FROM logs JOIN seen ON log_id = logs.id
             WHERE session_id = ? AND seq >= next_seq GROUP BY logs.id",
        );
        let logs: Vec<(String, bool, u64, i64)> =
            query.bind(session_id).fetch_all(&self.db.readers).await?;
        let has = |seq, time| events.iter().any(|event| (event.seq, event.time) == (seq, time));
        let found = logs.into_iter().find(|(.., seq, time)| has(*seq, *time));
        found.map(|(header, estimated, ..)| parse_header((header, estimated))).transpose()
    }

    /// Whether the journal has the event, or once had it.
    pub async fn has_seen(
        &self,
        session_id: &SessionId,
        event: &RawEvent,
    ) -> Result<bool, JournalError> {
        let query = sqlx::query_scalar(
            "SELECT count(*) > 0 FROM logs JOIN seen ON log_id = logs.id
             WHERE session_id = ? AND seq = ? AND time = ? AND type = ? AND seq < next_seq",
        );
        let query =
            query.bind(session_id).bind(event.seq.cast_signed()).bind(event.time).bind(&event.kind);
        Ok(query.fetch_one(&self.db.readers).await?)
    }

    /// How many events of the session's newest log the journal has taken without a gap.
    pub async fn length(&self, session_id: &SessionId) -> Result<Option<u64>, JournalError> {
        let query = sqlx::query_scalar(
            "SELECT next_seq FROM logs WHERE session_id = ? ORDER BY created_at DESC",
        );
        Ok(query.bind(session_id).fetch_optional(&self.db.readers).await?)
    }

    /// The deleted sessions whose events lie at or before `position`, each with where they end.
    pub async fn deletions_due(
        &self,
        position: i64,
    ) -> Result<Vec<(SessionId, i64)>, JournalError> {
        let query = sqlx::query_as(
            "SELECT DISTINCT session_id, due FROM deleted_sessions WHERE due <= ? LIMIT 100",
        );
        Ok(query.bind(position).fetch_all(&self.db.readers).await?)
    }

    /// The deletion stays due if the session has had events since.
    pub async fn settle_deletion(
        &self,
        session_id: &SessionId,
        due: i64,
    ) -> Result<(), JournalError> {
        let update =
            sqlx::query("UPDATE deleted_sessions SET due = NULL WHERE session_id = ? AND due = ?");
        update.bind(session_id).bind(due).execute(&self.db.writer).await?;
        Ok(())
    }

    pub async fn cursor(&self, sink: Sink) -> Result<i64, JournalError> {
        let query = sqlx::query_scalar("SELECT position FROM sink_cursors WHERE sink = ?");
        Ok(query.bind(sink.name()).fetch_optional(&self.db.readers).await?.unwrap_or(0))
    }

    pub async fn save_cursor(&self, sink: Sink, position: i64) -> Result<(), JournalError> {
        save_cursor(&self.db.writer, sink, position).await
    }

    pub async fn set_aside(&self, item: &SetAside) -> Result<(), JournalError> {
        set_aside(&self.db.writer, item).await
    }

    /// Newest first.
    pub async fn list_set_aside(&self, limit: u32) -> Result<Vec<SetAside>, JournalError> {
        let query = sqlx::query_as(
            "SELECT source, session_id, item, problem, substr(content, 1, 2000) FROM set_aside ORDER BY id DESC LIMIT ?",
        );
        let item = |(source, session_id, item, problem, content)| SetAside {
            source,
            session_id,
            item,
            problem,
            content,
        };
        Ok(query.bind(limit).fetch_all(&self.db.readers).await?.into_iter().map(item).collect())
    }
}

fn parse_header((json, estimated): (String, bool)) -> Result<(Header, bool), JournalError> {
    Ok((serde_json::from_str(&json)?, estimated))
}

async fn save_cursor(
    db: impl sqlx::SqliteExecutor<'_>,
    sink: Sink,
    position: i64,
) -> Result<(), JournalError> {
    let query = sqlx::query("INSERT OR REPLACE INTO sink_cursors VALUES (?, ?)");
    query.bind(sink.name()).bind(position).execute(db).await?;
    Ok(())
}

async fn set_aside(db: impl sqlx::SqliteExecutor<'_>, item: &SetAside) -> Result<(), JournalError> {
    let SetAside { source, session_id, item, problem, content } = item;
    tracing::error!(
        source,
        session = session_id.as_str(),
        item,
        problem,
        "set aside; see /admin/set-aside"
    );
    let query = sqlx::query("INSERT OR REPLACE INTO set_aside VALUES (NULL, ?, ?, ?, ?, ?, ?)");
    let query = query.bind(Timestamp::now().0).bind(source).bind(session_id).bind(item);
    query.bind(problem).bind(content).execute(db).await?;
    Ok(())
}
