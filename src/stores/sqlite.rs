//! Tasks in `relay.db`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use hashlink::LruCache;
use sqlx::{QueryBuilder, Sqlite, SqliteConnection};

use super::remote::TaskOutbox;
use super::{Listing, Query, RelayDb, SeenMessage, StoreError, TaskStore, Write, Written};
use crate::domain::context::Namespace;
use crate::domain::task::{Context, TaskRecord};
use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};

const CACHED_TASKS: usize = 1024;
/// As stored JSON.
const MAX_CACHED_TASK_BYTES: usize = 16 << 10;

pub struct SqliteTasks {
    db: RelayDb,
    /// With a remote store.
    outbox: Option<TaskOutbox>,
    /// Tasks that were read after their end. No write changes those.
    ended: Mutex<LruCache<TaskId, TaskRecord>>,
}

impl SqliteTasks {
    pub fn new(db: RelayDb, outbox: Option<TaskOutbox>) -> Self {
        Self { db, outbox, ended: Mutex::new(LruCache::new(CACHED_TASKS)) }
    }

    fn ended(&self) -> MutexGuard<'_, LruCache<TaskId, TaskRecord>> {
        self.ended.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl TaskStore for SqliteTasks {
    async fn write(&self, batch: &[Write]) -> Result<Vec<Written>, StoreError> {
        // One statement is its own transaction, which saves two trips to the connection's thread.
        if let ([write @ Write { message: None, .. }], None) = (batch, &self.outbox) {
            return Ok(vec![apply(&mut *self.db.writer.acquire().await?, write).await?]);
        }
        let mut transaction = self.db.writer.begin_with("BEGIN IMMEDIATE").await?;
        let mut results = Vec::with_capacity(batch.len());
        let mut noted = None;
        for write in batch {
            if let Some(outbox) = &self.outbox
                && TaskOutbox::note(&mut transaction, write).await?
            {
                noted = Some(outbox);
            }
            results.push(apply(&mut transaction, write).await?);
        }
        transaction.commit().await?;
        noted.inspect(|outbox| outbox.announce());
        Ok(results)
    }

    async fn get(&self, task_id: &TaskId) -> Result<Option<TaskRecord>, StoreError> {
        if let Some(record) = self.ended().get(task_id) {
            return Ok(Some(record.clone()));
        }
        let Some((record, bytes)) = read_task(&self.db, task_id).await? else { return Ok(None) };
        // A node may give up a task whose end the remote store lacks.
        let is_final = record.task.status.state.is_terminal() && self.outbox.is_none();
        if is_final && bytes <= MAX_CACHED_TASK_BYTES {
            self.ended().insert(task_id.clone(), record.clone());
        }
        Ok(Some(record))
    }

    async fn list(&self, query: &Query) -> Result<Listing, StoreError> {
        let mut page = filtered("SELECT record FROM tasks", query);
        if let Some(after) = &query.after {
            page.push(" AND (status_at, id) < (").push_bind(after.timestamp.0);
            page.push(", ").push_bind(after.task_id.clone()).push(")");
        }
        page.push(" ORDER BY status_at DESC, id DESC LIMIT ").push_bind(query.limit as i64);
        let records = parse(page.build_query_scalar().fetch_all(&self.db.readers).await?)?;
        let mut total = match (&query.context_id, query.changed_since) {
            (None, None) => filtered("SELECT coalesce(sum(total), 0) FROM task_counts", query),
            _ => filtered("SELECT count(*) FROM tasks", query),
        };
        Ok(Listing {
            records,
            total: total.build_query_scalar().fetch_one(&self.db.readers).await?,
        })
    }

    async fn sessions_with_unfinished_tasks(
        &self,
    ) -> Result<Vec<(AgentId, SessionId)>, StoreError> {
        let query =
            sqlx::query_as("SELECT DISTINCT agent, session_id FROM tasks WHERE unfinished = 1");
        Ok(query.fetch_all(&self.db.readers).await?)
    }

    async fn unfinished(&self, session_id: &SessionId) -> Result<Vec<TaskRecord>, StoreError> {
        let query =
            sqlx::query_scalar("SELECT record FROM tasks WHERE unfinished = 1 AND session_id = ?");
        parse(query.bind(session_id).fetch_all(&self.db.readers).await?)
    }

    async fn count_unfinished(
        &self,
        owner: &CallerId,
        except: &[TaskId],
    ) -> Result<usize, StoreError> {
        let query = sqlx::query_scalar(
            "SELECT count(*) FROM tasks INDEXED BY tasks_unfinished_by_owner
             WHERE unfinished = 1 AND owner = ? AND id NOT IN (SELECT value FROM json_each(?))",
        );
        let count: u32 = query
            .bind(owner)
            .bind(serde_json::to_string(except)?)
            .fetch_one(&self.db.readers)
            .await?;
        Ok(count as usize)
    }

    async fn context(
        &self,
        namespace: &Namespace,
        context_id: &ContextId,
    ) -> Result<Option<Context>, StoreError> {
        let query = sqlx::query_as(
            "SELECT * FROM contexts WHERE owner = ? AND agent = ? AND context_id = ?",
        );
        let query = query.bind(&namespace.owner).bind(&namespace.agent).bind(context_id);
        Ok(query.fetch_optional(&self.db.readers).await?.map(read_context))
    }

    async fn context_of(&self, session_id: &SessionId) -> Result<Option<Context>, StoreError> {
        let query = sqlx::query_as("SELECT * FROM contexts WHERE session_id = ?");
        Ok(query.bind(session_id).fetch_optional(&self.db.readers).await?.map(read_context))
    }

    async fn sessions_of(
        &self,
        owner: &CallerId,
        agents: Option<&[AgentId]>,
    ) -> Result<Vec<SessionId>, StoreError> {
        let query = sqlx::query_scalar(
            "SELECT session_id FROM contexts
             WHERE owner = ?1 AND (?2 IS NULL OR agent IN (SELECT value FROM json_each(?2)))",
        );
        let agents = agents.map(serde_json::to_string).transpose()?;
        Ok(query.bind(owner).bind(agents).fetch_all(&self.db.readers).await?)
    }

    async fn namespaces(&self) -> Result<Vec<Namespace>, StoreError> {
        let query = sqlx::query_as(
            // It steps through the index from one to the next, where DISTINCT would read every context.
            "WITH RECURSIVE found (session_id) AS (
                 SELECT (SELECT session_id FROM contexts ORDER BY owner, agent LIMIT 1)
                 UNION ALL
                 SELECT coalesce(
                     (SELECT session_id FROM contexts WHERE owner = last.owner AND agent > last.agent
                      ORDER BY agent LIMIT 1),
                     (SELECT session_id FROM contexts WHERE owner > last.owner ORDER BY owner, agent LIMIT 1))
                 FROM found JOIN contexts AS last USING (session_id)
             )
             SELECT owner, agent FROM found CROSS JOIN contexts USING (session_id)",
        );
        let rows = query.fetch_all(&self.db.readers).await?;
        Ok(rows.into_iter().map(|(owner, agent)| Namespace { owner, agent }).collect())
    }

