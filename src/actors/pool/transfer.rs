//! Moves an agent's conversations into its callers' sandboxes when the sandbox has been turned on, and back
//! when it has been turned off. It runs before any worker of the agent does, and is repeated if it is cut short.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tracing::{info, warn};

use crate::actors::tasks::Tasks;
use crate::ids::{AgentId, CallerId, SessionId};
use crate::sandbox::folder::{self, CallerFolder};
use crate::sandbox::user;
use crate::stores::dsh_home::DshHome;
use crate::stores::workspace::Workspace;
use crate::stores::{SessionStore, StoreError};

/// Each of these files says that everything is on that side, so that a start does not have to look.
const INSIDE: &str = "moved-in";
const OUTSIDE: &str = "moved-out";

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error(
        "cannot move its conversations between {} and the sandboxes in data_dir, which must be on one file system: {source}",
        home.display()
    )]
    Move { home: PathBuf, source: io::Error },
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub struct Transfer<'a> {
    pub agent: &'a AgentId,
    pub data_dir: &'a Path,
    /// That of the agent's dsh without a sandbox.
    pub shared_home: &'a Path,
    pub tasks: &'a Tasks,
    pub sessions: &'a SessionStore,
}

impl Transfer<'_> {
    /// Returns how many sessions it has moved. It blocks for much of the time, while nothing is served yet.
    pub async fn run(&self, is_sandboxed: bool) -> Result<usize, TransferError> {
        let root = folder::root(self.data_dir, self.agent);
        let [done, undone] = if is_sandboxed { [INSIDE, OUTSIDE] } else { [OUTSIDE, INSIDE] };
        if root.join(done).exists() || !(is_sandboxed || root.exists()) {
            return Ok(0);
        }
        self.io(fs::create_dir_all(&root))?;
        let _ = fs::remove_file(root.join(undone));
        let mut count = 0;
        if is_sandboxed {
            let to = |owner: &CallerId| {
                let folder = CallerFolder::new(&root, owner);
                folder.create()?;
                // So that a worker starts, and lists them.
                let _ = fs::remove_file(folder.settled());
                Ok(Some(folder.dsh_home()))
            };
            count = self.move_sessions(self.shared_home, to).await?;
            self.move_workspaces_in(&root).await?;
        }
        for folder in CallerFolder::all(&root) {
            let moved = match is_sandboxed {
                true => self
                    .io(user::give_all(&folder.dsh_home())
                        .and(user::give_all(&folder.workspaces())))
                    .map(|()| 0),
                false => self.move_out(&folder).await,
            };
            match moved {
                // What one caller has done to their folder is no reason not to start.
                Err(TransferError::Move { source, .. })
                    if source.kind() != ErrorKind::CrossesDevices =>
                {
                    warn!(agent = %self.agent, "not all in {} could be moved: {source}", folder.path.display());
                }
                moved => count += moved?,
            }
        }
        if count > 0 {
            let side = if is_sandboxed { "into" } else { "out of" };
            info!(agent = %self.agent, "moved {count} sessions {side} their callers' sandboxes");
        }
        self.io(fs::write(root.join(done), "")).map(|()| count)
    }

    async fn move_out(&self, folder: &CallerFolder) -> Result<usize, TransferError> {
        let to =
            |owner: &CallerId| Ok((*owner == folder.caller).then(|| self.shared_home.to_owned()));
        let moved = self.move_sessions(&folder.dsh_home(), to).await;
        self.io(self.move_workspaces_out(folder)).and(moved)
    }

    /// `to` gives the home for an owner's sessions. Those that are nobody's stay.
    async fn move_sessions(
        &self,
        from: &Path,
        to: impl Fn(&CallerId) -> io::Result<Option<PathBuf>>,
    ) -> Result<usize, TransferError> {
        let Some(home) = self.io(DshHome::open(from))? else { return Ok(0) };
        let (sessions, mut count) = (self.io(home.sessions())?, 0);
        // A sandbox's logs can claim any parent. Its real subagents are known already.
        if from == self.shared_home {
            let headers = sessions.iter().map(|session| &session.header);
            let parents =
                headers.filter_map(|it| Some((it.id.clone(), it.delegating_session()?.clone())));
            self.sessions.add_subagents(&HashMap::from_iter(parents)).await?;
        }
        // A log cannot choose the place of another's.
        for session in sessions
            .iter()
            .filter(|it| it.folder.file_name() == Some(it.header.id.as_str().as_ref()))
        {
            let Some(owner) = self.owner_of(&session.header.id).await? else { continue };
            let Some(to) = self.io(to(&owner))? else { continue };
            match self.io(home.move_session(session, &to))? {
                true => count += 1,
                false => warn!(
                    session = session.header.id.as_str(),
                    "a session stays in {}, since {} has one of its id",
                    from.display(),
                    to.display()
                ),
            }
        }
        Ok(count)
    }

    async fn move_workspaces_in(&self, root: &Path) -> Result<(), TransferError> {
        for path in folders_in(&self.data_dir.join("workspaces")) {
            let id = path.file_name().unwrap_or_default().to_string_lossy();
            if let Some(owner) = self.owner_of(&id.as_ref().into()).await? {
                let workspace = Workspace::in_sandbox(&path, CallerFolder::new(root, &owner));
                self.io(workspace.replace_with(&path))?;
            }
        }
        Ok(())
    }

    /// Each takes the place of its link.
    fn move_workspaces_out(&self, folder: &CallerFolder) -> io::Result<()> {
        for inside in folders_in(&folder.workspaces()) {
            let shared =
                self.data_dir.join("workspaces").join(inside.file_name().unwrap_or_default());
            if shared.canonicalize().ok() == Some(inside.canonicalize()?) {
                fs::remove_file(&shared)?;
            }
            if shared.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                shared.parent().map(fs::create_dir_all).transpose()?;
                fs::rename(inside, shared)?;
            }
        }
        Ok(())
    }

    /// `None` unless it is of a context of this agent.
    async fn owner_of(&self, session_id: &SessionId) -> Result<Option<CallerId>, StoreError> {
        let context = self.tasks.context_of(&self.sessions.root_of(session_id).await?).await?;
        Ok(context.filter(|context| context.agent == *self.agent).map(|context| context.owner))
    }

    fn io<T>(&self, result: io::Result<T>) -> Result<T, TransferError> {
        result.map_err(|source| TransferError::Move { home: self.shared_home.to_owned(), source })
    }
}

/// Not links.
fn folders_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|it| it.path())
        .collect()
}
