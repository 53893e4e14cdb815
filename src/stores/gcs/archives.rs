//! Workspace archives, and for each context a pointer to its newest.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::bucket::{JSON, NewObject};
use super::tasks::PACE;
use super::{Bucket, ContextKey, GcsError, Upload};
use crate::ids::TaskId;
use crate::stores::remote::Scope;

const LARGEST_POINTER: u64 = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct ArchiveId {
    pub scope: Scope,
    pub task_id: TaskId,
}

/// A stored format. It leaves out the prefix, so that the objects can be moved together.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pointer {
    scope: String,
    task_id: TaskId,
}

pub struct Archives {
    bucket: Bucket,
    /// The objects that were written within the last [`PACE`].
    written_at: Mutex<HashMap<String, Instant>>,
}

impl Archives {
    pub fn new(bucket: Bucket) -> Self {
        Self { bucket, written_at: Mutex::default() }
    }

    /// Sends nothing before the first [`Self::advance`].
    pub fn upload(&self, archive: &ArchiveId, file: &Path) -> Result<Upload, GcsError> {
        Ok(Upload::new(self.bucket.clone(), self.name(archive)?, file))
    }

    /// Makes the upload's next request.
    pub async fn advance(&self, upload: &mut Upload) -> Result<(), GcsError> {
        self.wait_for_turn(&upload.name).await;
        upload.step().await?;
        if upload.is_done() {
            self.note_write(upload.name.clone());
        }
        Ok(())
    }

    /// Waits until [`Self::point`] would not be the pointer's second write within a second.
    pub async fn wait_to_point(&self, context: &ContextKey) {
        self.wait_for_turn(&self.bucket.names.pointer(context)).await;
    }

    pub async fn point(&self, context: &ContextKey, archive: &ArchiveId) -> Result<(), GcsError> {
        let name = self.bucket.names.pointer(context);
        let pointer =
            Pointer { scope: archive.scope.to_string(), task_id: archive.task_id.clone() };
        let json = serde_json::to_vec(&pointer).map_err(std::io::Error::from)?;
        let object = NewObject { name: &name, content_type: JSON, metadata: None };
        self.bucket.put(&object, &json, None).await?;
        self.note_write(name);
        Ok(())
    }

    pub async fn newest(&self, context: &ContextKey) -> Result<Option<ArchiveId>, GcsError> {
        let (name, mut json) = (self.bucket.names.pointer(context), Vec::new());
        if !self.bucket.download(&name, None, LARGEST_POINTER, &mut json).await? {
            return Ok(None);
        }
        let archive = serde_json::from_slice(&json).ok().and_then(|Pointer { scope, task_id }| {
            Some(ArchiveId { scope: Scope::parse(&scope)?, task_id })
        });
        archive.map(Some).ok_or_else(|| GcsError::unreadable(&name, "it names no archive"))
    }

    pub async fn delete(&self, archive: &ArchiveId) -> Result<(), GcsError> {
        let Ok(name) = self.name(archive) else { return Ok(()) };
        self.bucket.delete(&name).await
    }

    pub async fn delete_pointer(&self, context: &ContextKey) -> Result<(), GcsError> {
        let name = self.bucket.names.pointer(context);
        self.wait_for_turn(&name).await;
        self.bucket.delete(&name).await
    }

    /// False if the archive is not there.
    pub async fn download(
        &self,
        archive: &ArchiveId,
        limit: u64,
        into: &mut tokio::fs::File,
    ) -> Result<bool, GcsError> {
        self.bucket.download(&self.name(archive)?, None, limit, into).await
    }

    fn name(&self, archive: &ArchiveId) -> Result<String, GcsError> {
        let folder = self.bucket.names.folder(&archive.scope);
        folder.archive(&archive.task_id).ok_or(GcsError::Unnameable)
    }

    async fn wait_for_turn(&self, name: &str) {
        let written_at = self.recent_writes().get(name).copied();
        if let Some(written_at) = written_at {
            tokio::time::sleep_until(written_at + PACE).await;
        }
    }

    fn note_write(&self, name: String) {
        let mut recent = self.recent_writes();
        recent.retain(|_, written_at| written_at.elapsed() < PACE);
        recent.insert(name, Instant::now());
    }

    fn recent_writes(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.written_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
