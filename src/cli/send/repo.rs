//! `send --repo`: names a repository, or uploads a local one as it is. It writes nothing into that.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use reqwest::Method;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use tokio::process::Command;
use tokio_util::io::ReaderStream;

use super::SendError;
use crate::a2a::RepoOption;
use crate::cli::remote::Remote;
use crate::git::{self, Git, GitError};
use crate::ids::ContextId;
use crate::services::contexts::context_path;
use crate::stores::repos::copy_index;

const CHUNK_BYTES: usize = 256 << 10;
/// Each would have git write to the user's repository, or run something there.
const SETTINGS: &str =
    "-c core.splitIndex=false -c core.fsmonitor=false -c core.hooksPath=/dev/null";
/// A git hook that runs `send` has these.
const LOCATIONS: [&str; 4] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"];

pub enum Repo {
    Folder(PathBuf),
    Remote(RepoOption),
}

impl Repo {
    /// A folder that is no repository's top does not hide the name of one.
    pub fn parse(text: &str) -> Self {
        let is_url = text.contains("://") || text.starts_with("git@");
        let is_path = text.contains('/') || [".", ".."].contains(&text);
        match !is_url && (is_path || Path::new(text).join(".git").exists()) {
            true => Self::Folder(text.into()),
            false => Self::Remote(RepoOption::of_name_or_url(text.to_owned())),
        }
    }
}

/// Of the working tree, or of `reference`.
pub async fn upload(
    remote: &Remote,
    context_id: &ContextId,
    (folder, reference): (&Path, Option<&str>),
    note: &mut impl FnMut(&str),
) -> Result<(), SendError> {
    let (git, scratch) = (Git::find().await?, tempfile::tempdir()?);
    let snapshot = Snapshot { git: &git, folder, git_dir: scratch.path().join("repo.git") };
    let (bundle, failed) =
        (scratch.path().join("bundle"), |source| SendError::Repo { folder: folder.into(), source });
    snapshot.write(reference, &bundle, note).await.map_err(failed)?;
    let file = tokio::fs::File::open(bundle).await?;
    let bytes = file.metadata().await?.len();
    note(&format!("uploading {}", HumanBytes(bytes)));
    let path = format!("{}/bundle", context_path(&remote.agent_path(), context_id));
    let request = remote.slow_request(Method::PUT, &path)?.header(CONTENT_LENGTH, bytes);
    let body = reqwest::Body::wrap_stream(ReaderStream::with_capacity(file, CHUNK_BYTES));
    remote.send(request.header(CONTENT_TYPE, "application/x-git-bundle").body(body)).await?;
    Ok(())
}

struct Snapshot<'a> {
    git: &'a Git,
    folder: &'a Path,
    /// A bare repository that borrows the user's objects, and gets the new ones.
    git_dir: PathBuf,
}

