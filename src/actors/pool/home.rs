//! The sessions of one dsh home, and the workers that have them at the moment.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use actix::Addr;
use tokio::sync::RwLock;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::actor::{Command, PoolActor};
use super::lease::{Lease, LeaseRequest, Purpose};
use super::lifecycle::Launcher;
use crate::actors::directory::Directory;
use crate::actors::mailbox::ask;
use crate::actors::worker::Worker;
use crate::actors::worker::link::LinkStatus;
use crate::actors::worker::switchboard::Notices;
use crate::domain::agent::AgentProfile;
use crate::domain::agent::Workspaces;
use crate::domain::context::Namespace;
use crate::dsh::DshError;
use crate::dsh::launch::{Confinement, Launch};
use crate::dsh::listing::Listed;
use crate::ids::{CallerId, HomeId, SessionId};
use crate::locks::KeyedLocks;
use crate::metrics::Metrics;
use crate::sandbox::Sandbox;
use crate::sandbox::folder::CallerFolder;
use crate::stores::SummaryStore;
use crate::stores::parking::Parking;
use crate::stores::workspace::Workspace;

/// How long a call or a stream waits for a worker.
const CALL_PATIENCE: Duration = Duration::from_mins(1);
const OUTAGE_POLL: Duration = Duration::from_millis(100);

pub struct Home {
    pub id: HomeId,
    pub agent: Arc<AgentProfile>,
    /// What all its workers tell browsers.
    pub notices: Notices,
    /// Its turns end when the relay stops.
    pub stops_with_relay: bool,
    /// It keeps a worker when it is idle.
    pub(super) is_warm: bool,
    /// `None` for an attached dsh.
    pub(super) launch: Option<Launch>,
    pub(super) summaries: SummaryStore,
    /// A family is parked or brought back by one call at a time.
    pub(super) moves: KeyedLocks<SessionId>,
    /// Sweeps share it. Retention takes it to have the sessions' folders and summaries stand still.
    pub(super) sweeps: RwLock<()>,
    /// Uploads share it. Retention takes it to delete one that dsh might just be given again.
    pub(super) uploads: RwLock<()>,
    pub(super) pool: Addr<PoolActor>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) directory: Directory,
    roster: Mutex<Roster>,
}

#[derive(Default)]
pub(super) struct Roster {
    /// The one that serves, if it is ready.
    pub serving: Option<Arc<Worker>>,
    /// Those that are superseded or stopping.
    pub others: Vec<Arc<Worker>>,
    /// Its worker has failed, and no other is ready yet.
    pub down_since: Option<Instant>,
}

impl Home {
    /// The base of an agent's homes. `notices` are the agent's.
    pub(super) fn new(
        agent: Arc<AgentProfile>,
        launch: Option<Launch>,
        notices: &Notices,
        pool: Addr<PoolActor>,
        launcher: &Launcher,
    ) -> Self {
        let caller =
            launch.iter().flat_map(|it| &it.sandbox).map(|it| it.folder.caller.clone()).next();
        // With tokens, nobody is the anonymous caller.
        let is_used = caller.is_none() || launcher.factory.settings.borrow().auth.is_open();
        Self {
            is_warm: agent.id.is_default() && is_used,
            notices: caller.as_ref().map_or(notices.clone(), |caller| notices.of(caller)),
            id: HomeId { agent: agent.id.clone(), caller },
            agent,
            stops_with_relay: launch.is_some() && !super::lingers(&launcher.settings),
            launch,
            summaries: SummaryStore(launcher.factory.db.clone()),
            moves: KeyedLocks::new(),
            sweeps: RwLock::default(),
            uploads: RwLock::default(),
            pool,
            metrics: launcher.factory.metrics.clone(),
            directory: launcher.factory.directory.clone(),
            roster: Mutex::default(),
        }
    }

    /// Another of the same sandboxed agent.
    pub(super) fn for_caller(&self, folder: CallerFolder) -> Self {
        Self {
            id: HomeId { caller: Some(folder.caller.clone()), ..self.id.clone() },
            agent: self.agent.clone(),
            notices: self.notices.of(&folder.caller),
            stops_with_relay: self.stops_with_relay,
            is_warm: false,
            launch: self.launch.as_ref().map(|launch| launch.in_folder(folder)),
            summaries: self.summaries.clone(),
            moves: KeyedLocks::new(),
            sweeps: RwLock::default(),
            uploads: RwLock::default(),
            pool: self.pool.clone(),
            metrics: self.metrics.clone(),
            directory: self.directory.clone(),
            roster: Mutex::default(),
        }
    }

    /// Whose sessions it has, if it is a sandbox.
    pub fn namespace(&self) -> Namespace {
        self.agent.namespace(self.id.caller.as_ref().unwrap_or(&CallerId::Anonymous))
    }

    /// The workspace that dsh knows by that path. Whatever a sandbox names, it gets one of its own.
    pub fn workspace(&self, path: &Path) -> Workspace {
        match (self.confinement(), &self.agent.workspaces) {
            (None, _) => Workspace::at(path),
            (Some(_), Workspaces::Shared(shared)) if shared == path => {
                Workspace::shared_by_sandboxes(path)
            }
            (Some(confinement), _) => Workspace::in_sandbox(path, confinement.folder.clone()),
        }
    }

