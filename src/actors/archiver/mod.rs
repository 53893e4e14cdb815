//! Keeps a copy of each context's workspace and history in GCS. A task's end packs them into a spool on disk, so
//! that no task waits for GCS, and the actor uploads from there.

mod actor;
mod history;
mod removal;
mod restore;
mod spool;
#[cfg(test)]
mod tests;
mod upload;

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::path::Path;
use std::sync::Arc;

use actix::prelude::*;
use backon::Retryable;
use tokio::task::spawn_blocking;
use tracing::{error, warn};

use super::group::ActorGroup;
use super::journal::Journal;
use super::mailbox::ask;
use crate::archive::{self, ArchiveError, Excludes, Limits};
use crate::config::Gcs;
use crate::domain::journal::SetAside;
use crate::domain::task;
use crate::dsh::{Client, DshError};
use crate::ids::TaskId;
use crate::locks::KeyedLocks;
use crate::metrics::Metrics;
use crate::offload::blocking;
use crate::retry;
use crate::stores::gcs::{ArchiveId, Archives, Bucket, ContextKey};
use crate::stores::remote::Scope;
use crate::stores::workspace::Workspace;
use crate::stores::{KeptArchives, StoreError};
use actor::{ArchiverActor, Command};
pub use restore::RestoreError;
use spool::Spool;
pub use upload::Fence;
use upload::Uploader;

/// The handle on the archiver.
#[derive(Clone)]
pub struct Archiver {
    actor: Addr<ArchiverActor>,
    archives: Arc<Archives>,
    spool: Arc<Spool>,
    kept: KeptArchives,
    /// A context is packed, restored or forgotten by one call at a time.
    locks: KeyedLocks<ContextKey>,
    excludes: Arc<Excludes>,
    limits: Limits,
    /// `tasks.gcs.archive_history`
    keeps_history: bool,
    journal: Journal,
    metrics: Arc<Metrics>,
}

impl Archiver {
    /// Goes on with what an earlier run left in the spool.
    pub fn start(
        group: &ActorGroup,
        settings: &Gcs,
        data_dir: &Path,
        (journal, kept): (Journal, KeptArchives),
        fence: Fence,
        metrics: Arc<Metrics>,
    ) -> Result<Self, StoreError> {
        let (archives, folder) =
            (Arc::new(Archives::new(Bucket::new(settings)?)), data_dir.join("archives"));
        let excludes = Excludes::new(&settings.archive_exclude)
            .map_err(|error| StoreError(format!("tasks.gcs.archive_exclude: {error}")))?;
        let (spool, left) = Spool::open(&folder)
            .map_err(|error| StoreError(format!("{}: {error}", folder.display())))?;
        let uploader = Uploader::new(archives.clone(), fence, metrics.clone());
        Ok(Self {
            actor: group
                .start("archiver", |ctx| ArchiverActor::new(uploader, left, metrics.clone(), ctx)),
            archives,
            spool: Arc::new(spool),
            kept,
            locks: KeyedLocks::new(),
            excludes: Arc::new(excludes),
            limits: Limits::new(settings.archive_max_bytes),
            keeps_history: settings.archive_history,
            journal,
            metrics,
        })
    }

    /// Returns once the archive is safe on disk. A problem is set aside, since it is not the task's.
    /// `dsh` is the launched one that has the session.
    pub async fn pack(
        &self,
        (context, workspace): (&task::Context, Workspace),
        tenant: &str,
        task_id: &TaskId,
        dsh: Option<Result<Client, DshError>>,
    ) {
        let mut history = None;
        if let Some(dsh) = dsh.filter(|_| self.keeps_history) {
            match history::export(self, dsh, &context.session_id).await {
                Ok(file) => history = Some(file),
                Err(error) => {
                    self.set_aside(context, "the history", task_id, Err(error)).await;
                    // Only the newest archive is ever read, so it takes over the one before's.
                    history = history::fetch(self, &ContextKey::of(context)).await.ok().flatten();
                }
            }
        }
        let (archiver, key) = (self.clone(), ContextKey::of(context));
        let id =
            ArchiveId { scope: Scope::of(tenant, &context.namespace()), task_id: task_id.clone() };
        let lock = self.locks.acquire(&key).await;
        let packed = spawn_blocking(move || {
            let _lock = lock;
            archiver.pack_into_spool(key, id, &workspace, history)
        });
        let packed = packed.await.unwrap_or_else(|error| Err(io::Error::from(error).into()));
        if let Some(problem) = packed.transpose() {
            self.set_aside(context, "the workspace", task_id, problem).await;
        }
    }

