//! Moves sessions from one dsh home to another, while no dsh runs on either. Everything here blocks.

mod uploads;

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;

use cap_std::ambient_authority;
use cap_std::fs::Dir;
use regex::bytes::Regex;
use rustix::fs::OFlags;
use walkdir::WalkDir;

use super::parking::{Parking, absent_is_fine};
use super::workspace::reading;
use crate::dsh::frames::Header;
pub use uploads::Unwanted;

const ATTACHMENTS: &str = "attachments";
const DRAFT: &str = ".copying";
/// The longest piece of a log that is held at a time.
const LINE_BYTES: u64 = 64 << 20;

pub struct DshHome {
    path: PathBuf,
    folder: Dir,
    /// The files of the uploads, by the hash of the content.
    attachments: HashMap<String, Vec<PathBuf>>,
    /// For reading logs, which a sandbox can make endless.
    pub deadline: Option<Instant>,
}

pub struct StoredSession {
    pub header: Header,
    /// From the home.
    pub folder: PathBuf,
}

impl DshHome {
    /// `None` if there is no such folder.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        let folder = match Dir::open_ambient_dir(path, ambient_authority()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut attachments: HashMap<_, Vec<_>> = HashMap::new();
        let files =
            WalkDir::new(path.join(ATTACHMENTS)).follow_root_links(false).into_iter().flatten();
        for file in files.filter(|entry| entry.file_type().is_file()) {
            let file = file.path().strip_prefix(path).unwrap_or(file.path());
            for hash in hashes(file.as_os_str().as_encoded_bytes()) {
                attachments.entry(hash).or_default().push(file.to_owned());
            }
        }
        Ok(Some(Self { path: path.to_owned(), folder, attachments, deadline: None }))
    }

    /// Those whose log begins with a header.
    pub fn sessions(&self) -> io::Result<Vec<StoredSession>> {
        let read = |folder: PathBuf| {
            let header = self
                .logs(&folder)
                .ok()?
                .into_iter()
                .find_map(|mut log| serde_json::from_slice(&line(&mut log)?).ok());
            Some(StoredSession { header: header?, folder })
        };
        Ok(Parking::open(&self.path)?.session_folders()?.into_iter().filter_map(read).collect())
    }

    /// Its uploads are copied, since other sessions may have the same. Each step can be repeated.
    /// False, with the session left here, if the other home has one of that name.
    pub fn move_session(&self, session: &StoredSession, to: &Path) -> io::Result<bool> {
        std::fs::create_dir_all(to)?;
        let to = Dir::open_ambient_dir(to, ambient_authority())?;
        let make_parent = |path: &Path| path.parent().map(|it| to.create_dir_all(it)).transpose();
        let named = if self.attachments.is_empty() {
            HashSet::new()
        } else {
            self.hashes_in(&session.folder)?
        };
        for file in named.iter().filter_map(|hash| self.attachments.get(hash)).flatten() {
            if !to.exists(file) {
                make_parent(file)?;
                let _ = to.remove_file(DRAFT);
                self.folder.copy(file, &to, DRAFT)?;
                to.rename(DRAFT, &to, file)?;
            }
        }
        make_parent(&session.folder)?;
        match self.folder.rename(&session.folder, &to, &session.folder) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => return Ok(false),
            moved => moved?,
        }
        // dsh pays for each folder that is left.
        let parents = session.folder.ancestors().skip(1);
        parents.for_each(|parent| drop(self.folder.remove_dir(parent)));
        Ok(true)
    }

    /// All that may be the hash of an upload.
    fn hashes_in(&self, folder: &Path) -> io::Result<HashSet<String>> {
        let mut named = HashSet::new();
        for mut log in self.logs(folder)? {
            while let Some(line) = line(&mut log) {
                if self.deadline.is_some_and(|deadline| deadline < Instant::now()) {
                    return Err(io::Error::other("its sessions' logs take too long to read"));
                }
                named.extend(hashes(&line).filter(|hash| self.attachments.contains_key(hash)));
            }
        }
        Ok(named)
    }

    fn logs(&self, folder: &Path) -> io::Result<Vec<Box<dyn BufRead>>> {
        let mut logs: Vec<Box<dyn BufRead>> = Vec::new();
        for entry in absent_is_fine(self.folder.read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.contains(".jsonl")
                && entry.file_type()?.is_file()
                && let Some(file) = absent_is_fine(entry.open_with(&reading(OFlags::NOFOLLOW)))?
            {
                logs.push(match name.ends_with(".zstd") {
                    true => Box::new(BufReader::new(zstd::Decoder::new(file)?)),
                    false => Box::new(BufReader::new(file)),
                });
            }
        }
        Ok(logs)
    }
}

/// `None` at the end, also of a log that a crash has cut short.
fn line(log: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let _ = log.take(LINE_BYTES).read_until(b'\n', &mut line);
    Some(line).filter(|line| !line.is_empty())
}

fn hashes(text: &[u8]) -> impl Iterator<Item = String> {
    static SHA256: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)\b[0-9a-f]{64}\b").expect("a valid pattern"));
    SHA256.find_iter(text).map(|hash| String::from_utf8_lossy(hash.as_bytes()).into_owned())
}
