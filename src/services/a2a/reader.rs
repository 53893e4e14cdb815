//! Reads tasks and contexts: from `relay.db`, and those that it lacks from Redis or GCS.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use crate::a2a::{A2aError, Cursor, ListRequest, Task, TaskList, TaskState};
use crate::actors::cluster::{Cluster, Subject};
use crate::actors::directory::Directory;
use crate::actors::publisher::Publisher;
use crate::actors::tasks::Tasks;
use crate::config::Role;
use crate::domain::agent::AgentProfile;
use crate::domain::caller::Caller;
use crate::domain::context::Namespace;
use crate::domain::task::{Context, TaskRecord, is_plain_id};
use crate::ids::{CallerId, ContextId, SessionId, TaskId};
use crate::locks::Shared;
use crate::stores::files::FileStore;
use crate::stores::remote::{Mark, RemoteTask, Scope};
use crate::stores::{Listing, PAGE_BYTES, Query, StoreError, Write};
use crate::time::Timestamp;

/// A task of this relay's is in the remote store, and not yet in `relay.db`, for far less than this.
const ADMISSION: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct TaskReader {
    pub agent: Arc<AgentProfile>,
    pub tasks: Tasks,
    pub directory: Directory,
    pub files: FileStore,
    /// With a task store in Redis or GCS.
    pub publisher: Option<Publisher>,
    pub cluster: Option<Cluster>,
}

/// A caller's context. A new one is stored with its first task.
pub(super) struct FoundContext {
    pub context: Context,
    pub is_known: bool,
    /// It is new, and one of its id has been removed.
    pub starts_afresh: bool,
}

#[derive(Default)]
struct Found {
    /// Newest status first.
    tasks: Vec<Task>,
    /// Of all pages.
    total: u64,
    is_cut: bool,
}

impl TaskReader {
    /// Someone else's task, or another agent's, looks exactly like a missing one.
    pub async fn load(&self, caller: &Caller, task_id: &TaskId) -> Result<TaskRecord, A2aError> {
        if task_id.is_empty() {
            return Err(A2aError::params("id", "is required"));
        }
        let owners = self.readable_owners(caller);
        let found = match self.tasks.get(task_id).await? {
            Some(record) => Some(record).filter(|record| {
                owners.contains(&&record.context.owner) && record.context.agent == self.agent.id
            }),
            None => match self.find_remote(caller, task_id).await? {
                Some((owner, remote)) => Some(self.adopt(caller, owner, remote).await?),
                None => None,
            },
        };
        Ok(self.by_reference(found.ok_or_else(|| A2aError::TaskNotFound(task_id.clone()))?).await)
    }

    /// While the disk takes nothing, its files stay inline.
    async fn by_reference(&self, record: TaskRecord) -> TaskRecord {
        if record.files().all(|file| file.as_stored().is_some()) {
            return record;
        }
        self.files.by_reference(record.clone()).await.unwrap_or(record)
    }

    /// The task, to change it. Retention leaves it and its context alone until the locks are dropped.
    pub(super) async fn hold(
        &self,
        caller: &Caller,
        task_id: &TaskId,
    ) -> Result<(TaskRecord, Vec<Shared>), A2aError> {
        let record = self.load_own(caller, task_id).await?;
        if record.run.is_some() || record.task.status.state.is_terminal() {
            return Ok((record, Vec::new()));
        }
        let mut locks = vec![self.directory.hold(&record.context.session_id).await];
        let mut record = self.load_own(caller, task_id).await?;
        let Context { id, session_id, .. } = record.context.clone();
        if self.directory.removed_at(&record.context.namespace(), &id).await?.is_some()
            && self.context(&caller.id, &id, false).await?.context.session_id != session_id
        {
            let (found, lock) = self.hold_context(&caller.id, &id, false).await?;
            record.context = found.context;
            locks.push(lock);
        }
        Ok((record, locks))
    }

    pub(super) async fn load_own(
        &self,
        caller: &Caller,
        task_id: &TaskId,
    ) -> Result<TaskRecord, A2aError> {
        let record = self.load(caller, task_id).await?;
        if record.context.owner != caller.id {
            let problem = "this task was made without a token, so an admin can only read it";
            return Err(A2aError::Unsupported(problem.to_owned()));
        }
        Ok(record)
    }

