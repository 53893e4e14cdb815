//! The folder of archives that wait for GCS.
//!
//! A file's name says all that its upload needs, so one rename adds it and a restart loses nothing:
//! `<context key>.<number>.<scope>.<task id>.tar.gz`.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use tempfile::NamedTempFile;
use tracing::warn;

use crate::stores::gcs::{ArchiveId, ContextKey};
use crate::stores::remote::Scope;

const DRAFT_PREFIX: &str = "draft-";
const SUFFIX: &str = ".tar.gz";

/// An archive in the spool.
#[derive(Clone, Debug)]
pub struct Spooled {
    pub context: ContextKey,
    pub id: ArchiveId,
    pub path: PathBuf,
}

pub struct Spool {
    folder: PathBuf,
    next_number: AtomicU64,
}

impl Spool {
    /// Also returns what it holds, oldest first.
    pub fn open(folder: &Path) -> io::Result<(Self, Vec<Spooled>)> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(DRAFT_PREFIX) {
                fs::remove_file(entry.path())?;
            } else if let Some((context, number, id)) = parse(&name) {
                found.push((number, Spooled { context, id, path: entry.path() }));
            }
        }
        found.sort_by_key(|(number, _)| *number);
        let next_number = found.last().map_or(0, |(number, _)| number.saturating_add(1)).into();
        Ok((
            Self { folder: folder.to_owned(), next_number },
            found.into_iter().map(|(_, spooled)| spooled).collect(),
        ))
    }

    /// A file that is deleted unless it is added.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(&self.folder)
    }

    /// Blocks until it is durable.
    pub fn add(
        &self,
        draft: NamedTempFile,
        context: ContextKey,
        id: ArchiveId,
    ) -> io::Result<Spooled> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let path =
            self.folder.join(format!("{context}.{number}.{}.{}{SUFFIX}", id.scope, id.task_id));
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
        if let Err(error) = File::open(&self.folder).and_then(|folder| folder.sync_all()) {
            warn!(%error, "cannot sync the folder of archives");
        }
        Ok(Spooled { context, id, path })
    }
}

impl Spooled {
    /// Blocks.
    pub fn delete(self) {
        if let Err(error) = fs::remove_file(&self.path) {
            warn!(%error, file = %self.path.display(), "cannot delete a spooled archive");
        }
    }
}

fn parse(name: &str) -> Option<(ContextKey, u64, ArchiveId)> {
    let mut parts = name.strip_suffix(SUFFIX)?.splitn(4, '.');
    let (context, number) = (ContextKey::parse(parts.next()?)?, parts.next()?.parse().ok()?);
    let (scope, task_id) = (Scope::parse(parts.next()?)?, parts.next()?.into());
    Some((context, number, ArchiveId { scope, task_id }))
}
