//! Takes the sessions of a removed context out of `relay.db`.

use super::{JournalError, JournalStore};
use crate::config::Reloadable;
use crate::domain::trace::Destination;
use crate::ids::SessionId;
use crate::time::Timestamp;

/// So that one transaction does not keep task writes waiting.
const SESSIONS_PER_COMMIT: usize = 20;

/// Each takes the sessions' ids as a JSON array.
macro_rules! statements {
    ($($statement:literal $key:ident),* $(,)?) => {
        [$(concat!($statement, " ", statements!(@ $key))),*]
    };
    (@ by_session) => { "IN (SELECT value FROM json_each(?))" };
    (@ by_log) => { "IN (SELECT id FROM logs WHERE session_id IN (SELECT value FROM json_each(?)))" };
}

impl JournalStore {
    /// Whether a family, whose root comes first, has been quiet since that time, and all that it has logged has
    /// reached the journal, the sinks and the ledger.
    pub async fn is_settled(
        &self,
        family: &[SessionId],
        since: Timestamp,
        config: &Reloadable,
    ) -> Result<bool, JournalError> {
        let destinations = Destination::ALL.into_iter().filter(|it| it.is_enabled(config));
        let destinations = Vec::from_iter(destinations.map(Destination::name));
        let query = sqlx::query_scalar(
            "SELECT NOT EXISTS (
                SELECT 1 FROM logs WHERE session_id IN (SELECT value FROM json_each(?1)) AND (
                    active_at >= ?2 OR gap_since IS NOT NULL
                    OR EXISTS (SELECT 1 FROM journal INDEXED BY journal_by_log WHERE log_id = logs.id AND position > ?3)
                    OR (?4 AND EXISTS (SELECT 1 FROM trace_states WHERE log_id = logs.id AND due_at IS NOT NULL))
                )
            ) AND NOT EXISTS (
                SELECT 1 FROM session_summaries AS listed WHERE root_id = ?1 ->> 0 AND (
                    updated_at >= ?2 OR summary ->> '$.projections.asOfSeq' >=
                        (SELECT next_seq FROM logs WHERE session_id = listed.session_id ORDER BY created_at DESC)
                )
            ) AND NOT (?5 AND EXISTS (
                SELECT 1 FROM deleted_sessions WHERE session_id IN (SELECT value FROM json_each(?1)) AND due IS NOT NULL
            )) AND NOT EXISTS (
                SELECT 1 FROM spans INDEXED BY spans_by_session WHERE session_id IN (SELECT value FROM json_each(?1))
                    AND destination IN (SELECT value FROM json_each(?6))
            )",
        );
        let query = query
            .bind(serde_json::to_string(family)?)
            .bind(since.0)
            .bind(self.passed(config).await?);
        Ok(query
            .bind(config.exports_traces())
            .bind(config.mirror.enabled)
            .bind(serde_json::to_string(&destinations)?)
            .fetch_one(&self.db.readers)
            .await?)
    }

    pub async fn has_open_job(&self, session_id: &SessionId) -> Result<bool, JournalError> {
        let query = sqlx::query_scalar(
            "SELECT total(type = 'job/registered') > total(type = 'job/settled') FROM journal
            WHERE log_id IN (SELECT id FROM logs WHERE session_id = ?)",
        );
        Ok(query.bind(session_id).fetch_one(&self.db.readers).await?)
    }

    /// Deletes what the sessions have said. What was seen is remembered, so that a replay brings nothing to a sink.
    pub async fn remove_content(&self, sessions: &[SessionId]) -> Result<(), JournalError> {
        let statements = statements![
            "DELETE FROM journal WHERE log_id" by_log,
            "DELETE FROM waiting WHERE log_id" by_log,
            "DELETE FROM requests WHERE log_id" by_log,
            "DELETE FROM trace_states WHERE log_id" by_log,
            "DELETE FROM delegations WHERE child_id" by_session,
            "DELETE FROM set_aside WHERE session_id" by_session,
            "DELETE FROM session_summaries WHERE root_id" by_session,
            "UPDATE seen SET kept = 0 WHERE log_id" by_log,
            "UPDATE logs SET title = NULL, touched_at = NULL, gap_since = NULL WHERE session_id" by_session,
        ];
        self.change(&statements, sessions).await
    }

    pub async fn remove_spans(&self, sessions: &[SessionId]) -> Result<(), JournalError> {
        self.change(&statements!["DELETE FROM spans WHERE session_id" by_session], sessions).await
    }

    /// For sessions that dsh no longer has, after [`Self::remove_content`]. Subagents go before their parents,
    /// since that is how they are found.
    pub async fn forget(&self, sessions: &[SessionId]) -> Result<(), JournalError> {
        let statements = statements![
            "DELETE FROM journal WHERE log_id" by_log,
            "DELETE FROM waiting WHERE log_id" by_log,
            "DELETE FROM requests WHERE log_id" by_log,
            "DELETE FROM seen WHERE log_id" by_log,
            "DELETE FROM logs WHERE session_id" by_session,
            "DELETE FROM gateway_sessions WHERE session_id" by_session,
            "DELETE FROM deleted_sessions WHERE session_id" by_session,
            "DELETE FROM subagents WHERE session_id" by_session,
        ];
        self.change(&statements, &Vec::from_iter(sessions.iter().rev().cloned())).await
    }

    async fn change(
        &self,
        statements: &[&'static str],
        sessions: &[SessionId],
    ) -> Result<(), JournalError> {
        for chunk in sessions.chunks(SESSIONS_PER_COMMIT) {
            let (_no_export, ids) = (self.exporting.lock().await, serde_json::to_string(chunk)?);
            let mut db = self.db.writer.begin().await?;
            for statement in statements {
                sqlx::query(*statement).bind(&ids).execute(&mut *db).await?;
            }
            db.commit().await?;
        }
        Ok(())
    }
}
