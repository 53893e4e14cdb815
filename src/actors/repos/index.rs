//! The relay's own index of a context's commit, and the repository in which git reads a workspace with it.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tokio::io::AsyncBufReadExt;
use tokio::process::Command;

use super::script::Script;
use super::{RepoError, Shared};
use crate::actors::pool::Home;
use crate::archive::Excludes;
use crate::domain::repo::name_each;
use crate::domain::task::Context;
use crate::git::{self, Output};
use crate::offload::blocking;
use crate::sandbox::{Shown, user};
use crate::stores::repos::{CheckoutRecord, ContextFolder, copy_index};
use crate::stores::trash::remove_tree;

/// A script that has made an index ends with `eval "$LIST"`.
const LIST: &str = r#"
"$GIT" ls-files -z --stage
"$GIT" ls-files -z -t ':(attr:filter=lfs)'
"$GIT" ls-files -z --eol ':(attr:text)' ':(attr:!text eol=crlf)' ':(attr:!text eol=lf)'
"#;
const READ_TREE: &str = r#"
"$GIT" init --quiet --template= --object-format="$FORMAT"
"$GIT" read-tree "$BASE"
eval "$LIST"
"#;
const WRITE_MISSING: &str = r#""$GIT" checkout-index --quiet -z --stdin <"$GIT_DIR/paths" || :"#;

#[derive(Default)]
pub struct Indexed {
    pub submodules: Vec<Vec<u8>>,
    pub lfs_files: Vec<Vec<u8>>,
    files: Vec<Vec<u8>>,
    /// Committed with CRLF against their attributes, so git would call them changed whenever it reads them.
    unnormalized: Vec<Vec<u8>>,
}

impl Indexed {
    /// Runs the script, and keeps the index that it has made in `git_dir`.
    pub async fn by(
        script: &mut Command,
        git_dir: &Path,
        folder: &ContextFolder,
    ) -> Result<Self, RepoError> {
        let sort = async |output: &mut Output| {
            let (mut lines, mut indexed) = (output.split(0), Self::default());
            while let Some(line) = lines.next_segment().await? {
                let staged = || line.splitn(2, |byte| *byte == b'\t').nth(1).map(<[u8]>::to_vec);
                match line.strip_prefix(b"H ") {
                    Some(path) => indexed.lfs_files.push(path.to_vec()),
                    None if line.starts_with(b"160000 ") => indexed.submodules.extend(staged()),
                    None if line.starts_with(b"i/crlf") => indexed.unnormalized.extend(staged()),
                    None if line.starts_with(b"i/") => {}
                    None => indexed.files.extend(staged()),
                }
            }
            Ok::<_, RepoError>(indexed)
        };
        let (indexed, _) = git::read(script.env("LIST", LIST), sort).await?;
        let (index, folder) = (git_dir.join("index"), folder.clone());
        let submodules = ended_by_zeros(&indexed.submodules);
        let attributes = String::from_iter(indexed.unnormalized.iter().map(|it| as_it_is(it)));
        blocking(move || {
            fs::write(folder.submodules(), submodules)?;
            fs::write(folder.attributes(), attributes)?;
            copy_index(&index, &folder.index())
        })
        .await?;
        Ok(indexed)
    }

    pub fn omissions(&self) -> Vec<String> {
        name_each(&[
            ("submodules are not checked out", &self.submodules),
            ("files of Git LFS are only their pointers", &self.lfs_files),
        ])
    }
}

/// The line of attributes that leaves a file's line ends alone.
fn as_it_is(path: &[u8]) -> String {
    let quoted = |byte: u8| match byte.is_ascii_graphic() && !b"\"\\".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    format!("\"/{}\" -text\n", String::from_iter(pattern_of(path).into_iter().map(quoted)))
}

