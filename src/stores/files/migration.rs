//! Moves files out of the records of format version 1. A record is readable before and after, and each is one
//! transaction, so this can be cut off anywhere.

use std::time::Duration;

use backon::Retryable;
use tracing::{info, warn};

use super::{FileStore, note_uses};
use crate::ids::TaskId;
use crate::retry;
use crate::stores::sqlite::{encode, read_task};
use crate::stores::{RewriteIf, StoreError};

const TASKS_PER_STEP: u32 = 200;
/// Leaves `relay.db` to others.
const PAUSE: Duration = Duration::from_millis(10);

impl FileStore {
    /// Call before their sessions start, which would write them back as they were.
    pub async fn migrate_unfinished(&self) -> Result<(), StoreError> {
        let query = sqlx::query_scalar("SELECT id FROM file_migration, tasks WHERE unfinished = 1");
        for task_id in query.fetch_all(&self.0.db.readers).await? {
            self.migrate(&task_id).await?;
        }
        Ok(())
    }

    pub async fn migrate_the_rest(&self) {
        let report = |error: &StoreError, _| warn!("cannot move files out of tasks: {}", error.0);
        while let Ok(true) = (|| self.step()).retry(retry::POLICY).notify(report).await {
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// False if there is nothing left.
    async fn step(&self) -> Result<bool, StoreError> {
        let db = &self.0.db;
        // Quotes in a user's text are escaped, so these find little but parts and pieces with bytes.
        let query = sqlx::query_as(
            r#"SELECT id, instr(record, '"raw":"') OR instr(record, '"data":"') FROM tasks
            WHERE id > (SELECT done_through FROM file_migration) AND id <= (SELECT last FROM file_migration)
            ORDER BY id LIMIT ?"#,
        );
        let tasks: Vec<(TaskId, bool)> = query.bind(TASKS_PER_STEP).fetch_all(&db.readers).await?;
        for (task_id, _) in tasks.iter().filter(|(_, may_have_files)| *may_have_files) {
            self.migrate(task_id).await?;
        }
        if let Some((last, _)) = tasks.last() {
            let update = sqlx::query("UPDATE file_migration SET done_through = ?");
            update.bind(last).execute(&db.writer).await?;
        } else if sqlx::query("DELETE FROM file_migration")
            .execute(&db.writer)
            .await?
            .rows_affected()
            > 0
        {
            info!("the files of all stored tasks are now in the data folder's files/");
            db.give_back_space(RewriteIf::WorthIt).await?;
        }
        Ok(!tasks.is_empty())
    }

    async fn migrate(&self, task_id: &TaskId) -> Result<(), StoreError> {
        let Some((record, _)) = read_task(&self.0.db, task_id).await? else { return Ok(()) };
        if record.files().all(|file| file.as_stored().is_some()) {
            return Ok(());
        }
        let record = self.by_reference(record).await?.into();
        let json = encode(&record).await?;
        let mut db = self.0.db.writer.begin().await?;
        let update = sqlx::query("UPDATE tasks SET record = ? WHERE id = ? AND revision = ?");
        let update = update.bind(json).bind(task_id).bind(record.revision);
        if update.execute(&mut *db).await?.rows_affected() > 0 {
            note_uses(&mut db, &record).await?;
        }
        Ok(db.commit().await?)
    }
}
