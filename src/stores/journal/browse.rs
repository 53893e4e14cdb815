//! The journal as the console reads it: sessions by their last activity, and events by seq.

use sqlx::QueryBuilder;

use super::{EventRow, JournalError, JournalStore, event};
use crate::domain::journal::digest::SessionState;
use crate::dsh::event::{Event, EventType};
use crate::ids::SessionId;

#[derive(Debug, sqlx::FromRow)]
pub struct LoggedSession {
    pub session_id: SessionId,
    pub title: Option<String>,
    pub tokens: u64,
    pub state: SessionState,
    pub active_at: i64,
    pub followed: bool,
}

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
        let mut sql = QueryBuilder::new(
            "SELECT session_id, title, tokens, state, active_at, followed FROM logs
             WHERE next_seq > 0 AND header ->> 'origin' IS NOT 'subagent' AND coalesce(header ->> 'delegationDepth', 0) = 0",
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

    /// The newest `limit` events in that range of the session's latest log, oldest first. Where dsh reused
    /// a seq after a crash, the later event counts.
    pub async fn events(
        &self,
        session_id: &SessionId,
        seqs: std::ops::Range<u64>,
        limit: u32,
    ) -> Result<Vec<Event>, JournalError> {
        let query = sqlx::query_as(
            "SELECT seq, time, type, json FROM journal
             WHERE log_id = (SELECT id FROM logs WHERE session_id = ? ORDER BY created_at DESC LIMIT 1)
                 AND seq >= ? AND seq < ? AND type NOT LIKE 'relay/%' AND type != ?
             ORDER BY seq DESC, time DESC LIMIT ?",
        );
        let [start, end] = [seqs.start, seqs.end].map(|seq| seq.try_into().unwrap_or(i64::MAX));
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
