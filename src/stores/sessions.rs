//! What `relay.db` knows of sessions besides their owners: their parents, which ones browsers made or
//! deleted, and which have been removed.

use std::collections::HashMap;

use sha2::{Digest, Sha256};

use super::{RelayDb, StoreError};
use crate::domain::context::{Context, Namespace};
use crate::dsh::listing::MAX_DEPTH;
use crate::ids::{CallerId, ContextId, SessionId};
use crate::stores::columns::from_row;
use crate::time::Timestamp;

#[derive(Clone)]
pub struct SessionStore(pub RelayDb);

#[derive(Debug)]
pub struct Subagent {
    pub id: SessionId,
    pub parent_id: SessionId,
}

from_row!(Subagent { id, parent_id });

impl SessionStore {
    /// `parents` has each subagent's parent.
    pub async fn add_subagents(
        &self,
        parents: &HashMap<SessionId, SessionId>,
    ) -> Result<(), StoreError> {
        add_subagents(&self.0.writer, parents).await
    }

    /// The session itself, unless it is a subagent.
    pub async fn root_of(&self, session_id: &SessionId) -> Result<SessionId, StoreError> {
        let query = sqlx::query_scalar(
            "WITH RECURSIVE lineage (id, depth) AS (
                 VALUES (?, 0)
                 UNION ALL SELECT parent_id, depth + 1 FROM subagents JOIN lineage ON session_id = id WHERE depth < ?
             ) SELECT id FROM lineage ORDER BY depth DESC LIMIT 1",
        );
        Ok(query.bind(session_id).bind(MAX_DEPTH).fetch_one(&self.0.readers).await?)
    }

    pub async fn descendants(&self, session_id: &SessionId) -> Result<Vec<Subagent>, StoreError> {
        let query = sqlx::query_as(
            "WITH RECURSIVE family (id, parent_id) AS (
                 SELECT session_id, parent_id FROM subagents WHERE parent_id = ?
                 UNION SELECT session_id, child.parent_id FROM subagents AS child JOIN family ON child.parent_id = id
             ) SELECT id, parent_id FROM family",
        );
        Ok(query.bind(session_id).fetch_all(&self.0.readers).await?)
    }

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

    pub async fn note_removal(
        &self,
        contexts: &[&Context],
        sessions: &[SessionId],
    ) -> Result<(), StoreError> {
        let contexts = contexts.iter().map(|it| context_digest(&it.namespace(), &it.id));
        let digests = Vec::from_iter(contexts.chain(sessions.iter().map(session_digest)));
        // The time goes into the id of the context's next session, so it never repeats.
        let upsert = sqlx::query(
            "INSERT INTO removed SELECT value, ? FROM json_each(?) WHERE TRUE
            ON CONFLICT DO UPDATE SET at = max(at + 1, excluded.at)",
        );
        upsert
            .bind(Timestamp::now().0)
            .bind(serde_json::to_string(&digests)?)
            .execute(&self.0.writer)
            .await?;
        Ok(())
    }

    pub async fn removed_at(
        &self,
        namespace: &Namespace,
        id: &ContextId,
    ) -> Result<Option<Timestamp>, StoreError> {
        self.removal_time(context_digest(namespace, id)).await
    }

    pub async fn session_removed_at(
        &self,
        id: &SessionId,
    ) -> Result<Option<Timestamp>, StoreError> {
        self.removal_time(session_digest(id)).await
    }

    async fn removal_time(&self, digest: i64) -> Result<Option<Timestamp>, StoreError> {
        let query = sqlx::query_scalar("SELECT at FROM removed WHERE digest = ?").bind(digest);
        Ok(query.fetch_optional(&self.0.readers).await?.map(Timestamp))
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

pub(super) async fn add_subagents(
    db: impl sqlx::SqliteExecutor<'_>,
    parents: &HashMap<SessionId, SessionId>,
) -> Result<(), StoreError> {
    let insert = sqlx::query("INSERT OR IGNORE INTO subagents SELECT key, value FROM json_each(?)");
    insert.bind(serde_json::to_string(parents)?).execute(db).await?;
    Ok(())
}

fn context_digest(namespace: &Namespace, id: &ContextId) -> i64 {
    shorten(namespace.digest(id))
}

pub(super) fn session_digest(id: &SessionId) -> i64 {
    shorten(Sha256::digest(format!("session {id}")).into())
}

fn shorten(digest: [u8; 32]) -> i64 {
    i64::from_be_bytes(std::array::from_fn(|index| digest[index]))
}
