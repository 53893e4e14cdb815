//! Measures a caller's files. Counting them is slow, so that is done only once their file system has grown
//! by enough for them to be over the limit.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Instant;

use cap_std::ambient_authority;
use cap_std::fs::{Dir, DirEntry, Metadata, MetadataExt, Permissions, PermissionsExt};

use super::limits::{INTERVAL, processes};

/// What each file counts besides its content, so that empty ones are not free.
const INODE_BYTES: u64 = 256;
/// A sandbox that starts over the limit may grow by this much, so that a task can delete files.
const ROOM_TO_CLEAN_UP: u64 = 32 << 20;
/// One that is further over it than this does not start.
const MOST_EXCESS: u64 = 4 << 30;
/// A tree that is deeper counts as too large.
const MAX_DEPTH: u32 = 256;
const OWNER_MAY_LIST: u32 = 0o500;

/// Blocks. The folders are on one file system.
pub fn until_exceeded(folders: &[PathBuf], limit: u64) -> io::Result<()> {
    let on_file_system = || folders.first().map_or(Ok(0), |it| file_system_bytes(it));
    let (mut allowed, mut last) = (limit.saturating_add(MOST_EXCESS), on_file_system()?);
    let mut at_most = last;
    loop {
        let mut pause = INTERVAL;
        if at_most > limit {
            let started = Instant::now();
            at_most = measure(folders)?;
            pause = pause.max(started.elapsed() * 4);
        }
        if at_most > allowed {
            return Ok(());
        }
        let to_clean_up = if at_most > limit { at_most + ROOM_TO_CLEAN_UP } else { limit };
        allowed = allowed.min(to_clean_up);
        sleep(pause);
        let before = std::mem::replace(&mut last, on_file_system()?);
        at_most = at_most.saturating_add(last.saturating_sub(before));
    }
}

/// What is in use on the whole file system.
pub fn file_system_bytes(folder: &Path) -> io::Result<u64> {
    let it = rustix::fs::statvfs(folder)?;
    let (blocks, inodes) =
        (it.f_blocks.saturating_sub(it.f_bfree), it.f_files.saturating_sub(it.f_ffree));
    Ok(blocks.saturating_mul(it.f_frsize).saturating_add(inodes.saturating_mul(INODE_BYTES)))
}

fn measure(folders: &[PathBuf]) -> io::Result<u64> {
    let mut total = deleted_but_open(folders)?;
    for folder in folders {
        let mode = folder.metadata()?.mode();
        if mode & OWNER_MAY_LIST != OWNER_MAY_LIST {
            let mode = std::os::unix::fs::PermissionsExt::from_mode(mode | OWNER_MAY_LIST);
            std::fs::set_permissions(folder, mode)?;
        }
        total = total.saturating_add(tree(&Dir::open_ambient_dir(folder, ambient_authority())?, 0));
    }
    Ok(total)
}

/// What goes while it is counted is left out.
fn tree(folder: &Dir, depth: u32) -> u64 {
    if depth > MAX_DEPTH {
        return u64::MAX;
    }
    let size = |entry: DirEntry| {
        let metadata = entry.metadata().ok()?;
        let own = metadata.blocks() * 512 + INODE_BYTES;
        Some(match metadata.is_dir() {
            true => own.saturating_add(subtree(folder, &entry, &metadata, depth + 1)),
            false => own.div_ceil(metadata.nlink().max(1)),
        })
    };
    folder.entries().into_iter().flatten().flatten().filter_map(size).fold(0, u64::saturating_add)
}

/// A folder that its owner has closed is opened meanwhile, or it would hide any amount.
fn subtree(parent: &Dir, entry: &DirEntry, metadata: &Metadata, depth: u32) -> u64 {
    let is_closed = metadata.mode() & OWNER_MAY_LIST != OWNER_MAY_LIST;
    let set_mode = |mode| {
        if is_closed {
            let _ = parent.set_permissions(entry.file_name(), Permissions::from_mode(mode));
        }
    };
    set_mode(metadata.mode() | OWNER_MAY_LIST);
    let size = entry.open_dir().map_or(0, |folder| tree(&folder, depth));
    set_mode(metadata.mode());
    size
}

fn deleted_but_open(folders: &[PathBuf]) -> io::Result<u64> {
    let device = folders.first().map(|it| it.metadata()).transpose()?.map(|it| it.dev());
    let open = processes()?.into_iter().flat_map(|process| process.join("fd").read_dir());
    let files = open.flatten().flatten().filter_map(|entry| entry.path().metadata().ok());
    let deleted = files.filter(|file| file.nlink() == 0 && Some(file.dev()) == device);
    let sizes: HashMap<_, _> = deleted.map(|file| (file.ino(), file.blocks() * 512)).collect();
    Ok(sizes.into_values().sum())
}
