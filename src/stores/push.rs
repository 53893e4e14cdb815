//! Push configs and their undelivered notifications, in `relay.db`.

use super::{RelayDb, StoreError};
use crate::a2a::push::PushConfig;
use crate::a2a::{Document, Placeholders, Version};
use crate::domain::task::{PushCursor, TaskRecord};
use crate::ids::TaskId;
use crate::time::Timestamp;

/// Names a config among those of all tasks.
pub type ConfigKey = i64;

#[derive(Clone)]
pub struct PushStore(pub RelayDb);

pub struct Push {
    pub position: i64,
    pub config: PushConfig,
    pub version: Version,
    pub body: Document,
}

impl PushStore {
    /// A config of the same id is replaced, and with another URL or version starts over. Returns false if
    /// the task has `limit` others.
    pub async fn set(
        &self,
        config: &PushConfig,
        version: Version,
        limit: u32,
    ) -> Result<bool, StoreError> {
        let (mut db, version) = (self.0.writer.begin().await?, serde_json::to_string(&version)?);
        let restart = sqlx::query(
            "DELETE FROM push_configs WHERE task_id = ? AND id = ? AND (version != ? OR config ->> 'url' != ?)",
        );
        restart
            .bind(&config.task_id)
            .bind(&config.id)
            .bind(&version)
            .bind(config.url.expose())
            .execute(&mut *db)
            .await?;
        let upsert = sqlx::query(
            "INSERT INTO push_configs (task_id, id, version, config) SELECT ?1, ?2, ?3, ?4
             WHERE (SELECT count(*) FROM push_configs WHERE task_id = ?1 AND id != ?2) < ?5
             ON CONFLICT DO UPDATE SET config = excluded.config",
        );
        let upsert = upsert.bind(&config.task_id).bind(&config.id).bind(version);
        let upsert = upsert.bind(serde_json::to_string(config)?).bind(limit);
        let is_set = upsert.execute(&mut *db).await?.rows_affected() > 0;
        db.commit().await?;
        Ok(is_set)
    }

    /// Oldest first.
    pub async fn configs(&self, task_id: &TaskId) -> Result<Vec<PushConfig>, StoreError> {
        let query =
            sqlx::query_scalar("SELECT config FROM push_configs WHERE task_id = ? ORDER BY key");
        let rows: Vec<String> = query.bind(task_id).fetch_all(&self.0.readers).await?;
        rows.iter().map(|json| Ok(serde_json::from_str(json)?)).collect()
    }

    pub async fn delete(&self, task_id: &TaskId, id: &str) -> Result<(), StoreError> {
        let delete = sqlx::query("DELETE FROM push_configs WHERE task_id = ? AND id = ?");
        delete.bind(task_id).bind(id).execute(&self.0.writer).await?;
        Ok(())
    }

    /// Queues what each config still needs of the task, and returns those that got something.
    pub async fn enqueue(&self, record: &TaskRecord) -> Result<Vec<ConfigKey>, StoreError> {
        let mut db = self.0.writer.begin().await?;
        let query = sqlx::query_as("SELECT key, version, told FROM push_configs WHERE task_id = ?");
        let configs: Vec<(ConfigKey, String, String)> =
            query.bind(&record.task.id).fetch_all(&mut *db).await?;
        let mut queued = Vec::new();
        for (key, version, told) in configs {
            let mut cursor: PushCursor = serde_json::from_str(&told)?;
            let bodies = cursor.catch_up(record, serde_json::from_str(&version)?)?;
            if bodies.is_empty() {
                continue;
            }
            for (body, placeholders) in bodies {
                let placeholders = Some(placeholders).filter(|it| !it.is_empty());
                let insert =
                    sqlx::query("INSERT INTO pushes VALUES (NULL, ?, ?, ?)").bind(key).bind(body);
                let insert =
                    insert.bind(placeholders.as_ref().map(serde_json::to_string).transpose()?);
                insert.execute(&mut *db).await?;
            }
            let update =
                sqlx::query("UPDATE push_configs SET told = ?, ended_at = ? WHERE key = ?");
            let ended_at = record.run.is_none().then(|| Timestamp::now().0);
            update
                .bind(serde_json::to_string(&cursor)?)
                .bind(ended_at)
                .bind(key)
                .execute(&mut *db)
                .await?;
            queued.push(key);
        }
        db.commit().await?;
        Ok(queued)
    }

