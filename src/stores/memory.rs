//! Tasks in memory, for trials. It keeps nothing after the process ends.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::{Listing, Query, REMOVAL_BATCH, SeenMessage, StoreError, TaskStore, Write, Written};
use crate::a2a::Cursor;
use crate::domain::context::Namespace;
use crate::domain::task::{Context, TaskRecord};
use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};
use crate::time::Timestamp;

#[derive(Default)]
pub struct MemoryTasks(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    tasks: HashMap<TaskId, Arc<TaskRecord>>,
    unfinished: HashMap<SessionId, BTreeSet<TaskId>>,
    contexts: HashMap<(Namespace, ContextId), Context>,
    sessions: HashMap<SessionId, Context>,
    /// Of the contexts that have yet to be removed.
    created_at: BTreeMap<SessionId, Timestamp>,
    messages: HashMap<(Namespace, String), SeenMessage>,
}

impl Tables {
    fn add_context(&mut self, context: &Context) -> bool {
        let id = (context.namespace(), context.id.clone());
        let is_new =
            !self.contexts.contains_key(&id) && !self.sessions.contains_key(&context.session_id);
        if is_new {
            self.contexts.insert(id, context.clone());
            self.sessions.insert(context.session_id.clone(), context.clone());
            self.created_at.insert(context.session_id.clone(), Timestamp::now());
        }
        is_new
    }

    fn apply(&mut self, Write { record, message }: &Write) -> Written {
        let TaskRecord { context, task, .. } = &**record;
        let stands = |old: &Arc<TaskRecord>| {
            old.revision >= record.revision || old.task.status.state.is_terminal()
        };
        let is_late = self.tasks.get(&task.id).is_some_and(stands);
        if let Some(key) = message {
            let id = (context.namespace(), key.message_id.clone());
            if self.messages.contains_key(&id) {
                return Written::RepeatedMessage;
            }
            if is_late {
                return Written::Overtaken;
            }
            self.messages
                .insert(id, SeenMessage { task_id: task.id.clone(), digest: key.digest.clone() });
        }
        if !is_late {
            if message.is_some() {
                self.add_context(context);
            }
            self.tasks.insert(task.id.clone(), record.clone());
            let unfinished = self.unfinished.entry(context.session_id.clone()).or_default();
            match record.run {
                Some(_) => unfinished.insert(task.id.clone()),
                None => unfinished.remove(&task.id),
            };
        }
        Written::Done
    }
}

#[async_trait]
impl TaskStore for MemoryTasks {
    async fn write(&self, batch: &[Write]) -> Result<Vec<Written>, StoreError> {
        let mut tables = self.0.lock().await;
        Ok(batch.iter().map(|write| tables.apply(write)).collect())
    }

    async fn get(&self, task_id: &TaskId) -> Result<Option<TaskRecord>, StoreError> {
        Ok(self.0.lock().await.tasks.get(task_id).map(|record| TaskRecord::clone(record)))
    }

    async fn list(&self, query: &Query) -> Result<Listing, StoreError> {
        let tables = self.0.lock().await;
        let matches = |record: &&Arc<TaskRecord>| {
            let status = &record.task.status;
            record.context.namespace() == query.namespace
                && query.context_id.as_ref().is_none_or(|id| *id == record.context.id)
                && query.state.is_none_or(|state| state == status.state)
                && query.changed_since.is_none_or(|since| since <= status.timestamp)
        };
        let mut found: Vec<_> = tables
            .tasks
            .values()
            .filter(matches)
            .map(|record| (Cursor::at(&record.task), record))
            .collect();
        found.sort_unstable_by(|a, b| b.0.cmp(&a.0));
        let page =
            found.iter().filter(|(at, _)| query.after.as_ref().is_none_or(|after| at < after));
        let records = page.take(query.limit).map(|(_, record)| TaskRecord::clone(record)).collect();
        Ok(Listing { records, total: found.len() as u64, is_cut: false })
    }

    async fn sessions_with_unfinished_tasks(
        &self,
    ) -> Result<Vec<(AgentId, SessionId)>, StoreError> {
        let tables = self.0.lock().await;
        let firsts = tables.unfinished.values().filter_map(|ids| tables.tasks.get(ids.first()?));
        Ok(firsts
            .map(|record| (record.context.agent.clone(), record.context.session_id.clone()))
            .collect())
    }

    async fn unfinished(&self, session_id: &SessionId) -> Result<Vec<TaskRecord>, StoreError> {
        let tables = self.0.lock().await;
        let ids = tables.unfinished.get(session_id).into_iter().flatten();
        Ok(ids
            .filter_map(|id| tables.tasks.get(id))
            .map(|record| TaskRecord::clone(record))
            .collect())
    }

