//! Tasks in `relay.db`.

mod writes;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use hashlink::LruCache;
use sqlx::{QueryBuilder, Sqlite};

use super::remote::TaskOutbox;
use super::{
    Listing, PAGE_BYTES, Query, REMOVAL_BATCH, RelayDb, SeenMessage, StoreError, TaskStore, Write,
    Written,
};
use crate::a2a::Cursor;
use crate::domain::context::Namespace;
use crate::domain::task::{Context, TaskRecord};
use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};
use crate::offload::if_large;
use crate::time::Timestamp;

const CACHED_TASKS: usize = 1024;
/// As stored JSON.
const MAX_CACHED_TASK_BYTES: usize = 16 << 10;
/// A page's rows, without the records that are large. Those are read one by one, while the page has room.
const PAGE_ROWS: &str =
    "SELECT id, CASE WHEN octet_length(record) <= 65536 THEN record END FROM tasks";

pub struct SqliteTasks {
    db: RelayDb,
    /// With a remote store.
    outbox: Option<TaskOutbox>,
    /// Tasks that were read after their end. No write changes those.
    ended: Mutex<Ended>,
}

struct Ended {
    tasks: LruCache<TaskId, TaskRecord>,
    /// A read that a removal has overtaken is not kept.
    removals: u64,
}

impl SqliteTasks {
    pub fn new(db: RelayDb, outbox: Option<TaskOutbox>) -> Self {
        Self {
            db,
            outbox,
            ended: Mutex::new(Ended { tasks: LruCache::new(CACHED_TASKS), removals: 0 }),
        }
    }

    fn ended(&self) -> MutexGuard<'_, Ended> {
        self.ended.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `sql` begins with [`PAGE_ROWS`]. Also says whether the page was cut.
    async fn page(
        &self,
        mut sql: QueryBuilder<Sqlite>,
    ) -> Result<(Vec<TaskRecord>, bool), StoreError> {
        let rows: Vec<(TaskId, Option<String>)> =
            sql.build_query_as().fetch_all(&self.db.readers).await?;
        let (mut records, mut bytes) = (Vec::new(), 0);
        for (task_id, json) in rows {
            if bytes > PAGE_BYTES {
                return Ok((records, true));
            }
            let found = match json {
                Some(json) => Some(decode(json).await?),
                None => read_task(&self.db, &task_id).await?,
            };
            bytes += found.as_ref().map_or(0, |(_, size)| *size);
            records.extend(found.map(|(record, _)| record));
        }
        Ok((records, false))
    }
}

#[async_trait]
impl TaskStore for SqliteTasks {
    async fn write(&self, batch: &[Write]) -> Result<Vec<Written>, StoreError> {
        let written = writes::commit(&self.db, batch, self.outbox.is_some()).await?;
        self.outbox.iter().for_each(TaskOutbox::announce);
        Ok(written)
    }

    async fn get(&self, task_id: &TaskId) -> Result<Option<TaskRecord>, StoreError> {
        let removals = {
            let mut ended = self.ended();
            if let Some(record) = ended.tasks.get(task_id) {
                return Ok(Some(record.clone()));
            }
            ended.removals
        };
        let Some((record, bytes)) = read_task(&self.db, task_id).await? else { return Ok(None) };
        // A node may give up a task whose end the remote store lacks.
        let is_final = record.task.status.state.is_terminal() && self.outbox.is_none();
        let mut ended = self.ended();
        if is_final && bytes <= MAX_CACHED_TASK_BYTES && ended.removals == removals {
            ended.tasks.insert(task_id.clone(), record.clone());
        }
        Ok(Some(record))
    }

