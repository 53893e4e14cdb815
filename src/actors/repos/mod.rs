//! Checks out the contexts' repositories and makes their diffs, on a thread of its own.
//!
//! The agent controls its workspace's `.git`, so once it has had the workspace no git of the relay's takes that
//! for its repository. A diff is made with an index and settings that the relay keeps in `repos/`.

mod checkout;
mod diff;
mod fetch;
mod index;
mod remote;
mod script;

use std::io;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use futures_util::FutureExt;
use tokio::sync::{OnceCell, mpsc, oneshot};

use super::group::ActorGroup;
use super::mailbox::{Stopped, ask};
use super::pool::Home;
use crate::config::Frozen;
use crate::domain::task::{self, CheckedOut, CheckoutOrder, DiffOrder, Diffed};
use crate::git::{Git, GitError};
use crate::ids::{CallerId, SessionId};
use crate::locks::KeyedLocks;
use crate::net::FetchError;
use crate::offload::blocking;
use crate::stores::files::PresentedFiles;
use crate::stores::repos::RepoFolders;
pub use diff::Patch;
pub use remote::check;

const CHECKOUTS_PER_CALLER: u32 = 4;

#[derive(Debug, thiserror::Error)]
pub enum RepoError {
    #[error(transparent)]
    Git(#[from] GitError),
    #[error("it has no branch, tag or commit {0:?}")]
    UnknownRef(String),
    #[error("it has no commits, or no default branch; name a ref")]
    NoDefaultBranch,
    #[error("its server refused the login; {0}")]
    Login(String),
    #[error("its server redirects the URL; give the one that it leads to, which may end in .git")]
    Redirect,
    #[error("the variable {0}, its token_env, is not set")]
    NoToken(String),
    #[error("it is no longer one of [[repos]]")]
    NotConfigured,
    #[error("its upload has expired")]
    NoUpload,
    #[error(transparent)]
    Address(#[from] FetchError),
    #[error("it is larger than {0} bytes ({1})")]
    TooLarge(u64, &'static str),
    #[error("it has more than {0} files and folders")]
    TooManyFiles(u64),
    #[error("it took more than {}", humantime::format_duration(*.0))]
    TooSlow(Duration),
    #[error("this context has begun with {0}; send it without a contextId")]
    Begun(String),
    #[error("the context's checkout is gone")]
    NoCheckout,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What a checkout reports. The last is `Done`.
pub enum CheckoutNews {
    Progress(String),
    Done(Result<Option<CheckedOut>, String>),
}

/// The handle on the actor.
#[derive(Clone)]
pub struct Repos {
    actor: Addr<RepoActor>,
    folders: RepoFolders,
}

impl Repos {
    pub fn start(group: &ActorGroup, config: Arc<Frozen>, files: Arc<PresentedFiles>) -> Self {
        let folders = RepoFolders::new(&config.data_dir);
        let shared = Shared {
            config,
            files,
            folders: folders.clone(),
            git: OnceCell::new(),
            contexts: KeyedLocks::new(),
            stores: KeyedLocks::new(),
            previews: KeyedLocks::new(),
            checkouts: KeyedLocks::shared_by(CHECKOUTS_PER_CALLER),
        };
        Self {
            actor: group.start_on_new_thread("repositories", |_| RepoActor(Rc::new(shared))),
            folders,
        }
    }

    pub fn has_checkout(&self, session_id: &SessionId) -> bool {
        self.folders.of_context(session_id).has_checkout()
    }

    /// It stops if the result is dropped.
    pub fn check_out(
        &self,
        home: Arc<Home>,
        order: Box<CheckoutOrder>,
    ) -> mpsc::UnboundedReceiver<CheckoutNews> {
        let (sender, news) = mpsc::unbounded_channel();
        self.actor.do_send(Command::CheckOut(home, order, sender));
        news
    }

    /// `None` if the relay is stopping.
    pub async fn diff(
        self,
        home: Arc<Home>,
        order: Box<DiffOrder>,
    ) -> Option<Result<Diffed, String>> {
        ask(&self.actor, |reply| Command::Diff(home, order, reply)).await.ok()
    }

    /// The changes so far, which are kept nowhere.
    pub async fn patch(
        &self,
        home: Arc<Home>,
        context: task::Context,
    ) -> Result<Result<Patch, String>, Stopped> {
        ask(&self.actor, |reply| Command::Patch(home, context.into(), reply)).await
    }
}

#[derive(Message)]
#[rtype("()")]
enum Command {
    CheckOut(Arc<Home>, Box<CheckoutOrder>, mpsc::UnboundedSender<CheckoutNews>),
    Diff(Arc<Home>, Box<DiffOrder>, oneshot::Sender<Result<Diffed, String>>),
    Patch(Arc<Home>, Box<task::Context>, oneshot::Sender<Result<Patch, String>>),
}

struct RepoActor(Rc<Shared>);

struct Shared {
    config: Arc<Frozen>,
    files: Arc<PresentedFiles>,
    folders: RepoFolders,
    git: OnceCell<Git>,
    contexts: KeyedLocks<SessionId>,
    /// A bare repository is not copied while it is fetched into.
    stores: KeyedLocks<PathBuf>,
    checkouts: KeyedLocks<CallerId>,
    previews: KeyedLocks<SessionId>,
}

impl Shared {
    async fn git(&self) -> Result<&Git, GitError> {
        self.git.get_or_try_init(Git::find).await
    }

    /// For a caller, who has no use for the relay's paths.
    fn describe(&self, error: &RepoError) -> String {
        error.to_string().replace(&*self.config.data_dir.to_string_lossy(), "…")
    }
}

impl Actor for RepoActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let (folders, config) = (self.0.folders.clone(), self.0.config.clone());
        ctx.spawn(fut::wrap_future(blocking(move || folders.remove_other_caches(&config.repos))));
    }
}

impl Handler<Command> for RepoActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        let shared = self.0.clone();
        ctx.spawn(fut::wrap_future(async move {
            match command {
                Command::CheckOut(home, order, news) => {
                    let done = survive(shared.check_out(&home, &order, &news)).await;
                    let _ = news.send(CheckoutNews::Done(done));
                }
                Command::Diff(home, order, reply) => {
                    let diffing = async {
                        shared.diff(&home, &order).await.map_err(|it| shared.describe(&it))
                    };
                    let _ = reply.send(survive(diffing).await);
                }
                Command::Patch(home, context, reply) => {
                    // So a task's own diff waits for one at most, and for none that nobody wants.
                    let _alone = shared.previews.acquire(&context.session_id).await;
                    if !reply.is_closed() {
                        let diffing = shared
                            .patch(&home, &context)
                            .map(|made| made.map_err(|it| shared.describe(&it)));
                        let _ = reply.send(survive(diffing).await);
                    }
                }
            }
        }));
    }
}

/// A panic fails one task, and not the relay.
async fn survive<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let failed = |_| Err("the relay failed; its log has the details".to_owned());
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(failed)
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, RepoError>>,
) -> Result<T, RepoError> {
    tokio::time::timeout(limit, work).await.map_err(|_| RepoError::TooSlow(limit))?
}
