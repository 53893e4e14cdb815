//! The task store's writer. Writes that arrive while one commit is under way share the next.
//!
//! Each session has at most one write waiting, which bounds the queue. A state change that fails is
//! kept, at most one for each task, and written again until it holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::error;

use super::group::ActorGroup;
use super::mailbox::{Stopped, ask};
use crate::a2a::Cursor;
use crate::domain::context::Namespace;
use crate::domain::task::{self, TaskRecord};
use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};
use crate::metrics::Metrics;
use crate::stores::{Listing, Query, SeenMessage, StoreError, TaskStore, Write, Written};
use crate::time::Timestamp;

const RETRY_EVERY: Duration = Duration::from_secs(1);
const MAX_BATCH: usize = 256;

type Outcome = Result<Written, StoreError>;

/// The handle on the task store.
#[derive(Clone)]
pub struct Tasks {
    writer: Addr<TaskWriter>,
    lag: Arc<AtomicUsize>,
    store: Arc<dyn TaskStore>,
    written: watch::Receiver<()>,
}

/// Each task, once it is written. Its reader must never wait.
pub type SavedTasks = mpsc::UnboundedReceiver<Arc<TaskRecord>>;

impl Tasks {
    pub fn start(
        group: &ActorGroup,
        store: Arc<dyn TaskStore>,
        metrics: Arc<Metrics>,
    ) -> (Self, SavedTasks) {
        let ((saved, saved_tasks), (changed, written)) =
            (mpsc::unbounded_channel(), watch::channel(()));
        let lag = Arc::new(AtomicUsize::new(0));
        let writer = TaskWriter {
            store: store.clone(),
            metrics,
            saved,
            changed,
            waiting: Vec::new(),
            committing: false,
            unsaved: HashMap::new(),
            lag: lag.clone(),
        };
        (Self { writer: group.start("task writer", |_| writer), lag, store, written }, saved_tasks)
    }

    pub async fn write(&self, write: Write) -> Outcome {
        ask(&self.writer, |done| Commit { write, done: Some(done) }).await?
    }

    /// Signals after each commit.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.written.clone()
    }

    pub async fn get(&self, task_id: &TaskId) -> Result<Option<TaskRecord>, StoreError> {
        let id = task_id.clone();
        match self.unsaved(move |record| record.task.id == id).await? {
            Some(record) => Ok(Some(Arc::unwrap_or_clone(record))),
            None => self.store.get(task_id).await,
        }
    }

    /// Fails while the store is behind on this session, or a finished task would be run again.
    pub async fn unfinished(&self, session_id: &SessionId) -> Result<Vec<TaskRecord>, StoreError> {
        let id = session_id.clone();
        match self.unsaved(move |record| record.context.session_id == id).await? {
            Some(_) => Err(StoreError("it is not taking writes".to_owned())),
            None => self.store.unfinished(session_id).await,
        }
    }

    /// How many tasks have a change that could not be written.
    pub fn lag(&self) -> usize {
        self.lag.load(Ordering::Acquire)
    }

    async fn unsaved(
        &self,
        wanted: impl Fn(&TaskRecord) -> bool + Send + 'static,
    ) -> Result<Option<Arc<TaskRecord>>, StoreError> {
        if self.lag() == 0 {
            return Ok(None);
        }
        self.writer.send(FindUnsaved(Box::new(wanted))).await.map_err(|_| Stopped.into())
    }
}

/// These can do without the changes that wait to be written again. [`TaskStore`] describes them.
impl Tasks {
    pub async fn list(&self, query: &Query) -> Result<Listing, StoreError> {
        self.store.list(query).await
    }

    pub async fn sessions_with_unfinished_tasks(
        &self,
    ) -> Result<Vec<(AgentId, SessionId)>, StoreError> {
        self.store.sessions_with_unfinished_tasks().await
    }

    pub async fn unfinished_as_stored(
        &self,
        session_id: &SessionId,
    ) -> Result<Vec<TaskRecord>, StoreError> {
        self.store.unfinished(session_id).await
    }

    pub async fn count_unfinished(
        &self,
        owner: &CallerId,
        except: &[TaskId],
    ) -> Result<usize, StoreError> {
        self.store.count_unfinished(owner, except).await
    }

    pub async fn context(
        &self,
        namespace: &Namespace,
        id: &ContextId,
    ) -> Result<Option<task::Context>, StoreError> {
        self.store.context(namespace, id).await
    }

    pub async fn add_context(&self, context: &task::Context) -> Result<bool, StoreError> {
        self.store.add_context(context).await
    }

    pub async fn session_owner(
        &self,
        session_id: &SessionId,
    ) -> Result<Option<CallerId>, StoreError> {
        Ok(self.context_of(session_id).await?.map(|context| context.owner))
    }

    pub async fn context_of(
        &self,
        session_id: &SessionId,
    ) -> Result<Option<task::Context>, StoreError> {
        self.store.context_of(session_id).await
    }

    pub async fn sessions_of(
        &self,
        owner: &CallerId,
        agents: Option<&[AgentId]>,
    ) -> Result<Vec<SessionId>, StoreError> {
        self.store.sessions_of(owner, agents).await
    }

