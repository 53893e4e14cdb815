//! The content of files, once for each SHA-256, in `files/_sha256/`. `task_files` says which tasks use each.
//!
//! A file is on disk before any task refers to it, and is pinned in memory from then until its last copy of that
//! reference is gone. One that is neither pinned nor used may be removed.

mod migration;
mod presented;
mod removal;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use futures_util::Stream;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use tokio::sync::mpsc;

use super::{RelayDb, StoreError};
use crate::a2a::{Document, FileContent, FileHash, StoredFile};
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::offload::blocking;
pub use presented::{FileError, PresentedFiles};
pub use removal::{Released, Removed};

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
/// Beside them are the folders of format version 1, named for tasks. No task's id has an underscore.
const BY_HASH: &str = "_sha256";
const DRAFTS: &str = "_drafts";

#[derive(Clone)]
pub struct FileStore(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    db: RelayDb,
    pins: Mutex<Pins>,
    released: mpsc::UnboundedSender<FileHash>,
    /// Held from asking whether files are used until they are removed.
    removing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Pins {
    live: HashMap<FileHash, Weak<Pin>>,
    /// Of the files that are being looked at for removal, those that nobody has pinned since.
    unpinned: HashSet<FileHash>,
}

struct Pin(FileHash, mpsc::UnboundedSender<FileHash>);

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = self.1.send(self.0);
    }
}

/// The path of a file's URL, which follows that of the A2A routes. `file` is an artifact's id or a hash.
pub fn url_path(task_id: &TaskId, file: &str, name: &str) -> String {
    let [task_id, file, name] = [task_id, file, name].map(|text| path_segment(text.as_bytes()));
    format!("/files/{task_id}/{file}/{name}")
}

pub fn path_segment(name: &[u8]) -> String {
    percent_encode(name, PATH_SEGMENT).to_string()
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull => Self("the data folder's disk is full".to_owned()),
            _ => Self(error.to_string()),
        }
    }
}

impl FileStore {
    /// Also removes the drafts that a killed relay has left.
    pub fn open(data_dir: &Path, db: RelayDb) -> (Self, Released) {
        let folder = data_dir.join("files");
        let _ = fs::remove_dir_all(folder.join(DRAFTS));
        let (released, receiver) = mpsc::unbounded_channel();
        let (pins, removing) = Default::default();
        let store = Self(Arc::new(Shared { folder, db, pins, released, removing }));
        (store.clone(), Released { store, receiver })
    }

