//! Each session as dsh last listed it.

use futures_util::{Stream, StreamExt};
use serde_json::value::RawValue;

use super::sessions::add_subagents;
use super::{RelayDb, StoreError};
use crate::dsh::listing::Listed;
use crate::ids::{AgentId, SessionId};

#[derive(Clone)]
pub struct SummaryStore(pub RelayDb);

impl SummaryStore {
    /// Also saves the parents, by which a parked subagent is found.
    pub async fn save(&self, agent: &AgentId, sessions: &[&Listed]) -> Result<(), StoreError> {
        let mut transaction = self.0.writer.begin().await?;
        for Listed { summary, json, root } in sessions {
            // What dsh lists of a session that it has not loaded comes from a cache, which may be behind or empty.
            let upsert = sqlx::query(
                "INSERT INTO session_summaries
                 VALUES (?, ?, ?, ?, json_set(?, '$.running', json('false'), '$.agentAvailable', json('false')))
                 ON CONFLICT DO UPDATE SET updated_at = excluded.updated_at, summary = excluded.summary
                 WHERE summary != excluded.summary
                   AND coalesce(excluded.summary ->> '$.projections.asOfSeq', -1) >= coalesce(summary ->> '$.projections.asOfSeq', -1)",
            );
            let upsert = upsert.bind(agent.as_str()).bind(&summary.session_id).bind(root);
            let upsert = upsert.bind(summary.updated_at).bind(json.get());
            upsert.execute(&mut *transaction).await?;
        }
        let parent = |it: &&Listed| {
            Some((it.summary.session_id.clone(), it.summary.delegating_session()?.clone()))
        };
        add_subagents(&mut *transaction, &sessions.iter().filter_map(parent).collect()).await?;
        Ok(transaction.commit().await?)
    }

    /// Those of the `roots`, or else all. The most recently used come first.
    pub fn read(
        &self,
        agent: &AgentId,
        roots: Option<&[SessionId]>,
    ) -> impl Stream<Item = Result<Listed, StoreError>> + Unpin {
        let query = match roots {
            None => sqlx::query_as(
                "SELECT root_id, summary FROM session_summaries WHERE agent = ? ORDER BY updated_at DESC",
            ),
            Some(roots) => sqlx::query_as(
                "SELECT root_id, summary FROM session_summaries
                 WHERE root_id IN (SELECT value FROM json_each(?)) AND +agent = ? ORDER BY updated_at DESC",
            )
            .bind(serde_json::json!(roots).to_string()),
        };
        query.bind(agent.to_string()).fetch(&self.0.readers).map(|row| {
            let (root, json): (SessionId, String) = row?;
            let summary = serde_json::from_str(&json)?;
            Ok(Listed { summary, json: RawValue::from_string(json)?, root })
        })
    }
}
