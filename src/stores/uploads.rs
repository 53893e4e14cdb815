//! Whose each file is that a sandbox has uploaded to the model's provider.

use super::{RelayDb, StoreError};
use crate::domain::context::Namespace;
use crate::time::Timestamp;

/// The uploads of one caller at one agent.
#[derive(Clone)]
pub struct Uploads {
    pub db: RelayDb,
    pub namespace: Namespace,
}

impl Uploads {
    pub async fn add(&self, file_id: &str, json: &str) -> Result<(), StoreError> {
        let Namespace { owner, agent } = &self.namespace;
        let insert = sqlx::query("INSERT OR REPLACE INTO uploads VALUES (?, ?, ?, ?, ?)");
        insert
            .bind(owner)
            .bind(agent)
            .bind(file_id)
            .bind(json)
            .bind(Timestamp::now().0)
            .execute(&self.db.writer)
            .await?;
        Ok(())
    }

    pub async fn remove(&self, file_id: &str) -> Result<(), StoreError> {
        let Namespace { owner, agent } = &self.namespace;
        let delete =
            sqlx::query("DELETE FROM uploads WHERE owner = ? AND agent = ? AND file_id = ?");
        delete.bind(owner).bind(agent).bind(file_id).execute(&self.db.writer).await?;
        Ok(())
    }

    pub async fn forget_all(&self) -> Result<(), StoreError> {
        let Namespace { owner, agent } = &self.namespace;
        let delete = sqlx::query("DELETE FROM uploads WHERE owner = ? AND agent = ?");
        delete.bind(owner).bind(agent).execute(&self.db.writer).await?;
        Ok(())
    }

    pub async fn has(&self, file_id: &str) -> Result<bool, StoreError> {
        let Namespace { owner, agent } = &self.namespace;
        let query = sqlx::query_scalar(
            "SELECT count(*) > 0 FROM uploads WHERE owner = ? AND agent = ? AND file_id = ?",
        );
        Ok(query.bind(owner).bind(agent).bind(file_id).fetch_one(&self.db.readers).await?)
    }

    /// Each one's id and JSON, in the order of the ids.
    pub async fn list(&self, after: &str, limit: u32) -> Result<Vec<(String, String)>, StoreError> {
        let Namespace { owner, agent } = &self.namespace;
        let query = sqlx::query_as(
            "SELECT file_id, json FROM uploads WHERE owner = ? AND agent = ? AND file_id > ?
             ORDER BY file_id LIMIT ?",
        );
        Ok(query
            .bind(owner)
            .bind(agent)
            .bind(after)
            .bind(limit)
            .fetch_all(&self.db.readers)
            .await?)
    }
}

/// dsh uploads one again if it still needs it.
pub async fn forget_before(db: &RelayDb, time: Timestamp) -> Result<(), StoreError> {
    sqlx::query("DELETE FROM uploads WHERE added_at < ?").bind(time.0).execute(&db.writer).await?;
    Ok(())
}
