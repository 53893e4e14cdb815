//! Faults that cannot be caused from outside. The link is down throughout, so tasks stay queued.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::oneshot;

use super::*;
use crate::a2a::{A2aError, TaskState};
use crate::actors::pool::DshSource;
use crate::config::Config;
use crate::domain::context::Namespace;
use crate::domain::task::tests::{context, incoming, new_task};
use crate::ids::{AgentId, CallerId, ContextId, TaskId};
use crate::stores::{Listing, MemoryTasks, Query, SeenMessage, TaskStore, Write, Written};
use crate::testing::Stores;

type Waiting = oneshot::Receiver<Arc<TaskRecord>>;

/// Takes the registry's place.
struct NoRegistry;

impl Actor for NoRegistry {
    type Context = Context<Self>;
}

impl Handler<Idle> for NoRegistry {
    type Result = ();

    fn handle(&mut self, _: Idle, _: &mut Context<Self>) {}
}

struct Rig {
    stores: Stores,
    factory: std::rc::Rc<SessionFactory>,
    sessions: std::cell::RefCell<HashMap<SessionId, Recipient<Command>>>,
}

impl Rig {
    async fn new(store: Arc<dyn TaskStore>) -> Self {
        let stores = Stores::with_tasks(Some(store)).await;
        let Stores { journal, tasks, metrics, files, .. } = &stores;
        let files = Arc::new(PresentedFiles::new(files.clone(), &Default::default()));
        let config = Config { data_dir: stores.folder.path().into(), ..Config::default() };
        let factory = SessionFactory {
            repos: Repos::start(&stores.group, Arc::new(config.split().0), files.clone()),
            audit: stores.audit.clone(),
            pool: stores.pool(|_| DshSource::Disabled).await,
            storage: Arc::new(TaskStorage {
                tasks: tasks.clone(),
                publisher: None,
                archiver: None,
            }),
            files,
            journal: journal.clone(),
            metrics: metrics.clone(),
        };
        Self { stores, factory: factory.into(), sessions: Default::default() }
    }

    fn send(&self, id: &SessionId, command: Command) {
        let start = || {
            self.factory
                .start(&Namespace::default(), id.clone(), NoRegistry.start().recipient())
                .unwrap()
        };
        self.sessions.borrow_mut().entry(id.clone()).or_insert_with(start).do_send(command);
    }

    async fn ask(
        &self,
        session_id: &SessionId,
        ask: Ask,
    ) -> Result<(TaskRecord, Waiting), Rejection> {
        let ((opened, answer), (waiter, ended)) = (oneshot::channel(), oneshot::channel());
        let listener =
            Listener { opened, delivery: Some(Delivery::Final(waiter)), until: Until::Terminal };
        self.send(session_id, Command::Ask(Box::new(ask), listener));
        Ok((Arc::unwrap_or_clone(answer.await.unwrap()?), ended))
    }

    async fn start(&self, context_id: &str) -> Result<(TaskRecord, Waiting), Rejection> {
        let context = context("", context_id);
        self.ask(&context.session_id.clone(), Ask::Start(new_task(context), incoming(context_id)))
            .await
    }

    async fn cancel(&self, record: &TaskRecord) -> Result<(TaskRecord, Waiting), Rejection> {
        self.ask(&record.context.session_id, Ask::Cancel(record.clone())).await
    }

    fn panic(&self, record: &TaskRecord) {
        self.send(&record.context.session_id, Command::Panic);
    }
}

#[actix::test]
async fn a_panic_restarts_its_session_with_tasks_and_subscribers_and_touches_no_other() {
    let rig = Rig::new(Arc::new(MemoryTasks::default())).await;
    let tasks = [rig.start("crashing").await.unwrap(), rig.start("bystander").await.unwrap()];
    rig.panic(&tasks[0].0);
    for (record, subscriber) in tasks {
        assert_eq!(rig.cancel(&record).await.unwrap().0.task, record.task);
        assert_eq!(subscriber.await.unwrap().task.status.state, TaskState::Canceled);
    }
    assert_eq!(rig.stores.metrics.session_panics.get(), 1);
}

#[actix::test]
async fn a_task_that_keeps_crashing_its_session_is_failed() {
    let rig = Rig::new(Arc::new(MemoryTasks::default())).await;
    let (record, subscriber) = rig.start("crashing").await.unwrap();
    (0..MAX_PANICS).for_each(|_| rig.panic(&record));
    assert_eq!(subscriber.await.unwrap().task.status.state, TaskState::Failed);
}

