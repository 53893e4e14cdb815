//! Opens the stores that the settings ask for, each behind its actor.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::startup::StartError;
use crate::actors::archiver::{Archiver, Fence};
use crate::actors::audit::Audit;
use crate::actors::cluster::Cluster;
use crate::actors::directory::Directory;
use crate::actors::group::ActorGroup;
use crate::actors::journal::Journal;
use crate::actors::ledger::{EventCounter, Ledger};
use crate::actors::publisher::Publisher;
use crate::actors::tasks::{SavedTasks, Tasks};
use crate::config::{Frozen, LiveSettings, StoreKind};
use crate::metrics::Metrics;
use crate::stores::files::FileStore;
use crate::stores::gcs::{Bucket, GcsTasks};
use crate::stores::redis::{Redis, RedisTasks, SharedChats, SharedSpending};
use crate::stores::remote::{RemoteTasks, TaskOutbox};
use crate::stores::{
    AuditStore, ChatStore, JournalStore, KeptArchives, MemoryTasks, NodeStore, RelayDb,
    SessionStore, SqliteTasks, TaskStore, UsageStore,
};

const LAST_WRITE: Duration = Duration::from_secs(2);

pub struct Storage {
    pub db: RelayDb,
    pub files: FileStore,
    pub journal: Journal,
    /// For the sinks, which keep their cursors in it.
    pub journal_store: JournalStore,
    pub tasks: Tasks,
    pub directory: Directory,
    pub cluster: Option<Cluster>,
    pub audit: Audit,
    pub ledger: Ledger,
    pub events: EventCounter,
    pub chats: ChatStore,
    outbox: TaskOutbox,
}

/// The actors that copy from this machine to Redis or GCS.
pub struct Uploads {
    pub publisher: Option<Publisher>,
    pub archiver: Option<Archiver>,
}

impl Storage {
    pub async fn open(
        group: &ActorGroup,
        config: &Frozen,
        settings: &LiveSettings,
        metrics: &Arc<Metrics>,
    ) -> Result<(Self, SavedTasks), StartError> {
        let db = RelayDb::open(&config.data_dir.join("relay.db")).await?;
        let (files, released) = FileStore::open(&config.data_dir, db.clone());
        group.run("remover of unused files", released.keep_removing());
        // Their records stay readable, so this is no reason not to start.
        if let Err(error) = files.migrate_unfinished().await {
            warn!("cannot move files out of unfinished tasks: {}", error.0);
        }
        let journal_store = JournalStore::open(db.clone()).await?;
        let journal =
            Journal::start(group, journal_store.clone(), settings.clone(), metrics.clone()).await?;
        let outbox = TaskOutbox::new(db.clone());
        let store: Arc<dyn TaskStore> = match config.tasks.store {
            StoreKind::Memory => Arc::new(MemoryTasks::default()),
            kind => {
                Arc::new(SqliteTasks::new(db.clone(), kind.is_remote().then(|| outbox.clone())))
            }
        };
        let (tasks, saved) = Tasks::start(group, store, metrics.clone());
        let directory = Directory::start(group, SessionStore(db.clone()), tasks.clone());
        let cluster = match config.cluster.is_on() {
            true => Some(Cluster::start(
                group,
                &config.cluster,
                &journal_store.id,
                NodeStore(db.clone()).nodes().await?,
            )?),
            false => None,
        };
        let audit = Audit::start(group, AuditStore(db.clone()), metrics.clone());
        let shared = cluster.as_ref().map(|cluster| {
            let (key_prefix, node) = (config.cluster.key_prefix.clone(), cluster.id().to_owned());
            Redis::new(config.cluster.redis_url.expose()).map(|redis| SharedSpending {
                redis,
                key_prefix,
                node,
            })
        });
        let shared = shared.transpose()?;
        let chats = match shared.clone() {
            Some(SharedSpending { redis, key_prefix, .. }) => {
                ChatStore::Shared(SharedChats { redis, key_prefix })
            }
            None => ChatStore::Local(db.clone()),
        };
        let stores = (UsageStore(db.clone()), shared);
        let ledger =
            Ledger::start(group, stores, settings.clone(), audit.clone(), metrics.clone()).await?;
        let proxied =
            config.all_agents().filter(|agent| agent.is_sandboxed()).map(|agent| agent.id.clone());
        let events = EventCounter::start(
            group,
            ledger.clone(),
            journal.clone(),
            directory.clone(),
            proxied.collect(),
        );
        Ok((
            Self {
                db,
                files,
                journal,
                journal_store,
                tasks,
                directory,
                cluster,
                audit,
                ledger,
                events,
                chats,
                outbox,
            },
            saved,
        ))
    }

    pub fn start_uploads(
        &self,
        group: &ActorGroup,
        config: &Frozen,
        metrics: &Arc<Metrics>,
    ) -> Result<Uploads, StartError> {
        let settings = &config.tasks;
        let remote: Option<Arc<dyn RemoteTasks>> = match settings.store {
            StoreKind::Redis => Some(Arc::new(RedisTasks::new(&settings.redis)?)),
            StoreKind::Gcs => Some(Arc::new(GcsTasks::new(Bucket::new(&settings.gcs)?))),
            StoreKind::Sqlite | StoreKind::Memory => None,
        };
        let publisher = remote.map(|remote| {
            let (relay_id, cluster) = (self.journal_store.id.clone(), self.cluster.clone());
            Publisher::start(
                group,
                (remote, self.outbox.clone(), self.files.clone()),
                relay_id,
                settings,
                cluster,
                metrics.clone(),
            )
        });
        let archiver = settings.gcs.archive_workspace.then(|| {
            let (stores, fence) = (
                (self.journal.clone(), KeptArchives(self.db.clone())),
                fence(self.cluster.clone()),
            );
            Archiver::start(group, &settings.gcs, &config.data_dir, stores, fence, metrics.clone())
        });
        Ok(Uploads { publisher, archiver: archiver.transpose()? })
    }

    /// Call while the actors still run.
    pub async fn flush(&self) {
        let _ = self.journal.flush().await;
        tokio::join!(self.audit.flush(), self.ledger.flush(LAST_WRITE));
    }

    /// Call once the actors have stopped.
    pub async fn close(&self) {
        self.db.close().await;
    }
}

/// A node whose contexts were released must not overwrite their archives.
fn fence(cluster: Option<Cluster>) -> Fence {
    Arc::new(move || {
        let cluster = cluster.clone();
        Box::pin(async move {
            match cluster {
                Some(cluster) => cluster.confirm().await.is_ok(),
                None => true,
            }
        })
    })
}
