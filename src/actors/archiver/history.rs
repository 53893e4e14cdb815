//! Gets a conversation's history from dsh for an archive, and out of an archive for dsh.

use std::fs::File;
use std::io::{self, Seek};
use std::pin::pin;

use futures_util::TryStreamExt;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use super::Archiver;
use super::restore::{RestoreError, newest};
use crate::archive::{HISTORY_BYTES, read_history};
use crate::dsh::{Client, DshError};
use crate::ids::SessionId;
use crate::stores::gcs::ContextKey;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Dsh(#[from] DshError),
    #[error(transparent)]
    Disk(#[from] io::Error),
    #[error("with its uploads it has more than {} MiB", HISTORY_BYTES >> 20)]
    TooLarge,
}

/// The file has no name, so it goes when it is dropped.
pub async fn export(
    archiver: &Archiver,
    client: Result<Client, DshError>,
    session_id: &SessionId,
) -> Result<File, ExportError> {
    let (client, mut size) = (client?, 0);
    let mut file = tokio::fs::File::from_std(archiver.spool.draft()?.into_file());
    let mut chunks = pin!(client.export_history(session_id).await?);
    while let Some(chunk) = chunks.try_next().await? {
        size += chunk.len() as u64;
        if size > HISTORY_BYTES {
            return Err(ExportError::TooLarge);
        }
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    Ok(file.into_std().await)
}

pub async fn fetch(
    archiver: &Archiver,
    context: &ContextKey,
) -> Result<Option<File>, RestoreError> {
    let Some((task_id, mut archive)) = newest(archiver, context).await? else { return Ok(None) };
    let mut history = archiver.spool.draft()?.into_file();
    let read = spawn_blocking(move || {
        archive.rewind()?;
        let is_there = read_history(archive, &mut history)?;
        history.rewind().map(|()| is_there.then_some(history))
    });
    let read = read.await.map_err(io::Error::from)?;
    read.map_err(|error| RestoreError::Unpack { task_id, problem: error.into() })
}