    pub async fn next(&self, key: ConfigKey) -> Result<Option<Push>, StoreError> {
        let query = sqlx::query_as(
            "SELECT position, push_configs.config, version, body, placeholders FROM pushes
             JOIN push_configs ON key = pushes.config WHERE key = ? ORDER BY position LIMIT 1",
        );
        let row: Option<(i64, String, String, String, Option<String>)> =
            query.bind(key).fetch_optional(&self.0.readers).await?;
        let Some((position, config, version, body, placeholders)) = row else { return Ok(None) };
        let placeholders: Option<Placeholders> =
            placeholders.as_deref().map(serde_json::from_str).transpose()?;
        let body = placeholders.unwrap_or_default().document(body.into_bytes());
        let (config, version) = (serde_json::from_str(&config)?, serde_json::from_str(&version)?);
        Ok(Some(Push { position, config, version, body }))
    }

    pub async fn remove(&self, position: i64) -> Result<(), StoreError> {
        sqlx::query("DELETE FROM pushes WHERE position = ?")
            .bind(position)
            .execute(&self.0.writer)
            .await?;
        Ok(())
    }

    /// Each config's task, and whether its end has been queued.
    pub async fn tasks(&self) -> Result<Vec<(TaskId, bool)>, StoreError> {
        let query = sqlx::query_as(
            "SELECT task_id, min(ended_at IS NOT NULL) FROM push_configs GROUP BY task_id",
        );
        Ok(query.fetch_all(&self.0.readers).await?)
    }

    pub async fn configs_with_pushes(&self) -> Result<Vec<ConfigKey>, StoreError> {
        Ok(sqlx::query_scalar("SELECT DISTINCT config FROM pushes")
            .fetch_all(&self.0.readers)
            .await?)
    }

    /// Those of the tasks whose receivers have yet to get all of them.
    pub async fn waiting_among(&self, tasks: &[TaskId]) -> Result<Vec<TaskId>, StoreError> {
        let query = sqlx::query_scalar(
            "SELECT task_id FROM push_configs WHERE task_id IN (SELECT value FROM json_each(?))
                AND (ended_at IS NULL OR EXISTS (SELECT 1 FROM pushes WHERE pushes.config = push_configs.key))",
        );
        Ok(query.bind(serde_json::to_string(tasks)?).fetch_all(&self.0.readers).await?)
    }

    pub async fn remove_tasks(&self, tasks: &[TaskId]) -> Result<(), StoreError> {
        let delete = sqlx::query(
            "DELETE FROM push_configs WHERE task_id IN (SELECT value FROM json_each(?))",
        );
        delete.bind(serde_json::to_string(tasks)?).execute(&self.0.writer).await?;
        Ok(())
    }

    /// Starts the time for which the configs of a task that is gone are kept.
    pub async fn end(&self, task_id: &TaskId) -> Result<(), StoreError> {
        let update = sqlx::query("UPDATE push_configs SET ended_at = ? WHERE task_id = ?");
        update.bind(Timestamp::now().0).bind(task_id).execute(&self.0.writer).await?;
        Ok(())
    }

    /// Drops the configs of tasks that ended before that time. Returns each task that has none left.
    pub async fn expire(&self, before: Timestamp) -> Result<Vec<TaskId>, StoreError> {
        let delete = sqlx::query_scalar(
            "DELETE FROM push_configs WHERE task_id IN (
                 SELECT task_id FROM push_configs AS old WHERE ended_at < ?1 AND NOT EXISTS (
                     SELECT 1 FROM push_configs WHERE task_id = old.task_id AND coalesce(ended_at, ?1) >= ?1
                 )
             ) RETURNING task_id",
        );
        Ok(delete.bind(before.0).fetch_all(&self.0.writer).await?)
    }
}
