//! Moves sessions out of the folder that dsh searches, and back. Everything here blocks.
//!
//! A parked family is `parked-sessions/XX/ROOT/`, which holds `PROJECT/SESSION/` for each member. Each step
//! is one rename, and whatever is found there is moved back, so a kill at any moment loses nothing.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, MetadataExt};
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};
use tracing::warn;

use super::trash::Trash;
use super::workspace::reading;
use crate::ids::SessionId;
use crate::sandbox::user;

const SESSIONS: &str = "sessions";
const CACHE: &str = "storages/session_projcache/sessions";
const PARKED: &str = "parked-sessions";
/// dsh locks it while it has the session loaded.
const LOCK: &str = "session.lock";

/// A dsh home. No link in it can lead a move outside.
pub struct Parking(Dir);

/// The project folder of each session that is not parked.
pub struct Projects(HashMap<String, String>);

impl Parking {
    pub fn open(home: &Path) -> io::Result<Self> {
        Dir::open_ambient_dir(home, ambient_authority()).map(Self)
    }

    pub fn projects(&self) -> io::Result<Projects> {
        let mut found = HashMap::new();
        for project in self.names(SESSIONS)? {
            let sessions = self.names(Path::new(SESSIONS).join(&project))?;
            found.extend(sessions.into_iter().map(|session| (session, project.clone())));
        }
        Ok(Projects(found))
    }

    /// False, with nothing moved, if a dsh has one of them loaded or its folder is not named by its id.
    pub fn park(
        &self,
        root: &SessionId,
        members: &[SessionId],
        Projects(projects): &Projects,
    ) -> io::Result<bool> {
        let Some(family) = family_folder(root) else { return Ok(false) };
        let mut locked = Vec::new();
        for id in members {
            let Some(project) = projects.get(id.as_str()) else { return Ok(false) };
            let Some(lock) = self.lock(project, id)? else { return Ok(false) };
            locked.push((id.as_str(), project, lock));
        }
        for (id, project, _lock) in locked {
            let live = Path::new(SESSIONS).join(project);
            self.move_into(&live, id, &family.join(project))?;
            // It stays if other sessions share the workspace.
            let _ = self.0.remove_dir(live);
        }
        Ok(true)
    }

    /// Moves a family, whose root comes first, to the trash, whether it is parked or not.
    pub fn discard(
        &self,
        family: &[SessionId],
        Projects(projects): &Projects,
        trash: &Trash,
    ) -> io::Result<()> {
        for id in family.iter().filter(|id| family_folder(id).is_some()) {
            if let Some(project) = projects.get(id.as_str()) {
                let _lock = self
                    .lock(project, id)?
                    .ok_or_else(|| io::Error::other("a dsh has it loaded"))?;
                let live = Path::new(SESSIONS).join(project);
                trash.take(&self.0, &live.join(id.as_str()))?;
                let _ = self.0.remove_dir(live);
            }
            absent_is_fine(self.0.remove_file(Path::new(CACHE).join(format!("{id}.json"))))?;
        }
        family.first().and_then(family_folder).map_or(Ok(()), |parked| trash.take(&self.0, &parked))
    }

    /// `None` if a dsh has the session loaded.
    fn lock(&self, project: &str, id: &SessionId) -> io::Result<Option<File>> {
        let path = Path::new(SESSIONS).join(project).join(id.as_str()).join(LOCK);
        let lock =
            self.0.open_with(path, reading(OFlags::empty()).write(true).create(true))?.into_std();
        self.give_to_owner(&lock)?;
        Ok(lock.try_lock().is_ok().then_some(lock))
    }

    /// Deletes what dsh has cached of sessions that are not in its folder. It reads all of that cache when it
    /// starts, writes to it some time after it has unloaded a session, and makes again what is missing.
    pub fn trim_cache(&self, Projects(projects): &Projects) -> io::Result<()> {
        let names = self.names(CACHE)?;
        self.remove_temporary(&names);
        for name in names {
            if name.strip_suffix(".json").is_some_and(|id| !projects.contains_key(id)) {
                absent_is_fine(self.0.remove_file(Path::new(CACHE).join(name)))?;
            }
        }
        Ok(())
    }

