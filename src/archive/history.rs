//! The conversation's history, which is an archive's first entry.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use flate2::read::MultiGzDecoder;
use tar::{Archive, Builder, Header};

pub const HISTORY_BYTES: u64 = 256 << 20;
/// The workspace's entries begin with `./`, so no file that an agent makes is taken for it.
const NAME: &str = ".dsh-relay-history.jsonl";

pub(super) fn is_history(name: &[u8]) -> bool {
    name == NAME.as_bytes()
}

pub(super) fn append(tar: &mut Builder<impl Write>, mut history: File) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(&history.metadata()?);
    history.rewind()?;
    tar.append_data(&mut header, NAME, history)
}

/// False if the archive has none.
pub fn read_history(archive: impl Read, into: &mut impl Write) -> io::Result<bool> {
    let mut tar = Archive::new(MultiGzDecoder::new(archive).take(HISTORY_BYTES + 512));
    let first = tar.entries()?.raw(true).next().transpose()?;
    let Some(mut entry) = first.filter(|entry| is_history(&entry.path_bytes())) else {
        return Ok(false);
    };
    match io::copy(&mut entry, into)? == entry.size() {
        true => Ok(true),
        false => Err(io::Error::other("the history is cut off, or too long")),
    }
}
