//! A worker is one dsh, for one agent: its process, the link to it, and the actors that watch that link.

pub mod feed;
pub mod import;
mod launcher;
pub mod link;
mod pool;
pub mod switchboard;
mod watcher;

use std::sync::Arc;

use super::cluster::Cluster;
use super::directory::Directory;
use super::group::ActorGroup;
use super::journal::Journal;
use super::tasks::Tasks;
use crate::domain::agent::{AgentProfile, NotOffered};
use crate::dsh::process::{Launch, LaunchError};
use crate::dsh::sign_in::Endpoint;
use crate::dsh::{Client, DshError, Model};
use crate::metrics::Metrics;
use launcher::Launcher;
use link::Link;
pub use pool::{Lease, Pool};
use switchboard::Switchboard;
pub use watcher::ActiveSessions;
use watcher::Watcher;

/// With the link's backoff, at least three seconds for a dsh that is started alongside the relay.
const FIRST_LINK_ATTEMPTS: u32 = 3;

pub struct Worker {
    pub agent: Arc<AgentProfile>,
    /// The agent's provider and model, as found in this dsh's catalog.
    pub model: Option<Model>,
    pub link: Link,
    pub switchboard: Switchboard,
    launcher: Option<Launcher>,
    /// Its launcher, link, switchboard and watcher.
    actors: ActorGroup,
}

impl Worker {
    /// Whether its dsh ends with the relay, as one that is attached does not.
    pub fn owns_process(&self) -> bool {
        self.launcher.is_some()
    }
}

/// Where a worker's dsh comes from.
pub enum DshSource {
    Launched(Launch),
    Attached(Endpoint),
    /// There is none, and the link stays down.
    Disabled,
}

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Dsh(#[from] DshError),
    #[error(transparent)]
    NotOffered(#[from] NotOffered),
}

/// Starts workers, and holds what they report to.
pub struct WorkerFactory {
    pub group: ActorGroup,
    pub journal: Journal,
    pub tasks: Tasks,
    pub directory: Directory,
    pub cluster: Option<Cluster>,
    pub active: ActiveSessions,
    /// `dsh.follow`
    pub follows_all: bool,
    pub metrics: Arc<Metrics>,
}

impl WorkerFactory {
    /// Returns once the link is up, and dsh is known to have what the agent needs.
    pub async fn start(
        &self,
        agent: Arc<AgentProfile>,
        source: DshSource,
    ) -> Result<Worker, WorkerError> {
        let actors = self.group.subgroup();
        let is_enabled = !matches!(source, DshSource::Disabled);
        let cause = if is_enabled { DshError::NotRunning } else { DshError::Disabled };
        let link = Link::start(&actors, agent.id.clone(), cause, self.metrics.clone());
        let launcher = match source {
            DshSource::Launched(launch) => {
                Some(Launcher::start(&actors, launch, link.clone(), self.metrics.clone()).await?)
            }
            DshSource::Attached(endpoint) => {
                link.set_endpoint(Some(endpoint));
                None
            }
            DshSource::Disabled => None,
        };
        let (directory, active) = (self.directory.clone(), self.active.clone());
        let switchboard =
            Switchboard::start(&actors, agent.clone(), link.clone(), directory, active);
        let model =
            if is_enabled { check_agent(&agent, &first_client(&link).await?).await? } else { None };
        let watcher = Watcher {
            link: link.clone(),
            journal: self.journal.clone(),
            tasks: self.tasks.clone(),
            cluster: self.cluster.clone(),
            active: self.active.clone(),
            follows_all: self.follows_all,
        };
        watcher.start(&actors);
        Ok(Worker { agent, model, link, switchboard, launcher, actors })
    }
}

async fn first_client(link: &Link) -> Result<Client, DshError> {
    // A dsh that is starting listens before it has its routes, and then looks like another protocol.
    let may_pass = |cause: &DshError| cause.is_outage() || matches!(cause, DshError::Protocol(_));
    let connection = link
        .connected(|failures, cause| !may_pass(cause) || failures > FIRST_LINK_ATTEMPTS)
        .await?;
    Ok(connection.client.clone())
}

/// Checks that dsh has the agent's preset, and finds its model. `None` leaves the model to dsh.
pub async fn check_agent(
    agent: &AgentProfile,
    client: &Client,
) -> Result<Option<Model>, WorkerError> {
    if !agent.preset.is_empty() {
        agent.find_preset(client.presets().await?)?;
    }
    if agent.provider.is_empty() && agent.model.is_empty() {
        return Ok(None);
    }
    Ok(Some(agent.find_model(&client.models().await?)?))
}
