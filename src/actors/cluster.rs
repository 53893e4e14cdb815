//! This relay as one node of several. Redis decides every race, so the nodes agree on nothing else.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use sha2::{Digest, Sha256};
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use super::group::ActorGroup;
use super::mailbox::{Stopped, ask};
use crate::a2a::A2aError;
use crate::config;
use crate::domain::context::Namespace;
use crate::ids::{ContextId, SessionId, TaskId};
use crate::stores::StoreError;
use crate::stores::redis::{Answer, Claim, ClaimRequest, Claims, Node, Nodes, Refusal, View};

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

impl From<Stopped> for ClusterError {
    fn from(error: Stopped) -> Self {
        Self::Store(error.into())
    }
}

/// What a node can hold.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject(String);

impl Subject {
    pub fn context(namespace: &Namespace, id: &ContextId) -> Self {
        Self::new("context", &namespace.digest(id))
    }

    pub fn message(namespace: &Namespace, id: &str) -> Self {
        Self::new("message", &namespace.digest(id))
    }

    pub fn session(id: &SessionId) -> Self {
        Self::new("session", &Sha256::digest(serde_json::json!([id]).to_string()).into())
    }

    fn new(kind: &str, digest: &[u8; 32]) -> Self {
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

/// The claims that Redis has answered with, by subject.
type Claimed = Result<BTreeMap<String, Claim>, ClusterError>;

/// The handle on the actor that talks to Redis and keeps this node's view of the others.
#[derive(Clone)]
pub struct Cluster {
    id: Arc<str>,
    actor: Addr<ClusterActor>,
    state: watch::Receiver<State>,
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
    /// `nodes` are those that this node knew of when it last ran.
    pub fn start(
        group: &ActorGroup,
        settings: &config::Cluster,
        relay_id: &str,
        nodes: Nodes,
    ) -> Result<Self, StoreError> {
        let id: String = relay_id.chars().take(ID_DIGITS).collect();
        let view =
            View { id: id.clone(), url: settings.advertise_url.clone(), nodes, ..View::default() };
        let (sender, state) = watch::channel(State { view, now: 0, rejoining: true, outage: None });
        let claims = Claims::new(settings)?;
        let actor =
            group.start("cluster", |_| ClusterActor { claims: Rc::new(claims), state: sender });
        Ok(Self { id: id.into(), actor, state })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Names this node's present stay in the cluster.
    pub fn tenure(&self) -> String {
        format!("{}-{}", self.id(), self.state.borrow().view.epoch)
    }

    /// So that any node can find a task before the store has it.
    pub fn new_task_id(&self) -> String {
        let id = Uuid::now_v7().to_string();
        format!("{}{}", &id[..id.len() - ID_DIGITS], self.id())
    }

    pub fn has_made(&self, task_id: &TaskId) -> bool {
        task_id.ends_with(self.id())
    }

    pub fn maker_of(&self, task_id: &TaskId) -> Option<Peer> {
        self.peer(task_id.get(task_id.len().checked_sub(ID_DIGITS)?..)?)
    }

    /// `None` for this node, and for one that is released.
    pub fn peer(&self, id: &str) -> Option<Peer> {
        let state = self.state.borrow();
        let node = state.view.nodes.get(id).filter(|node| id != self.id() && !node.released)?;
        let is_silent = state.outage.is_none() && state.now - node.seen >= SILENCE_MS;
        Some(Peer { id: id.to_owned(), url: node.url.clone(), is_silent })
    }

    /// The other nodes that are not released.
    pub fn peers(&self) -> Vec<Peer> {
        let ids: Vec<_> = self.state.borrow().view.nodes.keys().cloned().collect();
        ids.iter().filter_map(|id| self.peer(id)).collect()
    }

    /// Every node as last seen, and whether it was up.
    pub fn nodes(&self) -> Vec<(String, Node, bool)> {
        let state = self.state.borrow();
        let is_up = |node: &Node| state.now - node.seen < SILENCE_MS;
        state.view.nodes.iter().map(|(id, node)| (id.clone(), node.clone(), is_up(node))).collect()
    }

    pub async fn look(&self, subject: Subject) -> Result<Option<Claim>, ClusterError> {
        let subjects = BTreeMap::from([(subject.0, Claim::default())]);
        Ok(self.call_if_joined(ClaimRequest::Look { subjects }).await?.into_values().next())
    }

    /// The claim on the subject, which is `wanted` unless it had one.
    pub async fn take(&self, subject: Subject, wanted: Claim) -> Result<Claim, ClusterError> {
        let subjects = BTreeMap::from([(subject.0, wanted)]);
        let claims = self.call_if_joined(ClaimRequest::Take { subjects }).await?;
        claims.into_values().next().ok_or(ClusterError::Rejoining)
    }

    /// The holder of each subject that is another node's. Those that were nobody's are this node's now.
    pub async fn take_all(
        &self,
        subjects: impl IntoIterator<Item = Subject>,
    ) -> Result<BTreeMap<Subject, Peer>, ClusterError> {
        let subjects = subjects.into_iter().map(|subject| (subject.0, Claim::default())).collect();
        let claims = self.call_if_joined(ClaimRequest::Take { subjects }).await?.into_iter();
        Ok(claims
            .filter_map(|(key, claim)| Some((Subject(key), self.peer(&claim.node)?)))
            .collect())
    }

    pub async fn withdraw(&self, subject: Subject) -> Result<(), ClusterError> {
        self.call_if_joined(ClaimRequest::Withdraw { subject: subject.0 }).await.map(drop)
    }

    /// Fails unless this node's claims stand. Call it before writing to what the nodes share.
    pub async fn confirm(&self) -> Result<(), ClusterError> {
        self.call_if_joined(ClaimRequest::Look { subjects: BTreeMap::new() }).await.map(drop)
    }

    pub async fn release(&self, node: String) -> Result<(), ClusterError> {
        self.call(ClaimRequest::Release { node, silence: SILENCE_MS }).await.map(drop)
    }

    /// The holder of a session, unless that is this node or nobody.
    pub async fn owner_of(&self, session_id: &SessionId) -> Result<Option<Peer>, ClusterError> {
        Ok(self.look(Subject::session(session_id)).await?.and_then(|claim| self.peer(&claim.node)))
    }

    /// Tells the cluster that this node is alive. True if it has to [assert](Self::assert) its claims.
    pub async fn beat(&self) -> Result<bool, ClusterError> {
        self.call(ClaimRequest::Beat).await.map(|_| self.state.borrow().rejoining)
    }

    /// Claims what this node has on its disk. Returns the subjects that another node holds.
    pub async fn assert(
        &self,
        subjects: impl IntoIterator<Item = (Subject, Claim)>,
    ) -> Result<Vec<Subject>, ClusterError> {
        let subjects = subjects.into_iter().map(|(subject, claim)| (subject.0, claim)).collect();
        let claims = self.call(ClaimRequest::Assert { subjects, last: false }).await?.into_iter();
        Ok(claims
            .filter(|(_, claim)| claim.node != self.id())
            .map(|(key, _)| Subject(key))
            .collect())
    }

    /// Everything is asserted, so the node takes part again.
    pub async fn rejoin(&self) -> Result<(), ClusterError> {
        self.call(ClaimRequest::Assert { subjects: BTreeMap::new(), last: true }).await.map(drop)
    }

    async fn call_if_joined(&self, request: ClaimRequest) -> Claimed {
        match &*self.state.borrow() {
            State { outage: Some(error), .. } => return Err(error.clone().into()),
            State { rejoining: true, .. } => return Err(ClusterError::Rejoining),
            _ => {}
        }
        self.call(request).await
    }

    async fn call(&self, request: ClaimRequest) -> Claimed {
        ask(&self.actor, |reply| Call(request, reply)).await?
    }
}

/// Calls to Redis run side by side, at most one for each open request.
struct ClusterActor {
    claims: Rc<Claims>,
    state: watch::Sender<State>,
}

impl Actor for ClusterActor {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("()")]
struct Call(ClaimRequest, oneshot::Sender<Claimed>);

impl Handler<Call> for ClusterActor {
    type Result = ();

    fn handle(&mut self, Call(request, reply): Call, ctx: &mut Context<Self>) {
        let (claims, view) = (self.claims.clone(), self.state.borrow().view.clone());
        let calling = async move { (claims.call(&view, &request).await, request) };
        ctx.spawn(calling.into_actor(self).map(|(answer, request), cluster, _| {
            let mut claimed = Err(Stopped.into());
            cluster.state.send_modify(|state| claimed = state.take_answer(&request, answer));
            let _ = reply.send(claimed);
        }));
    }
}

impl State {
    fn take_answer(
        &mut self,
        request: &ClaimRequest,
        answer: Result<Answer, StoreError>,
    ) -> Claimed {
        if let ClaimRequest::Beat = request {
            self.outage = answer.as_ref().err().cloned();
        }
        let Answer { serial, now, nodes, refusal, claims } = answer?;
        let unasserted = nodes.iter().filter(|(_, node)| !node.asserted);
        let unasserted = unasserted.map(|(id, _)| id.as_str()).collect::<Vec<_>>().join(", ");
        if serial > self.view.serial {
            (self.view.serial, self.view.nodes, self.now) = (serial, nodes, now);
        }
        match (refusal, request) {
            (Some(Refusal::Rejoining), _) => return Err(ClusterError::Rejoining),
            (Some(Refusal::Unsettled), _) => return Err(ClusterError::Unsettled(unasserted)),
            (Some(Refusal::NoSuchNode), _) => return Err(ClusterError::NoSuchNode),
            (Some(Refusal::Alive), _) => return Err(ClusterError::Alive),
            (None, ClaimRequest::Beat) => {
                let view = &mut self.view;
                let me = view.nodes.get(&view.id).cloned().unwrap_or_default();
                self.rejoining |= (me.epoch, me.era) != (view.epoch, view.era);
                (view.epoch, view.era) = (me.epoch, me.era);
            }
            (None, ClaimRequest::Assert { last: true, .. }) => self.rejoining = false,
            (None, _) => {}
        }
        Ok(claims)
    }
}
