//! Deletes the uploads that no session's log names. dsh keeps each once for all sessions, by its hash, and
//! changes its mode each time that it is uploaded, so its ctime is when that last happened.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;
use std::time::Duration;

use cap_std::fs::{Metadata, MetadataExt};
use walkdir::WalkDir;

use super::{DshHome, Parking, absent_is_fine};
use crate::ids::SessionId;
use crate::stores::files::Removed;
use crate::time::Timestamp;

/// dsh's scaled copies of images, which it makes again.
const CACHE: &str = "cache/attachments";
/// An upload is in a log long before this, unless no prompt ever names it.
const UNTIL_LOGGED: Duration = Duration::from_hours(1);

pub enum Unwanted {
    UnusedSince(Timestamp),
    /// Those that only these sessions have.
    Of(HashSet<SessionId>),
}

impl DshHome {
    /// Each one's hash, with the time after which an upload of it would be someone else's. No session may be
    /// parked meanwhile. One may come back, so the parked ones are read first.
    pub fn unused_uploads(&self, unwanted: &Unwanted) -> io::Result<HashMap<String, Timestamp>> {
        let (parking, mut unused) = (Parking::open(&self.path)?, HashMap::new());
        let is_leaving =
            |folder: &Path| match (unwanted, folder.file_name().and_then(|it| it.to_str())) {
                (Unwanted::Of(sessions), Some(id)) => sessions.contains(id),
                _ => false,
            };
        match unwanted {
            Unwanted::UnusedSince(time) => {
                let is_old = |hash: &&String| self.uploaded_at(hash) <= *time;
                unused.extend(
                    self.attachments.keys().filter(is_old).map(|hash| (hash.clone(), *time)),
                );
                self.trim_cache(*time);
            }
            Unwanted::Of(_) => {
                for folder in parking.session_folders()?.iter().filter(|it| is_leaving(it)) {
                    let time = self.written_at(folder)?.max(Timestamp::now().minus(UNTIL_LOGGED));
                    for hash in self.hashes_in(folder)? {
                        let known = unused.entry(hash).or_insert(time);
                        *known = time.max(*known);
                    }
                }
                self.trim_cache(Timestamp::now());
            }
        }
        for list in [Parking::parked_folders, Parking::live_folders] {
            let folders = if unused.is_empty() { Vec::new() } else { list(&parking)? };
            for folder in folders.iter().filter(|it| !is_leaving(it)) {
                self.hashes_in(folder)?.iter().for_each(|hash| _ = unused.remove(hash));
            }
        }
        Ok(unused)
    }

    /// Nothing may be uploaded meanwhile.
    pub fn remove_uploads(&self, unused: &HashMap<String, Timestamp>) -> io::Result<Removed> {
        let mut removed = Removed::default();
        for (hash, _) in unused.iter().filter(|(hash, time)| self.uploaded_at(hash) <= **time) {
            removed += Removed {
                files: 1,
                bytes: self.links_of(hash).map(|it| it.len()).max().unwrap_or(0),
            };
            // First, so that a crash can leave only names, which `uploaded_at` knows for leftovers.
            absent_is_fine(self.folder.remove_file(file_object(hash)))?;
            for file in self.attachments.get(hash).into_iter().flatten() {
                absent_is_fine(self.folder.remove_file(file))?;
                // The folder of its names.
                file.parent().filter(|it| it.ends_with(hash)).map(|it| self.folder.remove_dir(it));
            }
        }
        Ok(removed)
    }

    fn links_of(&self, hash: &str) -> impl Iterator<Item = Metadata> {
        self.attachments
            .get(hash)
            .into_iter()
            .flatten()
            .flat_map(|it| self.folder.symlink_metadata(it))
    }

    fn uploaded_at(&self, hash: &str) -> Timestamp {
        // Removing one link has changed the ctime of the others.
        let mut files = self.attachments.get(hash).into_iter().flatten();
        if files.all(|it| it.parent().is_some_and(|it| it.ends_with(hash)))
            && !self.folder.exists(file_object(hash))
        {
            return Timestamp::default();
        }
        self.links_of(hash).map(|it| changed_at(&it)).max().unwrap_or_default()
    }

    fn written_at(&self, session: &Path) -> io::Result<Timestamp> {
        let files = absent_is_fine(self.folder.read_dir(session))?.into_iter().flatten().flatten();
        Ok(files.flat_map(|it| it.metadata()).map(|it| changed_at(&it)).max().unwrap_or_default())
    }

    fn trim_cache(&self, before: Timestamp) {
        let entries =
            WalkDir::new(self.path.join(CACHE)).follow_root_links(false).into_iter().flatten();
        // One with an extension is still being written.
        for entry in
            entries.filter(|it| it.file_type().is_file() && it.path().extension().is_none())
        {
            let file = entry.path().strip_prefix(&self.path).unwrap_or(entry.path());
            if self.folder.symlink_metadata(file).is_ok_and(|it| changed_at(&it) <= before) {
                let _ = self.folder.remove_file(file);
            }
        }
    }
}

/// A file's names are hard links to this.
fn file_object(hash: &str) -> String {
    format!("attachments/v1/file-objects/{}/{hash}", &hash[..2])
}

fn changed_at(file: &Metadata) -> Timestamp {
    Timestamp(file.ctime().saturating_mul(1000).saturating_add(file.ctime_nsec() / 1_000_000))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upload_whose_removal_was_cut_off_goes_and_a_new_one_stays() {
        let (home, [half, new]) =
            (tempfile::tempdir().unwrap(), ["a", "b"].map(|it| it.repeat(64)));
        let name = |hash: &str| format!("attachments/v1/files/{}/{hash}/x", &hash[..2]);
        let files = [name(&half), name(&new), file_object(&new)].map(|it| home.path().join(it));
        for file in &files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "x").unwrap();
        }
        let opened = DshHome::open(home.path()).unwrap().unwrap();
        let unused =
            opened.unused_uploads(&Unwanted::UnusedSince(Timestamp::now().minus(UNTIL_LOGGED)));
        opened.remove_uploads(&unused.unwrap()).unwrap();
        assert_eq!(files.map(|it| it.exists()), [false, true, true]);
    }
}
