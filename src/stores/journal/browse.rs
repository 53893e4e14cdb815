//! The journal as the console reads it: sessions by their last activity, and events by seq.

use std::ops::Range;
use std::time::Duration;

use sqlx::QueryBuilder;

use super::rows::whole_json;
use super::{EventRow, JournalError, JournalStore, event};
use crate::domain::journal::digest::SessionState;
use crate::dsh::event::{Event, EventType};
use crate::ids::SessionId;
use crate::stores::columns::from_row;
use crate::time::Timestamp;

/// A long model call or command is silent too, so this proves nothing.
const SILENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct LoggedSession {
    pub session_id: SessionId,
    pub title: Option<String>,
    pub tokens: u64,
    pub state: SessionState,
    pub active_at: i64,
    pub followed: bool,
    /// When its last events came.
    pub touched_at: i64,
    pub next_seq: u64,
    /// Later events wait for some that are missing.
    pub has_gap: bool,
}

from_row!(LoggedSession {
    session_id,
    title,
    tokens,
    state,
    active_at,
    followed,
    touched_at,
    next_seq,
    has_gap
});

impl LoggedSession {
    /// For a turn of another dsh, which says nothing when it is killed.
    pub fn silent_since(&self) -> Option<i64> {
        let is_open = self.state == SessionState::Running && !self.followed;
        (is_open && Timestamp::now().since(Timestamp(self.touched_at)) > SILENCE)
            .then_some(self.touched_at)
    }
}

const SELECT_SESSIONS: &str =
    "SELECT session_id, title, tokens, state, active_at, followed, next_seq,
    coalesce(touched_at, active_at) AS touched_at, gap_since IS NOT NULL AS has_gap FROM logs";

#[derive(Default)]
pub struct SessionQuery<'a> {
    /// Only these, if given.
    pub among: Option<&'a [SessionId]>,
    /// Part of a title or an id. SQLite ignores the case of ASCII letters only.
    pub search: &'a str,
    pub limit: u32,
}

impl JournalStore {
    /// Without subagents. A session that was made again under its id comes once for each life.
    pub async fn sessions(
        &self,
        query: &SessionQuery<'_>,
    ) -> Result<Vec<LoggedSession>, JournalError> {
        let mut sql = QueryBuilder::new(SELECT_SESSIONS);
        sql.push(
            " WHERE next_seq > 0 AND header ->> 'origin' IS NOT 'subagent' AND coalesce(header ->> 'delegationDepth', 0) = 0",
        );
        if let Some(ids) = query.among {
            sql.push(" AND session_id IN (SELECT value FROM json_each(")
                .push_bind(serde_json::to_string(ids)?)
                .push("))");
        }
        sql.push(" AND instr(lower(concat(title, ' ', session_id)), lower(")
            .push_bind(query.search);
        sql.push(")) ORDER BY active_at DESC LIMIT ").push_bind(query.limit);
        Ok(sql.build_query_as().fetch_all(&self.db.readers).await?)
    }

    /// By its latest log. It may be a subagent.
    pub async fn session(&self, id: &SessionId) -> Result<Option<LoggedSession>, JournalError> {
        let mut sql = QueryBuilder::new(SELECT_SESSIONS);
        sql.push(" WHERE session_id = ").push_bind(id).push(" ORDER BY created_at DESC");
        Ok(sql.build_query_as().fetch_optional(&self.db.readers).await?)
    }

    /// Each seq in that range that comes after missing events, with their number.
    pub async fn gaps(
        &self,
        id: &SessionId,
        seqs: Range<u64>,
    ) -> Result<Vec<(u64, u64)>, JournalError> {
        let query = sqlx::query_as(
            "SELECT DISTINCT seq,
                 seq - 1 - coalesce((SELECT max(seq) FROM seen WHERE log_id = later.log_id AND seq < later.seq), -1) AS missing
             FROM seen AS later
             WHERE log_id = (SELECT id FROM logs WHERE session_id = ? ORDER BY created_at DESC LIMIT 1)
                 AND seq >= ? AND seq < ? AND missing > 0",
        );
        let [start, end] = bounds(seqs);
        Ok(query.bind(id).bind(start).bind(end).fetch_all(&self.db.readers).await?)
    }

    /// The newest `limit` events in that range of the session's latest log, oldest first. Where dsh reused
    /// a seq after a crash, the later event counts.
    pub async fn events(
        &self,
        session_id: &SessionId,
        seqs: Range<u64>,
        limit: u32,
    ) -> Result<Vec<Event>, JournalError> {
        let query = sqlx::query_as(
            concat!("SELECT seq, time, type, ", whole_json!(), " FROM journal
             WHERE log_id = (SELECT id FROM logs WHERE session_id = ? ORDER BY created_at DESC LIMIT 1)
                 AND seq >= ? AND seq < ? AND type NOT LIKE 'relay/%' AND type != ?
             ORDER BY seq DESC, time DESC LIMIT ?"),
        );
        let [start, end] = bounds(seqs);
        let mut rows: Vec<EventRow> = query
            .bind(session_id)
            .bind(start)
            .bind(end)
            .bind(EventType::AssistantChunk.name())
            .bind(limit)
            .fetch_all(&self.db.readers)
            .await?;
        rows.dedup_by_key(|row| row.0);
        Ok(rows.into_iter().rev().map(event).collect())
    }
}

fn bounds(seqs: Range<u64>) -> [i64; 2] {
    [seqs.start, seqs.end].map(|seq| seq.try_into().unwrap_or(i64::MAX))
}
