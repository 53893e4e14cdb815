//! A worker is one dsh, for one agent and, in a sandbox, one caller: the link to it, and the actors that watch that link.

mod capture;
mod checker;
pub mod feed;
pub mod import;
pub mod link;
pub mod scope;
pub mod switchboard;
mod watcher;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Notify, SetOnce};

use super::audit::Audit;
use super::cluster::Cluster;
use super::directory::Directory;
use super::group::ActorGroup;
use super::journal::Journal;
use super::ledger::{EventCounter, Ledger};
use super::pool::{Home, Housekeeper, TransferError};
use super::tasks::Tasks;
use crate::config::LiveSettings;
use crate::domain::agent::{AgentProfile, NotOffered};
use crate::domain::context::Namespace;
use crate::dsh::process::LaunchError;
use crate::dsh::sign_in::Endpoint;
use crate::dsh::{Client, DshError, Model};
use crate::ids::WorkerId;
use crate::metrics::Metrics;
use crate::sandbox::control::Control;
use crate::sandbox::init::Limit;
use crate::sandbox::proxy::{Account, Records};
use crate::stores::RelayDb;
use crate::stores::uploads::Uploads;
use checker::Checker;
use link::Link;
use scope::Scope;
use switchboard::Switchboard;
pub use watcher::{ActiveSessions, Observation, Watcher};

/// With the link's backoff, at least three seconds for a dsh that is started alongside the relay.
const FIRST_LINK_ATTEMPTS: u32 = 3;

/// Its actors stop when it is dropped.
pub struct Worker {
    pub agent: Arc<AgentProfile>,
    /// The agent's provider and model, as found in this dsh's catalog.
    pub model: Option<Model>,
    pub link: Link,
    pub switchboard: Switchboard,
    /// The one that its sandbox was stopped for. It is set before its leases are revoked.
    pub exceeded: OnceLock<Limit>,
    pub sweep_wanted: Arc<Notify>,
    /// Why its calls cannot be checked, once a reload has brought rules or budgets.
    pub unchecked: Arc<SetOnce<DshError>>,
    pub actors: ActorGroup,
}

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Dsh(#[from] DshError),
    #[error(transparent)]
    NotOffered(#[from] NotOffered),
    #[error(transparent)]
    Transfer(#[from] TransferError),
    #[error("dsh was silent for {0:?} (workers.hang_timeout), and has been killed")]
    Hung(Duration),
    #[error(
        "rules and budgets cannot be kept, since dsh has not loaded the plugin dsh-relay-checks: {0}"
    )]
    Unchecked(DshError),
    #[error("the relay no longer launches this agent, or its sandbox.enabled has changed")]
    Removed,
    #[error("the relay's code for it has panicked; the log above has the cause")]
    Panicked,
}

impl From<std::io::Error> for WorkerError {
    fn from(error: std::io::Error) -> Self {
        Self::Launch(error.into())
    }
}

impl Worker {
    /// Returns once none of its actors runs.
    pub async fn stop(&self) {
        self.actors.stop().await;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.actors.tell_to_stop();
    }
}

/// Makes workers, and holds what they report to.
#[derive(Clone)]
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
    pub last_id: Arc<AtomicU64>,
    pub db: RelayDb,
    pub settings: LiveSettings,
    pub ledger: Ledger,
    pub events: EventCounter,
    pub audit: Audit,
}

impl WorkerFactory {
    pub fn next_id(&self) -> WorkerId {
        WorkerId(self.last_id.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// For the proxies of a caller's sandbox.
    pub fn account(&self, namespace: Namespace, control: &Control) -> Account {
        let scope = self.scope(namespace.clone(), control);
        let capture = Some(capture::capture(scope, self.journal.clone(), self.settings.clone()));
        let uploads = Uploads { db: self.db.clone(), namespace: namespace.clone() };
        let records =
            Some(Records { uploads, ledger: self.ledger.clone(), audit: self.audit.clone() });
        Account { namespace, metrics: self.metrics.clone(), records, capture }
    }

    fn scope(&self, namespace: Namespace, control: &Control) -> Scope {
        let Self { directory, journal, cluster, .. } = self.clone();
        Scope::new(namespace, control.meter.clone(), directory, journal, cluster)
    }

    /// Returns once the link is up. Without an endpoint it stays down.
    pub async fn connect(
        &self,
        id: WorkerId,
        home: &Home,
        endpoint: Option<Endpoint>,
    ) -> Result<Worker, WorkerError> {
        let (agent, actors) = (home.agent.clone(), self.group.subgroup());
        let cause = if endpoint.is_some() { DshError::NotRunning } else { DshError::Disabled };
        let control = endpoint.as_ref().and_then(|endpoint| endpoint.sandbox.as_ref());
        let scope = control.map(|control| self.scope(home.namespace(), control));
        let sandbox = control.map(|control| (home.namespace().owner, control.meter.clone()));
        let link = Link::start(&actors, (agent.id.clone(), id, scope), cause, self.metrics.clone());
        let lookup = switchboard::Lookup {
            agent: agent.clone(),
            directory: self.directory.clone(),
            notices: home.notices.clone(),
            unloads: home.is_launched(),
            audit: self.audit.clone(),
        };
        let switchboard = Switchboard::start(&actors, link.clone(), lookup, self.active.clone());
        let (exceeded, sweep_wanted, unchecked) = Default::default();
        let worker = Worker {
            agent,
            model: None,
            link,
            switchboard,
            exceeded,
            sweep_wanted,
            unchecked,
            actors,
        };
        if let Some(endpoint) = endpoint {
            worker.link.connect(endpoint);
            // A dsh that is starting listens before it has its routes, and then looks like another protocol.
            let may_pass = |it: &DshError| it.is_outage() || matches!(it, DshError::Protocol(_));
            let is_final =
                |failures, it: &DshError| !may_pass(it) || failures > FIRST_LINK_ATTEMPTS;
            worker.link.connected(is_final).await?;
        }
        if home.is_launched() {
            let Self { settings, directory, ledger, events, audit, metrics, .. } = self.clone();
            let (agent, link) = (worker.agent.clone(), worker.link.clone());
            let checker = Checker {
                agent,
                sandbox,
                link,
                sweep_wanted: worker.sweep_wanted.clone(),
                settings,
                directory,
                ledger,
                events,
                audit,
                metrics,
            };
            checker.confirm().await.map_err(|error| {
                if error.is_outage() { error.into() } else { WorkerError::Unchecked(error) }
            })?;
            let unchecked = worker.unchecked.clone();
            worker.actors.run("checker", async move {
                drop(unchecked.set(checker.run().await));
                // The worker is stopped for it. A return would stop the relay.
                std::future::pending().await
            });
        }
        Ok(worker)
    }

    /// `is_swept` says that the journal has all that this dsh has.
    pub fn watcher(
        &self,
        worker: &Worker,
        housekeeper: Option<Housekeeper>,
        is_swept: bool,
    ) -> Watcher {
        let swept_link = worker.link.connection().ok().filter(|_| is_swept);
        Watcher {
            link: worker.link.clone(),
            journal: self.journal.clone(),
            tasks: self.tasks.clone(),
            cluster: self.cluster.clone(),
            active: self.active.clone(),
            follows_all: self.follows_all,
            housekeeper,
            sweep_wanted: worker.sweep_wanted.clone(),
            swept_link: std::rc::Rc::new(swept_link.map(|it| it.client_id.clone()).into()),
        }
    }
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