    /// dsh-a2a's records have no owner.
    fn readable_owners<'a>(&self, caller: &'a Caller) -> Vec<&'a CallerId> {
        let reads_unowned =
            self.publisher.is_some() && caller.role == Role::Admin && !caller.is_anonymous();
        [&caller.id].into_iter().chain(reads_unowned.then_some(&CallerId::Anonymous)).collect()
    }

    /// The task with its owner.
    pub(super) async fn find_remote<'a>(
        &self,
        caller: &'a Caller,
        task_id: &TaskId,
    ) -> Result<Option<(&'a CallerId, RemoteTask)>, StoreError> {
        let Some(publisher) = &self.publisher else { return Ok(None) };
        for owner in self.readable_owners(caller) {
            if let Some(task) = publisher
                .get(&Scope::of(&caller.tenant, &self.agent.namespace(owner)), task_id)
                .await?
            {
                return Ok(Some((owner, task)));
            }
        }
        Ok(None)
    }

    /// Makes a record of a task that only the remote store has. If its relay is gone, it is failed.
    async fn adopt(
        &self,
        caller: &Caller,
        owner: &CallerId,
        RemoteTask { task, mark }: RemoteTask,
    ) -> Result<TaskRecord, StoreError> {
        let is_orphan = match &mark {
            Some(mark) => self.is_orphan(owner, &task, mark).await,
            None => false,
        };
        let moved = self.cluster.is_some() && mark.is_some();
        let record = TaskRecord {
            context: self.context(owner, &task.context_id, moved).await?.context,
            created_at: task.status.timestamp,
            task,
            revision: mark.map_or(1, |mark| mark.revision),
            traceparent: None,
            is_in_langfuse: false,
            tenant: caller.tenant.clone(),
            run: None,
        };
        if !is_orphan {
            return Ok(record);
        }
        let record = Arc::new(self.by_reference(record).await.abandoned(Timestamp::now()));
        self.tasks.write(Write { record: record.clone(), message: None }).await?;
        Ok(Arc::unwrap_or_clone(record))
    }

    async fn is_orphan(&self, owner: &CallerId, task: &Task, mark: &Mark) -> bool {
        let is_own = self.publisher.as_ref().is_some_and(|publisher| publisher.wrote(mark));
        if !mark.unfinished || (is_own && Timestamp::now().since(task.status.timestamp) < ADMISSION)
        {
            return false;
        }
        let Some(cluster) = &self.cluster else { return true };
        let holders = cluster
            .take_all([Subject::context(&self.agent.namespace(owner), &task.context_id)])
            .await;
        holders.is_ok_and(|others| others.is_empty())
    }

    /// Stored files of up to `inline_bytes` count towards the size of the page.
    pub async fn list(
        &self,
        caller: &Caller,
        request: ListRequest,
        inline_bytes: u64,
    ) -> Result<TaskList, A2aError> {
        let page_size = request.page_size()?;
        let query = Query {
            namespace: self.agent.namespace(&caller.id),
            context_id: Some(request.context_id).filter(|id| !id.is_empty()),
            state: Some(request.status).filter(|state| *state != TaskState::Unspecified),
            changed_since: request.status_timestamp_after,
            after: Cursor::from_token(&request.page_token)?,
            // One more shows whether there is a next page.
            limit: page_size + 1,
        };
        let Found { tasks: found, total: total_size, is_cut } = self.search(caller, &query).await?;
        let (mut tasks, mut bytes, mut has_more) = (Vec::new(), 0, is_cut);
        for mut task in found {
            if !request.include_artifacts {
                task.artifacts.clear();
            }
            let task = task.with_history(request.history_length);
            bytes += task.size(inline_bytes);
            if tasks.len() == page_size || (bytes > PAGE_BYTES && !tasks.is_empty()) {
                has_more = true;
                break;
            }
            tasks.push(task);
        }
        let next = tasks.last().filter(|_| has_more).map(|last| Cursor::at(last).token());
        Ok(TaskList { tasks, next_page_token: next.unwrap_or_default(), page_size, total_size })
    }

    pub(super) async fn newest_in(
        &self,
        caller: &Caller,
        context_id: ContextId,
    ) -> Result<Option<Task>, StoreError> {
        let query = Query {
            namespace: self.agent.namespace(&caller.id),
            context_id: Some(context_id),
            limit: 1,
            ..Query::default()
        };
        Ok(self.search(caller, &query).await?.tasks.into_iter().next())
    }

    async fn search(&self, caller: &Caller, query: &Query) -> Result<Found, StoreError> {
        if let Some(publisher) = &self.publisher {
            match self.search_remote(publisher, caller, query).await {
                // A node's own tasks would be a small part, passed off as the whole.
                Err(error) if self.cluster.is_none() => {
                    warn!("listing only this relay's own tasks: {error}");
                }
                found => return found,
            }
        }
        let Listing { records, total, is_cut } = self.tasks.list(query).await?;
        Ok(Found { tasks: records.into_iter().map(|record| record.task).collect(), total, is_cut })
    }

    async fn search_remote(
        &self,
        publisher: &Publisher,
        caller: &Caller,
        query: &Query,
    ) -> Result<Found, StoreError> {
        publisher.refill_if_lost().await?;
        publisher.flush().await?;
        // A lone relay has every task of its own, and lists those. A node goes on without the refused one.
        if let Some(refusal) = publisher.refusal().filter(|_| self.cluster.is_none()) {
            return Err(refusal);
        }
        // What lies behind the end of a page that was cut is not known.
        let (mut tasks, mut total, mut cut_at) = (Vec::new(), 0, None);
        for owner in self.readable_owners(caller) {
            let page = publisher
                .list(&Scope::of(&caller.tenant, &self.agent.namespace(owner)), query)
                .await?;
            total += page.total;
            // Each keeps the status that it was found by, or pages would overlap.
            let (mut bytes, mut last, mut is_cut) = (0, None, page.is_cut);
            for mut remote in page.tasks {
                if bytes > PAGE_BYTES {
                    is_cut = true;
                    break;
                }
                match self.tasks.get(&remote.task.id).await? {
                    Some(TaskRecord { context, task, .. }) if context.owner == *owner => {
                        (remote.task.history, remote.task.artifacts) =
                            (task.history, task.artifacts);
                    }
                    None if remote.mark.as_ref().is_some_and(|mark| mark.unfinished) => {
                        self.adopt(caller, owner, remote.clone()).await?;
                    }
                    _ => {}
                }
                (bytes, last) = (bytes + remote.task.size(0), Some(Cursor::at(&remote.task)));
                tasks.push(remote.task);
            }
            cut_at = cut_at.max(last.filter(|_| is_cut));
        }
        tasks.sort_by_cached_key(|task| std::cmp::Reverse(Cursor::at(task)));
        tasks.retain(|task| Some(Cursor::at(task)) >= cut_at);
        Ok(Found { tasks, total, is_cut: cut_at.is_some() })
    }

    /// Retention leaves the context alone until the lock is dropped.
    pub(super) async fn hold_context(
        &self,
        owner: &CallerId,
        id: &ContextId,
        moved: bool,
    ) -> Result<(FoundContext, Shared), StoreError> {
        loop {
            let found = self.context(owner, id, moved).await?;
            let lock = self.directory.hold(&found.context.session_id).await;
            if !found.is_known
                || self.tasks.context(&found.context.namespace(), id).await?.as_ref()
                    == Some(&found.context)
            {
                return Ok((found, lock));
            }
        }
    }

    async fn context(
        &self,
        owner: &CallerId,
        id: &ContextId,
        moved: bool,
    ) -> Result<FoundContext, StoreError> {
        let (store, namespace) = (&self.tasks, &self.agent.namespace(owner));
        let known = |context| Ok(FoundContext { context, is_known: true, starts_afresh: false });
        if let Some(context) = store.context(namespace, id).await? {
            return known(context);
        }
        let own = SessionId::from(id.as_str());
        let removed_at = self.directory.removed_at(namespace, id).await?;
        let mut session_id = match removed_at {
            // No session's id is used twice, since the mirror still has the first one's rows.
            Some(time) => format!("{}.{}", namespace.session_id(id), time.0).into(),
            None if *namespace == Namespace::default()
                && is_plain_id(id)
                && !self.directory.was_removed(&own).await?
                && store
                    .context_of(&self.directory.root_of(&own).await?)
                    .await?
                    .is_none_or(|known| known.namespace() == *namespace) =>
            {
                own
            }
            None => namespace.session_id(id),
        };
        // A context that has moved starts a session of its own, so that none exists twice. The
        // context is read again since a twin's first task may have stored both meanwhile.
        if let Some(cluster) = &self.cluster
            && (moved || store.session_owner(&session_id).await?.is_some())
        {
            if let Some(context) = store.context(namespace, id).await? {
                return known(context);
            }
            session_id = format!("{session_id}.{}", cluster.tenure()).into();
        }
        // One that went to another node leaves no mark of its own when its session here is removed.
        while let Some(time) = self.directory.session_removed_at(&session_id).await? {
            session_id = format!("{session_id}.{}", time.0).into();
        }
        let context = self.agent.new_context(owner, id, session_id);
        Ok(FoundContext { context, is_known: false, starts_afresh: removed_at.is_some() })
    }
}
