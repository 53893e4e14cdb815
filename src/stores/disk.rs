//! The room on the data folder's disk.

use std::fmt;
use std::io;
use std::path::Path;

use indicatif::HumanBytes;

/// With less, a write of an ordinary size may fail.
const LEAST_FREE_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy)]
pub struct Disk {
    pub free_bytes: u64,
    total_bytes: u64,
}

impl Disk {
    pub fn of(folder: &Path) -> io::Result<Self> {
        let found = rustix::fs::statvfs(folder)?;
        // A file system keeps some for root.
        let free =
            if rustix::process::geteuid().is_root() { found.f_bfree } else { found.f_bavail };
        let has_inodes = found.f_files == 0 || found.f_ffree > 0;
        let free_bytes = if has_inodes { free.saturating_mul(found.f_frsize) } else { 0 };
        Ok(Self { free_bytes, total_bytes: found.f_blocks.saturating_mul(found.f_frsize) })
    }

    pub fn is_full(self) -> bool {
        self.free_bytes < LEAST_FREE_BYTES.min(self.total_bytes / 100)
    }
}

impl fmt::Display for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lead = if self.is_full() { "the disk is full: " } else { "" };
        write!(
            f,
            "{lead}{} of {} are free",
            HumanBytes(self.free_bytes),
            HumanBytes(self.total_bytes)
        )
    }
}
