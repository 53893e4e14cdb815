//! Keeps a copy of each context's workspace in GCS. A task's end packs it into a spool on disk, so
//! that no task waits for GCS, and an uploader for each context empties the spool.

mod locks;
mod restore;
mod spool;
#[cfg(test)]
mod tests;
mod uploader;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tracing::error;

use crate::archive::{self, ArchiveError, Excludes, Limits};
use crate::config::Frozen;
use crate::domain::journal::SetAside;
use crate::domain::task::Context;
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::stores::gcs::{ArchiveId, Archives, Bucket, ContextKey};
use crate::stores::remote::Scope;
use crate::stores::{JournalStore, StoreError};
use locks::Locks;
pub use restore::RestoreError;
use spool::Spool;

/// Each holds one chunk in memory.
const PARALLEL_REQUESTS: usize = 8;

/// Whether this node may write now. While it says no, uploads wait.
pub type Fence = Arc<dyn Fn() -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Clone)]
pub struct Archiver(Arc<Shared>);

struct Shared {
    archives: Archives,
    spool: Spool,
    /// A context is packed, restored or forgotten by one call at a time.
    locks: Locks,
    excludes: Excludes,
    limits: Limits,
    fence: Fence,
    /// Taken for one request at a time, so that large uploads take turns with small ones.
    requests: Semaphore,
    journal: JournalStore,
    metrics: Arc<Metrics>,
    /// Where the uploaders run, whichever thread packs.
    runtime: Handle,
}

impl Archiver {
    /// Goes on with what an earlier run left in the spool.
    pub fn start(
        bucket: Bucket,
        config: Arc<Frozen>,
        journal: JournalStore,
        metrics: Arc<Metrics>,
        fence: Fence,
    ) -> Result<Self, StoreError> {
        let (settings, folder) = (&config.tasks.gcs, config.data_dir.join("archives"));
        let excludes = Excludes::new(&settings.archive_exclude)
            .map_err(|error| StoreError(format!("tasks.gcs.archive_exclude: {error}")))?;
        let spool = Spool::open(&folder, metrics.archives_waiting.clone())
            .map_err(|error| StoreError(format!("{}: {error}", folder.display())))?;
        let shared = Arc::new(Shared {
            archives: Archives::new(bucket),
            spool,
            locks: Locks::default(),
            excludes,
            limits: Limits::new(settings.archive_max_bytes),
            fence,
            requests: Semaphore::new(PARALLEL_REQUESTS),
            journal,
            metrics,
            runtime: Handle::current(),
        });
        for context in shared.spool.contexts() {
            uploader::start(&shared, context);
        }
        Ok(Self(shared))
    }

    /// Returns once the archive is safe on disk. A problem is set aside, since it is not the task's.
    pub async fn pack(&self, context: &Context, tenant: &str, task_id: &TaskId) {
        let (shared, key, workspace) = (self.0.clone(), key_of(context), context.workspace.clone());
        let id = ArchiveId { scope: Scope::of(tenant, &context.owner), task_id: task_id.clone() };
        let lock = shared.locks.acquire(&key).await;
        let packed = spawn_blocking(move || {
            let _lock = lock;
            pack_into_spool(&shared, key, id, &workspace)
        });
        let problem = match packed.await.unwrap_or_else(|error| Err(io::Error::from(error).into()))
        {
            Ok(None) => return,
            Ok(Some(omission)) => format!("was archived after task {task_id} without {omission}"),
            Err(error) => format!("was not archived after task {task_id}: {error}"),
        };
        self.0.metrics.archive_errors.inc();
        // The item is the same each time, so a workspace that stays too large is listed once.
        let item = SetAside {
            source: "archive".to_owned(),
            session_id: context.session_id.clone(),
            item: "the workspace".to_owned(),
            problem,
            content: String::new(),
        };
        if let Err(error) = self.0.journal.set_aside(&item).await {
            error!("{error}");
        }
    }

    /// Brings back a missing workspace, and returns the id of the task after which it was packed.
    pub async fn restore(&self, context: &Context) -> Result<Option<TaskId>, RestoreError> {
        let restored = restore::restore(&self.0, key_of(context), &context.workspace).await;
        restored.inspect_err(|_| _ = self.0.metrics.archive_errors.inc())
    }

    /// Drops what the context has in the spool, because another node has the context now.
    pub async fn forget(&self, context: &Context) {
        let key = key_of(context);
        let _lock = self.0.locks.acquire(&key).await;
        self.0.spool.clear(&key).delete_off_thread().await;
    }
}

fn key_of(context: &Context) -> ContextKey {
    ContextKey::of(&context.owner, &context.id)
}

/// Returns what had to be left out, in words.
fn pack_into_spool(
    shared: &Arc<Shared>,
    context: ContextKey,
    id: ArchiveId,
    workspace: &Path,
) -> Result<Option<String>, ArchiveError> {
    if workspace.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(None);
    }
    let mut draft = shared.spool.draft()?;
    let unreadable = archive::pack(workspace, &shared.excludes, shared.limits, &mut draft)?;
    if shared.spool.add(draft, &context, id)? {
        uploader::start(shared, context);
    }
    let count = unreadable.count;
    Ok(unreadable.first.map(|first| format!("what cannot be read: {first:?} ({count} in all)")))
}
