//! All that has changed in a workspace since its checkout, as a patch for `git apply`.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tracing::info;

use super::index::{ended_by_zeros, pattern_of};
use super::{RepoError, Shared, within};
use crate::a2a::Artifact;
use crate::actors::pool::Home;
use crate::domain::repo::{Checkout, DIFF_ID, DiffSummary, name_each};
use crate::domain::task::{Context, DiffOrder, Diffed};
use crate::git::{self, GitError, Output};
use crate::offload::blocking;
use crate::sandbox::Shown;
use crate::stores::files::url_path;
use crate::stores::repos::{CheckoutRecord, copy_index};
use crate::stores::trash::remove_tree;

const TIME_LIMIT: Duration = Duration::from_mins(5);
const FILE_NAME: &str = "changes.diff";
const MEDIA_TYPE: &str = "text/x-diff";

const DIFF: &str = r#"
"$GIT" init --quiet --template= --object-format="$FORMAT"
# The files that the agent has added although they are ignored. Its index is only data.
[ ! -f .git/index ] || GIT_INDEX_FILE=.git/index "$GIT" ls-files -z --cached --ignored --exclude-standard >"$GIT_DIR/forced" 2>/dev/null &
# A file from the same second as the index must be read. `add` would also store each, if its store is read-only.
"$GIT" update-index -q --ignore-submodules --refresh >/dev/null 2>&1 || :
# `add` would ask each submodule for its status.
[ ! -s "$GIT_DIR/submodules" ] || "$GIT" update-index --remove -z --stdin <"$GIT_DIR/submodules"
# It exits with 1 if it has left something out, and gives up at a file that goes just as it is read.
for attempt in 1 2 3; do
    status=0
    said=$("$GIT" add --all --ignore-errors --no-warn-embedded-repo --pathspec-file-nul --pathspec-from-file="$GIT_DIR/paths" 2>&1) || status=$?
    [ $status -gt 1 ] || break
done
printf '%s\n' "$said" >&2
[ $status -le 1 ]
wait
[ ! -s "$GIT_DIR/forced" ] || "$GIT" update-index --add --remove -z --stdin <"$GIT_DIR/forced" || :
exec "$GIT" diff-index --cached --raw --numstat --patch --binary --find-renames --ignore-submodules=none "$BASE" --
"#;

pub struct Patch {
    pub file: NamedTempFile,
    pub checkout: Checkout,
    pub summary: DiffSummary,
    /// What of the workspace is not in it, in words.
    pub omissions: Vec<String>,
}

impl Shared {
    /// The patch as a task's artifact.
    pub(super) async fn diff(&self, home: &Home, order: &DiffOrder) -> Result<Diffed, RepoError> {
        let Patch { file, summary, omissions, .. } = self.patch(home, &order.context).await?;
        let url = format!("{}{}", order.base_url, url_path(&order.task_id, DIFF_ID, FILE_NAME));
        let files = self.files.clone();
        let part = blocking(move || files.keep_as_part(file, FILE_NAME, MEDIA_TYPE, url)).await?;
        let metadata =
            if let Value::Object(members) = json!(summary) { members } else { Default::default() };
        let (artifact_id, name, description) =
            (DIFF_ID.to_owned(), DIFF_ID.to_owned(), summary.to_string());
        Ok(Diffed {
            artifact: Artifact { artifact_id, name, description, parts: vec![part], metadata },
            omissions,
        })
    }

    pub(super) async fn patch(&self, home: &Home, context: &Context) -> Result<Patch, RepoError> {
        let (session, began) = (context.session_id.as_str(), Instant::now());
        let alone = self.contexts.acquire(&context.session_id).await;
        let patch = within(TIME_LIMIT, self.make_patch(home, context)).await;
        match &patch {
            Ok(_) => info!(session, ms = began.elapsed().as_millis(), "made a diff"),
            Err(error) => info!(session, %error, "cannot make a diff"),
        }
        let scratch = self.folders.of_context(&context.session_id).scratch();
        tokio::task::spawn_blocking(move || drop((remove_tree(&scratch), alone)));
        patch
    }

