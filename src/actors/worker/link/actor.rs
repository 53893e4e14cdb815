//! Holds the socket, reconnects it, and routes its frames.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_channel::mpsc;
use futures_util::{SinkExt, StreamExt};
use serde_json::Value;
use tokio::sync::{oneshot, watch};
use tokio_tungstenite::tungstenite::Message as WsMessage;
use tracing::{info, warn};

use super::incoming::{self, Incoming};
use super::socket::{EVENTS, OpenSocket};
use super::{Connection, LinkEvent, LinkStatus, PendingRequest, RequestNotice, Subscription};
use crate::actors::worker::scope::Scope;
use crate::dsh::request::SessionNotice;
use crate::dsh::sign_in::{Endpoint, sign_in};
use crate::dsh::socket::Socket;
use crate::dsh::{Client, DshError};
use crate::ids::SessionId;
use crate::metrics::Metrics;
use crate::retry::Backoff;
use crate::sandbox::MAX_MESSAGE_BYTES;

/// dsh pings every 2 s, but not while its one thread is busy.
const SILENCE: Duration = Duration::from_secs(20);
/// Each of a sandbox's pending requests counts as at least this much, so that it can have 4,096.
const REQUEST_BYTES: usize = 16 << 10;

pub struct LinkActor {
    status: watch::Sender<LinkStatus>,
    heard: Arc<AtomicU64>,
    metrics: Arc<Metrics>,
    scope: Option<Scope>,
    endpoint: Option<Endpoint>,
    backoff: Backoff,
    /// An attempt to connect, or the wait before the next.
    connecting: Option<SpawnHandle>,
    socket: Option<OpenSocket>,
    next_stream: u64,
    sessions: HashMap<SessionId, mpsc::UnboundedSender<RequestNotice>>,
    subscribers: Vec<mpsc::Sender<LinkEvent>>,
}

impl Actor for LinkActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(SILENCE, |link, ctx| {
            link.sessions.retain(|_, session| !session.is_closed());
            if link.socket.as_mut().is_some_and(|socket| !std::mem::take(&mut socket.is_alive)) {
                link.lose("it has gone silent", ctx);
            }
        });
    }
}

/// Whoever still has the handle must not take the link for up.
impl Drop for LinkActor {
    fn drop(&mut self) {
        let (since, cause) = (Instant::now(), DshError::NotRunning);
        self.status.send_replace(LinkStatus::Down { since, failures: 0, cause });
    }
}

impl LinkActor {
    pub fn new(
        status: watch::Sender<LinkStatus>,
        heard: Arc<AtomicU64>,
        metrics: Arc<Metrics>,
        scope: Option<Scope>,
    ) -> Self {
        Self {
            status,
            heard,
            metrics,
            scope,
            endpoint: None,
            backoff: Backoff::default(),
            connecting: None,
            socket: None,
            next_stream: EVENTS + 1,
            sessions: HashMap::new(),
            subscribers: Vec::new(),
        }
    }

    fn connect(&mut self, ctx: &mut Context<Self>) {
        let Some(endpoint) = self.endpoint.clone() else { return };
        let attempt = async move {
            let client = sign_in(&endpoint).await?;
            Ok((client.open_socket().await?, client))
        };
        self.connecting =
            Some(ctx.spawn(attempt.into_actor(self).map(|result, link, ctx| match result {
                Ok((socket, client)) => link.adopt(socket, client, ctx),
                Err(cause) => link.retry(cause, ctx),
            })));
    }

    fn adopt(&mut self, socket: Socket, client: Client, ctx: &mut Context<Self>) {
        let (mut sink, source) = socket.split();
        let (outgoing, mut queued) = mpsc::unbounded::<String>();
        // A write that fails shows on the reading side too, which is where it is handled.
        let writer = async move {
            while let Some(frame) = queued.next().await
                && sink.send(WsMessage::text(frame)).await.is_ok()
            {}
        };
        let source = incoming::read(source, client.clone(), self.scope.clone());
        let tasks = [ctx.spawn(writer.into_actor(self)), ctx.add_stream(source)];
        self.socket = Some(OpenSocket::new(client, outgoing, tasks));
    }

    fn lose(&mut self, why: &str, ctx: &mut Context<Self>) {
        if let Some(socket) = &self.socket {
            self.retry(socket.client.lost(why), ctx);
        }
    }

    fn retry(&mut self, cause: DshError, ctx: &mut Context<Self>) {
        let wait = self.backoff.next_wait();
        warn!(%cause, retry_in = ?wait, "no link to dsh");
        self.metrics.last_errors.record("dsh", &cause);
        self.go_down(cause, ctx);
        self.connecting = Some(ctx.run_later(wait, Self::connect));
    }

    fn go_down(&mut self, cause: DshError, ctx: &mut Context<Self>) {
        self.status.send_modify(|status| {
            let (since, failures) = match status {
                LinkStatus::Up(_) => (Instant::now(), 0),
                LinkStatus::Down { since, failures, .. } => (*since, failures.saturating_add(1)),
            };
            *status = LinkStatus::Down { since, failures, cause };
        });
        let socket = self.socket.take();
        for task in socket.iter().flat_map(|socket| socket.tasks).chain(self.connecting.take()) {
            ctx.cancel_future(task);
        }
        if socket.is_some() {
            self.publish(LinkEvent::Down);
            self.sessions
                .retain(|_, session| session.unbounded_send(RequestNotice::LinkDown).is_ok());
        }
    }