    async fn add_context(&self, context: &Context) -> Result<bool, StoreError> {
        add_context(&self.db.writer, context).await
    }

    async fn message(
        &self,
        namespace: &Namespace,
        message_id: &str,
    ) -> Result<Option<SeenMessage>, StoreError> {
        let query = sqlx::query_as(
            "SELECT task_id, digest FROM messages WHERE owner = ? AND agent = ? AND message_id = ?",
        );
        let query = query.bind(&namespace.owner).bind(&namespace.agent).bind(message_id);
        let row = query.fetch_optional(&self.db.readers).await?;
        Ok(row.map(|(task_id, digest)| SeenMessage { task_id, digest }))
    }
}

/// A task's record, with the size of its JSON.
pub(super) async fn read_task(
    db: &RelayDb,
    task_id: &TaskId,
) -> Result<Option<(TaskRecord, usize)>, StoreError> {
    let query = sqlx::query_scalar("SELECT record FROM tasks WHERE id = ?").bind(task_id);
    let json: Option<String> = query.fetch_optional(&db.readers).await?;
    json.map(|json| Ok((serde_json::from_str(&json)?, json.len()))).transpose()
}

/// From a whole row of `contexts`.
pub(super) fn read_context(
    (session_id, owner, id, workspace, agent): (SessionId, CallerId, ContextId, String, AgentId),
) -> Context {
    Context { owner, id, session_id, workspace: workspace.into(), agent }
}

