//! Brings a missing workspace back, whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};

use tokio::task::spawn_blocking;

use super::Archiver;
use super::actor::Command;
use crate::actors::mailbox::ask;
use crate::archive::{self, ArchiveError, CHECKOUT_MARKER, Limits, RESTORED_MARKER};
use crate::ids::TaskId;
use crate::stores::gcs::{ContextKey, GcsError};
use crate::stores::workspace::Workspace;

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("{0}")]
    Bucket(#[from] GcsError),
    #[error("the archive of task {task_id} cannot be unpacked: {problem}")]
    Unpack { task_id: TaskId, problem: ArchiveError },
    #[error("the archive of task {0} is no longer in the bucket")]
    Gone(TaskId),
    #[error("the workspace cannot be written: {0}")]
    Disk(#[from] io::Error),
}

impl RestoreError {
    /// A sound archive may be there, and only out of reach. Refused credentials count too.
    pub fn is_outage(&self) -> bool {
        use GcsError::{Local, Unnameable, Unreadable};
        matches!(self, Self::Bucket(error) if !matches!(error, Local(_) | Unnameable | Unreadable { .. }))
    }
}

pub async fn restore(
    archiver: &Archiver,
    context: ContextKey,
    workspace: &Workspace,
) -> Result<Option<TaskId>, RestoreError> {
    if exists(workspace).await? {
        return Ok(None);
    }
    let lock = archiver.locks.acquire(&context).await;
    if exists(workspace).await? {
        return Ok(None);
    }
    let Some((task_id, file)) = newest(archiver, &context).await? else { return Ok(None) };
    let (workspace, limits) = (workspace.clone(), archiver.limits);
    let unpacked = spawn_blocking(move || {
        let _lock = lock;
        unpack_into_place(file, &workspace, limits)
    });
    match unpacked.await.map_err(io::Error::from)? {
        Ok(is_in_place) => Ok(is_in_place.then_some(task_id)),
        Err(problem) => Err(RestoreError::Unpack { task_id, problem }),
    }
}

async fn exists(workspace: &Workspace) -> io::Result<bool> {
    match tokio::fs::symlink_metadata(workspace.location()).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        other => other.map(|_| true),
    }
}

/// The task's id and its archive.
pub async fn newest(
    archiver: &Archiver,
    context: &ContextKey,
) -> Result<Option<(TaskId, File)>, RestoreError> {
    let spooled = ask(&archiver.actor, |reply| Command::Newest(context.clone(), reply)).await;
    if let Some(spooled) = spooled.map_err(io::Error::other)? {
        match tokio::fs::File::open(&spooled.path).await {
            Ok(file) => return Ok(Some((spooled.id.task_id, file.into_std().await))),
            // Its upload has just ended, so the pointer names it.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
    }
    let Some(id) = archiver.archives.newest(context).await? else { return Ok(None) };
    let mut file = tokio::fs::File::from_std(archiver.spool.draft()?.into_file());
    if !archiver.archives.download(&id, archiver.limits.largest_archive(), &mut file).await? {
        return Err(RestoreError::Gone(id.task_id));
    }
    Ok(Some((id.task_id, file.into_std().await)))
}

/// False if someone has made and used the workspace meanwhile.
fn unpack_into_place(
    mut file: File,
    workspace: &Workspace,
    limits: Limits,
) -> Result<bool, ArchiveError> {
    let staging = workspace.staging();
    if staging.exists() {
        fs::remove_dir_all(&staging)?;
    }
    fs::create_dir_all(&staging)?;
    file.rewind()?;
    let placed = archive::unpack(file, &staging, limits).and_then(|()| {
        let unpacked = Workspace::at(&staging).open()?;
        if unpacked.is_file(CHECKOUT_MARKER) {
            unpacked.create(RESTORED_MARKER)?;
        }
        match workspace.replace_with(&staging) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
            renamed => Ok(renamed.map(|()| true)?),
        }
    });
    if !matches!(placed, Ok(true)) {
        _ = fs::remove_dir_all(&staging);
    }
    placed
}
