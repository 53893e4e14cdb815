//! The git bundles that callers have uploaded, each for one context, until it is checked out. Everything here
//! blocks.
//!
//! A file's modification time is when it expires.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use super::parking::absent_is_fine;
use super::trash::{remove_tree, size_of};
use crate::domain::context::Namespace;
use crate::ids::ContextId;

pub const UNTIL_A_MESSAGE: Duration = Duration::from_hours(1);
/// For a relay that stops in the middle of the checkout.
pub const UNTIL_A_RESTART: Duration = Duration::from_hours(7 * 24);

#[derive(Clone)]
pub struct Bundles(PathBuf);

impl Bundles {
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("repos/uploads"))
    }

    pub fn path(&self, namespace: &Namespace, context_id: &ContextId) -> PathBuf {
        self.folder_of(namespace).join(hex::encode(namespace.digest(context_id)))
    }

    pub fn bytes_of(&self, namespace: &Namespace) -> u64 {
        size_of(&self.folder_of(namespace))
    }

    /// Returns once it is durable. It replaces an earlier one.
    pub fn add(
        &self,
        namespace: &Namespace,
        context_id: &ContextId,
        draft: NamedTempFile,
    ) -> io::Result<()> {
        draft.as_file().set_modified(SystemTime::now() + UNTIL_A_MESSAGE)?;
        draft.as_file().sync_all()?;
        let folder = self.folder_of(namespace);
        fs::create_dir_all(&folder)?;
        draft.persist(self.path(namespace, context_id))?;
        folder.ancestors().take(4).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    /// For that long from now. False if there is none.
    pub fn keep(
        &self,
        namespace: &Namespace,
        context_id: &ContextId,
        time: Duration,
    ) -> io::Result<bool> {
        let file = absent_is_fine(File::open(self.path(namespace, context_id)))?;
        Ok(file.map(|it| it.set_modified(SystemTime::now() + time)).transpose()?.is_some())
    }

    /// That of one context, or all.
    pub fn remove(&self, namespace: &Namespace, context_id: Option<&ContextId>) -> io::Result<()> {
        match context_id {
            Some(id) => absent_is_fine(fs::remove_file(self.path(namespace, id))).map(drop),
            None => remove_tree(&self.folder_of(namespace)),
        }
    }

    pub fn remove_expired(&self) {
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        for file in entries(&self.0).flat_map(|folder| entries(&folder.path())) {
            if file.metadata().and_then(|it| it.modified()).is_ok_and(|it| it < SystemTime::now()) {
                let _ = fs::remove_file(file.path());
            }
        }
    }

    fn folder_of(&self, namespace: &Namespace) -> PathBuf {
        self.0.join(hex::encode(&namespace.digest("")[..16]))
    }
}
