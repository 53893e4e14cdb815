//! Opens the task stores, the archives and the cluster that the settings ask for.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::startup::StartError;
use crate::actors::archiver::{Archiver, Fence};
use crate::actors::cluster::Cluster;
use crate::actors::publisher::Publisher;
use crate::actors::pusher::Pushes;
use crate::actors::task_store::Tasks;
use crate::config::{Frozen, StoreKind};
use crate::metrics::Metrics;
use crate::net::Notifier;
use crate::stores::gcs::{Bucket, GcsTasks};
use crate::stores::push::PushStore;
use crate::stores::redis::RedisTasks;
use crate::stores::remote::{RemoteTasks, TaskOutbox};
use crate::stores::{JournalStore, MemoryTasks, NodeStore, RelayDb, SqliteTasks, TaskStore};

pub struct Storage {
    pub tasks: Tasks,
    pub pushes: Pushes,
    pub publisher: Option<Publisher>,
    pub archiver: Option<Archiver>,
    pub cluster: Option<Cluster>,
}

/// Waits for no service, since one that is down is no reason not to start.
pub async fn open(
    config: &Arc<Frozen>,
    db: &RelayDb,
    journal: &JournalStore,
    metrics: &Arc<Metrics>,
) -> Result<Storage, StartError> {
    let settings = &config.tasks;
    let cluster = match config.cluster.is_on() {
        true => Some(Cluster::new(&config.cluster, &journal.id, &NodeStore(db.clone())).await?),
        false => None,
    };
    let remote: Option<Arc<dyn RemoteTasks>> = match settings.store {
        StoreKind::Redis => Some(Arc::new(RedisTasks::new(&settings.redis)?)),
        StoreKind::Gcs => Some(Arc::new(GcsTasks::new(Bucket::new(&settings.gcs)?))),
        StoreKind::Sqlite | StoreKind::Memory => None,
    };
    let outbox = remote.is_some().then(|| TaskOutbox::new(db.clone()));
    let publisher = remote.zip(outbox.clone()).map(|(remote, outbox)| {
        let relay_id = journal.id.clone();
        Publisher::start(remote, outbox, relay_id, config.clone(), metrics.clone(), cluster.clone())
    });
    let store: Arc<dyn TaskStore> = match settings.store {
        StoreKind::Memory => Arc::new(MemoryTasks::default()),
        _ => Arc::new(SqliteTasks::new(db.clone(), outbox)),
    };
    let archiver = settings.gcs.archive_workspace.then(|| {
        let (bucket, fence) = (Bucket::new(&settings.gcs)?, fence(cluster.clone()));
        Archiver::start(bucket, config.clone(), journal.clone(), metrics.clone(), fence)
    });
    let (on_save, saved) = mpsc::unbounded_channel();
    let tasks = Tasks::start(store, metrics.clone(), on_save);
    let notifier = Notifier::new(config.server.allow_private_urls)?;
    let pushes =
        Pushes::start(PushStore(db.clone()), notifier, (tasks.clone(), saved), metrics.clone())
            .await?;
    Ok(Storage { tasks, pushes, publisher, archiver: archiver.transpose()?, cluster })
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
