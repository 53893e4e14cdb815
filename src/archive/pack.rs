//! Packs a folder in which the agent's background jobs may still be at work. No link that they make leads out of it.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, Metadata, MetadataExt};
use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::fs::OFlags;
use rustix::io::Errno;
use tar::{Builder, EntryType, Header};

use super::{ArchiveError, CHECKOUT_MARKER, Excludes, Limits, Tally};
use crate::stores::workspace::{Workspace, reading};

/// What the relay was not allowed to read, and left out.
#[derive(Debug, Default)]
pub struct Unreadable {
    pub count: u64,
    pub first: Option<PathBuf>,
}

enum Content {
    Folder,
    File(File),
    Link(PathBuf),
}

pub fn pack(
    workspace: &Workspace,
    history: Option<File>,
    excludes: &Excludes,
    limits: Limits,
    into: impl Write,
) -> Result<Unreadable, ArchiveError> {
    let root = workspace.open()?;
    // The context waits meanwhile, so speed counts for more than size.
    let mut tar = Builder::new(BufWriter::new(GzEncoder::new(into, Compression::fast())));
    history.map(|history| super::history::append(&mut tar, history)).transpose()?;
    let (mut tally, mut unreadable) = (Tally::new(limits), Unreadable::default());
    let (mut pending, is_checkout) = (vec![PathBuf::new()], root.is_file(CHECKOUT_MARKER));
    let is_kept =
        |path: &PathBuf| !excludes.covers(path) || (is_checkout && path.starts_with(".git"));
    while let Some(path) = pending.pop() {
        let packed = match open(&root, &path) {
            Ok(Some((metadata, content))) => {
                tally.add_entry(if metadata.is_file() { metadata.len() } else { 0 })?;
                append(&mut tar, &path, &metadata, content)?;
                if metadata.is_dir() { children(&root, &path) } else { Ok(Vec::new()) }
            }
            other => other.map(|_| Vec::new()),
        };
        match packed {
            Ok(children) => pending.extend(children.into_iter().filter(is_kept)),
            Err(error) if has_gone(&error) => {}
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                unreadable.count += 1;
                unreadable.first.get_or_insert(path);
            }
            Err(error) => return Err(io::Error::other(format!("{path:?}: {error}")).into()),
        }
    }
    // What is left of a workspace that was deleted meanwhile must not replace a good archive.
    workspace.open()?;
    tar.into_inner()?.into_inner().map_err(io::Error::from)?.finish()?;
    Ok(unreadable)
}

fn children(root: &Dir, folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = root.read_dir(Path::new(".").join(folder))?;
    entries.map(|entry| Ok(folder.join(entry?.file_name()))).collect()
}

/// `None` for sockets, pipes and devices.
fn open(root: &Dir, path: &Path) -> io::Result<Option<(Metadata, Content)>> {
    let path = Path::new(".").join(path);
    let metadata = root.symlink_metadata(&path)?;
    Ok(match metadata.file_type() {
        kind if kind.is_dir() => Some((metadata, Content::Folder)),
        kind if kind.is_symlink() => {
            Some((metadata, Content::Link(root.read_link_contents(path)?)))
        }
        kind if kind.is_file() => {
            // By now it may be a link or a pipe.
            let file = root.open_with(path, &reading(OFlags::NOFOLLOW))?;
            let metadata = file.metadata()?;
            metadata.is_file().then_some((metadata, Content::File(file.into_std())))
        }
        _ => None,
    })
}

/// It was deleted, or replaced by something of another kind, after it was listed.
fn has_gone(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO | Errno::INVAL))
}

fn append(
    tar: &mut Builder<impl Write>,
    path: &Path,
    metadata: &Metadata,
    content: Content,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    let (kind, size) = match content {
        Content::Folder => (EntryType::Directory, 0),
        Content::File(_) => (EntryType::Regular, metadata.len()),
        Content::Link(_) => (EntryType::Symlink, 0),
    };
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_uid(metadata.uid().into());
    header.set_gid(metadata.gid().into());
    header.set_mode(metadata.mode() & 0o777);
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    let mut name = [b"./", path.as_os_str().as_bytes()].concat();
    if metadata.is_dir() && !name.ends_with(b"/") {
        name.push(b'/');
    }
    set_verbatim(tar, &mut header.as_old_mut().name, &name, EntryType::GNULongName)?;
    if let Content::Link(target) = &content {
        let target = target.as_os_str().as_bytes();
        set_verbatim(tar, &mut header.as_old_mut().linkname, target, EntryType::GNULongLink)?;
    }
    header.set_cksum();
    match content {
        Content::File(file) => tar.append(&header, exactly(metadata.len(), file)),
        Content::Folder | Content::Link(_) => tar.append(&header, io::empty()),
    }
}

/// The header has the size already, so a file that grows is cut and one that shrinks is padded.
pub(super) fn exactly(size: u64, file: impl Read) -> impl Read {
    file.chain(io::repeat(0)).take(size)
}

/// The tar crate's own setters would drop the leading `./` and tidy a link's target.
fn set_verbatim(
    tar: &mut Builder<impl Write>,
    field: &mut [u8],
    value: &[u8],
    overflow: EntryType,
) -> io::Result<()> {
    const OVERFLOW_NAME: &[u8] = b"././@LongLink";
    let fitting = value.len().min(field.len());
    field[..fitting].copy_from_slice(&value[..fitting]);
    if fitting == value.len() {
        return Ok(());
    }
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..OVERFLOW_NAME.len()].copy_from_slice(OVERFLOW_NAME);
    header.set_entry_type(overflow);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(value.len() as u64 + 1);
    header.set_cksum();
    tar.append(&header, value.chain(&[0][..]))
}
