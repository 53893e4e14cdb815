//! The one WebSocket to dsh, which every session shares.
//!
//! dsh drops a socket that misses two pings, so the link never stops reading. Each stream has a
//! queue of [`STREAM_CAPACITY`] items. A stream whose reader lets that fill up is closed, and the
//! reader opens it again and catches up from a snapshot.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::{SinkExt, StreamExt};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, watch};
use tokio_tungstenite::tungstenite::{self, Message as WsMessage};
use tracing::{debug, info, warn};

use crate::backoff::Backoff;
use crate::dsh::frames::{ClientFrame, Payload, ServerFrame};
use crate::dsh::request::{Activity, HostItem, Request};
use crate::dsh::sign_in::{Endpoint, sign_in};
use crate::dsh::{Client, DshError, Refusal, Socket};
use crate::json::mend_surrogates;
use crate::metrics::Metrics;
use crate::text::root_cause;

const STREAM_CAPACITY: usize = 8192;
/// dsh pings every 2 s, but not while its one thread is busy.
const SILENCE: Duration = Duration::from_secs(20);
/// The id of the `$events` stream.
const EVENTS: u64 = 0;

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
    Asked(Request),
    Withdrawn(String),
    LinkDown,
}

/// The other actors' handle on the link.
#[derive(Clone)]
pub struct Dsh {
    link: Addr<Link>,
    pub status: watch::Receiver<Status>,
}

