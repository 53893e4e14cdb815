//! What `relay.db` knows of the sessions that browsers make and delete.

use super::{RelayDb, StoreError};
use crate::ids::{CallerId, SessionId};

#[derive(Clone)]
pub struct SessionStore(pub RelayDb);

impl SessionStore {
    pub async fn mark_as_gateways(&self, session_id: &SessionId) -> Result<(), StoreError> {
        let insert = sqlx::query("INSERT OR IGNORE INTO gateway_sessions VALUES (?)");
        insert.bind(session_id).execute(&self.0.writer).await?;
        Ok(())
    }

    pub async fn is_gateways(&self, session_id: &SessionId) -> Result<bool, StoreError> {
        let query =
            sqlx::query_scalar("SELECT count(*) > 0 FROM gateway_sessions WHERE session_id = ?");
        Ok(query.bind(session_id).fetch_one(&self.0.readers).await?)
    }

    /// Hides each session from each of the callers, and has the mirror soft-delete its rows.
    pub async fn delete(
        &self,
        sessions: &[SessionId],
        callers: &[CallerId],
    ) -> Result<(), StoreError> {
        let insert = sqlx::query(
            "INSERT OR REPLACE INTO deleted_sessions
             SELECT session.value, caller.value, (SELECT coalesce(max(position), 0) FROM journal)
             FROM json_each(?) AS session, json_each(?) AS caller",
        );
        let insert =
            insert.bind(serde_json::to_string(sessions)?).bind(serde_json::to_string(callers)?);
        insert.execute(&self.0.writer).await?;
        Ok(())
    }

    pub async fn hidden_from(&self, session_id: &SessionId) -> Result<Vec<CallerId>, StoreError> {
        let query =
            sqlx::query_scalar("SELECT hidden_from FROM deleted_sessions WHERE session_id = ?");
        Ok(query.bind(session_id).fetch_all(&self.0.readers).await?)
    }

    pub async fn is_deleted(&self, session_id: &SessionId) -> Result<bool, StoreError> {
        Ok(!self.hidden_from(session_id).await?.is_empty())
    }

    pub async fn hidden_sessions(&self, caller: &CallerId) -> Result<Vec<SessionId>, StoreError> {
        let query =
            sqlx::query_scalar("SELECT session_id FROM deleted_sessions WHERE hidden_from = ?");
        Ok(query.bind(caller).fetch_all(&self.0.readers).await?)
    }
}
