//! Removes the files that no task uses.

use std::fs;
use std::ops::AddAssign;
use std::path::Path;
use std::time::Duration;

use tokio::sync::mpsc;
use tracing::warn;

use super::{BY_HASH, FileStore};
use crate::a2a::FileHash;
use crate::ids::TaskId;
use crate::offload::blocking;
use crate::stores::StoreError;
use crate::time::Timestamp;

/// So that one query serves many files.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Removed {
    pub files: u64,
    pub bytes: u64,
}

impl AddAssign for Removed {
    fn add_assign(&mut self, more: Self) {
        (self.files, self.bytes) = (self.files + more.files, self.bytes + more.bytes);
    }
}

impl Removed {
    /// Blocks. A dry run only measures it.
    fn file(path: &Path, is_dry_run: bool) -> Self {
        let found = path.metadata().ok().filter(|_| is_dry_run || fs::remove_file(path).is_ok());
        found.map_or(Self::default(), |file| Self { files: 1, bytes: file.len() })
    }
}

/// The files whose last pin is gone.
pub struct Released {
    pub(super) store: FileStore,
    pub(super) receiver: mpsc::UnboundedReceiver<FileHash>,
}

impl Released {
    /// Removes those that no task has come to use, as the files of a message that was refused.
    pub async fn keep_removing(mut self) {
        let mut hashes = Vec::new();
        while self.receiver.recv_many(&mut hashes, usize::MAX).await > 0 {
            match self.store.remove_unused(&hashes, None).await {
                Ok(_) => hashes.clear(),
                Err(error) => warn!("cannot remove unused files: {}", error.0),
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

impl FileStore {
    /// Looks at every file, which finds those that a crash has left.
    pub async fn remove_all_unused(
        &self,
        dry_run: Option<Timestamp>,
    ) -> Result<Removed, StoreError> {
        let mut removed = Removed::default();
        for first in 0..=u8::MAX {
            let folder = self.0.folder.join(BY_HASH).join(hex::encode([first]));
            let hashes: Vec<_> = blocking(move || {
                let entries = fs::read_dir(folder).into_iter().flatten().flatten();
                entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
            })
            .await;
            removed += self.remove_unused(&hashes, dry_run).await?;
        }
        Ok(removed)
    }

    /// The folders of format version 1 whose tasks are gone.
    pub async fn remove_unused_folders(&self, is_dry_run: bool) -> Result<Removed, StoreError> {
        let folder = self.0.folder.clone();
        let names = blocking(move || {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()))
        });
        let query = sqlx::query_scalar(
            "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT id FROM tasks)",
        );
        let gone: Vec<TaskId> =
            query.bind(serde_json::to_string(&names.await)?).fetch_all(&self.0.db.readers).await?;
        Ok(self.remove_folders(&gone, is_dry_run).await)
    }

    /// A dry run does not count the uses by tasks that ended before its time.
    pub async fn remove_unused(
        &self,
        hashes: &[FileHash],
        dry_run: Option<Timestamp>,
    ) -> Result<Removed, StoreError> {
        if hashes.is_empty() {
            return Ok(Removed::default());
        }
        let _removing = self.0.removing.lock().await;
        {
            let mut pins = self.pins();
            pins.live.retain(|_, pin| pin.strong_count() > 0);
            pins.unpinned =
                hashes.iter().filter(|it| !pins.live.contains_key(it)).copied().collect();
        }
        let query = sqlx::query_scalar(
            "SELECT hash.value FROM json_each(?1) AS hash WHERE NOT EXISTS (
                SELECT 1 FROM task_files WHERE sha256 = hash.value AND NOT EXISTS
                    (SELECT 1 FROM tasks WHERE ?2 AND id = task_id AND unfinished = 0 AND status_at < ?2)
            )",
        );
        let query = query.bind(serde_json::to_string(hashes)?).bind(dry_run.map(|time| time.0));
        let unused: Vec<String> = query.fetch_all(&self.0.db.readers).await?;
        let store = self.clone();
        Ok(blocking(move || {
            let mut removed = Removed::default();
            for hash in unused.iter().filter_map(|hash| hash.parse().ok()) {
                // Under the lock, so that whoever pins it next finds it gone.
                let mut pins = store.pins();
                if pins.unpinned.remove(&hash) {
                    removed += Removed::file(&store.path(&hash), dry_run.is_some());
                }
            }
            removed
        })
        .await)
    }

    /// The hashes of all that these tasks use.
    pub async fn used_by(&self, tasks: &[TaskId]) -> Result<Vec<FileHash>, StoreError> {
        let query = sqlx::query_scalar(
            "SELECT DISTINCT sha256 FROM task_files WHERE task_id IN (SELECT value FROM json_each(?))",
        );
        let query = query.bind(serde_json::to_string(tasks)?);
        let hashes: Vec<String> = query.fetch_all(&self.0.db.readers).await?;
        Ok(hashes.iter().filter_map(|hash| hash.parse().ok()).collect())
    }

    /// The large presented files of format version 1.
    pub async fn remove_folders(&self, tasks: &[TaskId], is_dry_run: bool) -> Removed {
        let folders = Vec::from_iter(tasks.iter().filter_map(|id| self.folder_of(id)));
        blocking(move || {
            let mut removed = Removed::default();
            for folder in folders {
                for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
                    removed += Removed::file(&entry.path(), is_dry_run);
                }
                if !is_dry_run {
                    let _ = fs::remove_dir(folder);
                }
            }
            removed
        })
        .await
    }
}