    async fn make_patch(&self, home: &Home, context: &Context) -> Result<Patch, RepoError> {
        let folder = self.folders.of_context(&context.session_id);
        let record = folder.record()?.ok_or(RepoError::NoCheckout)?;
        match self.patch_from(home, context, &record).await {
            // A cache that has been made anew may lack the commit.
            Err(RepoError::Git(GitError::Failed(said))) if said.contains("bad object") => {
                self.patch_from(home, context, &CheckoutRecord { store: None, ..record }).await
            }
            patch => patch,
        }
    }

    async fn patch_from(
        &self,
        home: &Home,
        context: &Context,
        record: &CheckoutRecord,
    ) -> Result<Patch, RepoError> {
        let (folder, files) = (self.folders.of_context(&context.session_id), self.files.clone());
        let listed = tokio::fs::read(folder.submodules()).await?;
        let submodules = Vec::from_iter(
            listed.split(|byte| *byte == 0).filter(|it| !it.is_empty()).map(<[u8]>::to_vec),
        );
        let but_submodules = ended_by_zeros(
            submodules.iter().map(|it| [b":(exclude,glob)".to_vec(), pattern_of(it)].concat()),
        );
        let fill = move |git_dir: &Path| {
            fs::write(git_dir.join("submodules"), listed)?;
            fs::write(git_dir.join("paths"), but_submodules)?;
            fs::copy(folder.attributes(), git_dir.join("info/attributes"))?;
            copy_index(&folder.index(), &git_dir.join("index"))
        };
        let scratch = self.scratch((home, context), record, Shown::ReadOnly, fill).await?;

        let draft = files.store.draft()?;
        let mut patch = tokio::fs::File::from_std(draft.as_file().try_clone()?);
        let read = async |output: &mut Output| {
            let changes = Changes::read(output).await?;
            let mut allowed = output.take(files.max_bytes.saturating_add(1));
            if tokio::io::copy_buf(&mut allowed, &mut patch).await? > files.max_bytes {
                return Err(RepoError::TooLarge(files.max_bytes, "limits.presented_file_bytes"));
            }
            patch.flush().await?;
            Ok(changes)
        };
        let (mut changes, warnings) =
            git::read(&mut scratch.command(self, home, DIFF).await?, read).await?;

        let workspace = home.workspace(&context.workspace);
        let filled = blocking(move || {
            let root = workspace.open()?;
            let has_files = |path: &Vec<u8>| {
                root.read_dir(OsStr::from_bytes(path)).is_ok_and(|mut it| it.next().is_some())
            };
            io::Result::Ok(Vec::from_iter(submodules.into_iter().filter(has_files)))
        })
        .await?;
        changes.nested.extend(filled);

        let mut omissions = name_each(&[
            ("the diff has no files of nested repositories or submodules", &changes.nested),
            ("the diff deletes submodules, also if they were only moved", &changes.unlinked),
        ]);
        if !warnings.is_empty() {
            omissions.push(format!(
                "the diff may lack files, since git says: {}",
                git::last_words(&warnings)
            ));
        }
        let summary =
            DiffSummary { base_commit: record.checkout.commit.clone(), ..changes.summary };
        Ok(Patch { file: draft, checkout: record.checkout.clone(), summary, omissions })
    }
}

#[derive(Default)]
struct Changes {
    summary: DiffSummary,
    /// The repositories that are new, and those that are gone.
    nested: Vec<Vec<u8>>,
    unlinked: Vec<Vec<u8>>,
}

impl Changes {
    /// From the lines of `--raw` and `--numstat`, up to the patch.
    async fn read(output: &mut Output) -> io::Result<Self> {
        let (mut lines, mut changes) = (output.lines(), Self::default());
        while let Some(line) = lines.next_line().await?.filter(|line| !line.is_empty()) {
            let Some(raw) = line.strip_prefix(':') else {
                // A binary file has a dash for each.
                let mut counts = line.split('\t').map(|count| count.parse().unwrap_or(0));
                changes.summary.insertions += counts.next().unwrap_or(0);
                changes.summary.deletions += counts.next().unwrap_or(0);
                continue;
            };
            changes.summary.files_changed += 1;
            let (mut modes, path) = (raw.split(' '), raw.rsplit('\t').next().map(Vec::from));
            match [modes.next(), modes.next()].map(|mode| mode == Some("160000")) {
                [false, true] => changes.nested.extend(path),
                [true, false] => changes.unlinked.extend(path),
                _ => {}
            }
        }
        Ok(changes)
    }
}