    /// Deletes those that a killed dsh has left in its cache. A running one only logs a write that fails.
    pub fn remove_temporary_files(&self) {
        self.remove_temporary(&self.names(CACHE).unwrap_or_default());
    }

    /// One that cannot be deleted must not keep sessions from being parked or removed.
    fn remove_temporary(&self, cached: &[String]) {
        for name in cached.iter().filter(|name| name.ends_with(".tmp")) {
            let _ = self.0.remove_file(Path::new(CACHE).join(name));
        }
    }

    /// False if it was not parked.
    pub fn bring_back(&self, root: &SessionId) -> io::Result<bool> {
        let Some(family) = family_folder(root) else { return Ok(false) };
        let names = self.names(&family)?;
        for name in &names {
            let (parked, live) = (family.join(name), Path::new(SESSIONS).join(name));
            for id in self.names(&parked)? {
                // What a dsh leaves that looked for the session just as it went.
                if self.names(live.join(&id))? == [LOCK] {
                    self.0.remove_file(live.join(&id).join(LOCK))?;
                }
                match self.move_into(&parked, &id, &live) {
                    Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
                        warn!(
                            session = id,
                            "dsh has another session of this id, so it stays parked"
                        );
                    }
                    moved => moved?,
                }
            }
            let _ = self.0.remove_dir(parked);
        }
        let _ = self.0.remove_dir(family);
        Ok(!names.is_empty())
    }

    pub fn parked_roots(&self) -> io::Result<Vec<SessionId>> {
        let mut roots = Vec::new();
        for group in self.names(PARKED)? {
            roots.extend(
                self.names(Path::new(PARKED).join(group))?.into_iter().map(SessionId::from),
            );
        }
        Ok(roots)
    }

    /// Each session's folder, parked or not, from the home.
    pub fn session_folders(&self) -> io::Result<Vec<PathBuf>> {
        Ok([self.live_folders()?, self.parked_folders()?].concat())
    }

    pub fn live_folders(&self) -> io::Result<Vec<PathBuf>> {
        self.below(SESSIONS, 2)
    }

    pub fn parked_folders(&self) -> io::Result<Vec<PathBuf>> {
        self.below(PARKED, 4)
    }

    fn below(&self, top: &str, depth: usize) -> io::Result<Vec<PathBuf>> {
        let mut level = vec![PathBuf::from(top)];
        for _ in 0..depth {
            for folder in std::mem::take(&mut level) {
                level.extend(self.names(&folder)?.into_iter().map(|name| folder.join(name)));
            }
        }
        Ok(level)
    }

    fn move_into(&self, from: &Path, name: &str, to: &Path) -> io::Result<()> {
        self.0.create_dir_all(to)?;
        for folder in to.ancestors().filter(|it| it.starts_with(SESSIONS)) {
            self.give_to_owner(self.0.open_with(folder, &reading(OFlags::DIRECTORY))?)?;
        }
        self.0.rename(from.join(name), &self.0, to.join(name))
    }

    /// dsh must be able to write to what is made here, also if it runs as another user than the relay.
    fn give_to_owner(&self, file: impl AsFd) -> io::Result<()> {
        let home = self.0.dir_metadata()?;
        match user::other() == Some(home.uid()) {
            true => fchown(file, Some(home.uid()), Some(home.gid())),
            false => Ok(()),
        }
    }

    /// None for a folder that is not there, and for a stray file.
    fn names(&self, folder: impl AsRef<Path>) -> io::Result<Vec<String>> {
        let entries = absent_is_fine(self.0.read_dir(folder))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }
}

