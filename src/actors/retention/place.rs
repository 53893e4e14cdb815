//! Where on disk one caller's sessions and workspaces at one agent are.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::Remover;
use crate::actors::pool::Home;
use crate::domain::context::{Context, Namespace};
use crate::ids::SessionId;
use crate::sandbox::folder::{self, CallerFolder};
use crate::stores::parking::Parking;
use crate::stores::repos::RepoFolders;
use crate::stores::trash::Trash;

/// A context, and its session with that one's subagents, parents first.
#[derive(Clone)]
pub struct Family {
    pub context: Context,
    pub sessions: Vec<SessionId>,
}

#[derive(Clone)]
pub struct Place {
    /// `None` for an agent that is no longer in the settings.
    pub home: Option<Arc<Home>>,
    /// `None` for an attached dsh, whose sessions are not the relay's to delete.
    pub dsh_home: Option<PathBuf>,
    pub sandbox: Option<CallerFolder>,
    workspaces: PathBuf,
    repos: RepoFolders,
    /// Each `agent.workspace`, and each folder that an admin has given to a session.
    shared: Vec<PathBuf>,
}

impl Remover {
    pub(super) fn place_of(&self, namespace: &Namespace, shared: &[PathBuf]) -> Place {
        let (data_dir, home) = (&self.config.data_dir, self.pool.home(namespace));
        let (dsh_home, sandbox) = match &home {
            Some(home) => {
                home.folders().map_or((None, None), |(dsh_home, sandbox)| (Some(dsh_home), sandbox))
            }
            None => {
                match CallerFolder::new(&folder::root(data_dir, &namespace.agent), &namespace.owner)
                {
                    sandbox if sandbox.dsh_home().join("sessions").exists() => {
                        (Some(sandbox.dsh_home()), Some(sandbox))
                    }
                    _ => (
                        Some(
                            data_dir.join("agents").join(namespace.agent.as_str()).join("dsh-home"),
                        ),
                        None,
                    ),
                }
            }
        };
        let shared = self
            .config
            .all_agents()
            .map(|agent| agent.workspace.clone())
            .chain(shared.iter().cloned())
            .collect();
        Place {
            home,
            dsh_home,
            sandbox,
            workspaces: data_dir.join("workspaces"),
            repos: RepoFolders::new(data_dir),
            shared,
        }
    }
}

/// These block.
impl Place {
    /// Only one that the relay has made for that context alone. In a sandbox, the first is the link to the second.
    pub fn workspace_of(&self, Context { workspace, session_id, .. }: &Context) -> Vec<PathBuf> {
        let is_own = workspace.parent() == Some(&self.workspaces)
            && workspace.file_name() == Some(session_id.as_str().as_ref())
            && !self.shared.iter().any(|shared| shared.starts_with(workspace));
        let inside = self.sandbox.as_ref().map(|it| it.workspaces().join(session_id.as_str()));
        [workspace.clone()].into_iter().chain(inside).filter(|_| is_own).collect()
    }

    pub fn has_files_of(&self, context: &Context) -> bool {
        self.workspace_of(context).iter().any(|path| path.symlink_metadata().is_ok())
    }

    /// Returns those whose sessions and workspaces are now in the trash, and why the others are not.
    pub fn discard(&self, families: Vec<Family>) -> io::Result<(Vec<Family>, Vec<String>)> {
        let [of_sessions, of_links, of_workspaces, of_repos] = self.trashes();
        let parking = self
            .dsh_home
            .as_ref()
            .filter(|it| it.exists())
            .map(|it| Parking::open(it))
            .transpose()?;
        let projects = parking.as_ref().map(Parking::projects).transpose()?;
        parking.iter().for_each(Parking::remove_temporary_files);
        let discard = |Family { context, sessions }: &Family| {
            if let Some((parking, projects)) = parking.as_ref().zip(projects.as_ref()) {
                parking.discard(sessions, projects, &of_sessions)?;
            }
            let checkout = self.repos.of_context(&context.session_id).0;
            if checkout.parent() == Some(&self.repos.contexts()) {
                of_repos.take_path(&checkout)?;
            }
            let mut paths = self.workspace_of(context).into_iter().zip([&of_links, &of_workspaces]);
            paths.try_for_each(|(path, trash)| trash.take_path(&path))
        };
        let (mut done, mut problems) = (Vec::new(), Vec::new());
        for family in families {
            match discard(&family) {
                Ok(()) => done.push(family),
                Err(error) => problems
                    .push(format!("cannot remove session {}: {error}", family.context.session_id)),
            }
        }
        Ok((done, problems))
    }

    /// Returns how many bytes were in it.
    pub fn empty_trash(&self) -> io::Result<u64> {
        self.trashes().iter().map(Trash::empty).sum()
    }

    fn trashes(&self) -> [Trash; 4] {
        let of_sandbox = self.sandbox.as_ref().map(|it| &it.path);
        [of_sandbox.or(self.dsh_home.as_ref()), None, of_sandbox, Some(&self.repos.contexts())]
            .map(|folder| Trash::inside(folder.unwrap_or(&self.workspaces)))
    }
}