    /// A file that is deleted unless it is [kept](Self::keep).
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.drafts()?)
    }

    /// What is left in it goes at the next start.
    pub fn drafts(&self) -> io::Result<PathBuf> {
        let folder = self.0.folder.join(DRAFTS);
        fs::create_dir_all(&folder).map(|()| folder)
    }

    /// Blocks until it is durable.
    pub fn keep(&self, mut draft: NamedTempFile) -> io::Result<StoredFile> {
        let mut hasher = Sha256::new();
        draft.rewind()?;
        let bytes = io::copy(&mut draft, &mut hasher)?;
        self.add(FileHash(hasher.finalize().into()), bytes, || Ok(draft))
    }

    /// Blocks until those that were inline are durable.
    pub fn store_all<'a>(
        &self,
        files: impl Iterator<Item = &'a mut FileContent>,
    ) -> io::Result<()> {
        for content in files {
            let Some(bytes) = content.as_inline() else { continue };
            let write =
                || self.draft().and_then(|mut draft| draft.write_all(bytes).map(|()| draft));
            let stored =
                self.add(FileHash(Sha256::digest(bytes).into()), bytes.len() as u64, write)?;
            *content = FileContent::Stored(stored);
        }
        Ok(())
    }

    /// For a record from Redis or GCS, or one that has yet to be migrated.
    pub async fn by_reference(&self, mut record: TaskRecord) -> io::Result<TaskRecord> {
        if !record.files().any(|file| file.as_inline().is_some()) {
            return Ok(record);
        }
        let store = self.clone();
        blocking(move || store.store_all(record.files_mut()).map(|()| record)).await
    }

    pub fn path(&self, hash: &FileHash) -> PathBuf {
        let name = hash.to_string();
        self.0.folder.join(BY_HASH).join(&name[..2]).join(name)
    }

    pub async fn read(&self, file: &StoredFile) -> io::Result<tokio::fs::File> {
        tokio::fs::File::open(self.path(&file.sha256)).await
    }

    pub fn stream(
        &self,
        document: Document,
    ) -> impl Stream<Item = io::Result<bytes::Bytes>> + use<> {
        let store = self.clone();
        document.stream(move |_, file| tokio::fs::File::open(store.path(&file.sha256)))
    }

    /// Gives the request that body.
    pub fn send(
        &self,
        request: reqwest::RequestBuilder,
        document: Document,
    ) -> reqwest::RequestBuilder {
        match document.as_bytes() {
            Some(json) => request.body(json),
            None => request
                .header(reqwest::header::CONTENT_LENGTH, document.length())
                .body(reqwest::Body::wrap_stream(self.stream(document))),
        }
    }

    /// Where format version 1 keeps a task's large presented files. `None` for an id that no relay makes.
    fn folder_of(&self, task_id: &TaskId) -> Option<PathBuf> {
        is_plain(task_id).then(|| self.0.folder.join(task_id.as_str()))
    }

    /// The file with that artifact id or hash.
    pub async fn of_task(&self, record: &TaskRecord, id: &str) -> Option<File> {
        let artifacts = record.task.artifacts.iter().filter(|artifact| artifact.artifact_id == id);
        let presented =
            artifacts.flat_map(|it| &it.parts).find_map(|part| part.file()?.as_stored());
        let hash = id.parse().ok();
        let mut all = record.files().filter_map(FileContent::as_stored);
        let path = match presented.or_else(|| all.find(|file| Some(file.sha256) == hash)) {
            Some(file) => self.path(&file.sha256),
            None => self.folder_of(&record.task.id).filter(|_| is_plain(id))?.join(id),
        };
        Some(tokio::fs::File::open(path).await.ok()?.into_std().await)
    }

    fn add(
        &self,
        sha256: FileHash,
        bytes: u64,
        draft: impl FnOnce() -> io::Result<NamedTempFile>,
    ) -> io::Result<StoredFile> {
        let (pin, path) = (self.pin(sha256), self.path(&sha256));
        let new_folders = path.ancestors().skip(1).take_while(|folder| !folder.exists()).count();
        if !path.metadata().is_ok_and(|known| known.len() == bytes) {
            let draft = draft()?;
            draft.as_file().sync_all()?;
            path.parent().map(fs::create_dir_all).transpose()?;
            draft.persist(&path)?;
        }
        // Also for one that was there, since whoever put it there may not have come this far yet.
        for folder in path.ancestors().skip(1).take(1 + new_folders) {
            File::open(folder)?.sync_all()?;
        }
        Ok(StoredFile { sha256, bytes, url: None, pin: Some(pin) })
    }

    fn pin(&self, hash: FileHash) -> Arc<Pin> {
        let mut pins = self.pins();
        pins.unpinned.remove(&hash);
        let known = pins.live.get(&hash).and_then(Weak::upgrade);
        let pin = known.unwrap_or_else(|| Arc::new(Pin(hash, self.0.released.clone())));
        pins.live.insert(hash, Arc::downgrade(&pin));
        pin
    }

    fn pins(&self) -> MutexGuard<'_, Pins> {
        self.0.pins.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_plain(id: &str) -> bool {
    !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// Call in the transaction that writes the task.
pub(super) async fn note_uses(
    db: &mut sqlx::SqliteConnection,
    record: &TaskRecord,
) -> Result<(), StoreError> {
    let hashes = Vec::from_iter(record.stored_files().map(|file| file.sha256));
    if !hashes.is_empty() {
        let insert =
            sqlx::query("INSERT OR IGNORE INTO task_files SELECT ?, value FROM json_each(?)");
        insert.bind(&record.task.id).bind(serde_json::to_string(&hashes)?).execute(db).await?;
    }
    Ok(())
}