    async fn count_unfinished(
        &self,
        owner: &CallerId,
        except: &[TaskId],
    ) -> Result<usize, StoreError> {
        let tables = self.0.lock().await;
        let records = tables.unfinished.values().flatten().filter_map(|id| tables.tasks.get(id));
        Ok(records
            .filter(|record| record.context.owner == *owner && !except.contains(&record.task.id))
            .count())
    }

    async fn context(
        &self,
        namespace: &Namespace,
        context_id: &ContextId,
    ) -> Result<Option<Context>, StoreError> {
        Ok(self.0.lock().await.contexts.get(&(namespace.clone(), context_id.clone())).cloned())
    }

    async fn context_of(&self, session_id: &SessionId) -> Result<Option<Context>, StoreError> {
        Ok(self.0.lock().await.sessions.get(session_id).cloned())
    }

    async fn sessions_of(
        &self,
        owner: &CallerId,
        agents: Option<&[AgentId]>,
    ) -> Result<Vec<SessionId>, StoreError> {
        let tables = self.0.lock().await;
        let owned = tables.sessions.iter().filter(|(_, known)| {
            known.owner == *owner && agents.is_none_or(|agents| agents.contains(&known.agent))
        });
        Ok(owned.map(|(session_id, _)| session_id.clone()).collect())
    }

    async fn namespaces(&self) -> Result<Vec<Namespace>, StoreError> {
        let tables = self.0.lock().await;
        let contexts = tables.sessions.values().chain(tables.tasks.values().map(|it| &it.context));
        Ok(BTreeSet::from_iter(contexts.map(Context::namespace)).into_iter().collect())
    }

    async fn add_context(&self, context: &Context) -> Result<bool, StoreError> {
        Ok(self.0.lock().await.add_context(context))
    }

    async fn message(
        &self,
        namespace: &Namespace,
        message_id: &str,
    ) -> Result<Option<SeenMessage>, StoreError> {
        Ok(self.0.lock().await.messages.get(&(namespace.clone(), message_id.to_owned())).cloned())
    }

    async fn ended_before(
        &self,
        time: Timestamp,
        after: Option<&Cursor>,
    ) -> Result<Vec<TaskRecord>, StoreError> {
        let tables = self.0.lock().await;
        let ended = tables.tasks.values().filter(|record| record.run.is_none());
        let ended = BTreeMap::from_iter(ended.map(|record| (Cursor::at(&record.task), record)));
        let due = ended.into_iter().filter(|(at, _)| at.timestamp < time && Some(at) > after);
        Ok(due.take(REMOVAL_BATCH).map(|(_, record)| TaskRecord::clone(record)).collect())
    }

    async fn remove(&self, records: &[TaskRecord]) -> Result<(), StoreError> {
        let Tables { tasks, messages, .. } = &mut *self.0.lock().await;
        for TaskRecord { task, revision, .. } in records {
            if tasks.get(&task.id).is_some_and(|stored| stored.revision == *revision) {
                tasks.remove(&task.id);
            }
        }
        messages.retain(|_, seen| tasks.contains_key(&seen.task_id));
        Ok(())
    }

    async fn contexts_before(
        &self,
        time: Timestamp,
        after: &SessionId,
    ) -> Result<Vec<Context>, StoreError> {
        let tables = self.0.lock().await;
        let due = tables.created_at.iter().filter(|(id, made)| *id > after && **made < time);
        Ok(due.filter_map(|(id, _)| tables.sessions.get(id)).take(REMOVAL_BATCH).cloned().collect())
    }

    async fn shared_workspaces(&self) -> Result<Vec<std::path::PathBuf>, StoreError> {
        let tables = self.0.lock().await;
        let shared =
            tables.contexts.values().filter(|it| !it.workspace.ends_with(it.session_id.as_str()));
        Ok(BTreeSet::from_iter(shared.map(|it| it.workspace.clone())).into_iter().collect())
    }

    async fn detach(&self, ids: &[SessionId]) -> Result<(), StoreError> {
        let Tables { contexts, sessions, .. } = &mut *self.0.lock().await;
        for id in ids {
            if let Some(context) = sessions.get_mut(id) {
                contexts.remove(&(context.namespace(), context.id.clone()));
                context.id = format!("{}{id}", Context::DETACHED).into();
            }
        }
        Ok(())
    }

    async fn remove_contexts(
        &self,
        ids: &[SessionId],
        keeps_owners: bool,
    ) -> Result<(), StoreError> {
        let mut tables = self.0.lock().await;
        for id in ids {
            tables.created_at.remove(id);
            tables.unfinished.remove(id);
            if !keeps_owners {
                tables.sessions.remove(id);
            }
        }
        Ok(())
    }
}
