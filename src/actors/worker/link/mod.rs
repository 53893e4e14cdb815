//! A worker's one WebSocket to its dsh, which all of its sessions share, and the requests that dsh waits on.
//!
//! dsh drops a socket that misses two pings, so the link never stops reading. A reader who lets its queue
//! fill up is cut off, and starts again from the present state.

mod actor;
mod incoming;
mod socket;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_channel::mpsc;
use futures_util::{Stream, StreamExt};
use serde_json::Value;
use tokio::sync::watch;

use super::scope::Scope;
use crate::actors::group::ActorGroup;
use crate::actors::mailbox::ask;
use crate::domain::context::Namespace;
use crate::dsh::frames::Header;
use crate::dsh::listing::Listed;
use crate::dsh::request::{Request, SessionNotice, Verdict};
use crate::dsh::sign_in::Endpoint;
use crate::dsh::{Client, DshError, Refusal, bounds};
use crate::ids::{AgentId, SessionId, WorkerId};
use crate::metrics::Metrics;
use actor::{Command, LinkActor};

/// Of the items of one `session/follow` stream.
const STREAM_CAPACITY: usize = 8192;
/// Of one reader's [`LinkEvent`]s.
const EVENT_CAPACITY: usize = 16_384;
const LOG_TIMEOUT: Duration = Duration::from_mins(2);

/// A dsh that is signed in to, with its socket open.
#[derive(Debug)]
pub struct Connection {
    pub client: Client,
    /// What dsh knows this socket by when it takes an answer.
    pub client_id: String,
}

impl Connection {
    pub async fn answer(&self, request_id: &str, verdict: &Verdict) -> Result<(), DshError> {
        self.client.answer(&self.client_id, request_id, verdict).await
    }
}

#[derive(Clone, Debug)]
pub enum LinkStatus {
    Up(Arc<Connection>),
    Down { since: Instant, failures: u32, cause: DshError },
}

/// An approval or a question that dsh waits on.
#[derive(Clone, Debug)]
pub struct PendingRequest {
    pub session_id: SessionId,
    pub request: Request,
    /// The item as dsh sent it.
    pub json: Arc<str>,
}

/// A change to the requests of one session.
#[derive(Debug)]
pub enum RequestNotice {
    Asked(Box<Request>),
    Withdrawn(String),
    /// dsh has unloaded the session, so it has none.
    Unloaded,
    LinkDown,
}

/// What happens on the link, for all sessions.
#[derive(Clone, Debug)]
pub enum LinkEvent {
    Up,
    Down,
    /// With the item as dsh sent it.
    Session(SessionNotice, Arc<str>),
    Asked(Box<PendingRequest>),
    /// The request of that id waits no longer.
    Settled(String),
}

/// The handle on the link.
#[derive(Clone)]
pub struct Link {
    /// Whose dsh it leads to.
    pub agent: AgentId,
    pub worker: WorkerId,
    /// For a dsh in a sandbox.
    scope: Option<Arc<Scope>>,
    heard: Arc<AtomicU64>,
    actor: Addr<LinkActor>,
    status: watch::Receiver<LinkStatus>,
}

impl Link {
    /// It is down, with that cause, until it is given an endpoint.
    pub fn start(
        group: &ActorGroup,
        (agent, worker, scope): (AgentId, WorkerId, Option<Scope>),
        cause: DshError,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (sender, status) =
            watch::channel(LinkStatus::Down { since: Instant::now(), failures: 0, cause });
        let heard = Arc::<AtomicU64>::default();
        let actor = group.start("link to dsh", |_| {
            LinkActor::new(sender, heard.clone(), metrics, scope.clone())
        });
        Self { agent, worker, scope: scope.map(Arc::new), heard, actor, status }
    }

    /// Whose worker it is. One without a sandbox is everyone's, so any owner leads to it.
    pub fn namespace(&self) -> Namespace {
        let shared = || Namespace { agent: self.agent.clone(), ..Namespace::default() };
        self.scope.as_ref().map_or_else(shared, |scope| scope.namespace.clone())
    }

    /// Those that its dsh lists and may speak of.
    pub async fn sessions(&self) -> Result<Vec<Listed>, DshError> {
        let listed = self.connection()?.client.sessions().await?;
        match &self.scope {
            Some(scope) => scope.screen(listed).await,
            None => Ok(listed),
        }
    }

