//! The archives that have outlived their tasks, because they were their contexts' newest.

use super::gcs::{ArchiveId, ContextKey};
use super::remote::Scope;
use super::{RelayDb, StoreError};
use crate::ids::TaskId;

#[derive(Clone)]
pub struct KeptArchives(pub RelayDb);

impl KeptArchives {
    pub async fn get(&self, context: &ContextKey) -> Result<Option<ArchiveId>, StoreError> {
        let query = sqlx::query_as("SELECT scope, task_id FROM kept_archives WHERE context = ?");
        let row: Option<(String, TaskId)> =
            query.bind(context.to_string()).fetch_optional(&self.0.readers).await?;
        Ok(row
            .and_then(|(scope, task_id)| Some(ArchiveId { scope: Scope::parse(&scope)?, task_id })))
    }

    pub async fn set(
        &self,
        context: &ContextKey,
        archive: Option<&ArchiveId>,
    ) -> Result<(), StoreError> {
        let context = context.to_string();
        let change = match archive {
            Some(ArchiveId { scope, task_id }) => {
                let upsert = sqlx::query("INSERT OR REPLACE INTO kept_archives VALUES (?, ?, ?)");
                upsert.bind(context).bind(scope.to_string()).bind(task_id)
            }
            None => sqlx::query("DELETE FROM kept_archives WHERE context = ?").bind(context),
        };
        change.execute(&self.0.writer).await?;
        Ok(())
    }
}