    /// `problem` is what was left out of the item, or why all of it was.
    async fn set_aside(
        &self,
        context: &task::Context,
        item: &str,
        task_id: &TaskId,
        problem: Result<String, impl std::fmt::Display>,
    ) {
        let problem = match problem {
            Ok(omission) => format!("was archived after task {task_id} without {omission}"),
            Err(error) => format!("was not archived after task {task_id}: {error}"),
        };
        self.metrics.archive_errors.inc();
        // The item is the same each time, so a workspace that stays too large is listed once.
        let item = SetAside {
            source: "archive".to_owned(),
            session_id: context.session_id.clone(),
            item: item.to_owned(),
            problem,
            content: String::new(),
        };
        if let Err(error) = self.journal.set_aside(&item).await {
            error!("{error}");
        }
    }

    /// Brings back a missing workspace, and returns the id of the task after which it was packed.
    pub async fn restore(
        &self,
        context: &task::Context,
        workspace: &Workspace,
    ) -> Result<Option<TaskId>, RestoreError> {
        let restored = restore::restore(self, ContextKey::of(context), workspace).await;
        restored.inspect_err(|_| _ = self.metrics.archive_errors.inc())
    }

    /// Unpacks the context's newest archive into `folder`, only to read it. False if there is none.
    pub async fn unpack_into(
        &self,
        context: ContextKey,
        folder: &Path,
    ) -> Result<bool, RestoreError> {
        let _lock = self.locks.acquire(&context).await;
        let Some((task_id, mut file)) = restore::newest(self, &context).await? else {
            return Ok(false);
        };
        let (folder, limits) = (folder.to_owned(), self.limits);
        let unpacking = blocking(move || {
            std::fs::create_dir(&folder).and_then(|()| file.rewind())?;
            archive::unpack(file, &folder, limits)
        });
        unpacking.await.map(|()| true).map_err(|problem| RestoreError::Unpack { task_id, problem })
    }

    /// The history in the context's newest archive, if it has one. It waits for a bucket that is out of
    /// reach, since a conversation that began again would replace that history.
    pub async fn history(&self, context: &task::Context) -> Option<tokio::fs::File> {
        let key = self.keeps_history.then(|| ContextKey::of(context))?;
        let report = |error: &RestoreError| {
            self.metrics.archive_errors.inc();
            warn!(session = context.session_id.as_str(), "cannot get an archived history: {error}");
        };
        let fetch = async || history::fetch(self, &key).await.inspect_err(report);
        Some(fetch.retry(retry::POLICY).when(RestoreError::is_outage).await.ok()??.into())
    }

    /// Drops what the context has in the spool, because it is removed or another node has it now.
    pub async fn forget(&self, context: &task::Context) {
        let key = ContextKey::of(context);
        let _lock = self.locks.acquire(&key).await;
        let _ = ask(&self.actor, |done| Command::Forget(key, done)).await;
    }

    /// Blocks. Returns what had to be left out, in words.
    fn pack_into_spool(
        &self,
        context: ContextKey,
        id: ArchiveId,
        workspace: &Workspace,
        history: Option<File>,
    ) -> Result<Option<String>, ArchiveError> {
        if workspace
            .location()
            .symlink_metadata()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            return Ok(None);
        }
        let mut draft = self.spool.draft()?;
        let unreadable =
            archive::pack(workspace, history, &self.excludes, self.limits, &mut draft)?;
        let spooled = self.spool.add(draft, context, id)?;
        self.metrics.archives_waiting.inc();
        self.actor.do_send(Command::Add(spooled));
        let count = unreadable.count;
        Ok(unreadable.first.map(|first| format!("what cannot be read: {first:?} ({count} in all)")))
    }
}
