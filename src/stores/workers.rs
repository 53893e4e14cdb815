//! `workers/` in the data folder: a folder for each launched dsh, for as long as it runs.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::atomic::replace;
use crate::ids::{AgentId, CallerId};
use crate::secret::Secret;
use crate::time::Timestamp;

const RECORD: &str = "worker.json";
const PRIVATE: u32 = 0o600;

/// What a later relay needs to adopt a worker, and what `doctor` shows of it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerRecord {
    pub agent: AgentId,
    /// Whose sandbox it is in, if it is in one.
    pub caller: Option<CallerId>,
    pub pid: u32,
    pub started_at: Timestamp,
    pub reason: String,
    pub fingerprint: String,
    /// Token included. Empty unless it may linger.
    pub url: Secret,
}

impl WorkerRecord {
    /// A killed relay leaves its records behind.
    pub fn runs(&self) -> bool {
        let pid = i32::try_from(self.pid).ok().and_then(Pid::from_raw);
        pid.is_some_and(|pid| test_kill_process(pid).is_ok())
    }
}

#[derive(Clone)]
pub struct WorkerFolders(PathBuf);

pub struct WorkerFolder(pub PathBuf);

impl WorkerFolders {
    pub fn of(data_dir: &Path) -> Self {
        Self(data_dir.join("workers"))
    }

    pub fn create(&self) -> io::Result<WorkerFolder> {
        let folder = self.0.join(Uuid::now_v7().to_string());
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        Ok(WorkerFolder(folder))
    }

    /// Newest first. One whose dsh never served has no record.
    pub fn list(&self) -> Vec<(WorkerFolder, Option<WorkerRecord>)> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut folders: Vec<_> = entries.map(|it| it.path()).filter(|it| it.is_dir()).collect();
        folders.sort();
        let read = |folder: PathBuf| {
            let json = fs::read(folder.join(RECORD)).unwrap_or_default();
            (WorkerFolder(folder), serde_json::from_slice(&json).ok())
        };
        folders.into_iter().rev().map(read).collect()
    }

    /// The token with which workers send their model requests. Lingering workers keep theirs, so with
    /// `is_kept` it lasts for as long as any worker's folder does.
    pub fn capture_token(&self, is_kept: bool) -> io::Result<Secret> {
        let file = self.0.join("token");
        let kept = fs::read_to_string(&file).ok().filter(|_| !self.list().is_empty());
        let token = kept.unwrap_or_else(|| Uuid::new_v4().simple().to_string());
        if is_kept {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            replace(&file, &token, PRIVATE)?;
        } else {
            let _ = fs::remove_file(file);
        }
        Ok(Secret::new(token))
    }
}

impl WorkerFolder {
    pub fn save(&self, record: &WorkerRecord) -> io::Result<()> {
        replace(&self.0.join(RECORD), &serde_json::to_string(record)?, PRIVATE)
    }

    /// What is left of it goes at the next start.
    pub fn remove(self) {
        let _ = fs::remove_dir_all(self.0);
    }
}
