//! The user as whom sandboxes run.
//!
//! It is the relay's own, unless that is root: even without capabilities, root may write the kernel's settings
//! in `/proc` and read its own files. A relay that runs as root gives what it makes for a sandbox to `nobody`.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{AtFlags, Gid, Uid, chownat};
use rustix::process::geteuid;
use walkdir::WalkDir;

const NOBODY: u32 = 65534;

/// The id of both its user and its group. `None` if it is the relay's own.
pub fn other() -> Option<u32> {
    geteuid().is_root().then_some(NOBODY)
}

/// Gives it one entry of a folder. A link is not followed.
pub fn give(folder: impl AsFd, name: &Path) -> io::Result<()> {
    let Some(id) = other() else { return Ok(()) };
    let (user, group) = (Some(Uid::from_raw(id)), Some(Gid::from_raw(id)));
    Ok(chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Gives it a tree, which no running sandbox may be able to change.
pub fn give_all(root: &Path) -> io::Result<()> {
    if other().is_some() {
        for entry in WalkDir::new(root).follow_root_links(false) {
            give(rustix::fs::CWD, entry?.path())?;
        }
    }
    Ok(())
}