    fn take(&mut self, incoming: Incoming) -> Result<(), DshError> {
        let Some(socket) = &mut self.socket else { return Ok(()) };
        match incoming {
            Incoming::Ready { client_id } => {
                if matches!(*self.status.borrow(), LinkStatus::Up(_)) {
                    return Err(DshError::Protocol("$events began a second time".to_owned()));
                }
                info!("linked to dsh");
                self.backoff.reset();
                self.metrics.dsh_connects.inc();
                let connection = Arc::new(Connection { client: socket.client.clone(), client_id });
                self.status.send_replace(LinkStatus::Up(connection));
                self.publish(LinkEvent::Up);
            }
            Incoming::Asked(pending) => {
                let waiting = socket.requests.iter().map(|it| it.json.len().max(REQUEST_BYTES));
                if self.scope.is_some() && waiting.sum::<usize>() > MAX_MESSAGE_BYTES {
                    return Err(DshError::Protocol(
                        "too many requests wait for an answer".to_owned(),
                    ));
                }
                socket.requests.push((*pending).clone());
                self.notify(
                    &pending.session_id,
                    RequestNotice::Asked(pending.request.clone().into()),
                );
                self.publish(LinkEvent::Asked(pending));
            }
            Incoming::Withdrawn(request_id) => self.withdraw(request_id),
            Incoming::Session(notice, json) => {
                if let SessionNotice::Removed(session_id) = &notice {
                    self.notify(session_id, RequestNotice::Unloaded);
                }
                self.publish(LinkEvent::Session(notice, json));
            }
            Incoming::Item(id, item) => {
                if socket.deliver(id, item).is_err() {
                    self.metrics.follow_overflows.inc();
                }
            }
            Incoming::Ended(id, refusal) => socket.ended(id, refusal),
            Incoming::Skipped | Incoming::Ping => {}
        }
        Ok(())
    }

    fn pending(&self) -> impl Iterator<Item = &PendingRequest> {
        self.socket.iter().flat_map(|socket| &socket.requests)
    }

    /// Returns the request's session.
    fn settle(&mut self, request_id: &str) -> Option<SessionId> {
        let requests = &mut self.socket.as_mut()?.requests;
        let index = requests.iter().position(|pending| pending.request.request_id == request_id)?;
        let session_id = requests.remove(index).session_id;
        self.publish(LinkEvent::Settled(request_id.to_owned()));
        Some(session_id)
    }

    fn withdraw(&mut self, request_id: String) {
        if let Some(session_id) = self.settle(&request_id) {
            self.notify(&session_id, RequestNotice::Withdrawn(request_id));
        }
    }

    fn subscribe(&mut self, mut subscriber: mpsc::Sender<LinkEvent>) {
        if let LinkStatus::Up(_) = &*self.status.borrow() {
            let _ = subscriber.try_send(LinkEvent::Up);
        }
        for pending in self.pending() {
            let _ = subscriber.try_send(LinkEvent::Asked(pending.clone().into()));
        }
        self.subscribers.push(subscriber);
    }

    fn publish(&mut self, event: LinkEvent) {
        self.subscribers.retain_mut(|subscriber| subscriber.try_send(event.clone()).is_ok());
    }

    fn notify(&self, session_id: &SessionId, notice: RequestNotice) {
        if let Some(session) = self.sessions.get(session_id) {
            let _ = session.unbounded_send(notice);
        }
    }
}

impl StreamHandler<Result<Incoming, DshError>> for LinkActor {
    fn handle(&mut self, incoming: Result<Incoming, DshError>, ctx: &mut Context<Self>) {
        let Some(socket) = &mut self.socket else { return };
        socket.is_alive = true;
        self.heard.fetch_add(1, Ordering::Relaxed);
        self.metrics.dsh_frames.inc_by((!matches!(incoming, Ok(Incoming::Ping))).into());
        if let Err(cause) = incoming.and_then(|incoming| self.take(incoming)) {
            self.retry(cause, ctx);
        }
    }

    fn finished(&mut self, ctx: &mut Context<Self>) {
        self.lose("it closed the socket", ctx);
    }
}

#[derive(Message)]
#[rtype("()")]
pub enum Command {
    Connect(Endpoint),
    /// Answered with `None` while the link is down.
    Follow(Value, oneshot::Sender<Option<Subscription>>),
    Close(u64),
    WatchRequests(SessionId, mpsc::UnboundedSender<RequestNotice>),
    Subscribe(mpsc::Sender<LinkEvent>),
    Forget(String),
    Withdraw(String),
}

impl Handler<Command> for LinkActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Connect(endpoint) => {
                self.endpoint = Some(endpoint);
                self.go_down(DshError::NotRunning, ctx);
                self.connect(ctx);
            }
            Command::Follow(args, reply) => {
                let id = self.next_stream;
                self.next_stream += 1;
                let items = self.socket.as_mut().map(|socket| socket.follow(id, args));
                let _ =
                    reply.send(items.map(|items| Subscription { items, id, actor: ctx.address() }));
            }
            Command::Close(id) => self.socket.iter_mut().for_each(|socket| socket.close(id)),
            Command::WatchRequests(session_id, notices) => {
                for pending in self.pending().filter(|pending| pending.session_id == session_id) {
                    let _ = notices
                        .unbounded_send(RequestNotice::Asked(pending.request.clone().into()));
                }
                self.sessions.insert(session_id, notices);
            }
            Command::Subscribe(subscriber) => self.subscribe(subscriber),
            Command::Forget(request_id) => drop(self.settle(&request_id)),
            Command::Withdraw(request_id) => self.withdraw(request_id),
        }
    }
}
