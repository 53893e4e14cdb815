//! The one WebSocket to dsh, which every session shares.
//!
//! dsh drops a socket that misses two pings, so the link never stops reading. Each stream has a
//! queue of [`STREAM_CAPACITY`] items. A stream whose reader lets that fill up is closed, and the
//! reader opens it again and catches up from a snapshot.

mod actor;

use std::sync::Arc;
use std::time::Instant;

use actix::prelude::*;
use serde_json::Value;
use tokio::sync::{mpsc, watch};

use crate::dsh::request::{Activity, Request};
use crate::dsh::sign_in::Endpoint;
use crate::dsh::{Client, DshError, Refusal};
use crate::ids::SessionId;
use crate::metrics::Metrics;
use actor::{Link, Open, Order};

const STREAM_CAPACITY: usize = 8192;

#[derive(Debug)]
pub struct Connection {
    pub client: Client,
    /// What dsh knows this socket by when it takes an answer.
    pub client_id: String,
}

#[derive(Clone, Debug)]
pub enum Status {
    Up(Arc<Connection>),
    Down { since: Instant, failures: u32, cause: DshError },
}

#[derive(Debug)]
pub enum RequestNotice {
    Asked(Box<Request>),
    Withdrawn(String),
    LinkDown,
}

/// What the gateway learns of the link, in order. The JSON is the item as dsh sent it.
#[derive(Debug)]
pub enum HostNews {
    Up(Arc<Connection>),
    Down,
    Emitted { event: String, args: Vec<Value>, json: Arc<str> },
    Asked(Standing),
    Settled(String),
}

/// A request that dsh is waiting on.
#[derive(Clone, Debug)]
pub struct Standing {
    pub session_id: SessionId,
    pub request: Request,
    pub json: Arc<str>,
}

/// The other actors' handle on the link.
#[derive(Clone)]
pub struct Dsh {
    link: Addr<Link>,
    pub status: watch::Receiver<Status>,
}

impl Dsh {
    /// The link stays down until it is given an endpoint.
    pub fn start(enabled: bool, metrics: Arc<Metrics>) -> Self {
        let cause = if enabled { DshError::NotRunning } else { DshError::Disabled };
        let (sender, status) =
            watch::channel(Status::Down { since: Instant::now(), failures: 0, cause });
        let link = Link::new(sender, metrics).start();
        Self { link, status }
    }

    pub fn set_endpoint(&self, endpoint: Option<Endpoint>) {
        self.link.do_send(Order::SetEndpoint(endpoint));
    }

    pub fn connection(&self) -> Result<Arc<Connection>, DshError> {
        match &*self.status.borrow() {
            Status::Up(connection) => Ok(connection.clone()),
            Status::Down { cause, .. } => Err(cause.clone()),
        }
    }

    /// Waits for the link to be up, or for `give_up` to say that its being down is final.
    pub async fn connected(
        &self,
        give_up: impl Fn(u32, &DshError) -> bool,
    ) -> Result<Arc<Connection>, DshError> {
        let settled = |status: &Status| match status {
            Status::Up(_) => true,
            Status::Down { failures, cause, .. } => give_up(*failures, cause),
        };
        drop(self.status.clone().wait_for(settled).await);
        self.connection()
    }

    /// `None` while the link is down.
    pub async fn open(&self, endpoint: &'static str, args: Value) -> Option<Subscription> {
        self.link.send(Open { endpoint, args }).await.ok()?
    }

    /// The requests of one session: those that stand now, and then every change.
    pub fn watch_requests(&self, session_id: &SessionId) -> mpsc::UnboundedReceiver<RequestNotice> {
        let (notices, receiver) = mpsc::unbounded_channel();
        self.link.do_send(Order::Watch { session_id: session_id.clone(), notices });
        receiver
    }

    pub fn watch_activity(&self, watcher: mpsc::UnboundedSender<Activity>) {
        self.link.do_send(Order::WatchActivity(watcher));
    }

    /// Begins with the state of the link, and the requests that stand.
    pub fn watch_host(&self) -> mpsc::UnboundedReceiver<HostNews> {
        let (watcher, receiver) = mpsc::unbounded_channel();
        self.link.do_send(Order::WatchHost(watcher));
        receiver
    }

    /// For a request that was answered on this link, but not by its session.
    pub fn withdraw_request(&self, request_id: &str) {
        self.link.do_send(Order::Withdraw(request_id.to_owned()));
    }

    /// dsh does not tell the client that answered a request that it is settled.
    pub fn forget_request(&self, request_id: &str) {
        self.link.do_send(Order::Forget(request_id.to_owned()));
    }
}

/// An open stream, whose items are JSON text. Dropping it cancels the stream.
pub struct Subscription {
    pub items: mpsc::Receiver<Result<String, Refusal>>,
    id: u64,
    link: Addr<Link>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.link.do_send(Order::Close(self.id));
    }
}