    /// Fails unless dsh may give that header for the session that it was asked for.
    pub async fn check_header(&self, asked: &SessionId, header: &Header) -> Result<(), DshError> {
        let Some(scope) = &self.scope else { return Ok(()) };
        bounds::check_header(header)
            .map_err(|error| DshError::Protocol(format!("a header's {error}")))?;
        match header.id == *asked && scope.admits(asked, header.delegating_session()).await? {
            true => Ok(()),
            false => Err(DshError::Protocol("session/follow gave another session".to_owned())),
        }
    }

    /// For the pages of one log, which are held until the last has come. A sandbox could make up any number.
    pub async fn read_log<T, E: From<DshError>>(
        &self,
        reading: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let patience = if self.scope.is_some() { LOG_TIMEOUT } else { Duration::MAX };
        let endless =
            |_| DshError::Protocol(format!("reading a log took more than {LOG_TIMEOUT:?}"));
        tokio::time::timeout(patience, reading).await.map_err(endless)?
    }

    pub fn connect(&self, endpoint: Endpoint) {
        self.actor.do_send(Command::Connect(endpoint));
    }

    /// Pings included, so it grows for as long as dsh is alive.
    pub fn frames_heard(&self) -> u64 {
        self.heard.load(Ordering::Relaxed)
    }

    pub fn status(&self) -> watch::Receiver<LinkStatus> {
        self.status.clone()
    }

    pub fn connection(&self) -> Result<Arc<Connection>, DshError> {
        match &*self.status.borrow() {
            LinkStatus::Up(connection) => Ok(connection.clone()),
            LinkStatus::Down { cause, .. } => Err(cause.clone()),
        }
    }

    /// The error for something that the link's going down has cut short, even if it is up again.
    pub fn down_cause(&self) -> DshError {
        self.connection().err().unwrap_or(DshError::NotRunning)
    }

    /// Waits for the link to be up, or for `give_up` to say that its being down is final.
    pub async fn connected(
        &self,
        give_up: impl Fn(u32, &DshError) -> bool,
    ) -> Result<Arc<Connection>, DshError> {
        let settled = |status: &LinkStatus| match status {
            LinkStatus::Up(_) => true,
            LinkStatus::Down { failures, cause, .. } => give_up(*failures, cause),
        };
        drop(self.status().wait_for(settled).await);
        self.connection()
    }

    /// Opens a `session/follow` stream.
    pub async fn follow(&self, args: Value) -> Result<Subscription, DshError> {
        let opened = ask(&self.actor, |reply| Command::Follow(args, reply)).await;
        opened.ok().flatten().ok_or_else(|| self.down_cause())
    }

    /// The requests of one session: those that are pending now, and then every change.
    pub fn watch_requests(
        &self,
        session_id: &SessionId,
    ) -> impl Stream<Item = RequestNotice> + use<> {
        let (notices, receiver) = mpsc::unbounded();
        self.actor.do_send(Command::WatchRequests(session_id.clone(), notices));
        receiver
    }

    /// Begins with the state of the link and the pending requests. To a reader who falls too far behind, the
    /// link seems to go down and come up again.
    pub fn events(&self) -> impl Stream<Item = LinkEvent> + use<> {
        let actor = self.actor.clone();
        let mut subscribing = Some(subscribe(&actor));
        async_stream::stream! {
            while actor.connected() {
                let mut events = subscribing.take().unwrap_or_else(|| subscribe(&actor));
                while let Some(event) = events.next().await {
                    yield event;
                }
                yield LinkEvent::Down;
            }
        }
    }

    /// For a request that its session has answered. dsh does not tell the one who answered that it is settled.
    pub fn forget_request(&self, request_id: &str) {
        self.actor.do_send(Command::Forget(request_id.to_owned()));
    }

    /// The same for a request that someone else has answered on this link, so its session is told.
    pub fn withdraw_request(&self, request_id: &str) {
        self.actor.do_send(Command::Withdraw(request_id.to_owned()));
    }
}

#[cfg(test)]
crate::testing::can_panic!(Link, actor: LinkActor);

/// The sender has a place of its own.
fn bounded<T>(capacity: usize) -> (mpsc::Sender<T>, mpsc::Receiver<T>) {
    mpsc::channel(capacity - 1)
}

fn subscribe(actor: &Addr<LinkActor>) -> mpsc::Receiver<LinkEvent> {
    let (sender, events) = bounded(EVENT_CAPACITY);
    actor.do_send(Command::Subscribe(sender));
    events
}

/// An open stream, whose items are JSON text. Dropping it cancels the stream.
pub struct Subscription {
    pub items: mpsc::Receiver<Result<String, Refusal>>,
    id: u64,
    actor: Addr<LinkActor>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.actor.do_send(Command::Close(self.id));
    }
}
