//! The tasks in `relay.db` whose latest state has yet to reach the remote store.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::stores::columns::from_row;
use crate::stores::sqlite::read_task;
use crate::stores::{RelayDb, StoreError};
use crate::time::Timestamp;

#[derive(Clone)]
pub struct TaskOutbox {
    db: RelayDb,
    added: Arc<Notify>,
}

#[derive(Debug)]
pub struct Unsent {
    pub position: i64,
    pub task_id: TaskId,
    changes: i64,
}

from_row!(Unsent { position, task_id, changes });

impl TaskOutbox {
    pub fn new(db: RelayDb) -> Self {
        Self { db, added: Arc::default() }
    }

    /// Waits until something has been added since the last wait.
    pub async fn added(&self) {
        self.added.notified().await;
    }

    /// Call once a write of a task is committed, which may have added a row.
    pub fn announce(&self) {
        self.added.notify_one();
    }

    /// For a store that is new to this relay, or has been emptied.
    pub async fn add_all_since(&self, since: Timestamp) -> Result<(), StoreError> {
        let insert = sqlx::query(
            "INSERT INTO task_outbox (task_id) SELECT id FROM tasks
             WHERE status_at >= ? OR unfinished ORDER BY status_at DESC
             ON CONFLICT (task_id) DO UPDATE SET changes = changes + 1",
        );
        insert.bind(since.0).execute(&self.db.writer).await?;
        self.announce();
        Ok(())
    }

    pub async fn oldest(&self, limit: u32, except: &[TaskId]) -> Result<Vec<Unsent>, StoreError> {
        let query = sqlx::query_as(
            "SELECT * FROM task_outbox WHERE task_id NOT IN (SELECT value FROM json_each(?))
             ORDER BY position LIMIT ?",
        );
        Ok(query
            .bind(serde_json::to_string(except)?)
            .bind(limit)
            .fetch_all(&self.db.readers)
            .await?)
    }

    /// How many wait, and the newest position.
    pub async fn measure(&self) -> Result<(i64, i64), StoreError> {
        let query = sqlx::query_as("SELECT count(*), coalesce(max(position), 0) FROM task_outbox");
        Ok(query.fetch_one(&self.db.readers).await?)
    }

    pub async fn record(&self, unsent: &Unsent) -> Result<Option<TaskRecord>, StoreError> {
        Ok(read_task(&self.db, &unsent.task_id).await?.map(|(record, _)| record))
    }

    pub async fn rounds(&self) -> Result<u64, StoreError> {
        Ok(sqlx::query_scalar("SELECT rounds FROM remote_rounds")
            .fetch_one(&self.db.readers)
            .await?)
    }

    /// Counts a round. A task that has changed since it was read goes to the back.
    pub async fn mark_sent(&self, sent: &[&Unsent]) -> Result<(), StoreError> {
        let mut db = self.db.writer.begin().await?;
        sqlx::query("UPDATE remote_rounds SET rounds = rounds + 1").execute(&mut *db).await?;
        for Unsent { position, task_id, changes } in sent {
            let delete =
                sqlx::query_scalar("DELETE FROM task_outbox WHERE position = ? RETURNING changes");
            let latest: Option<i64> = delete.bind(position).fetch_optional(&mut *db).await?;
            if latest.is_some_and(|latest| latest != *changes) {
                let insert = sqlx::query("INSERT INTO task_outbox (task_id) VALUES (?)");
                insert.bind(task_id).execute(&mut *db).await?;
            }
        }
        Ok(db.commit().await?)
    }
}
