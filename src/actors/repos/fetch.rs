//! Fetches into a store, which is a bare repository of the relay's, and finds a commit there.

use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::HumanBytes;
use tokio::io::AsyncBufReadExt;
use tokio::process::Command;
use walkdir::WalkDir;

use super::RepoError;
use super::remote::Remote;
use crate::domain::repo::is_commit_id;
use crate::git::{self, Git, GitError, Output};
use crate::offload::blocking;
use crate::stores::trash::{remove_tree, size_of};

const BRANCHES_AND_TAGS: [&str; 2] = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"];
/// Where what is neither is fetched to.
const OTHER_REF: &str = "refs/dsh-relay/fetched";
const LIMIT: &str = "limits.repo_bytes";
const MAX_ENTRIES: u64 = 1_000_000;
const MEASURE_EVERY: Duration = Duration::from_millis(250);
const MEASURES_PER_REPORT: u32 = 8;

/// Hold the store's lock.
pub struct Store<'a> {
    pub git: &'a Git,
    pub path: &'a Path,
    pub remote: &'a Remote,
    pub max_bytes: u64,
    pub report: &'a dyn Fn(String),
}

pub struct Commit {
    pub id: String,
    /// If it was asked for as one.
    pub branch: Option<String>,
}

impl Store<'_> {
    /// As the remote has it now. Without a reference, the head of its default branch.
    pub async fn commit(&self, reference: Option<&str>) -> Result<Commit, RepoError> {
        let is_new = !self.path.exists();
        if is_new {
            self.clone_remote().await?;
        }
        let Some(reference) = reference else { return self.default_branch(is_new).await };
        if is_commit_id(reference)
            && let Some(id) = self.resolve(reference).await?
        {
            return Ok(Commit { id, branch: None });
        }
        if !is_new {
            self.fetch(&BRANCHES_AND_TAGS).await?;
        }
        let branch = reference.trim_start_matches("refs/heads/");
        if let Some(id) = self.resolve(&format!("refs/heads/{branch}")).await? {
            return Ok(Commit { id, branch: Some(branch.to_owned()) });
        }
        let mut found = self.resolve(reference).await?;
        // Such as the head of a pull request.
        if found.is_none() {
            found = match self.fetch(&[&format!("+{reference}:{OTHER_REF}")]).await {
                Err(RepoError::Git(GitError::Failed(said)))
                    if !said.contains("unable to access") =>
                {
                    None
                }
                fetched => fetched.and(self.resolve(OTHER_REF).await)?,
            };
        }
        let id = found.ok_or_else(|| RepoError::UnknownRef(reference.to_owned()))?;
        Ok(Commit { id, branch: None })
    }

    async fn default_branch(&self, is_new: bool) -> Result<Commit, RepoError> {
        let mut head = "HEAD";
        if !is_new {
            let [branches, tags] = BRANCHES_AND_TAGS;
            match self.fetch(&[branches, tags, &format!("+HEAD:{OTHER_REF}")]).await {
                Err(RepoError::Git(GitError::Failed(said))) if said.contains("find remote ref") => {
                    self.fetch(&BRANCHES_AND_TAGS).await?;
                }
                fetched => head = fetched.map(|()| OTHER_REF)?,
            }
        }
        let mut listing = self.command();
        listing.args([
            "for-each-ref",
            "--format=%(objectname) %(refname:strip=2) %(HEAD)",
            "refs/heads",
        ]);
        let listed = git::line(&mut listing).await?;
        let mut branches = Vec::from_iter(listed.lines().filter_map(|line| line.split_once(' ')));
        branches.sort_by_key(|(_, name)| !name.ends_with('*'));
        let id = match (self.resolve(head).await?, &branches[..]) {
            (Some(id), _) => id,
            // As in a bundle of one branch.
            (None, [(id, _)]) => (*id).to_owned(),
            (None, _) => return Err(RepoError::NoDefaultBranch),
        };
        let branch = branches.iter().find(|(head, _)| *head == id);
        Ok(Commit { branch: branch.map(|(_, name)| name.trim_end_matches([' ', '*']).into()), id })
    }

    /// A small repository can unfold into any number of files.
    pub async fn check_size(&self, commit: &str) -> Result<(), RepoError> {
        let add_up = async |output: &mut Output| {
            let (mut line, mut entries, mut bytes) = (Vec::new(), 0, 0_u64);
            while output.read_until(0, &mut line).await? > 0 {
                let fields = line.split(|byte| *byte == b'\t').next().unwrap_or_default();
                let size =
                    str::from_utf8(fields).ok().and_then(|it| it.rsplit(' ').next()?.parse().ok());
                (entries, bytes) = (entries + 1, bytes.saturating_add(size.unwrap_or(0)));
                if bytes > self.max_bytes {
                    return Err(RepoError::TooLarge(self.max_bytes, LIMIT));
                }
                if entries > MAX_ENTRIES {
                    return Err(RepoError::TooManyFiles(MAX_ENTRIES));
                }
                line.clear();
            }
            Ok(())
        };
        git::read(self.command().args(["ls-tree", "-r", "-t", "-l", "-z", commit]), add_up)
            .await
            .map(drop)
    }

    async fn clone_remote(&self) -> Result<(), RepoError> {
        let draft = self.path.with_extension("new");
        let remove_draft = || {
            let draft = draft.clone();
            blocking(move || remove_tree(&draft))
        };
        remove_draft().await?;
        let mut command = self.limited();
        command.args(["clone", "--quiet", "--bare", "--no-local", "--template="]);
        match self.download(command.args(self.remote.arguments()).arg(&draft), &draft).await {
            Ok(()) => Ok(fs::rename(&draft, self.path)?),
            Err(error) => remove_draft().await.map_err(Into::into).and(Err(error)),
        }
    }

    async fn fetch(&self, refspecs: &[&str]) -> Result<(), RepoError> {
        let path = self.path.to_owned();
        blocking(move || remove_leftovers(&path)).await;
        let mut command = self.command();
        command.args(["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--no-auto-gc"]);
        // It would also delete a ref that a short name is about to be fetched to.
        command.args(refspecs.starts_with(&BRANCHES_AND_TAGS).then_some("--prune"));
        self.download(command.args(self.remote.arguments()).args(refspecs), self.path).await?;
        // By itself, since the store is twice its size meanwhile.
        Ok(git::bytes(self.command().args(["gc", "--auto", "--quiet"])).await.map(drop)?)
    }

    /// Ends the command once the folder is too large.
    async fn download(&self, command: &mut Command, into: &Path) -> Result<(), RepoError> {
        let measure = async || {
            let objects = into.join("objects");
            match blocking(move || size_of(&objects)).await {
                bytes if bytes > self.max_bytes => Err(RepoError::TooLarge(self.max_bytes, LIMIT)),
                bytes => Ok(bytes),
            }
        };
        let watching = async {
            loop {
                let mut bytes = 0;
                for _ in 0..MEASURES_PER_REPORT {
                    tokio::time::sleep(MEASURE_EVERY).await;
                    bytes = measure().await?;
                }
                (self.report)(format!("{} so far", HumanBytes(bytes)));
            }
        };
        tokio::select! {
            done = git::bytes(command) => done.map_err(|error| self.remote.explain(error))?,
            too_large = watching => return Result::<Infallible, _>::map(too_large, drop),
        };
        measure().await.map(drop)
    }

    async fn resolve(&self, name: &str) -> Result<Option<String>, RepoError> {
        let mut command = self.command();
        command.args(["rev-parse", "--verify", "--end-of-options", &format!("{name}^{{commit}}")]);
        match git::line(&mut command).await {
            Err(GitError::Failed(_)) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn command(&self) -> Command {
        let mut command = self.limited();
        command.env("GIT_DIR", self.path);
        command
    }

    fn limited(&self) -> Command {
        let mut command = self.remote.command(self.git);
        command.env("GIT_ALLOC_LIMIT", super::script::LARGEST_ALLOCATION);
        command
    }
}

/// Those of a git that was killed. A lock would fail every later fetch.
fn remove_leftovers(store: &Path) {
    let is_leftover = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_draft = name.starts_with("tmp_") || name.starts_with(".tmp-");
        name.ends_with(".lock") || (is_draft && path.starts_with(store.join("objects")))
    };
    let paths = WalkDir::new(store).into_iter().flatten().map(|entry| entry.into_path());
    paths.filter(is_leftover).for_each(|path| drop(fs::remove_file(path)));
}
