//! Starts and stops workers, and lends each session the one that it is to run on.
//!
//! An agent has one dsh home, or with a sandbox one for each caller. A launched home has one worker that
//! serves, or none while it is idle. One that is being replaced finishes its sessions beside its successor.
//! An attached dsh is simply always there.

mod actor;
mod home;
mod homes;
mod housekeeping;
mod lease;
mod lifecycle;
mod modules;
mod overview;
mod removal;
mod slot;
mod state;
#[cfg(test)]
mod tests;
mod transfer;

use std::sync::Arc;

use actix::prelude::*;
use uuid::Uuid;

use super::mailbox::{Stopped, ask};
use super::worker::switchboard::Notices;
use super::worker::{WorkerError, WorkerFactory};
use crate::config::{Agent, Frozen, Workers};
use crate::domain::agent::AgentProfile;
use crate::domain::context::Namespace;
use crate::dsh::launch::{Launch, shared_home};
use crate::dsh::sign_in::Endpoint;
use crate::ids::AgentId;
use crate::stores::SessionStore;
use crate::stores::workers::WorkerFolders;
use actor::{Command, PoolActor};
pub use home::Home;
pub use homes::{Homes, ListError, Wanted};
pub use housekeeping::Housekeeper;
pub use lease::{Lease, LeaseRequest, Purpose};
use lifecycle::Launcher;
pub use overview::WorkerOverview;
use transfer::Transfer;
pub use transfer::TransferError;

/// Where an agent's dsh comes from.
pub enum DshSource {
    Launched(Box<Launch>),
    Attached(Endpoint),
    /// There is none, and the link stays down.
    Disabled,
}

#[derive(Debug, thiserror::Error)]
#[error("{}{source}", agent.name().map(|id| format!("agent {id}: ")).unwrap_or_default())]
pub struct PoolError {
    pub agent: AgentId,
    pub source: WorkerError,
}

/// The handle on the pool. It has at least one agent.
#[derive(Clone)]
pub struct Pool {
    agents: Arc<[Arc<Homes>]>,
    actor: Addr<PoolActor>,
}

impl Pool {
    /// Adopts what lingers. Returns once the default agent's dsh serves, and each agent whose settings are
    /// new has been tried. `sources` are in the order of [`Frozen::all_agents`].
    pub async fn start(
        factory: WorkerFactory,
        config: &Frozen,
        sources: Vec<DshSource>,
    ) -> Result<Self, PoolError> {
        let (settings, folders) = (config.workers.clone(), WorkerFolders::of(&config.data_dir));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // So that a download into one sandbox holds up no session.
        let proxy_thread =
            config.all_agents().any(Agent::is_sandboxed).then(|| Arbiter::new().handle());
        let launcher = Launcher { factory, folders, settings, cores, proxy_thread };
        let mut agents = Vec::new();
        let actor = Supervisor::start({
            let launcher = launcher.clone();
            |_| PoolActor::new(launcher)
        });
        for (agent, source) in config.all_agents().zip(sources) {
            let profile = Arc::new(AgentProfile::new(agent, config));
            let (launch, endpoint) = match source {
                DshSource::Launched(launch) => (Some(*launch), None),
                DshSource::Attached(endpoint) => (None, Some(endpoint)),
                DshSource::Disabled => (None, None),
            };
            if let Some(launch) = &launch {
                let unpacked = modules::unpack_for_sandboxes(launch).await;
                unpacked.map_err(|source| PoolError { agent: agent.id.clone(), source })?;
            }
            let notices = Notices::default();
            let base = Home::new(profile, launch, &notices, actor.clone(), &launcher);
            if base.launch.is_none() {
                let attached = launcher.attach(&base, endpoint).await;
                attached.map_err(|source| PoolError { agent: agent.id.clone(), source })?;
            }
            agents.push(Homes::new(base, notices));
        }
        let pool = Self { agents: agents.into(), actor };
        // This also ends those on the other side of a sandbox, before their sessions are moved.
        let adopted = launcher.adopt_all(&pool.launched_homes()).await;
        let mut has_moved = false;
        for (agent, _) in
            config.all_agents().zip(pool.all()).filter(|(_, it)| it.base.is_launched())
        {
            let transfer = Transfer {
                agent: &agent.id,
                data_dir: &config.data_dir,
                shared_home: &shared_home(agent, config),
                tasks: &launcher.factory.tasks,
                sessions: &SessionStore(launcher.factory.db.clone()),
            };
            let moved = transfer.run(agent.is_sandboxed()).await;
            has_moved |= 0 < moved
                .map_err(|error| PoolError { agent: agent.id.clone(), source: error.into() })?;
        }
        let homes = pool.launched_homes();
        let opened =
            ask(&pool.actor, |done| Command::Open { homes, adopted, has_moved, done }).await;
        opened.unwrap_or(Ok(())).map(|()| pool)
    }

    /// Also those that only the disk knows so far.
    fn launched_homes(&self) -> Vec<Arc<Home>> {
        self.all().for_each(|homes| homes.load());
        self.all().flat_map(|homes| homes.all()).filter(|home| home.is_launched()).collect()
    }

    /// A pool with only that agent.
    pub fn only(&self, homes: &Arc<Homes>) -> Self {
        Self { agents: [homes.clone()].into(), actor: self.actor.clone() }
    }

    pub fn agent(&self, agent: &AgentId) -> Option<&Arc<Homes>> {
        self.all().find(|homes| homes.agent.id == *agent)
    }

    /// `None` if there is no such agent.
    pub fn home(&self, namespace: &Namespace) -> Option<Arc<Home>> {
        Some(self.agent(&namespace.agent)?.of(&namespace.owner))
    }

    /// For what names no agent.
    pub fn first(&self) -> &Arc<Homes> {
        &self.agents[0]
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Homes>> {
        self.agents.iter()
    }

    /// Those that the relay has launched.
    pub async fn workers(&self) -> Result<Vec<WorkerOverview>, Stopped> {
        ask(&self.actor, Command::List).await
    }

    /// Begins to stop it, whatever it is doing. `None` if there is no such worker.
    pub async fn stop_worker(&self, id: Uuid) -> Result<Option<WorkerOverview>, Stopped> {
        ask(&self.actor, |reply| Command::Stop(id, reply)).await
    }

    /// Returns once every dsh that the relay launched has ended, or is left to linger.
    pub async fn stop_processes(&self) {
        let _ = ask(&self.actor, Command::Close).await;
    }

    /// Returns once no actor of an attached dsh runs.
    pub async fn stop_actors(&self) {
        for worker in self.all().flat_map(|homes| homes.base.workers()) {
            worker.stop().await;
        }
    }
}

/// Whether a launched dsh runs on when the relay stops.
fn lingers(settings: &Workers) -> bool {
    !settings.linger.is_zero()
}