    /// dsh makes a workspace with its session, but not again after someone has removed it. `path` is a context's.
    pub async fn make_workspace(&self, path: &Path) {
        let workspace = self.workspace(path);
        if let Ok(Err(error)) = spawn_blocking(move || workspace.create()).await {
            debug!(%error, workspace = %path.display(), "cannot make the workspace");
        }
    }

    /// Fails for a workspace that a context got under other settings, and that its sandbox does not have.
    pub fn check_workspace(&self, path: &Path) -> Result<(), DshError> {
        match self.confinement() {
            Some(confinement) if !confinement.sandbox.has_workspace(path) => {
                Err(DshError::Sandbox(format!(
                    "this context works in {}, which is not in the sandbox; set the agent's workspace to it, or start a new context",
                    path.display()
                )))
            }
            _ => Ok(()),
        }
    }

    /// Starts a worker if need be, and brings back what is parked.
    pub async fn lease(self: &Arc<Self>, mut request: LeaseRequest) -> Result<Lease, DshError> {
        if request.purpose != Purpose::Task {
            self.check()?;
        }
        if self.launch.is_none() {
            let worker = self.roster().serving.clone().ok_or(DshError::NotRunning)?;
            return Ok(Lease::new(worker, Default::default(), None));
        }
        let mut needed = Vec::new();
        for id in request.references.iter_mut().chain([&mut request.session_id]) {
            *id = self.directory.root_of(id).await?;
            needed.push(id.clone());
        }
        let patience = if request.purpose == Purpose::Task { Duration::MAX } else { CALL_PATIENCE };
        let granted = ask(&self.pool, |reply| Command::Lease(self.clone(), request, reply));
        let granted = timeout(patience, granted).await.map_err(|_| DshError::NoRoom)?;
        let lease = granted.map_err(|_| DshError::NotRunning)??;
        for root in needed {
            let lock = self.moves.acquire(&root).await;
            let moved = self.with_parking(move |it| it.bring_back(&root).inspect(|_| drop(lock)));
            let moved = moved.await.map_err(|error| DshError::Parked(error.to_string()))?;
            self.metrics.sessions_brought_back.inc_by(moved.into());
        }
        Ok(lease)
    }

    /// The outage that it is in, if any. Having no worker because it is idle, or waits for room, is none.
    pub fn outage(&self) -> Option<(Instant, DshError)> {
        let roster = self.roster();
        if let Some(since) = roster.down_since {
            return Some((since, DshError::NotRunning));
        }
        match &*roster.serving.as_ref()?.link.status().borrow() {
            LinkStatus::Up(_) => None,
            LinkStatus::Down { since, cause, .. } => Some((*since, cause.clone())),
        }
    }

    pub fn check(&self) -> Result<(), DshError> {
        self.outage().map_or(Ok(()), |(_, cause)| Err(cause))
    }

    /// Waits for its outage to end, or for `give_up` to say that it is final.
    pub async fn recovered(
        &self,
        give_up: impl Fn(Duration, &DshError) -> bool,
    ) -> Result<(), DshError> {
        while let Some((since, cause)) = self.outage() {
            if give_up(since.elapsed(), &cause) {
                return Err(cause);
            }
            sleep(OUTAGE_POLL).await;
        }
        Ok(())
    }

    /// Whether a call would find a worker at once.
    pub fn is_serving(&self) -> bool {
        self.check().is_ok() && self.roster().serving.is_some()
    }

    /// Those that run now. Having one keeps it from nothing.
    pub fn workers(&self) -> Vec<Arc<Worker>> {
        let roster = self.roster();
        roster.serving.iter().chain(&roster.others).cloned().collect()
    }

    /// What its running workers list.
    pub(super) async fn listed(&self) -> Result<Vec<Listed>, DshError> {
        self.check()?;
        let mut all = Vec::new();
        for worker in self.workers() {
            match worker.link.sessions().await {
                Ok(sessions) => all.extend(sessions),
                // One that stops has saved its list first.
                Err(_) if !self.roster().serving.iter().any(|it| Arc::ptr_eq(it, &worker)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(all)
    }

    /// As the disk has them, whatever `relay.db` knows.
    pub async fn parked_roots(&self) -> Result<Vec<SessionId>, DshError> {
        let roots = self.with_parking(Parking::parked_roots).await;
        roots.map_err(|error| DshError::Parked(error.to_string()))
    }

    pub fn is_launched(&self) -> bool {
        self.launch.is_some()
    }

    pub fn sandbox(&self) -> Option<&Sandbox> {
        self.confinement().map(|it| &*it.sandbox)
    }

    pub(super) fn confinement(&self) -> Option<&Confinement> {
        self.launch.as_ref()?.sandbox.as_ref()
    }

    /// A failure of its worker is that caller's alone, and no outage of the agent.
    pub(super) fn is_a_callers(&self) -> bool {
        self.id.caller.as_ref().is_some_and(|caller| *caller != CallerId::Anonymous)
    }

    pub(super) fn parks(&self) -> bool {
        self.launch.as_ref().is_some_and(|launch| launch.owns_home)
    }

    /// An attached dsh has nothing parked.
    pub(super) async fn with_parking<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&Parking) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let Some(folder) = self.launch.as_ref().map(|launch| launch.home.clone()) else {
            return Ok(T::default());
        };
        spawn_blocking(move || work(&Parking::open(&folder)?)).await?
    }

    pub(super) fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