/// A store whose disk can be full.
#[derive(Default)]
struct Faulty {
    store: MemoryTasks,
    full: AtomicBool,
}

#[async_trait::async_trait]
impl TaskStore for Faulty {
    async fn write(&self, batch: &[Write]) -> Result<Vec<Written>, StoreError> {
        match self.full.load(Ordering::Relaxed) {
            true => Err(StoreError("the disk is full".into())),
            false => self.store.write(batch).await,
        }
    }

    async fn get(&self, task_id: &TaskId) -> Result<Option<TaskRecord>, StoreError> {
        self.store.get(task_id).await
    }

    async fn ended_before(
        &self,
        _: Timestamp,
        _: Option<&crate::a2a::Cursor>,
    ) -> Result<Vec<TaskRecord>, StoreError> {
        unreachable!("a session removes nothing")
    }

    async fn remove(&self, _: &[TaskRecord]) -> Result<(), StoreError> {
        unreachable!("a session removes nothing")
    }

    async fn contexts_before(
        &self,
        _: Timestamp,
        _: &SessionId,
    ) -> Result<Vec<crate::domain::task::Context>, StoreError> {
        unreachable!("a session removes nothing")
    }

    async fn shared_workspaces(&self) -> Result<Vec<std::path::PathBuf>, StoreError> {
        unreachable!("a session removes nothing")
    }

    async fn detach(&self, _: &[SessionId]) -> Result<(), StoreError> {
        unreachable!("a session removes nothing")
    }

    async fn remove_contexts(&self, _: &[SessionId], _: bool) -> Result<(), StoreError> {
        unreachable!("a session removes nothing")
    }

    async fn list(&self, query: &Query) -> Result<Listing, StoreError> {
        self.store.list(query).await
    }

    async fn sessions_with_unfinished_tasks(
        &self,
    ) -> Result<Vec<(AgentId, SessionId)>, StoreError> {
        self.store.sessions_with_unfinished_tasks().await
    }

    async fn unfinished(&self, session_id: &SessionId) -> Result<Vec<TaskRecord>, StoreError> {
        self.store.unfinished(session_id).await
    }

    async fn context(
        &self,
        namespace: &Namespace,
        id: &ContextId,
    ) -> Result<Option<crate::domain::task::Context>, StoreError> {
        self.store.context(namespace, id).await
    }

    async fn context_of(
        &self,
        session_id: &SessionId,
    ) -> Result<Option<crate::domain::task::Context>, StoreError> {
        self.store.context_of(session_id).await
    }

    async fn count_unfinished(
        &self,
        owner: &CallerId,
        except: &[TaskId],
    ) -> Result<usize, StoreError> {
        self.store.count_unfinished(owner, except).await
    }

    async fn sessions_of(
        &self,
        owner: &CallerId,
        agents: Option<&[AgentId]>,
    ) -> Result<Vec<SessionId>, StoreError> {
        self.store.sessions_of(owner, agents).await
    }

    async fn namespaces(&self) -> Result<Vec<Namespace>, StoreError> {
        self.store.namespaces().await
    }

    async fn add_context(
        &self,
        context: &crate::domain::task::Context,
    ) -> Result<bool, StoreError> {
        self.store.add_context(context).await
    }

    async fn message(
        &self,
        namespace: &Namespace,
        message_id: &str,
    ) -> Result<Option<SeenMessage>, StoreError> {
        self.store.message(namespace, message_id).await
    }
}

#[actix::test]
async fn a_failing_store_refuses_new_tasks_and_gets_state_changes_later() {
    let store = Arc::new(Faulty::default());
    let rig = Rig::new(store.clone()).await;
    let (record, subscriber) = rig.start("accepted").await.unwrap();
    store.full.store(true, Ordering::Relaxed);
    let refused = rig.start("refused").await.unwrap_err();
    assert!(
        matches!(refused, Rejection::Error(A2aError::Unavailable(why)) if why.contains("disk is full"))
    );

    rig.cancel(&record).await.unwrap();
    let canceled = Some(Arc::unwrap_or_clone(subscriber.await.unwrap()));
    assert_eq!(rig.stores.tasks.get(&record.task.id).await.unwrap(), canceled);
    assert!(rig.stores.tasks.lag() > 0);

    store.full.store(false, Ordering::Relaxed);
    while rig.stores.tasks.lag() > 0 {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert_eq!(store.get(&record.task.id).await.unwrap(), canceled);
    assert_eq!(store.list(&Query::default()).await.unwrap().total, 1);
}
