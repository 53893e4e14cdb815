//! One agent's sessions, and the workers that have them at the moment.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use actix::Addr;
use futures_util::TryStreamExt;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::actor::{Command, PoolActor};
use super::lease::{Lease, LeaseRequest, Purpose};
use super::lifecycle::Launcher;
use crate::actors::directory::Directory;
use crate::actors::mailbox::ask;
use crate::actors::worker::Worker;
use crate::actors::worker::link::LinkStatus;
use crate::actors::worker::switchboard::{Notices, OfferedRequest};
use crate::domain::agent::AgentProfile;
use crate::dsh::DshError;
use crate::dsh::launch::Launch;
use crate::dsh::listing::Listed;
use crate::ids::SessionId;
use crate::locks::KeyedLocks;
use crate::metrics::Metrics;
use crate::stores::parking::Parking;
use crate::stores::{StoreError, SummaryStore};

/// How long a call or a stream waits for a worker.
const CALL_PATIENCE: Duration = Duration::from_mins(1);
const OUTAGE_POLL: Duration = Duration::from_millis(100);

pub struct Home {
    pub agent: Arc<AgentProfile>,
    /// What all its workers tell browsers.
    pub notices: Notices,
    /// Its turns end when the relay stops.
    pub stops_with_relay: bool,
    /// `None` for an attached dsh.
    pub(super) launch: Option<Launch>,
    pub(super) summaries: SummaryStore,
    /// A family is parked or brought back by one call at a time.
    pub(super) moves: KeyedLocks<SessionId>,
    pub(super) pool: Addr<PoolActor>,
    pub(super) metrics: Arc<Metrics>,
    directory: Directory,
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

/// Which sessions to list.
pub struct Wanted<'a> {
    /// `None` for all.
    pub roots: Option<&'a [SessionId]>,
    pub keep: &'a dyn Fn(&Listed) -> bool,
    pub limit: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error(transparent)]
    Dsh(#[from] DshError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Home {
    pub(super) fn new(
        agent: Arc<AgentProfile>,
        launch: Option<Launch>,
        summaries: SummaryStore,
        pool: Addr<PoolActor>,
        launcher: &Launcher,
    ) -> Arc<Self> {
        Arc::new(Self {
            agent,
            notices: Notices::default(),
            stops_with_relay: launch.is_some() && !super::lingers(&launcher.settings),
            launch,
            summaries,
            moves: KeyedLocks::new(),
            pool,
            metrics: launcher.factory.metrics.clone(),
            directory: launcher.factory.directory.clone(),
            roster: Mutex::default(),
        })
    }

    /// Starts a worker if need be, and brings back what is parked.
    pub async fn lease(&self, mut request: LeaseRequest) -> Result<Lease, DshError> {
        if request.purpose != Purpose::Task {
            self.check()?;
        }
        if self.launch.is_none() {
            let worker = self.roster().serving.clone().ok_or(DshError::NotRunning)?;
            return Ok(Lease::new(worker, Default::default(), None));
        }
        let mut needed = Vec::new();
        for id in request.references.iter_mut().chain([&mut request.session_id]) {
            let root = self.directory.root_of(id).await;
            *id = root.map_err(|error| DshError::Parked(error.to_string()))?;
            needed.push(id.clone());
        }
        let patience = if request.purpose == Purpose::Task { Duration::MAX } else { CALL_PATIENCE };
        let granted =
            ask(&self.pool, |reply| Command::Lease(self.agent.id.clone(), request, reply));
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

    /// The requests that browsers may answer.
    pub async fn offered(&self) -> Vec<OfferedRequest> {
        let mut all = Vec::new();
        for worker in self.workers() {
            all.extend(worker.switchboard.offered().await.unwrap_or_default());
        }
        all
    }

    /// The most recently used first, parked ones too. It starts no worker.
    pub async fn sessions(&self, wanted: &Wanted<'_>) -> Result<Vec<Listed>, ListError> {
        self.check()?;
        let mut found = HashMap::new();
        // Of a session that several describe, the worker that has it loaded knows best.
        let mut add = |session: Listed| {
            let rank = |it: &Listed| (it.summary.agent_available, it.summary.length());
            let id = session.summary.session_id.clone();
            if found.get(&id).is_none_or(|known| rank(known) < rank(&session)) {
                found.insert(id, session);
            }
        };
        for worker in self.workers() {
            match async { worker.link.connection()?.client.sessions().await }.await {
                Ok(sessions) => sessions.into_iter().filter(wanted.keep).for_each(&mut add),
                // One that stops has saved its list first.
                Err(_) if !self.roster().serving.iter().any(|it| Arc::ptr_eq(it, &worker)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        if self.parks() {
            let (mut saved, mut count) = (self.summaries.read(&self.agent.id, wanted.roots), 0);
            while count < wanted.limit
                && let Some(session) = saved.try_next().await?
            {
                if (wanted.keep)(&session) {
                    count += 1;
                    add(session);
                }
            }
        }
        let mut sessions: Vec<_> = found.into_values().collect();
        sessions.sort_by_key(|session| Reverse(session.summary.updated_at));
        sessions.truncate(wanted.limit);
        // A subagent of this list may be asked for before a switchboard has learned of it.
        self.directory.learn_parents(sessions.iter().map(|session| &session.summary));
        Ok(sessions)
    }

    /// As the disk has them, whatever `relay.db` knows.
    pub async fn parked_roots(&self) -> Result<Vec<SessionId>, DshError> {
        let roots = self.with_parking(Parking::parked_roots).await;
        roots.map_err(|error| DshError::Parked(error.to_string()))
    }

    pub fn is_launched(&self) -> bool {
        self.launch.is_some()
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
