//! Unpacks an archive that anyone with access to the bucket may have written.
//!
//! Every entry goes into a folder that was made here, and nothing can replace a folder. So no path
//! that is written to leads through a link.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use flate2::read::MultiGzDecoder;
use tar::{Archive, Entry, EntryType};

use super::history::{HISTORY_BYTES, is_history};
use super::{ArchiveError, Limits, Tally};

/// For one entry's headers, which the tar crate holds in memory, and for the padding at the end.
const HEADER_BYTES: u64 = 1 << 20;

/// `root` must be an empty folder that nothing else writes to.
pub fn unpack(archive: impl Read, root: &Path, limits: Limits) -> Result<(), ArchiveError> {
    let allowance = Cell::new(HEADER_BYTES);
    let mut tar = Archive::new(Metered { inner: MultiGzDecoder::new(archive), left: &allowance });
    let folders = BTreeMap::from([(PathBuf::new(), None)]);
    let mut tree = Tree { root, folders, tally: Tally::new(limits) };
    for (index, entry) in tar.entries()?.enumerate() {
        let mut entry = entry?;
        if index == 0 && is_history(&entry.path_bytes()) {
            allowance.set(HISTORY_BYTES);
        } else {
            tree.tally.add_entry(entry.size())?;
            allowance.set(entry.size());
            tree.add(&mut entry)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(HEADER_BYTES);
    }
    // gzip's checksum comes after the tar's end.
    io::copy(&mut tar.into_inner(), &mut io::sink())?;
    Ok(tree.finish()?)
}

struct Tree<'a> {
    root: &'a Path,
    /// `None` for a folder without an entry of its own.
    folders: BTreeMap<PathBuf, Option<Attributes>>,
    tally: Tally,
}

struct Attributes {
    mode: u32,
    modified: Option<SystemTime>,
}

impl Tree<'_> {
    fn add(&mut self, entry: &mut Entry<'_, impl Read>) -> Result<(), ArchiveError> {
        let path = inside(&entry.path()?)?;
        self.make_parents(&path)?;
        let header = entry.header();
        match header.entry_type() {
            EntryType::Directory => {
                let age = Duration::from_secs(header.mtime()?);
                let modified = SystemTime::UNIX_EPOCH.checked_add(age);
                let attributes = Attributes { mode: header.mode()? & 0o777, modified };
                self.make_folder(&path)?;
                self.folders.insert(path, Some(attributes));
            }
            EntryType::Link => {
                let original = inside(&entry.link_name()?.unwrap_or_default())?;
                if !original.parent().is_some_and(|folder| self.folders.contains_key(folder)) {
                    return Err(ArchiveError::Escapes(path));
                }
                fs::hard_link(self.root.join(original), self.root.join(path))?;
            }
            // It replaces a link instead of following it, and drops the setuid and setgid bits.
            EntryType::Regular
            | EntryType::Continuous
            | EntryType::GNUSparse
            | EntryType::Symlink => {
                entry.unpack(self.root.join(path))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn make_parents(&mut self, path: &Path) -> Result<(), ArchiveError> {
        let parents = path.ancestors().skip(1);
        let missing: Vec<_> =
            parents.take_while(|path| !self.folders.contains_key(*path)).collect();
        for folder in missing.into_iter().rev() {
            self.tally.add_entry(0)?;
            self.make_folder(folder)?;
        }
        Ok(())
    }

    fn make_folder(&mut self, path: &Path) -> Result<(), ArchiveError> {
        if self.folders.contains_key(path) {
            return Ok(());
        }
        fs::create_dir(self.root.join(path)).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => ArchiveError::Escapes(path.to_owned()),
            _ => error.into(),
        })?;
        self.folders.insert(path.to_owned(), None);
        Ok(())
    }

    /// Last and deepest first, since a folder may be read-only and each new entry changes its time.
    fn finish(self) -> io::Result<()> {
        for (path, attributes) in self.folders.into_iter().rev() {
            let Some(Attributes { mode, modified }) = attributes else { continue };
            let folder = File::open(self.root.join(path))?;
            if let Some(modified) = modified {
                folder.set_modified(modified)?;
            }
            folder.set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(())
    }
}

fn inside(path: &Path) -> Result<PathBuf, ArchiveError> {
    let names =
        path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
            Component::Normal(name) => Ok(name),
            _ => Err(ArchiveError::Escapes(path.to_owned())),
        });
    names.collect()
}

/// Fails once more is read than it has been allowed.
struct Metered<'a, R> {
    inner: R,
    left: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let left = self.left.get().checked_sub(length as u64);
        self.left.set(left.ok_or_else(|| io::Error::other("a tar header is too long"))?);
        Ok(length)
    }
}
