//! The archives that wait for GCS: for each context its newest, and one whose upload has begun.
//!
//! A file's name says all that its upload needs, so one rename adds it and a restart loses nothing:
//! `<context key>.<number>.<scope>.<task id>.tar.gz`.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use prometheus_client::metrics::gauge::Gauge;
use tempfile::NamedTempFile;
use tracing::warn;

use crate::stores::gcs::{ArchiveId, ContextKey};
use crate::stores::remote::Scope;

const DRAFT_PREFIX: &str = "draft-";
const SUFFIX: &str = ".tar.gz";

#[derive(Clone, Debug, PartialEq)]
pub struct Spooled {
    pub id: ArchiveId,
    pub path: PathBuf,
}

pub struct Spool {
    folder: PathBuf,
    /// A context is here exactly as long as its uploader runs.
    queues: Mutex<HashMap<ContextKey, Queue>>,
    next_number: AtomicU64,
    waiting: Gauge,
}

#[derive(Default)]
struct Queue {
    begun: Option<Spooled>,
    next: Option<Spooled>,
}

/// Archives that have left the spool. Deleting a large file takes too long to do under its lock.
#[must_use]
pub struct Dropped(Vec<Spooled>, Gauge);

impl Spool {
    pub fn open(folder: &Path, waiting: Gauge) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(DRAFT_PREFIX) {
                fs::remove_file(entry.path())?;
            } else if let Some((context, number, id)) = parse(&name) {
                found.push((number, context, Spooled { id, path: entry.path() }));
            }
        }
        found.sort_by_key(|(number, ..)| *number);
        let next_number = found.last().map_or(0, |(number, ..)| number.saturating_add(1)).into();
        let spool =
            Self { folder: folder.to_owned(), queues: Mutex::default(), next_number, waiting };
        for (_, context, spooled) in found {
            spool.enqueue(context, spooled);
        }
        Ok(spool)
    }

    pub fn contexts(&self) -> Vec<ContextKey> {
        self.queues().keys().cloned().collect()
    }

    /// A file that is deleted unless it is added.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(&self.folder)
    }

    /// Blocks until it is durable. True if the context needs an uploader.
    pub fn add(
        &self,
        draft: NamedTempFile,
        context: &ContextKey,
        id: ArchiveId,
    ) -> io::Result<bool> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let path =
            self.folder.join(format!("{context}.{number}.{}.{}{SUFFIX}", id.scope, id.task_id));
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
        if let Err(error) = File::open(&self.folder).and_then(|folder| folder.sync_all()) {
            warn!(%error, "cannot sync the folder of archives");
        }
        Ok(self.enqueue(context.clone(), Spooled { id, path }))
    }

    fn enqueue(&self, context: ContextKey, spooled: Spooled) -> bool {
        self.waiting.inc();
        let mut queues = self.queues();
        let is_new = !queues.contains_key(&context);
        let replaced = queues.entry(context).or_default().next.replace(spooled);
        drop(queues);
        self.dropped([replaced]).delete();
        is_new
    }

    pub fn newest(&self, context: &ContextKey) -> Option<Spooled> {
        self.queues().get(context).and_then(|queue| queue.next.clone().or(queue.begun.clone()))
    }

    /// The archive to work on, which no newer one replaces from now on. `None` ends the uploader.
    pub fn begin(&self, context: &ContextKey) -> Option<Spooled> {
        let mut queues = self.queues();
        let queue = queues.get_mut(context)?;
        queue.begun = queue.begun.take().or_else(|| queue.next.take());
        let begun = queue.begun.clone();
        if begun.is_none() {
            queues.remove(context);
        }
        begun
    }

    /// False once the context has been cleared.
    pub fn is_under_way(&self, context: &ContextKey) -> bool {
        self.queues().get(context).is_some_and(|queue| queue.begun.is_some())
    }

    /// GCS has nothing of the archive that was begun, so a newer one may replace it after all.
    pub fn put_back(&self, context: &ContextKey) -> Dropped {
        self.take_from(context, |queue| {
            if queue.next.is_none() {
                queue.next = queue.begun.take();
            }
            [queue.begun.take(), None]
        })
    }

    pub fn finish(&self, context: &ContextKey) -> Dropped {
        self.take_from(context, |queue| [queue.begun.take(), None])
    }

    pub fn clear(&self, context: &ContextKey) -> Dropped {
        self.take_from(context, |queue| [queue.begun.take(), queue.next.take()])
    }

    fn take_from(
        &self,
        context: &ContextKey,
        take: impl FnOnce(&mut Queue) -> [Option<Spooled>; 2],
    ) -> Dropped {
        self.dropped(self.queues().get_mut(context).map(take).unwrap_or_default())
    }

    fn dropped(&self, archives: impl IntoIterator<Item = Option<Spooled>>) -> Dropped {
        Dropped(archives.into_iter().flatten().collect(), self.waiting.clone())
    }

    fn queues(&self) -> MutexGuard<'_, HashMap<ContextKey, Queue>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Dropped {
    fn delete(self) {
        let Self(archives, waiting) = self;
        for Spooled { path, .. } in archives {
            if let Err(error) = fs::remove_file(&path) {
                warn!(%error, file = %path.display(), "cannot delete a spooled archive");
            }
            waiting.dec();
        }
    }

    pub async fn delete_off_thread(self) {
        _ = tokio::task::spawn_blocking(|| self.delete()).await;
    }
}

fn parse(name: &str) -> Option<(ContextKey, u64, ArchiveId)> {
    let mut parts = name.strip_suffix(SUFFIX)?.splitn(4, '.');
    let (context, number) = (ContextKey::parse(parts.next()?)?, parts.next()?.parse().ok()?);
    let (scope, task_id) = (Scope::parse(parts.next()?)?, parts.next()?.into());
    Some((context, number, ArchiveId { scope, task_id }))
}