    async fn list(&self, query: &Query) -> Result<Listing, StoreError> {
        let mut page = filtered(PAGE_ROWS, query);
        if let Some(after) = &query.after {
            page.push(" AND (status_at, id) < (").push_bind(after.timestamp.0);
            page.push(", ").push_bind(after.task_id.clone()).push(")");
        }
        page.push(" ORDER BY status_at DESC, id DESC LIMIT ").push_bind(query.limit as i64);
        let (records, is_cut) = self.page(page).await?;
        let mut total = match (&query.context_id, query.changed_since) {
            (None, None) => filtered("SELECT coalesce(sum(total), 0) FROM task_counts", query),
            _ => filtered("SELECT count(*) FROM tasks", query),
        };
        Ok(Listing {
            records,
            is_cut,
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
        let mut records = Vec::new();
        for json in query.bind(session_id).fetch_all(&self.db.readers).await? {
            records.push(decode(json).await?.0);
        }
        Ok(records)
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
             SELECT owner, agent FROM found CROSS JOIN contexts USING (session_id)
            UNION SELECT owner, agent FROM task_counts WHERE total > 0",
        );
        let rows = query.fetch_all(&self.db.readers).await?;
        Ok(rows.into_iter().map(|(owner, agent)| Namespace { owner, agent }).collect())
    }

    async fn add_context(&self, context: &Context) -> Result<bool, StoreError> {
        let insert = sqlx::query("INSERT OR IGNORE INTO contexts VALUES (?, ?, ?, ?, ?, ?)");
        let insert = insert.bind(&context.session_id).bind(&context.owner).bind(&context.id);
        let insert = insert.bind(context.workspace.to_string_lossy()).bind(&context.agent);
        Ok(insert.bind(Timestamp::now().0).execute(&self.db.writer).await?.rows_affected() > 0)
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

    async fn ended_before(
        &self,
        time: Timestamp,
        after: Option<&Cursor>,
    ) -> Result<Vec<TaskRecord>, StoreError> {
        let mut page = QueryBuilder::new(PAGE_ROWS);
        page.push(" WHERE unfinished = 0 AND status_at < ").push_bind(time.0);
        if let Some(after) = after {
            page.push(" AND (status_at, id) > (").push_bind(after.timestamp.0);
            page.push(", ").push_bind(after.task_id.clone()).push(")");
        }
        page.push(" ORDER BY status_at, id LIMIT ").push_bind(REMOVAL_BATCH as i64);
        Ok(self.page(page).await?.0)
    }

    async fn remove(&self, records: &[TaskRecord]) -> Result<(), StoreError> {
        let tasks = Vec::from_iter(records.iter().map(|it| (&it.task.id, it.revision)));
        let mut messages = Vec::new();
        for TaskRecord { context, task, .. } in records {
            let ids = task.history.iter().map(|message| &message.message_id);
            messages.extend(ids.map(|id| (&context.owner, &context.agent, id, &task.id)));
        }
        let mut db = self.db.writer.begin().await?;
        for (statement, rows) in [
            (
                "DELETE FROM tasks WHERE (id, revision) IN (SELECT value ->> 0, value ->> 1 FROM json_each(?))",
                serde_json::to_string(&tasks)?,
            ),
            (
                "DELETE FROM task_outbox WHERE task_id IN (SELECT value ->> 0 FROM json_each(?))
                    AND NOT EXISTS (SELECT 1 FROM tasks WHERE id = task_id)",
                serde_json::to_string(&tasks)?,
            ),
            (
                "DELETE FROM messages WHERE (owner, agent, message_id, task_id) IN
                    (SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3 FROM json_each(?))
                    AND NOT EXISTS (SELECT 1 FROM tasks WHERE id = task_id)",
                serde_json::to_string(&messages)?,
            ),
        ] {
            sqlx::query(statement).bind(rows).execute(&mut *db).await?;
        }
        db.commit().await?;
        let mut ended = self.ended();
        ended.removals += 1;
        records.iter().for_each(|record| drop(ended.tasks.remove(&record.task.id)));
        Ok(())
    }

    async fn contexts_before(
        &self,
        time: Timestamp,
        after: &SessionId,
    ) -> Result<Vec<Context>, StoreError> {
        let query = sqlx::query_as(
            "SELECT * FROM contexts WHERE session_id > ? AND created_at < ? ORDER BY session_id LIMIT ?",
        );
        let query = query.bind(after).bind(time.0).bind(REMOVAL_BATCH as i64);
        Ok(query.fetch_all(&self.db.readers).await?.into_iter().map(read_context).collect())
    }

    async fn shared_workspaces(&self) -> Result<Vec<std::path::PathBuf>, StoreError> {
        let query = sqlx::query_scalar(
            "SELECT DISTINCT workspace FROM contexts
            WHERE created_at IS NOT NULL AND substr(workspace, -1 - length(session_id)) != '/' || session_id",
        );
        Ok(query
            .fetch_all(&self.db.readers)
            .await?
            .into_iter()
            .map(|path: String| path.into())
            .collect())
    }

    async fn detach(&self, sessions: &[SessionId]) -> Result<(), StoreError> {
        let update = sqlx::query(
            "UPDATE contexts SET context_id = char(1) || session_id
            WHERE session_id IN (SELECT value FROM json_each(?))",
        );
        update.bind(serde_json::to_string(sessions)?).execute(&self.db.writer).await?;
        Ok(())
    }

    async fn remove_contexts(
        &self,
        sessions: &[SessionId],
        keeps_owners: bool,
    ) -> Result<(), StoreError> {
        let change = sqlx::query(match keeps_owners {
            true => {
                "UPDATE contexts SET created_at = NULL WHERE session_id IN (SELECT value FROM json_each(?))"
            }
            false => "DELETE FROM contexts WHERE session_id IN (SELECT value FROM json_each(?))",
        });
        change.bind(serde_json::to_string(sessions)?).execute(&self.db.writer).await?;
        Ok(())
    }
}

/// A task's record, with the size of its JSON.
pub(super) async fn read_task(
    db: &RelayDb,
    task_id: &TaskId,
) -> Result<Option<(TaskRecord, usize)>, StoreError> {
    let query = sqlx::query_scalar("SELECT record FROM tasks WHERE id = ?").bind(task_id);
    let json: Option<String> = query.fetch_optional(&db.readers).await?;
    let Some(json) = json else { return Ok(None) };
    decode(json).await.map(Some)
}

async fn decode(json: String) -> Result<(TaskRecord, usize), StoreError> {
    if_large(json.len(), move || Ok((serde_json::from_str(&json)?, json.len()))).await
}

pub(super) async fn encode(record: &Arc<TaskRecord>) -> Result<String, StoreError> {
    let record = record.clone();
    Ok(if_large(record.size(), move || serde_json::to_string(&record)).await?)
}

/// From the first columns of `contexts`.
pub(super) fn read_context(
    (session_id, owner, id, workspace, agent): (SessionId, CallerId, ContextId, String, AgentId),
) -> Context {
    Context { owner, id, session_id, workspace: workspace.into(), agent }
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
