//! Finds a context's checkout, or makes it. A workspace appears whole or not at all.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use tracing::info;

use super::fetch::{Commit, Store};
use super::index::Indexed;
use super::remote::Remote;
use super::script::Script;
use super::{CheckoutNews, RepoError, Shared, within};
use crate::actors::pool::Home;
use crate::archive::{CHECKOUT_MARKER, RESTORED_MARKER};
use crate::domain::repo::{Checkout, RepoRequest, Source, is_commit_id, is_ref_name};
use crate::domain::task::{CheckedOut, CheckoutOrder};
use crate::git;
use crate::net::Guard;
use crate::offload::blocking;
use crate::sandbox::{Shown, user};
use crate::stores::bundles::{Bundles, UNTIL_A_MESSAGE, UNTIL_A_RESTART};
use crate::stores::repos::{CheckoutRecord, ContextFolder};
use crate::stores::trash::remove_tree;
use crate::stores::workspace::Workspace;

const TIME_LIMIT: Duration = Duration::from_mins(30);
const MARKER_BYTES: u64 = 64 << 10;

/// The ref keeps the commit in the workspace, whatever becomes of its branch.
const CHECK_OUT: &str = r#"
if [ -n "$ORIGIN" ]; then "$GIT" config remote.origin.url "$ORIGIN"; else "$GIT" config --remove-section remote.origin; fi
"$GIT" update-ref refs/dsh-relay/base "$BASE"
if [ -n "$BRANCH" ]; then set -- -B "$BRANCH"; else set -- --detach; fi
"$GIT" checkout --quiet --force "$@" "$BASE" --
eval "$LIST"
"#;

/// One context's checkout, while it is found or made.
struct Job<'a> {
    shared: &'a Shared,
    home: &'a Home,
    order: &'a CheckoutOrder,
    folder: ContextFolder,
    workspace: Workspace,
    report: &'a dyn Fn(String),
}

impl Shared {
    pub(super) async fn check_out(
        &self,
        home: &Home,
        order: &CheckoutOrder,
        news: &UnboundedSender<CheckoutNews>,
    ) -> Result<Option<CheckedOut>, String> {
        let (context, began) = (&order.context, Instant::now());
        let _alone = self.contexts.acquire(&context.session_id).await;
        let (folder, workspace) =
            (self.folders.of_context(&context.session_id), home.workspace(&context.workspace));
        let had_checkout = folder.has_checkout();
        let report = &|text| drop(news.send(CheckoutNews::Progress(text)));
        let job = Job { shared: self, home, order, folder, workspace, report };
        let done = tokio::select! {
            done = within(TIME_LIMIT, job.run()) => done,
            () = news.closed() => Err(RepoError::NoCheckout),
        };
        let Job { folder, workspace, .. } = job;
        if done.is_err() {
            let unused = Some(folder).filter(|it| !it.has_checkout()).map(|it| it.0);
            let leftovers = unused.into_iter().chain([workspace.staging()]);
            blocking(move || leftovers.for_each(|it| drop(remove_tree(&it)))).await;
        }
        if order.asked.as_ref().is_some_and(|asked| asked.source == Source::Upload) {
            let (bundles, context) = (Bundles::new(&self.config.data_dir), context.clone());
            let (namespace, may_be_tried_again) = (context.namespace(), done.is_err());
            let _ = blocking(move || match may_be_tried_again {
                true => bundles.keep(&namespace, &context.id, UNTIL_A_MESSAGE).map(drop),
                false => bundles.remove(&namespace, Some(&context.id)),
            })
            .await;
        }
        let session = context.session_id.as_str();
        match &done {
            Ok(Some(CheckedOut { checkout, .. })) if !had_checkout => {
                info!(
                    session,
                    commit = checkout.commit,
                    ms = began.elapsed().as_millis(),
                    "checked out"
                );
            }
            Err(error) if !news.is_closed() => info!(session, %error, "cannot check out"),
            _ => {}
        }
        done.map_err(|error| {
            let name = order.asked.as_ref().or(order.default.as_ref());
            let name = name.map_or("the repository".to_owned(), ToString::to_string);
            format!("Cannot check out {name}: {}", self.describe(&error))
        })
    }
}

