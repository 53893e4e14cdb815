//! The streams of one browser's socket, in dsh's framing.
//!
//! It runs apart from the socket's own actor, which is not polled while its reader stalls. So it
//! always takes what its streams give, and closes the socket once too much waits.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use futures_util::stream::{LocalBoxStream, StreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::dsh::Refusal;
use crate::dsh::frames::Payload;
use crate::metrics::Metrics;

/// JSON texts. An error is the last item.
pub type Items = LocalBoxStream<'static, Result<String, Refusal>>;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum CloseReason {
    #[error("the reader has fallen behind (limits.socket_buffer_bytes)")]
    Stalled,
    #[error("a frame must be JSON text that opens or cancels a stream")]
    BadFrame,
    #[error("that streamId is in use")]
    RepeatedStream,
    #[error("the token is no longer valid")]
    Revoked,
}

/// The frames that wait for the socket.
pub struct Outgoing {
    queue: RefCell<Queue>,
    ready: Notify,
    limit: usize,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct Queue {
    frames: Vec<String>,
    bytes: usize,
    close_reason: Option<CloseReason>,
}

impl Outgoing {
    pub fn new(limit: usize, metrics: Arc<Metrics>) -> Rc<Self> {
        Rc::new(Self { queue: RefCell::default(), ready: Notify::new(), limit, metrics })
    }

    pub async fn take(&self) -> Result<Vec<String>, CloseReason> {
        self.ready.notified().await;
        let mut queue = self.queue.borrow_mut();
        queue.bytes = 0;
        queue.close_reason.map_or_else(|| Ok(std::mem::take(&mut queue.frames)), Err)
    }

    /// One frame may be larger than the limit.
    async fn push(&self, frame: String) -> Result<(), CloseReason> {
        let is_full = || self.queue.borrow().bytes >= self.limit;
        if is_full() {
            // The socket shares this thread, and may only be waiting for its turn.
            tokio::task::yield_now().await;
        }
        if is_full() {
            self.metrics.stalled_sockets.inc();
            return Err(CloseReason::Stalled);
        }
        let mut queue = self.queue.borrow_mut();
        queue.bytes += frame.len();
        queue.frames.push(frame);
        self.ready.notify_one();
        Ok(())
    }

    fn close(&self, why: CloseReason) {
        self.queue.replace(Queue { close_reason: Some(why), ..Queue::default() });
        self.ready.notify_one();
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Frame {
    Open { stream_id: String, endpoint: String, payload: Payload<Value> },
    Cancel { stream_id: String },
}

/// A stream that the browser asks for.
pub struct NewStream {
    pub endpoint: String,
    pub args: Value,
    /// How many are open on the socket already.
    pub others: usize,
}

pub struct Mux {
    outgoing: Rc<Outgoing>,
    open: Box<dyn Fn(NewStream) -> Items>,
    streams: HashMap<String, SpawnHandle>,
}

impl Actor for Mux {
    type Context = Context<Self>;
}

impl Mux {
    /// It stops when `incoming` ends.
    pub fn start(
        incoming: impl Stream<Item = Result<String, CloseReason>> + 'static,
        outgoing: Rc<Outgoing>,
        open: impl Fn(NewStream) -> Items + 'static,
    ) {
        Self::create(|ctx| {
            ctx.add_stream(incoming);
            Self { outgoing, open: Box::new(open), streams: HashMap::new() }
        });
    }

    fn take(&mut self, text: &str, ctx: &mut Context<Self>) -> Result<(), CloseReason> {
        match serde_json::from_str(text).map_err(|_| CloseReason::BadFrame)? {
            Frame::Cancel { stream_id } => {
                _ = self.streams.remove(&stream_id).map(|stream| ctx.cancel_future(stream))
            }
            Frame::Open { stream_id, .. } if self.streams.contains_key(&stream_id) => {
                return Err(CloseReason::RepeatedStream);
            }
            Frame::Open { stream_id, endpoint, payload } => {
                let items = (self.open)(NewStream {
                    endpoint,
                    args: payload.args,
                    others: self.streams.len(),
                });
                let (pumping, id) =
                    (pump(stream_id.clone(), items, self.outgoing.clone()), stream_id.clone());
                let pumping = pumping.into_actor(self).map(move |pumped, mux, ctx| {
                    mux.streams.remove(&id);
                    pumped.unwrap_or_else(|why| mux.close(why, ctx));
                });
                self.streams.insert(stream_id, ctx.spawn(pumping));
            }
        }
        Ok(())
    }

    fn close(&self, why: CloseReason, ctx: &mut Context<Self>) {
        self.outgoing.close(why);
        ctx.stop();
    }
}

impl StreamHandler<Result<String, CloseReason>> for Mux {
    fn handle(&mut self, frame: Result<String, CloseReason>, ctx: &mut Context<Self>) {
        frame.and_then(|text| self.take(&text, ctx)).unwrap_or_else(|why| self.close(why, ctx));
    }
}

async fn pump(
    stream_id: String,
    mut items: Items,
    outgoing: Rc<Outgoing>,
) -> Result<(), CloseReason> {
    let id = Value::String(stream_id);
    let last = loop {
        match items.next().await {
            Some(Ok(item)) => {
                outgoing
                    .push(format!(r#"{{"type":"item","streamId":{id},"value":{item}}}"#))
                    .await?
            }
            Some(Err(error)) => {
                break json!({ "type": "error", "streamId": id, "error": error.on_the_wire() });
            }
            None => break json!({ "type": "end", "streamId": id }),
        }
    };
    outgoing.push(last.to_string()).await
}