/// One that fits only this path. It does not begin as the path does, or `add` would take it for a request to add
/// an ignored folder.
pub fn pattern_of(path: &[u8]) -> Vec<u8> {
    let escaped = |(index, byte): (usize, &u8)| {
        let is_special = index == 0 || b"*?[\\".contains(byte);
        is_special.then_some(b'\\').into_iter().chain([*byte])
    };
    path.iter().enumerate().flat_map(escaped).collect()
}

pub fn ended_by_zeros(paths: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [path.as_ref(), b"\0"].concat()).collect()
}

/// A repository that lasts for one reading of a workspace. It borrows the objects of the context's commit.
pub struct Scratch {
    pub git_dir: PathBuf,
    work_tree: PathBuf,
    shown: Vec<Shown>,
    commit: String,
}

impl Shared {
    /// `fill` adds files to it.
    pub(super) async fn scratch(
        &self,
        (home, context): (&Home, &Context),
        record: &CheckoutRecord,
        access: fn(PathBuf) -> Shown,
        fill: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Scratch> {
        let (workspace, store) =
            (home.workspace(&context.workspace), self.folders.store_of(record));
        let (git_dir, work_tree) =
            (self.folders.of_context(&context.session_id).scratch(), workspace.location());
        let objects = store.clone().unwrap_or_else(|| work_tree.join(".git")).join("objects");
        let (made, is_sandboxed) = (git_dir.clone(), home.sandbox().is_some());
        blocking(move || {
            remove_tree(&made)?;
            fs::create_dir_all(made.join("objects/info")).and(fs::create_dir(made.join("info")))?;
            fs::write(made.join("objects/info/alternates"), objects.as_os_str().as_bytes())?;
            fill(&made)?;
            if is_sandboxed { user::give_all(&made) } else { Ok(()) }
        })
        .await?;
        // The workspace itself may have become a link, which a mount would follow on the host.
        let around = work_tree.parent().map(|parent| access(parent.to_owned()));
        let shown = around
            .into_iter()
            .chain(store.map(Shown::ReadOnly))
            .chain([Shown::Writable(git_dir.clone())]);
        Ok(Scratch {
            shown: shown.collect(),
            git_dir,
            work_tree,
            commit: record.checkout.commit.clone(),
        })
    }

    /// For a workspace that was not checked out here.
    pub(super) async fn index_again(
        &self,
        home: &Home,
        context: &Context,
        record: &CheckoutRecord,
    ) -> Result<Indexed, RepoError> {
        let scratch = self.scratch((home, context), record, Shown::Writable, |_| Ok(())).await?;
        let mut command = scratch.command(self, home, READ_TREE).await?;
        let indexed = Indexed::by(
            &mut command,
            &scratch.git_dir,
            &self.folders.of_context(&context.session_id),
        )
        .await?;

        // What the archive has left out would count as deleted.
        let excludes =
            Excludes::new(&self.config.tasks.gcs.archive_exclude).map_err(io::Error::other)?;
        let was_left_out = |path: &&Vec<u8>| {
            Path::new(OsStr::from_bytes(path)).ancestors().any(|it| excludes.covers(it))
        };
        let left_out = ended_by_zeros(indexed.files.iter().filter(was_left_out));
        if !left_out.is_empty() {
            let list = scratch.git_dir.join("paths");
            blocking(move || fs::write(&list, left_out).and_then(|()| user::give_all(&list)))
                .await?;
            git::bytes(&mut scratch.command(self, home, WRITE_MISSING).await?).await?;
        }
        Ok(indexed)
    }
}

impl Scratch {
    /// The script has the commit as `$BASE`, and its kind of hash as `$FORMAT`.
    pub async fn command(
        &self,
        shared: &Shared,
        home: &Home,
        text: &'static str,
    ) -> Result<Command, RepoError> {
        let Self { git_dir, work_tree, shown, commit } = self;
        let script =
            Script { git: shared.git().await?, home, git_dir, work_tree, shown: shown.clone() };
        let mut command = script.command_without_programs(text);
        command
            .env("BASE", commit)
            .env("FORMAT", if commit.len() == 40 { "sha1" } else { "sha256" });
        Ok(command)
    }
}
