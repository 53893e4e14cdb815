//! Starts and stops workers, and lends each session the one that it is to run on.
//!
//! A launched agent has one worker that serves, or none while it is idle. One that is being replaced
//! finishes its sessions beside its successor, on the same home. An attached dsh is simply always there.

mod actor;
mod agent;
mod home;
mod housekeeping;
mod lease;
mod lifecycle;
mod slot;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use actix::prelude::*;

use super::mailbox::ask;
use super::worker::{WorkerError, WorkerFactory};
use crate::config::{Frozen, Workers};
use crate::domain::agent::AgentProfile;
use crate::dsh::launch::Launch;
use crate::dsh::sign_in::Endpoint;
use crate::ids::AgentId;
use crate::stores::SummaryStore;
use crate::stores::workers::WorkerFolders;
use actor::{Command, PoolActor};
pub use home::{Home, ListError, Wanted};
pub use housekeeping::Housekeeper;
pub use lease::{Lease, LeaseRequest, Purpose};
use lifecycle::Launcher;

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
    homes: Arc<[Arc<Home>]>,
    actor: Addr<PoolActor>,
}

impl Pool {
    /// Adopts what lingers. Returns once the default agent's dsh serves, and each agent whose settings are
    /// new has been tried. `sources` are in the order of [`Frozen::all_agents`].
    pub async fn start(
        factory: WorkerFactory,
        summaries: SummaryStore,
        config: &Frozen,
        sources: Vec<DshSource>,
    ) -> Result<Self, PoolError> {
        let (settings, folders) = (config.workers.clone(), WorkerFolders::of(&config.data_dir));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let launcher = Launcher { factory, folders, settings, cores };
        let mut homes = Vec::new();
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
            let home = Home::new(profile, launch, summaries.clone(), actor.clone(), &launcher);
            if home.launch.is_none() {
                let attached = launcher.attach(&home, endpoint).await;
                attached.map_err(|source| PoolError { agent: agent.id.clone(), source })?;
            }
            homes.push(home);
        }
        let launched: Vec<_> = homes.iter().filter(|home| home.launch.is_some()).cloned().collect();
        let adopted = launcher.adopt_all(&launched).await;
        let opened = ask(&actor, |done| Command::Open { homes: launched, adopted, done }).await;
        opened.unwrap_or(Ok(()))?;
        Ok(Self { homes: homes.into(), actor })
    }

    /// A pool with only that agent.
    pub fn only(&self, home: &Arc<Home>) -> Self {
        Self { homes: [home.clone()].into(), actor: self.actor.clone() }
    }

    pub fn home(&self, agent: &AgentId) -> Option<&Arc<Home>> {
        self.all().find(|home| home.agent.id == *agent)
    }

    /// For what names no agent.
    pub fn first(&self) -> &Arc<Home> {
        &self.homes[0]
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Home>> {
        self.homes.iter()
    }

    /// Returns once every dsh that the relay launched has ended, or is left to linger.
    pub async fn stop_processes(&self) {
        let _ = ask(&self.actor, Command::Close).await;
    }

    /// Returns once no actor of an attached dsh runs.
    pub async fn stop_actors(&self) {
        for worker in self.all().flat_map(|home| home.workers()) {
            worker.stop().await;
        }
    }
}

/// Whether a launched dsh runs on when the relay stops.
fn lingers(settings: &Workers) -> bool {
    !settings.linger.is_zero()
}
