//! What `relay.db` knows of this relay as a node of a cluster: what it holds, and its peers.

use super::redis::Nodes;
use super::sqlite::read_context;
use super::{RelayDb, SeenMessage, StoreError};
use crate::domain::context::Namespace;
use crate::domain::task::Context;
use crate::ids::SessionId;
use crate::time::Timestamp;

#[derive(Clone)]
pub struct NodeStore(pub RelayDb);

impl NodeStore {
    pub async fn nodes(&self) -> Result<Nodes, StoreError> {
        let query = sqlx::query_scalar("SELECT json FROM cluster_nodes");
        let json: Option<String> = query.fetch_optional(&self.0.readers).await?;
        Ok(serde_json::from_str(json.as_deref().unwrap_or("{}"))?)
    }

    pub async fn save_nodes(&self, nodes: &Nodes) -> Result<(), StoreError> {
        let save = sqlx::query("INSERT OR REPLACE INTO cluster_nodes VALUES (1, ?)");
        save.bind(serde_json::to_string(nodes)?).execute(&self.0.writer).await?;
        Ok(())
    }

    pub async fn contexts(&self) -> Result<Vec<Context>, StoreError> {
        let query =
            sqlx::query_as("SELECT * FROM contexts WHERE context_id != char(1) || session_id");
        Ok(query.fetch_all(&self.0.readers).await?.into_iter().map(read_context).collect())
    }

    pub async fn sessions(&self) -> Result<Vec<SessionId>, StoreError> {
        let query =
            sqlx::query_scalar("SELECT session_id FROM logs UNION SELECT session_id FROM contexts");
        Ok(query.fetch_all(&self.0.readers).await?)
    }

    /// Each with its namespace and its id.
    pub async fn messages_since(
        &self,
        since: Timestamp,
    ) -> Result<Vec<(Namespace, String, SeenMessage)>, StoreError> {
        let query = sqlx::query_as(
            "SELECT messages.owner, messages.agent, message_id, task_id, digest FROM messages
             JOIN tasks ON tasks.id = task_id WHERE status_at >= ?",
        );
        let rows = query.bind(since.0).fetch_all(&self.0.readers).await?;
        let message = |(owner, agent, id, task_id, digest)| {
            (Namespace { owner, agent }, id, SeenMessage { task_id, digest })
        };
        Ok(rows.into_iter().map(message).collect())
    }

    /// Gives up a context that another node has taken. That node has the last word on each task whose
    /// end the remote store lacks, so those are set aside. The session keeps its owner, under a context
    /// id that no caller can choose.
    pub async fn give_up(&self, context: &Context) -> Result<(), StoreError> {
        let mut db = self.0.writer.begin().await?;
        for statement in [
            "INSERT OR REPLACE INTO set_aside
             SELECT NULL, ?4, 'cluster', ?3, id, 'its context has gone to another node', record
             FROM tasks WHERE owner = ?1 AND agent = ?5 AND context_id = ?2
                 AND (state NOT IN (3, 4, 5, 7) OR id IN (SELECT task_id FROM task_outbox))",
            "DELETE FROM tasks WHERE id IN
             (SELECT item FROM set_aside WHERE source = 'cluster' AND session_id = ?3)",
            "UPDATE contexts SET context_id = char(1) || session_id WHERE session_id = ?3",
        ] {
            let query = sqlx::query(statement).bind(&context.owner).bind(&context.id);
            let query = query.bind(&context.session_id).bind(Timestamp::now().0);
            query.bind(&context.agent).execute(&mut *db).await?;
        }
        Ok(db.commit().await?)
    }
}
