//! Holds the socket, reconnects it, and routes its frames.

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

use super::{Connection, HostNews, RequestNotice, STREAM_CAPACITY, Standing, Status, Subscription};
use crate::dsh::frames::{ClientFrame, Payload, ServerFrame};
use crate::dsh::request::{Activity, HostItem, Request};
use crate::dsh::sign_in::{Endpoint, sign_in};
use crate::dsh::socket::Socket;
use crate::dsh::{Client, DshError, Refusal};
use crate::ids::SessionId;
use crate::json::mend_surrogates;
use crate::metrics::Metrics;
use crate::retry::Backoff;
use crate::text::root_cause;

/// dsh pings every 2 s, but not while its one thread is busy.
const SILENCE: Duration = Duration::from_secs(20);
/// The id of the `$events` stream.
const EVENTS: u64 = 0;

pub struct Link {
    status: watch::Sender<Status>,
    metrics: Arc<Metrics>,
    endpoint: Option<Endpoint>,
    backoff: Backoff,
    /// An attempt to connect, or the wait before the next.
    pending: Option<SpawnHandle>,
    wire: Option<Wire>,
    next_stream: u64,
    watchers: HashMap<SessionId, mpsc::UnboundedSender<RequestNotice>>,
    activity: Option<mpsc::UnboundedSender<Activity>>,
    host: Option<mpsc::UnboundedSender<HostNews>>,
}

/// What lasts as long as one socket.
struct Wire {
    client: Client,
    /// Holds at most an open and a cancel for each stream.
    outgoing: mpsc::UnboundedSender<String>,
    tasks: [SpawnHandle; 2],
    heard: bool,
    streams: HashMap<u64, mpsc::Sender<Result<String, Refusal>>>,
    /// Oldest first. Those that nobody watches are left alone.
    requests: Vec<Standing>,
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
    pub fn new(status: watch::Sender<Status>, metrics: Arc<Metrics>) -> Self {
        Self {
            status,
            metrics,
            endpoint: None,
            backoff: Backoff::default(),
            pending: None,
            wire: None,
            next_stream: EVENTS + 1,
            watchers: HashMap::new(),
            activity: None,
            host: None,
        }
    }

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
        self.metrics.last_errors.record("dsh", &cause);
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
        self.tell_host(HostNews::Down);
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
        let item = ServerFrame::parse_item(&text).filter(|frame| frame.stream_id != "0");
        let frame = item.map_or_else(|| ServerFrame::parse(&text), Ok).map_err(unreadable)?;
        let Ok(id) = frame.stream_id.parse() else { return Ok(()) };
        match (id, frame.value, frame.error) {
            (EVENTS, Some(json), _) => match serde_json::from_str(json) {
                Ok(item) => self.host_item(item, json.into()),
                Err(error) => debug!(%error, "skipping an item of $events"),
            },
            (EVENTS, None, Some(refusal)) => return Err(DshError::Protocol(refusal.to_string())),
            (EVENTS, None, None) => return Err(wire.client.lost("it ended the $events stream")),
            (_, Some(item), _) => {
                let sent = wire.streams.get(&id).map(|stream| stream.try_send(Ok(item.to_owned())));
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

    fn host_item(&mut self, item: HostItem, json: Arc<str>) {
        let Some(wire) = &mut self.wire else { return };
        match item {
            HostItem::Ready { client_id } => {
                info!("linked to dsh");
                self.backoff.reset();
                self.metrics.dsh_up.set(1);
                self.metrics.dsh_connects.inc();
                let connection = Arc::new(Connection { client: wire.client.clone(), client_id });
                self.status.send_replace(Status::Up(connection.clone()));
                self.tell_host(HostNews::Up(connection));
            }
            HostItem::Waterfall { event, event_id, agent_id, request } => {
                if let Some(request) = Request::new(&event, event_id, request) {
                    let standing =
                        Standing { session_id: agent_id, request: request.clone(), json };
                    wire.requests.push(standing.clone());
                    self.notify(&standing.session_id, RequestNotice::Asked(request.into()));
                    self.tell_host(HostNews::Asked(standing));
                }
            }
            HostItem::Cancel { event_id } => self.withdraw(event_id),
            HostItem::Emit { event, args } => {
                if let Some((watcher, activity)) =
                    self.activity.as_ref().zip(Activity::new(&event, &args))
                {
                    let _ = watcher.send(activity);
                }
                self.tell_host(HostNews::Emitted { event, args, json });
            }
            HostItem::Other => {}
        }
    }

    /// Returns the request's session.
    fn settle(&mut self, request_id: &str) -> Option<SessionId> {
        let requests = &mut self.wire.as_mut()?.requests;
        let index =
            requests.iter().position(|standing| standing.request.request_id == request_id)?;
        let session_id = requests.remove(index).session_id;
        self.tell_host(HostNews::Settled(request_id.to_owned()));
        Some(session_id)
    }

    fn withdraw(&mut self, request_id: String) {
        if let Some(session_id) = self.settle(&request_id) {
            self.notify(&session_id, RequestNotice::Withdrawn(request_id));
        }
    }

    fn tell_host(&self, news: HostNews) {
        if let Some(watcher) = &self.host {
            let _ = watcher.send(news);
        }
    }

    fn notify(&self, session_id: &SessionId, notice: RequestNotice) {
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
pub struct Open {
    pub endpoint: &'static str,
    pub args: Value,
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
pub enum Order {
    SetEndpoint(Option<Endpoint>),
    Close(u64),
    Watch { session_id: SessionId, notices: mpsc::UnboundedSender<RequestNotice> },
    Forget(String),
    Withdraw(String),
    WatchHost(mpsc::UnboundedSender<HostNews>),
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
                for standing in standing.filter(|standing| standing.session_id == session_id) {
                    let _ = notices.send(RequestNotice::Asked(standing.request.clone().into()));
                }
                self.watchers.insert(session_id, notices);
            }
            (Order::WatchActivity(watcher), _) => self.activity = Some(watcher),
            (Order::Close(id), Some(wire)) => wire.close(id),
            (Order::Close(_), None) => {}
            (Order::Forget(request_id), _) => drop(self.settle(&request_id)),
            (Order::Withdraw(request_id), _) => self.withdraw(request_id),
            (Order::WatchHost(watcher), wire) => {
                if let Status::Up(connection) = &*self.status.borrow() {
                    let _ = watcher.send(HostNews::Up(connection.clone()));
                }
                for standing in wire.iter().flat_map(|wire| &wire.requests) {
                    let _ = watcher.send(HostNews::Asked(standing.clone()));
                }
                self.host = Some(watcher);
            }
        }
    }
}