impl Job<'_> {
    async fn run(&self) -> Result<Option<CheckedOut>, RepoError> {
        let CheckoutOrder { task_id, asked, default, .. } = self.order;
        let (folder, workspace) = (self.folder.clone(), self.workspace.clone());
        let look = move || {
            let is_there = workspace.location().symlink_metadata().is_ok();
            let has_files = is_there
                && workspace
                    .open()
                    .and_then(|it| Ok(it.entries()?.next().is_some()))
                    .unwrap_or(true);
            let is_restored = workspace.open().is_ok_and(|it| it.exists(RESTORED_MARKER));
            io::Result::Ok((
                folder.record()?,
                marker(&workspace),
                [is_there, has_files, is_restored],
            ))
        };
        let (saved, marked, [is_there, has_files, is_restored]) = blocking(look).await?;
        let Some(record) = saved.clone().or(marked) else {
            return match (asked, default) {
                (Some(_), _) if has_files => Err(RepoError::Begun("other files".to_owned())),
                (Some(request), _) => self.make(request).await.map(Some),
                (None, Some(request)) if !has_files => self.make(request).await.map(Some),
                (None, _) => Ok(None),
            };
        };
        // Some clients send the same metadata with every message.
        let is_repeat =
            |asked: &RepoRequest| *asked == record.request && asked.source != Source::Upload;
        if record.task_id != *task_id && !asked.as_ref().is_none_or(is_repeat) {
            return Err(RepoError::Begun(record.request.to_string()));
        }
        if !is_there {
            let store = self.shared.folders.store_of(&record).ok_or(RepoError::NoCheckout)?;
            let mut again = self.fill_workspace(&store, record, None).await?;
            again
                .omissions
                .push("the workspace was gone, so the earlier tasks' changes are too".into());
            Ok(Some(again))
        } else if saved.is_none() || is_restored {
            let indexed = self.shared.index_again(self.home, &self.order.context, &record).await?;
            let found = self.finish(record, indexed).await?;
            let _ = self.workspace.open().and_then(|it| it.remove_file(RESTORED_MARKER));
            Ok(Some(found))
        } else {
            Ok(Some(CheckedOut { checkout: record.checkout, omissions: Vec::new() }))
        }
    }

    async fn make(&self, request: &RepoRequest) -> Result<CheckedOut, RepoError> {
        let Self { shared, report, .. } = *self;
        report(format!("Fetching {request}"));
        let git = shared.git().await?;
        let _turn = shared.checkouts.share(&self.order.context.owner).await;
        let folder = self.folder.0.clone();
        blocking(move || remove_tree(&folder).and_then(|()| fs::create_dir_all(&folder))).await?;
        let (remote, path) = self.source_of(request).await?;
        let store = Store {
            git,
            path: &path,
            remote: &remote,
            max_bytes: shared.config.limits.repo_bytes,
            report,
        };
        let Commit { id, branch } = {
            let _fetching = shared.stores.acquire(&path).await;
            store.commit(request.reference.as_deref()).await?
        };
        store.check_size(&id).await?;
        report(format!("Checking out {id}"));
        let record = CheckoutRecord {
            task_id: self.order.task_id.clone(),
            request: request.clone(),
            checkout: Checkout::of(request, id),
            branch: branch.filter(|name| is_ref_name(name)),
            store: shared.folders.relative(&path),
        };
        self.fill_workspace(&path, record, remote.origin.as_deref()).await
    }

    /// With the store that it is fetched into.
    async fn source_of(&self, request: &RepoRequest) -> Result<(Remote, PathBuf), RepoError> {
        let (Shared { config, folders, files, .. }, context) = (self.shared, &self.order.context);
        let remote = match &request.source {
            Source::Name(name) => {
                let repo =
                    config.repos.iter().find(|it| it.name == *name && it.is_for(&context.agent));
                let repo = repo.ok_or(RepoError::NotConfigured)?;
                return Ok((Remote::configured(repo)?, folders.cache_of(repo)));
            }
            Source::Url(url) => {
                Remote::of_caller(url, Guard::new(config.server.allow_private_urls)).await?
            }
            Source::Bundle(file) => Remote::file(files.store.path(&file.sha256)),
            Source::Upload => {
                let (bundles, namespace) = (Bundles::new(&config.data_dir), context.namespace());
                if !bundles.keep(&namespace, &context.id, UNTIL_A_RESTART)? {
                    return Err(RepoError::NoUpload);
                }
                Remote::file(bundles.path(&namespace, &context.id))
            }
        };
        Ok((remote, self.folder.store()))
    }

    /// The workspace gets objects of its own: through a link, the agent could change the store's.
    async fn fill_workspace(
        &self,
        store: &Path,
        record: CheckoutRecord,
        origin: Option<&str>,
    ) -> Result<CheckedOut, RepoError> {
        let (git, staging) = (self.shared.git().await?, self.workspace.staging());
        let (emptied, git_dir) = (staging.clone(), staging.join(".git"));
        blocking(move || remove_tree(&emptied)).await?;
        let mut copying = git::isolate(git.command(), &[]);
        copying.args(["clone", "--quiet", "--no-checkout", "--no-hardlinks", "--template=", "--"]);
        let store_lock = self.shared.stores.share(&store.to_owned()).await;
        git::bytes(copying.arg(store).arg(&staging)).await?;
        drop(store_lock);

        let marker = serde_json::to_vec(&CheckoutRecord { store: None, ..record.clone() })
            .map_err(io::Error::from)?;
        let (root, is_sandboxed) = (staging.clone(), self.home.sandbox().is_some());
        blocking(move || {
            fs::write(root.join(CHECKOUT_MARKER), marker)?;
            if is_sandboxed { user::give_all(&root) } else { Ok(()) }
        })
        .await?;
        let shown = vec![Shown::Writable(staging.clone())];
        let script = Script { git, home: self.home, git_dir: &git_dir, work_tree: &staging, shown };
        let mut command = script.command(CHECK_OUT);
        command.env("BASE", &record.checkout.commit).env("ORIGIN", origin.unwrap_or_default());
        command.env("BRANCH", record.branch.as_deref().unwrap_or_default());
        let indexed = Indexed::by(&mut command, &git_dir, &self.folder).await?;
        let workspace = self.workspace.clone();
        blocking(move || workspace.move_in(&staging)).await?;
        self.finish(record, indexed).await
    }

    async fn finish(
        &self,
        mut record: CheckoutRecord,
        indexed: Indexed,
    ) -> Result<CheckedOut, RepoError> {
        (record.checkout.submodules, record.checkout.lfs_files) =
            (indexed.submodules.len(), indexed.lfs_files.len());
        let (folder, checkout) = (self.folder.clone(), record.checkout.clone());
        blocking(move || folder.save(&record)).await?;
        Ok(CheckedOut { checkout, omissions: indexed.omissions() })
    }
}

/// The record that a workspace carries for another node, or for a relay that was killed just after it had put the
/// workspace in place. The agent may have written it.
fn marker(workspace: &Workspace) -> Option<CheckoutRecord> {
    let file = workspace.open_file(Path::new(CHECKOUT_MARKER)).ok()?;
    let record: CheckoutRecord =
        serde_json::from_reader(io::BufReader::new(file.take(MARKER_BYTES))).ok()?;
    is_commit_id(&record.checkout.commit).then_some(CheckoutRecord { store: None, ..record })
}
