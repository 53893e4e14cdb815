//! Keeps request bodies in files while they wait for memory.
//!
//! Making and deleting a file can wait for the disk too, so all of it is done on blocking threads.

use std::io::Write;

use bytes::Bytes;
use tempfile::NamedTempFile;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::body::BodyError;
use crate::offload::blocking;
use crate::services::body_memory::Reservation;
use crate::stores::files::FileStore;

/// A thread for each sender would leave the streams' threads little of the CPU.
const WRITES_AT_ONCE: usize = 1;

pub struct Spool {
    /// One permit is one byte.
    space: Semaphore,
    writes: Semaphore,
    files: FileStore,
}

/// One body, which is deleted when this is dropped.
pub struct Spooled<'a> {
    spool: &'a Spool,
    file: Option<NamedTempFile>,
    space: Option<SemaphorePermit<'a>>,
}

impl Spool {
    pub fn new(bytes: usize, files: FileStore) -> Self {
        let space = Semaphore::new(bytes.min(Semaphore::MAX_PERMITS));
        Self { space, writes: Semaphore::new(WRITES_AT_ONCE), files }
    }

    pub fn begin(&self) -> Spooled<'_> {
        Spooled { spool: self, file: None, space: None }
    }
}

impl Spooled<'_> {
    pub async fn write(&mut self, chunk: Bytes) -> Result<(), BodyError> {
        let bytes = chunk.len().try_into().map_err(|_| BodyError::NoRoom)?;
        let more = self.spool.space.try_acquire_many(bytes).map_err(|_| BodyError::NoRoom)?;
        match &mut self.space {
            Some(space) => space.merge(more),
            None => self.space = Some(more),
        }
        let _turn = self.spool.writes.acquire().await;
        let (file, files) = (self.file.take(), self.spool.files.clone());
        let writing = blocking(move || {
            let mut file = file.map_or_else(|| files.draft(), Ok)?;
            file.write_all(&chunk).map(|()| file)
        });
        self.file = Some(writing.await?);
        Ok(())
    }

    /// The reservation lasts as long as the reading does, also if this is dropped.
    pub async fn read(mut self, held: Reservation) -> Result<(Bytes, Reservation), BodyError> {
        let file = self.file.take();
        let read = move || file.map(std::fs::read).transpose().map(|bytes| (bytes, held));
        let (bytes, held) = blocking(read).await?;
        Ok((bytes.unwrap_or_default().into(), held))
    }
}

impl Drop for Spooled<'_> {
    fn drop(&mut self) {
        if let (Some(file), Ok(runtime)) = (self.file.take(), Handle::try_current()) {
            runtime.spawn_blocking(move || drop(file));
        }
    }
}