/// `None` for an id that dsh does not use as a folder's name as it is.
fn family_folder(root: &SessionId) -> Option<PathBuf> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let is_name =
        root.bytes().all(is_plain) && root.len() <= 250 && !root.trim_matches('.').is_empty();
    let group = hex::encode(&Sha256::digest(root.as_str())[..1]);
    is_name.then(|| Path::new(PARKED).join(group).join(root.as_str()))
}

pub(super) fn absent_is_fine<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    const FILES: [&str; 4] = [
        "sessions/--w--/root/log",
        "sessions/--w--/child/log",
        "sessions/--other--/other/log",
        "storages/session_projcache/sessions/root.json",
    ];

    fn home() -> (tempfile::TempDir, Parking) {
        let home = tempfile::tempdir().unwrap();
        for file in FILES {
            fs::create_dir_all(home.path().join(file).parent().unwrap()).unwrap();
            fs::write(home.path().join(file), file).unwrap();
        }
        let parking = Parking::open(home.path()).unwrap();
        (home, parking)
    }

    fn park(parking: &Parking, members: &[&str]) -> bool {
        let members: Vec<_> = members.iter().map(|id| SessionId::from(*id)).collect();
        parking.park(&"root".into(), &members, &parking.projects().unwrap()).unwrap()
    }

    fn assert_all_in_place(home: &Path) {
        FILES.iter().for_each(|it| assert_eq!(fs::read_to_string(home.join(it)).unwrap(), *it));
    }

    #[test]
    fn a_family_comes_back_whole_however_far_its_parking_got() {
        for members in [&["root", "child"][..], &["root"], &["child"]] {
            let (home, parking) = home();
            assert!(park(&parking, members));
            assert_eq!(home.path().join("sessions/--w--").exists(), members.len() == 1);
            assert_eq!(parking.parked_roots().unwrap(), ["root"]);
            assert!(parking.bring_back(&"root".into()).unwrap());
            assert_all_in_place(home.path());
            assert!(parking.parked_roots().unwrap().is_empty());
        }
    }

    #[test]
    fn the_cache_keeps_only_the_sessions_that_are_in_place() {
        let (home, parking) = home();
        let is_cached = || {
            parking.trim_cache(&parking.projects().unwrap()).unwrap();
            home.path().join(FILES[3]).exists()
        };
        assert!(is_cached() && park(&parking, &["root"]) && !is_cached());
    }

    #[test]
    fn the_cache_loses_the_temporary_file_of_a_killed_dsh() {
        let (home, parking) = home();
        let left = home.path().join(CACHE).join(".8a320587.tmp");
        File::create(&left).unwrap();
        fs::create_dir(home.path().join(CACHE).join("folder.tmp")).unwrap();
        parking.trim_cache(&parking.projects().unwrap()).unwrap();
        assert!(!left.exists());
        assert_all_in_place(home.path());
    }

    #[test]
    fn a_family_stays_while_a_dsh_holds_any_member() {
        let (home, parking) = home();
        let held = File::create(home.path().join("sessions/--w--/child/session.lock")).unwrap();
        held.lock().unwrap();
        assert!(!park(&parking, &["root", "child"]));
        assert_all_in_place(home.path());
    }

    #[test]
    fn a_stray_lock_gives_way_and_another_log_does_not() {
        for (stray, comes_back) in [("session.lock", true), ("log", false)] {
            let (home, parking) = home();
            assert!(park(&parking, &["root"]));
            let live = home.path().join("sessions/--w--/root");
            fs::create_dir(&live).unwrap();
            fs::write(live.join(stray), "newer").unwrap();
            parking.bring_back(&"root".into()).unwrap();
            assert_eq!(fs::read_to_string(live.join("log")).unwrap() == FILES[0], comes_back);
            assert_eq!(parking.parked_roots().unwrap().is_empty(), comes_back);
        }
    }

    #[test]
    fn an_id_is_never_a_path() {
        let (_home, parking) = home();
        for id in ["", "..", "../../sessions", "a/b", "\0", &"x".repeat(300)] {
            assert!(!parking.bring_back(&id.into()).unwrap(), "{id:?}");
        }
    }
}
