//! A workspace, and its conversation's history, as a gzipped tar. Everything here blocks.

mod history;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use std::io;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

pub use history::{HISTORY_BYTES, read_history};
pub use pack::pack;
pub use unpack::unpack;

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("its files have more than tasks.gcs.archive_max_bytes ({0}) together")]
    TooLarge(u64),
    #[error("it has more than {0} files and folders")]
    TooManyEntries(u64),
    #[error("its entry {0:?} leads out of the workspace or through a link")]
    Escapes(PathBuf),
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// In a workspace that the relay has checked out. An archive has all of such a one's `.git`.
pub const CHECKOUT_MARKER: &str = ".git/dsh-relay.json";
/// Beside it, from the unpacking until the checkout has been made usable again.
pub const RESTORED_MARKER: &str = ".git/dsh-relay-restored";

/// The same for both directions, so that whatever is packed can be unpacked.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Of the files' contents together.
    pub bytes: u64,
    pub entries: u64,
}

impl Limits {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, entries: 1_000_000 }
    }

    /// Leaves room for headers, and for what gzip adds to data that does not shrink.
    pub fn largest_archive(self) -> u64 {
        let bytes = self.bytes.saturating_add(HISTORY_BYTES);
        bytes.saturating_add(bytes / 8).saturating_add(self.entries * 512)
    }
}

struct Tally {
    limits: Limits,
    bytes: u64,
    entries: u64,
}

impl Tally {
    fn new(limits: Limits) -> Self {
        Self { limits, bytes: 0, entries: 0 }
    }

    fn add_entry(&mut self, bytes: u64) -> Result<(), ArchiveError> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.entries += 1;
        if self.bytes > self.limits.bytes {
            return Err(ArchiveError::TooLarge(self.limits.bytes));
        }
        if self.entries > self.limits.entries {
            return Err(ArchiveError::TooManyEntries(self.limits.entries));
        }
        Ok(())
    }
}

/// A pattern matches a name at any depth, or a path from the workspace's root. With a leading
/// slash it matches only the path.
pub struct Excludes {
    names: GlobSet,
    paths: GlobSet,
}

impl Excludes {
    pub fn new(patterns: &[String]) -> Result<Self, globset::Error> {
        let (mut names, mut paths) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        for pattern in patterns.iter().map(|pattern| pattern.trim_end_matches('/')) {
            let anchored = pattern.strip_prefix("./").or(pattern.strip_prefix('/'));
            let glob =
                GlobBuilder::new(anchored.unwrap_or(pattern)).literal_separator(true).build()?;
            if anchored.is_none() {
                names.add(glob.clone());
            }
            paths.add(glob);
        }
        Ok(Self { names: names.build()?, paths: paths.build()? })
    }

    pub fn covers(&self, relative: &Path) -> bool {
        let matches = |name| self.names.is_match(name) || self.paths.is_match(relative);
        relative.file_name().is_some_and(matches)
    }
}