async fn apply(db: &mut SqliteConnection, write: &Write) -> Result<Written, StoreError> {
    let TaskRecord { context, task, revision, run, .. } = &*write.record;
    if let Some(key) = &write.message {
        let claim = sqlx::query("INSERT OR IGNORE INTO messages VALUES (?, ?, ?, ?, ?)");
        let claim =
            claim.bind(&context.owner).bind(&key.message_id).bind(&key.digest).bind(&task.id);
        if claim.bind(&context.agent).execute(&mut *db).await?.rows_affected() == 0 {
            return Ok(Written::RepeatedMessage);
        }
    }
    if write.message.is_some() {
        add_context(&mut *db, context).await?;
    }
    // 3, 4, 5 and 7 are the terminal states.
    let upsert = sqlx::query(
        "INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
         ON CONFLICT (id) DO UPDATE SET state = excluded.state, status_at = excluded.status_at,
             unfinished = excluded.unfinished, revision = excluded.revision, record = excluded.record
         WHERE revision < excluded.revision AND state NOT IN (3, 4, 5, 7)",
    )
    .bind(&task.id)
    .bind(&context.owner)
    .bind(&context.id)
    .bind(&context.session_id)
    .bind(task.status.state as i32)
    .bind(task.status.timestamp.0)
    .bind(run.is_some())
    .bind(revision)
    .bind(serde_json::to_string(&write.record)?)
    .bind(&context.agent)
    .execute(&mut *db)
    .await?;
    let Some(key) = write.message.as_ref().filter(|_| upsert.rows_affected() == 0) else {
        return Ok(Written::Done);
    };
    let release =
        sqlx::query("DELETE FROM messages WHERE owner = ? AND agent = ? AND message_id = ?");
    release.bind(&context.owner).bind(&context.agent).bind(&key.message_id).execute(db).await?;
    Ok(Written::Overtaken)
}

async fn add_context(
    db: impl sqlx::SqliteExecutor<'_>,
    context: &Context,
) -> Result<bool, StoreError> {
    let insert = sqlx::query("INSERT OR IGNORE INTO contexts VALUES (?, ?, ?, ?, ?)");
    let insert = insert.bind(&context.session_id).bind(&context.owner).bind(&context.id);
    let insert = insert.bind(context.workspace.to_string_lossy()).bind(&context.agent);
    Ok(insert.execute(db).await?.rows_affected() > 0)
}

fn filtered(select: &'static str, query: &Query) -> QueryBuilder<Sqlite> {
    let mut sql = QueryBuilder::new(select);
    if query.context_id.is_some() {
        // Without statistics the planner may take the index on the state, which is far less selective.
        sql.push(" INDEXED BY tasks_by_context");
    }
    sql.push(" WHERE owner = ").push_bind(query.namespace.owner.clone());
    sql.push(" AND agent = ").push_bind(query.namespace.agent.clone());
    if let Some(context_id) = &query.context_id {
        sql.push(" AND context_id = ").push_bind(context_id.clone());
    }
    if let Some(state) = query.state {
        sql.push(" AND state = ").push_bind(state as i32);
    }
    if let Some(since) = query.changed_since {
        sql.push(" AND status_at >= ").push_bind(since.0);
    }
    sql
}

fn parse(rows: Vec<String>) -> Result<Vec<TaskRecord>, StoreError> {
    rows.iter().map(|json| Ok(serde_json::from_str(json)?)).collect()
}