    pub async fn namespaces(&self) -> Result<Vec<Namespace>, StoreError> {
        self.store.namespaces().await
    }

    pub async fn message(
        &self,
        namespace: &Namespace,
        message_id: &str,
    ) -> Result<Option<SeenMessage>, StoreError> {
        self.store.message(namespace, message_id).await
    }
}

/// For retention.
impl Tasks {
    pub async fn ended_before(
        &self,
        time: Timestamp,
        after: Option<&Cursor>,
    ) -> Result<Vec<TaskRecord>, StoreError> {
        self.store.ended_before(time, after).await
    }

    pub async fn remove(&self, records: &[TaskRecord]) -> Result<(), StoreError> {
        self.store.remove(records).await
    }

    pub async fn contexts_before(
        &self,
        time: Timestamp,
        after: &SessionId,
    ) -> Result<Vec<task::Context>, StoreError> {
        self.store.contexts_before(time, after).await
    }

    pub async fn shared_workspaces(&self) -> Result<Vec<std::path::PathBuf>, StoreError> {
        self.store.shared_workspaces().await
    }

    pub async fn detach(&self, sessions: &[SessionId]) -> Result<(), StoreError> {
        self.store.detach(sessions).await
    }

    pub async fn remove_contexts(
        &self,
        sessions: &[SessionId],
        keeps_owners: bool,
    ) -> Result<(), StoreError> {
        self.store.remove_contexts(sessions, keeps_owners).await
    }
}

struct TaskWriter {
    store: Arc<dyn TaskStore>,
    metrics: Arc<Metrics>,
    saved: mpsc::UnboundedSender<Arc<TaskRecord>>,
    changed: watch::Sender<()>,
    waiting: Vec<Commit>,
    committing: bool,
    unsaved: HashMap<TaskId, Arc<TaskRecord>>,
    /// The size of `unsaved`, so that a read need not ask this actor while it is empty.
    lag: Arc<AtomicUsize>,
}

impl Actor for TaskWriter {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(RETRY_EVERY, |writer, ctx| {
            // Not while an earlier round of retries still waits.
            if writer.waiting.iter().all(|commit| commit.done.is_some()) {
                let again =
                    |record: &Arc<TaskRecord>| Write { record: record.clone(), message: None };
                let writes = writer.unsaved.values().map(again);
                writer.waiting.extend(writes.map(|write| Commit { write, done: None }));
                writer.commit(ctx);
            }
        });
    }
}

impl TaskWriter {
    fn commit(&mut self, ctx: &mut Context<Self>) {
        if self.committing || self.waiting.is_empty() {
            return;
        }
        self.committing = true;
        let batch: Vec<_> = self.waiting.drain(..self.waiting.len().min(MAX_BATCH)).collect();
        let writes: Vec<_> = batch.iter().map(|commit| commit.write.clone()).collect();
        let store = self.store.clone();
        let writing = async move { store.write(&writes).await };
        ctx.spawn(writing.into_actor(self).map(|result, writer, ctx| {
            if let Err(error) = &result {
                error!(%error, "cannot write tasks");
                writer.metrics.task_store_errors.inc();
                writer.metrics.last_errors.record("tasks", error);
            }
            for (index, commit) in batch.into_iter().enumerate() {
                writer.settle(commit, result.as_ref().map(|all| all[index]).map_err(Clone::clone));
            }
            writer.changed.send_replace(());
            writer.committing = false;
            writer.commit(ctx);
        }));
    }

    fn settle(&mut self, Commit { write, done }: Commit, outcome: Outcome) {
        let Write { record, message } = write;
        let id = &record.task.id;
        let is_newest = self.unsaved.get(id).is_none_or(|kept| kept.revision <= record.revision);
        match outcome {
            Ok(Written::Done) => {
                self.metrics.task_store_writes.inc();
                if is_newest {
                    self.unsaved.remove(id);
                }
                let _ = self.saved.send(record);
            }
            // A caller's message is refused instead, and the caller keeps it.
            Err(_) if message.is_none() && is_newest => {
                drop(self.unsaved.insert(id.clone(), record))
            }
            _ => {}
        }
        self.lag.store(self.unsaved.len(), Ordering::Release);
        if let Some(done) = done {
            let _ = done.send(outcome);
        }
    }
}

#[derive(Message)]
#[rtype("()")]
struct Commit {
    write: Write,
    done: Option<oneshot::Sender<Outcome>>,
}

impl Handler<Commit> for TaskWriter {
    type Result = ();

    fn handle(&mut self, commit: Commit, ctx: &mut Context<Self>) {
        self.waiting.push(commit);
        self.commit(ctx);
    }
}

#[derive(Message)]
#[rtype("Option<Arc<TaskRecord>>")]
struct FindUnsaved(Box<dyn Fn(&TaskRecord) -> bool + Send>);

impl Handler<FindUnsaved> for TaskWriter {
    type Result = Option<Arc<TaskRecord>>;

    fn handle(&mut self, FindUnsaved(wanted): FindUnsaved, _: &mut Context<Self>) -> Self::Result {
        self.unsaved.values().find(|record| wanted(record)).cloned()
    }
}
