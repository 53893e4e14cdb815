//! `sandboxes/AGENT/CALLER/` in the data folder: all that one caller has at one agent.
//!
//! A sandbox can write inside the three folders in it, but not to it. So their own paths can be trusted, and
//! no path below them.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::user;
use crate::atomic::replace;
use crate::ids::{AgentId, CallerId};

/// The file with the caller's name, which may be any text.
const CALLER: &str = "caller";

#[derive(Clone, Debug)]
pub struct CallerFolder {
    pub caller: CallerId,
    pub path: PathBuf,
}

/// The folder that holds those of all the agent's callers.
pub fn root(data_dir: &Path, agent: &AgentId) -> PathBuf {
    data_dir.join("sandboxes").join(agent.as_str())
}

impl CallerFolder {
    pub fn new(root: &Path, caller: &CallerId) -> Self {
        let readable = caller.name().unwrap_or("anonymous").chars();
        let readable: String = readable.filter(char::is_ascii_alphanumeric).take(32).collect();
        let hash = hex::encode(&Sha256::digest(caller.as_stored())[..12]);
        Self { caller: caller.clone(), path: root.join(format!("{readable}-{hash}")) }
    }

    pub fn all(root: &Path) -> Vec<Self> {
        let entries = fs::read_dir(root).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| fs::read_to_string(entry.path().join(CALLER)).ok());
        names.map(|name| Self::new(root, &CallerId::from_stored(&name))).collect()
    }

    pub fn create(&self) -> io::Result<()> {
        for folder in self.writable() {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            user::give(rustix::fs::CWD, &folder)?;
        }
        let file = self.path.join(CALLER);
        if file.exists() { Ok(()) } else { replace(&file, self.caller.as_stored(), 0o600) }
    }

    pub fn dsh_home(&self) -> PathBuf {
        self.path.join("dsh-home")
    }

    /// `$HOME`
    pub fn home(&self) -> PathBuf {
        self.path.join("home")
    }

    pub fn workspaces(&self) -> PathBuf {
        self.path.join("workspaces")
    }

    /// It is there while the caller's last worker had nothing left to do or to report when it stopped.
    pub fn settled(&self) -> PathBuf {
        self.path.join("settled")
    }

    fn writable(&self) -> [PathBuf; 3] {
        [self.dsh_home(), self.home(), self.workspaces()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_gets_a_folder_of_its_own_and_is_read_back() {
        let root = tempfile::tempdir().unwrap();
        let mut names = ["", "anonymous", "../ann", "ann", "Ann", "ann\n", &"é".repeat(300)];
        for name in names {
            CallerFolder::new(root.path(), &CallerId::from_stored(name)).create().unwrap();
        }
        let mut found = CallerFolder::all(root.path());
        assert!(found.iter().all(|folder| folder.path.parent() == Some(root.path())));
        found.sort_by_key(|folder| folder.caller.clone());
        names.sort_unstable();
        assert_eq!(found.iter().map(|it| it.caller.as_stored()).collect::<Vec<_>>(), names);
    }
}
