//! This relay as one node of several. Redis decides every race, so the nodes agree on nothing else.

mod keeper;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::a2a::A2aError;
use crate::config;
use crate::gateway::GatewayError;
use crate::ids::{CallerId, ContextId, SessionId, TaskId};
use crate::stores::redis::{Claim, Claims, Node, Order, Refusal, View};
use crate::stores::{NodeStore, StoreError};
pub use keeper::Keeper;

/// A node beats every second, and counts as down after this long without.
const SILENCE_MS: i64 = 5000;
/// A node's id begins that of its `relay.db`, and ends the ids of its tasks.
const ID_DIGITS: usize = 8;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("the cluster cannot be consulted: {}", .0.0)]
    Store(#[from] StoreError),
    #[error("this node is asserting its claims in Redis")]
    Rejoining,
    #[error(
        "Redis has lost the claims of node {0}, so nothing new is claimed until that node is back or released"
    )]
    Unsettled(String),
    #[error("there is no node with that id")]
    NoSuchNode,
    #[error("that node has been heard from within the last {} seconds; stop it first", SILENCE_MS / 1000)]
    Alive,
}

impl From<ClusterError> for A2aError {
    fn from(error: ClusterError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<ClusterError> for GatewayError {
    fn from(error: ClusterError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// What a node can hold.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject(String);

impl Subject {
    pub fn context(owner: &CallerId, id: &ContextId) -> Self {
        Self::new("context", &[owner.as_stored(), id])
    }

    pub fn message(owner: &CallerId, id: &str) -> Self {
        Self::new("message", &[owner.as_stored(), id])
    }

    pub fn session(id: &SessionId) -> Self {
        Self::new("session", &[id])
    }

    fn new(kind: &str, name: &[&str]) -> Self {
        let digest = Sha256::digest(serde_json::json!(name).to_string());
        Self(format!("{kind}:{}", hex::encode(&digest[..16])))
    }
}

/// Another node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peer {
    pub id: String,
    pub url: String,
    pub is_silent: bool,
}

#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    id: String,
    claims: Claims,
    state: Mutex<State>,
}

struct State {
    view: View,
    /// Redis's time at its last answer.
    now: i64,
    /// Set while lost contexts are being given up, when Redis already counts the node as current.
    rejoining: bool,
    /// Why the last beat failed. Callers then need not each wait for Redis.
    outage: Option<StoreError>,
}

impl Cluster {
    pub async fn new(
        settings: &config::Cluster,
        relay_id: &str,
        store: &NodeStore,
    ) -> Result<Self, StoreError> {
        let id: String = relay_id.chars().take(ID_DIGITS).collect();
        let (url, nodes) = (settings.advertise_url.clone(), store.nodes().await?);
        let view = View { id: id.clone(), url, nodes, ..View::default() };
        let state = Mutex::new(State { view, now: 0, rejoining: true, outage: None });
        Ok(Self(Arc::new(Shared { id, claims: Claims::new(settings)?, state })))
    }

    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// Names this node's present stay in the cluster.
    pub fn tenure(&self) -> String {
        format!("{}-{}", self.id(), self.state().view.epoch)
    }

    /// So that any node can find a task before the store has heard of it.
    pub fn new_task_id(&self) -> String {
        let id = Uuid::now_v7().to_string();
        format!("{}{}", &id[..id.len() - ID_DIGITS], self.id())
    }

    pub fn maker_of(&self, task_id: &TaskId) -> Option<Peer> {
        self.peer(task_id.get(task_id.len().checked_sub(ID_DIGITS)?..)?)
    }

    /// `None` for this node, and for one that is released.
    pub fn peer(&self, id: &str) -> Option<Peer> {
        let state = self.state();
        let node = state.view.nodes.get(id).filter(|node| id != self.id() && !node.released)?;
        let is_silent = state.outage.is_none() && state.now - node.seen >= SILENCE_MS;
        Some(Peer { id: id.to_owned(), url: node.url.clone(), is_silent })
    }

    /// The other nodes that are not released.
    pub fn peers(&self) -> Vec<Peer> {
        let ids: Vec<_> = self.state().view.nodes.keys().cloned().collect();
        ids.iter().filter_map(|id| self.peer(id)).collect()
    }

    /// Every node as last seen, and whether it was up.
    pub fn nodes(&self) -> Vec<(String, Node, bool)> {
        let state = self.state();
        let is_up = |node: &Node| state.now - node.seen < SILENCE_MS;
        state.view.nodes.iter().map(|(id, node)| (id.clone(), node.clone(), is_up(node))).collect()
    }

    pub async fn look(&self, subject: Subject) -> Result<Option<Claim>, ClusterError> {
        let subjects = BTreeMap::from([(subject.0, Claim::default())]);
        Ok(self.ask(Order::Look { subjects }).await?.into_values().next())
    }

    /// The claim on the subject, which is `wanted` unless it had one.
    pub async fn take(&self, subject: Subject, wanted: Claim) -> Result<Claim, ClusterError> {
        let subjects = BTreeMap::from([(subject.0, wanted)]);
        let claims = self.ask(Order::Take { subjects }).await?;
        claims.into_values().next().ok_or(ClusterError::Rejoining)
    }

    /// The holder of each subject that is another node's. Those that were nobody's are this node's now.
    pub async fn take_all(
        &self,
        subjects: impl IntoIterator<Item = Subject>,
    ) -> Result<BTreeMap<Subject, Peer>, ClusterError> {
        let subjects = subjects.into_iter().map(|subject| (subject.0, Claim::default())).collect();
        let claims = self.ask(Order::Take { subjects }).await?.into_iter();
        Ok(claims
            .filter_map(|(key, claim)| Some((Subject(key), self.peer(&claim.node)?)))
            .collect())
    }

    pub async fn withdraw(&self, subject: Subject) -> Result<(), ClusterError> {
        self.ask(Order::Withdraw { subject: subject.0 }).await.map(drop)
    }

    /// Fails unless this node's claims stand. Call it before writing to what the nodes share.
    pub async fn confirm(&self) -> Result<(), ClusterError> {
        self.ask(Order::Look { subjects: BTreeMap::new() }).await.map(drop)
    }

    pub async fn release(&self, node: String) -> Result<(), ClusterError> {
        self.call(&Order::Release { node, silence: SILENCE_MS }).await.map(drop)
    }

    async fn ask(&self, order: Order) -> Result<BTreeMap<String, Claim>, ClusterError> {
        match &*self.state() {
            State { outage: Some(error), .. } => return Err(error.clone().into()),
            State { rejoining: true, .. } => return Err(ClusterError::Rejoining),
            _ => {}
        }
        self.call(&order).await
    }

    async fn call(&self, order: &Order) -> Result<BTreeMap<String, Claim>, ClusterError> {
        let view = self.state().view.clone();
        let answer = self.0.claims.call(&view, order).await?;
        let unasserted = answer.nodes.iter().filter(|(_, node)| !node.asserted);
        let unasserted = unasserted.map(|(id, _)| id.as_str()).collect::<Vec<_>>().join(", ");
        let mut state = self.state();
        if answer.serial > state.view.serial {
            (state.view.serial, state.view.nodes, state.now) =
                (answer.serial, answer.nodes, answer.now);
        }
        match answer.refusal {
            None => Ok(answer.claims),
            Some(Refusal::Rejoining) => Err(ClusterError::Rejoining),
            Some(Refusal::Unsettled) => Err(ClusterError::Unsettled(unasserted)),
            Some(Refusal::NoSuchNode) => Err(ClusterError::NoSuchNode),
            Some(Refusal::Alive) => Err(ClusterError::Alive),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
