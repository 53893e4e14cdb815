//! What the actors' tests share, so that each can start one actor without the rest.

mod dsh;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::actors::audit::Audit;
use crate::actors::directory::Directory;
use crate::actors::group::ActorGroup;
use crate::actors::journal::Journal;
use crate::actors::ledger::{EventCounter, Ledger};
use crate::actors::pool::{DshSource, Pool};
use crate::actors::tasks::{SavedTasks, Tasks};
use crate::actors::worker::{ActiveSessions, WorkerFactory};
use crate::config::{Config, Frozen};
use crate::domain::task::tests::{context, incoming, new_task};
use crate::domain::task::{Context, Conversation, TaskRecord};
use crate::dsh::frames::Summary;
use crate::metrics::Metrics;
use crate::stores::files::FileStore;
use crate::stores::remote::TaskOutbox;
use crate::stores::{
    AuditStore, JournalStore, RelayDb, SessionStore, SqliteTasks, TaskStore, UsageStore, Write,
};
use crate::time::Timestamp;
pub use dsh::MockDsh;

/// A `relay.db` in a folder of its own, behind its actors.
pub struct Stores {
    pub group: ActorGroup,
    pub metrics: Arc<Metrics>,
    pub db: RelayDb,
    pub outbox: TaskOutbox,
    pub files: FileStore,
    pub tasks: Tasks,
    pub saved: Option<SavedTasks>,
    pub journal: Journal,
    pub directory: Directory,
    pub audit: Audit,
    pub ledger: Ledger,
    pub folder: tempfile::TempDir,
}

impl Stores {
    pub async fn open() -> Self {
        Self::with_tasks(None).await
    }

    pub async fn with_tasks(store: Option<Arc<dyn TaskStore>>) -> Self {
        let (group, metrics, folder) =
            (ActorGroup::default(), Arc::<Metrics>::default(), tempfile::tempdir().unwrap());
        let db = RelayDb::open(&folder.path().join("relay.db")).await.unwrap();
        let outbox = TaskOutbox::new(db.clone());
        let store =
            store.unwrap_or_else(|| Arc::new(SqliteTasks::new(db.clone(), Some(outbox.clone()))));
        let (tasks, saved) = Tasks::start(&group, store, metrics.clone());
        let (journal, settings) =
            (JournalStore::open(db.clone()).await.unwrap(), watch::channel(Arc::default()).1);
        let journal =
            Journal::start(&group, journal, settings.clone(), metrics.clone()).await.unwrap();
        let directory = Directory::start(&group, SessionStore(db.clone()), tasks.clone());
        let audit = Audit::start(&group, AuditStore(db.clone()), metrics.clone());
        let ledger = Ledger::start(
            &group,
            (UsageStore(db.clone()), None),
            settings,
            audit.clone(),
            metrics.clone(),
        )
        .await
        .unwrap();
        Self {
            group,
            metrics,
            files: FileStore::open(folder.path(), db.clone()).0,
            db,
            outbox,
            tasks,
            saved: Some(saved),
            journal,
            directory,
            audit,
            ledger,
            folder,
        }
    }

    pub async fn pool(&self, source: impl FnOnce(&Frozen) -> DshSource) -> Pool {
        let factory = WorkerFactory {
            group: self.group.clone(),
            journal: self.journal.clone(),
            tasks: self.tasks.clone(),
            directory: self.directory.clone(),
            cluster: None,
            active: ActiveSessions::channel().0,
            follows_all: false,
            metrics: self.metrics.clone(),
            last_id: Arc::default(),
            db: self.db.clone(),
            settings: watch::channel(Arc::default()).1,
            ledger: self.ledger.clone(),
            events: EventCounter::start(
                &self.group,
                self.ledger.clone(),
                self.journal.clone(),
                self.directory.clone(),
                Vec::new(),
            ),
            audit: self.audit.clone(),
        };
        let config = Config { data_dir: self.folder.path().to_owned(), ..Config::default() };
        let config = config.split().0;
        Pool::start(factory, &config, vec![source(&config)]).await.unwrap()
    }

    /// Gives the owner a session whose id is `OWNER.ID`.
    pub async fn own_session(&self, owner: &str, id: &str) -> Context {
        let context = context(owner, id);
        assert!(self.tasks.add_context(&context).await.unwrap());
        context
    }

    pub async fn save(&self, record: &TaskRecord) {
        self.tasks.write(Write { record: Arc::new(record.clone()), message: None }).await.unwrap();
    }
}

/// A task that has just been accepted.
pub fn submitted(task_id: &str) -> TaskRecord {
    let mut task = new_task(context("", task_id));
    task.task_id = task_id.into();
    let mut conversation = Conversation::new(Arc::default(), Vec::new(), Timestamp::now());
    Arc::unwrap_or_clone(conversation.start_task(task, incoming(task_id)).unwrap().record)
}

pub fn subagent(id: &str, parent: &str) -> Summary {
    let (parent_session_id, origin) = (Some(parent.into()), Some("subagent".into()));
    Summary { session_id: id.into(), parent_session_id, origin, ..Summary::default() }
}

const PATIENCE: Duration = Duration::from_secs(30);

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Fails the test where the future would hang it.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("gave up waiting")
}

#[derive(actix::Message)]
#[rtype("()")]
pub struct Panic;

/// Gives a handle the method `panic`, which makes the actor in that field panic.
macro_rules! can_panic {
    ($handle:ty, $field:ident: $actor:ty) => {
        impl $handle {
            pub fn panic(&self) {
                self.$field.do_send($crate::testing::Panic);
            }
        }

        impl actix::Handler<$crate::testing::Panic> for $actor {
            type Result = ();

            fn handle(&mut self, _: $crate::testing::Panic, _: &mut Self::Context) {
                panic!("a test asked for it");
            }
        }
    };
}
pub(crate) use can_panic;
