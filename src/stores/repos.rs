//! `repos/` in the data folder. Everything here blocks.
//!
//! `cache/` has a bare repository for each of `[[repos]]`, and `contexts/SESSION/` what a diff needs.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tracing::warn;

use super::parking::absent_is_fine;
use super::trash::remove_tree;
use crate::atomic::replace;
use crate::config::Repo;
use crate::domain::repo::{Checkout, RepoRequest};
use crate::ids::{SessionId, TaskId};

const RECORD: &str = "checkout.json";

#[derive(Clone)]
pub struct RepoFolders(PathBuf);

#[derive(Clone)]
pub struct ContextFolder(pub PathBuf);

/// Its JSON is a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct CheckoutRecord {
    /// The one that made it.
    pub task_id: TaskId,
    pub request: RepoRequest,
    pub checkout: Checkout,
    pub branch: Option<String>,
    /// The bare repository that has its commit, from `repos/`. Without one, only the workspace has.
    pub store: Option<PathBuf>,
}

impl RepoFolders {
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("repos"))
    }

    pub fn contexts(&self) -> PathBuf {
        self.0.join("contexts")
    }

    pub fn of_context(&self, session_id: &SessionId) -> ContextFolder {
        ContextFolder(self.contexts().join(session_id.as_str()))
    }

    pub fn cache_of(&self, repo: &Repo) -> PathBuf {
        self.0.join("cache").join(format!("{}.git", hex::encode(&Sha256::digest(&repo.url)[..16])))
    }

    pub fn relative(&self, store: &Path) -> Option<PathBuf> {
        store.strip_prefix(&self.0).ok().map(Path::to_owned)
    }

    /// If it is still there.
    pub fn store_of(&self, record: &CheckoutRecord) -> Option<PathBuf> {
        Some(self.0.join(record.store.as_ref()?)).filter(|store| store.exists())
    }

    pub fn remove_other_caches(&self, repos: &[Repo]) {
        let kept = Vec::from_iter(repos.iter().map(|repo| self.cache_of(repo)));
        let paths =
            fs::read_dir(self.0.join("cache")).into_iter().flatten().flatten().map(|it| it.path());
        for path in paths.filter(|path| !kept.contains(&path.with_extension("git"))) {
            if let Err(error) = remove_tree(&path) {
                warn!(%error, folder = %path.display(), "cannot remove a repository's cache");
            }
        }
    }
}

impl ContextFolder {
    pub fn has_checkout(&self) -> bool {
        self.0.join(RECORD).exists()
    }

    pub fn record(&self) -> io::Result<Option<CheckoutRecord>> {
        let json = absent_is_fine(fs::read(self.0.join(RECORD)))?;
        json.map(|json| serde_json::from_slice(&json)).transpose().map_err(|error| {
            io::Error::new(ErrorKind::InvalidData, format!("{RECORD} cannot be read: {error}"))
        })
    }

    /// The last step of a checkout.
    pub fn save(&self, record: &CheckoutRecord) -> io::Result<()> {
        replace(&self.0.join(RECORD), &serde_json::to_string(record)?, 0o600)
    }

    /// For a repository that is not cached.
    pub fn store(&self) -> PathBuf {
        self.0.join("source.git")
    }

    /// As it was after the checkout. It spares a diff from reading the files that have not been touched.
    pub fn index(&self) -> PathBuf {
        self.0.join("index")
    }

    /// Their paths, each ended by a zero byte.
    pub fn submodules(&self) -> PathBuf {
        self.0.join("submodules")
    }

    /// They win over those of the workspace.
    pub fn attributes(&self) -> PathBuf {
        self.0.join("attributes")
    }

    /// The repository of one diff.
    pub fn scratch(&self) -> PathBuf {
        self.0.join("scratch.git")
    }
}

/// With its time, by which git tells the files that may have changed within the same second.
pub fn copy_index(from: &Path, to: &Path) -> io::Result<()> {
    let (mut from, mut to) = (File::open(from)?, File::create(to)?);
    io::copy(&mut from, &mut to)?;
    to.set_modified(from.metadata()?.modified()?)
}