impl Snapshot<'_> {
    async fn write(
        &self,
        reference: Option<&str>,
        bundle: &Path,
        note: &mut impl FnMut(&str),
    ) -> Result<(), GitError> {
        if !self.ask(&["rev-parse", "--show-prefix"]).await?.is_empty() {
            note("sending the whole repository; the diff's paths are from its top");
        }
        let format =
            format!("--object-format={}", self.ask(&["rev-parse", "--show-object-format"]).await?);
        git::bytes(self.in_scratch().args(["init", "--quiet", "--bare", "--template=", &format]))
            .await?;
        std::fs::write(
            self.git_dir.join("objects/info/alternates"),
            self.path_of("objects").await?.as_os_str().as_bytes(),
        )?;

        let asked = format!("{}^{{commit}}", reference.unwrap_or("HEAD"));
        let head = match (
            self.ask(&["rev-parse", "--verify", "--end-of-options", &asked]).await,
            reference,
        ) {
            (Ok(head), _) => Some(head),
            (Err(_), Some(name)) => {
                return Err(GitError::Failed(format!("there is no commit {name:?}")));
            }
            (Err(_), None) => None,
        };
        let head_tree = match &head {
            Some(head) => Some(self.ask(&["rev-parse", &format!("{head}^{{tree}}")]).await?),
            None => None,
        };
        let tree = match head_tree.clone().filter(|_| reference.is_some()) {
            Some(tree) => tree,
            None => self.working_tree(note).await?,
        };
        // A bundle cannot have a part of a history.
        let parent = if self.has_whole_history().await? { head } else { None };
        let commit = match parent {
            Some(head) if head_tree.as_ref() == Some(&tree) => head,
            parent => {
                let mut command = self.in_scratch();
                command.args([
                    "commit-tree",
                    "--no-gpg-sign",
                    "-m",
                    "The tree as it was sent",
                    &tree,
                ]);
                git::line(command.args(parent.iter().flat_map(|it| ["-p", it]))).await?
            }
        };
        let current = self
            .ask(&["symbolic-ref", "--quiet", "HEAD"])
            .await
            .ok()
            .filter(|_| reference.is_none());
        let branch = current.unwrap_or_else(|| "refs/heads/main".to_owned());
        git::bytes(self.in_scratch().args(["update-ref", &branch, &commit])).await?;
        let mut bundling = self.in_scratch();
        match git::bytes(bundling.args(["bundle", "create", "--quiet"]).arg(bundle).arg(&branch))
            .await
        {
            Err(GitError::Failed(said)) if said.contains("unable to read") => {
                Err(GitError::Failed(format!(
                    "{said}\na partial clone must have all of the commit checked out"
                )))
            }
            bundled => bundled.map(drop),
        }
    }

    /// With the user's settings, so that line ends and filters are as `git apply` will expect them.
    async fn working_tree(&self, note: &mut impl FnMut(&str)) -> Result<String, GitError> {
        let (index, own) = (self.git_dir.join("index"), self.path_of("index").await?);
        if own.exists() {
            copy_index(&own, &index)?;
        }
        let staging = |arguments: &[&str]| {
            let mut command = self.in_folder();
            command
                .args(["-c", "core.safecrlf=false"])
                .args(arguments)
                .env("GIT_INDEX_FILE", &index);
            command.env("GIT_OBJECT_DIRECTORY", self.git_dir.join("objects"));
            command
        };
        let mut adding = staging(&["add", "--all", "--sparse", "--no-warn-embedded-repo"]);
        let ((), warnings) = git::read(&mut adding, async |_| Ok::<_, GitError>(())).await?;
        if !warnings.is_empty() {
            note(&git::last_words(&warnings));
        }
        git::line(&mut staging(&["write-tree"])).await
    }

    async fn has_whole_history(&self) -> Result<bool, GitError> {
        let promisors =
            ["config", "--get-regexp", r"^(remote\..*\.promisor|extensions\.partialclone)$"];
        let is_shallow = self.ask(&["rev-parse", "--is-shallow-repository"]).await? == "true";
        Ok(!is_shallow && self.ask(&promisors).await.is_err())
    }

    async fn path_of(&self, name: &str) -> Result<PathBuf, GitError> {
        let mut command = self.in_folder();
        let path =
            git::bytes(command.args(["rev-parse", "--path-format=absolute", "--git-path", name]))
                .await?;
        Ok(OsStr::from_bytes(path.trim_ascii_end()).into())
    }

    async fn ask(&self, arguments: &[&str]) -> Result<String, GitError> {
        git::line(self.in_folder().args(arguments)).await
    }

    fn in_folder(&self) -> Command {
        let mut command = self.git.command();
        command.arg("-C").arg(self.folder).args(SETTINGS.split(' ')).env("GIT_OPTIONAL_LOCKS", "0");
        LOCATIONS.into_iter().for_each(|name| _ = command.env_remove(name));
        command
    }

    fn in_scratch(&self) -> Command {
        let mut command = git::isolate(self.git.command(), &[]);
        command.env("GIT_DIR", &self.git_dir);
        command
    }
}
