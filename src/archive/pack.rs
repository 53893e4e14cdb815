//! Packs a folder in which the agent's background jobs may still be at work.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tar::{Builder, EntryType, Header};
use walkdir::{DirEntry, WalkDir};

use super::{ArchiveError, Excludes, Limits, Tally};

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
    workspace: &Path,
    history: Option<File>,
    excludes: &Excludes,
    limits: Limits,
    into: impl Write,
) -> Result<Unreadable, ArchiveError> {
    if !fs::symlink_metadata(workspace)?.is_dir() {
        return Err(io::Error::from(ErrorKind::NotADirectory).into());
    }
    // The context waits meanwhile, so speed counts for more than size.
    let mut tar = Builder::new(BufWriter::new(GzEncoder::new(into, Compression::fast())));
    history.map(|history| super::history::append(&mut tar, history)).transpose()?;
    let (mut tally, mut unreadable) = (Tally::new(limits), Unreadable::default());
    let relative = |path: &Path| path.strip_prefix(workspace).unwrap_or(path).to_owned();
    let walk = WalkDir::new(workspace).follow_links(false).into_iter();
    for found in walk.filter_entry(|entry| !excludes.covers(&relative(entry.path()))) {
        let (path, opened) = match found {
            Ok(entry) => (relative(entry.path()), open(&entry)),
            Err(error) => {
                let path = relative(error.path().unwrap_or(workspace));
                (path, Err(error.into_io_error().unwrap_or(Errno::LOOP.into())))
            }
        };
        match opened {
            Ok(Some((metadata, content))) => {
                tally.add_entry(if metadata.is_file() { metadata.len() } else { 0 })?;
                append(&mut tar, &path, &metadata, content)?;
            }
            Ok(None) => {}
            Err(error) if has_gone(&error) => {}
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                unreadable.count += 1;
                unreadable.first.get_or_insert(path);
            }
            Err(error) => return Err(io::Error::other(format!("{path:?}: {error}")).into()),
        }
    }
    // What is left of a workspace that was deleted meanwhile must not replace a good archive.
    fs::symlink_metadata(workspace)?;
    tar.into_inner()?.into_inner().map_err(io::Error::from)?.finish()?;
    Ok(unreadable)
}

/// `None` for sockets, pipes and devices.
fn open(entry: &DirEntry) -> io::Result<Option<(Metadata, Content)>> {
    let path = entry.path();
    if entry.file_type().is_file() {
        // By now it may be a link, or a pipe that would block for ever.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        return Ok(metadata.is_file().then_some((metadata, Content::File(file))));
    }
    let metadata = fs::symlink_metadata(path)?;
    Ok(match metadata.file_type() {
        kind if kind.is_dir() => Some((metadata, Content::Folder)),
        kind if kind.is_symlink() => Some((metadata, Content::Link(fs::read_link(path)?))),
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
    header.set_metadata(metadata);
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
