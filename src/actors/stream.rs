//! One open stream. Its actor always takes what the session sends, so a reader who stalls slows
//! nobody. What waits for the reader is held in a [`Backlog`], which bounds it.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use futures_channel::mpsc;
use futures_util::FutureExt;

use crate::domain::task::{Backlog, Update};
use crate::metrics::Metrics;

/// The official Python clients give up after 5 s of silence.
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);
const UPDATES_PER_FRAME: usize = 64;

/// What the response body is fed with.
#[derive(Debug)]
pub enum Frame {
    /// With `ends`, the last of these is the stream's last.
    Updates {
        updates: Vec<Update>,
        ends: bool,
    },
    KeepAlive,
}

/// The session's end of a stream. If it is dropped before the last update, the frames just stop.
pub struct StreamSender(Addr<StreamActor>);

impl StreamSender {
    pub fn deliver(&self, updates: Vec<Update>, ends: bool) {
        self.0.do_send(Command::Updates { updates, ends });
    }

    pub fn is_open(&self) -> bool {
        self.0.connected()
    }
}

impl Drop for StreamSender {
    fn drop(&mut self) {
        self.0.do_send(Command::Detached);
    }
}

/// Starts the actor on the current thread, which should be the one that writes the response.
pub fn open(metrics: Arc<Metrics>) -> (StreamSender, mpsc::Receiver<Frame>) {
    // With its one sender, this holds one frame.
    let (frames, receiver) = mpsc::channel(0);
    let (backlog, frames) = (Backlog::default(), Some(frames));
    let actor = StreamActor { backlog, frames, metrics, ends: false, detached: false };
    (StreamSender(actor.start()), receiver)
}

struct StreamActor {
    backlog: Backlog,
    /// `None` while it waits for the body to take the previous frame.
    frames: Option<mpsc::Sender<Frame>>,
    metrics: Arc<Metrics>,
    ends: bool,
    detached: bool,
}

impl Actor for StreamActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(KEEP_ALIVE, |stream, ctx| {
            let Some(frames) = &mut stream.frames else { return };
            let _ = frames.try_send(Frame::KeepAlive);
            if frames.is_closed() {
                ctx.stop();
            }
        });
    }
}

impl StreamActor {
    fn feed(&mut self, ctx: &mut Context<Self>) {
        while let Some(mut frames) = self.frames.take_if(|_| !self.backlog.is_empty()) {
            match poll_fn(|context| frames.poll_ready(context)).now_or_never() {
                Some(Ok(())) => {
                    let updates =
                        std::iter::from_fn(|| self.backlog.pop()).take(UPDATES_PER_FRAME).collect();
                    let ends = self.ends && self.backlog.is_empty();
                    let _ = frames.try_send(Frame::Updates { updates, ends });
                    self.frames = Some(frames);
                }
                Some(Err(_)) => return ctx.stop(),
                None => {
                    let room = async move {
                        let _ = poll_fn(|context| frames.poll_ready(context)).await;
                        frames
                    };
                    ctx.spawn(room.into_actor(self).map(|frames, stream, ctx| {
                        stream.frames = Some(frames);
                        stream.feed(ctx);
                    }));
                }
            }
        }
        if self.detached && self.backlog.is_empty() {
            ctx.stop();
        }
    }
}

#[derive(Message)]
#[rtype("()")]
enum Command {
    Updates { updates: Vec<Update>, ends: bool },
    Detached,
}

impl Handler<Command> for StreamActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Updates { updates, ends } => {
                let dropped: usize =
                    updates.into_iter().map(|update| self.backlog.push(update)).sum();
                self.metrics.progress_dropped.inc_by(dropped as u64);
                self.ends = ends;
            }
            Command::Detached => self.detached = true,
        }
        self.feed(ctx);
    }
}