impl Dsh {
    /// The link stays down until it is given an endpoint.
    pub fn start(arbiter: &ArbiterHandle, enabled: bool, metrics: Arc<Metrics>) -> Self {
        let cause = if enabled { DshError::NotRunning } else { DshError::Disabled };
        let (sender, status) =
            watch::channel(Status::Down { since: Instant::now(), failures: 0, cause });
        let link = Link::start_in_arbiter(arbiter, |_| Link {
            status: sender,
            metrics,
            endpoint: None,
            backoff: Backoff::default(),
            pending: None,
            wire: None,
            next_stream: EVENTS + 1,
            watchers: HashMap::new(),
            activity: None,
        });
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
    pub fn watch_requests(&self, session_id: &str) -> mpsc::UnboundedReceiver<RequestNotice> {
        let (notices, receiver) = mpsc::unbounded_channel();
        self.link.do_send(Order::Watch { session_id: session_id.to_owned(), notices });
        receiver
    }

    pub fn watch_activity(&self, watcher: mpsc::UnboundedSender<Activity>) {
        self.link.do_send(Order::WatchActivity(watcher));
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

struct Link {
    status: watch::Sender<Status>,
    metrics: Arc<Metrics>,
    endpoint: Option<Endpoint>,
    backoff: Backoff,
    /// An attempt to connect, or the wait before the next.
    pending: Option<SpawnHandle>,
    wire: Option<Wire>,
    next_stream: u64,
    watchers: HashMap<String, mpsc::UnboundedSender<RequestNotice>>,
    activity: Option<mpsc::UnboundedSender<Activity>>,
}

/// What lasts as long as one socket.
struct Wire {
    client: Client,
    /// Holds at most an open and a cancel for each stream.
    outgoing: mpsc::UnboundedSender<String>,
    tasks: [SpawnHandle; 2],
    heard: bool,
    streams: HashMap<u64, mpsc::Sender<Result<String, Refusal>>>,
    /// Each with its session's id, oldest first. Those that nobody watches are left alone.
    requests: Vec<(String, Request)>,
}

impl Wire {
    fn send<Args: Serialize>(&self, frame: &ClientFrame<Args>) {
        let _ = self.outgoing.send(serde_json::to_string(frame).unwrap_or_default());
    }

    fn open(&self, id: u64, endpoint: &str, args: Value) {
        self.send(&ClientFrame::Open {
            stream_id: &id.to_string(),
            endpoint,
            payload: Payload { args },
        });
    }

    fn close(&mut self, id: u64) {
        if self.streams.remove(&id).is_some() {
            self.send::<()>(&ClientFrame::Cancel { stream_id: &id.to_string() });
        }
    }

    fn take_request(&mut self, request_id: &str) -> Option<String> {
        let index =
            self.requests.iter().position(|(_, request)| request.request_id == request_id)?;
        Some(self.requests.remove(index).0)
    }
}

impl Actor for Link {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(SILENCE, |link, ctx| {
            link.watchers.retain(|_, watcher| !watcher.is_closed());
            if link.wire.as_mut().is_some_and(|wire| !std::mem::take(&mut wire.heard)) {
                link.lose("it has gone silent", ctx);
            }
        });
    }
}

impl Link {
    fn connect(&mut self, ctx: &mut Context<Self>) {
        let Some(endpoint) = self.endpoint.clone() else { return };
        let attempt = async move {
            let client = sign_in(&endpoint).await?;
            Ok((client.open_socket().await?, client))
        };
        self.pending =
            Some(ctx.spawn(attempt.into_actor(self).map(|result, link, ctx| match result {
                Ok((socket, client)) => link.adopt(socket, client, ctx),
                Err(cause) => link.retry(cause, ctx),
            })));
    }

    fn adopt(&mut self, socket: Socket, client: Client, ctx: &mut Context<Self>) {
        let (mut sink, source) = socket.split();
        let (outgoing, mut queued) = mpsc::unbounded_channel::<String>();
        // A write that fails shows on the reading side too, which is where it is handled.
        let writer = async move {
            while let Some(frame) = queued.recv().await
                && sink.send(WsMessage::text(frame)).await.is_ok()
            {}
        };
        let tasks = [ctx.spawn(writer.into_actor(self)), ctx.add_stream(source)];
        let (streams, requests) = Default::default();
        let wire = Wire { client, outgoing, tasks, heard: true, streams, requests };
        wire.open(EVENTS, "$events", serde_json::json!({}));
        self.wire = Some(wire);
    }

    fn lose(&mut self, why: &str, ctx: &mut Context<Self>) {
        if let Some(wire) = &self.wire {
            self.retry(wire.client.lost(why), ctx);
        }
    }

    fn retry(&mut self, cause: DshError, ctx: &mut Context<Self>) {
        let wait = self.backoff.next_wait();
        warn!(%cause, retry_in = ?wait, "no link to dsh");
        self.go_down(cause, ctx);
        self.pending = Some(ctx.run_later(wait, Self::connect));
    }

    fn go_down(&mut self, cause: DshError, ctx: &mut Context<Self>) {
        self.status.send_modify(|status| {
            let (since, failures) = match status {
                Status::Up(_) => (Instant::now(), 0),
                Status::Down { since, failures, .. } => (*since, failures.saturating_add(1)),
            };
            *status = Status::Down { since, failures, cause };
        });
        self.metrics.dsh_up.set(0);
        let wire = self.wire.take();
        for task in wire.iter().flat_map(|wire| wire.tasks).chain(self.pending.take()) {
            ctx.cancel_future(task);
        }
        self.watchers
            .retain(|_, watcher| wire.is_none() || watcher.send(RequestNotice::LinkDown).is_ok());
    }

    fn route(&mut self, text: &str) -> Result<(), DshError> {
        let Some(wire) = &mut self.wire else { return Ok(()) };
        let unreadable = |error: serde_json::Error| DshError::Protocol(format!("a frame: {error}"));
        let text = mend_surrogates(text);
        let frame: ServerFrame = serde_json::from_str(&text).map_err(unreadable)?;
        let Ok(id) = frame.stream_id.parse() else { return Ok(()) };
        match (id, frame.value, frame.error) {
            (EVENTS, Some(item), _) => match serde_json::from_str(item.get()) {
                Ok(item) => self.host_item(item),
                Err(error) => debug!(%error, "skipping an item of $events"),
            },
            (EVENTS, None, Some(refusal)) => return Err(DshError::Protocol(refusal.to_string())),
            (EVENTS, None, None) => return Err(wire.client.lost("it ended the $events stream")),
            (_, Some(item), _) => {
                let sent =
                    wire.streams.get(&id).map(|stream| stream.try_send(Ok(item.get().to_owned())));
                if let Some(Err(TrySendError::Full(_))) = sent {
                    self.metrics.follow_overflows.inc();
                    wire.close(id);
                }
            }
            (_, None, refusal) => {
                if let Some((stream, refusal)) = wire.streams.remove(&id).zip(refusal) {
                    let _ = stream.try_send(Err(refusal));
                }
            }
        }
        Ok(())
    }

    fn host_item(&mut self, item: HostItem) {
        let Some(wire) = &mut self.wire else { return };
        match item {
            HostItem::Ready { client_id } => {
                info!("linked to dsh");
                self.backoff.reset();
                self.metrics.dsh_up.set(1);
                self.metrics.dsh_connects.inc();
                let connection = Connection { client: wire.client.clone(), client_id };
                self.status.send_replace(Status::Up(Arc::new(connection)));
            }
            HostItem::Waterfall { event, event_id, agent_id, request } => {
                if let Some(request) = Request::new(&event, event_id, request) {
                    wire.requests.push((agent_id.clone(), request.clone()));
                    self.notify(&agent_id, RequestNotice::Asked(request));
                }
            }
            HostItem::Cancel { event_id } => {
                if let Some(session_id) = wire.take_request(&event_id) {
                    self.notify(&session_id, RequestNotice::Withdrawn(event_id));
                }
            }
            HostItem::Emit { event, args } => {
                if let Some((watcher, activity)) =
                    self.activity.as_ref().zip(Activity::new(&event, &args))
                {
                    let _ = watcher.send(activity);
                }
            }
            HostItem::Other => {}
        }
    }

    fn notify(&self, session_id: &str, notice: RequestNotice) {
        if let Some(watcher) = self.watchers.get(session_id) {
            let _ = watcher.send(notice);
        }
    }
}

impl StreamHandler<Result<WsMessage, tungstenite::Error>> for Link {
    fn handle(&mut self, message: Result<WsMessage, tungstenite::Error>, ctx: &mut Context<Self>) {
        if let Some(wire) = &mut self.wire {
            wire.heard = true;
        }
        match message {
            Ok(WsMessage::Text(text)) => {
                self.metrics.dsh_frames.inc();
                if let Err(cause) = self.route(&text) {
                    self.retry(cause, ctx);
                }
            }
            Ok(_) => {}
            Err(error) => self.lose(&root_cause(&error), ctx),
        }
    }

    fn finished(&mut self, ctx: &mut Context<Self>) {
        self.lose("it closed the socket", ctx);
    }
}

#[derive(Message)]
#[rtype("Option<Subscription>")]
struct Open {
    endpoint: &'static str,
    args: Value,
}

impl Handler<Open> for Link {
    type Result = Option<Subscription>;

    fn handle(&mut self, Open { endpoint, args }: Open, ctx: &mut Context<Self>) -> Self::Result {
        let wire = self.wire.as_mut()?;
        let id = self.next_stream;
        self.next_stream += 1;
        let (sender, items) = mpsc::channel(STREAM_CAPACITY);
        wire.streams.insert(id, sender);
        wire.open(id, endpoint, args);
        Some(Subscription { items, id, link: ctx.address() })
    }
}

#[derive(Message)]
#[rtype("()")]
enum Order {
    SetEndpoint(Option<Endpoint>),
    Close(u64),
    Watch { session_id: String, notices: mpsc::UnboundedSender<RequestNotice> },
    Forget(String),
    WatchActivity(mpsc::UnboundedSender<Activity>),
}

impl Handler<Order> for Link {
    type Result = ();

    fn handle(&mut self, order: Order, ctx: &mut Context<Self>) {
        match (order, &mut self.wire) {
            (Order::SetEndpoint(endpoint), _) => {
                self.endpoint = endpoint;
                self.backoff.reset();
                self.go_down(DshError::NotRunning, ctx);
                self.connect(ctx);
            }
            (Order::Watch { session_id, notices }, wire) => {
                let standing = wire.iter().flat_map(|wire| &wire.requests);
                for (_, request) in standing.filter(|(id, _)| *id == session_id) {
                    let _ = notices.send(RequestNotice::Asked(request.clone()));
                }
                self.watchers.insert(session_id, notices);
            }
            (Order::WatchActivity(watcher), _) => self.activity = Some(watcher),
            (Order::Close(id), Some(wire)) => wire.close(id),
            (Order::Forget(request_id), Some(wire)) => drop(wire.take_request(&request_id)),
            (Order::Close(_) | Order::Forget(_), None) => {}
        }
    }
}
