//! Keeps track of the spool, and runs an upload for each context that has something there.
//!
//! A context has at most two archives waiting: its newest, and one whose upload has begun.

use std::collections::HashMap;
use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::spool::Spooled;
use super::upload::{UploadEnd, Uploader};
use crate::metrics::Metrics;
use crate::retry::Backoff;
use crate::stores::gcs::ContextKey;

pub struct ArchiverActor {
    uploader: Uploader,
    metrics: Arc<Metrics>,
    queues: HashMap<ContextKey, Queue>,
}

#[derive(Default)]
struct Queue {
    /// No newer one replaces this.
    begun: Option<Spooled>,
    next: Option<Spooled>,
    /// The upload, or the wait before the next.
    task: Option<SpawnHandle>,
}

impl Actor for ArchiverActor {
    type Context = Context<Self>;
}

impl ArchiverActor {
    /// `left` is what the spool holds, oldest first.
    pub fn new(
        uploader: Uploader,
        left: Vec<Spooled>,
        metrics: Arc<Metrics>,
        ctx: &mut Context<Self>,
    ) -> Self {
        metrics.archives_waiting.inc_by(left.len() as i64);
        let mut archiver = Self { uploader, metrics, queues: HashMap::new() };
        left.into_iter().for_each(|spooled| archiver.enqueue(spooled));
        for context in archiver.queues.keys().cloned().collect::<Vec<_>>() {
            archiver.upload_next(context, Backoff::default(), ctx);
        }
        archiver
    }

    fn enqueue(&mut self, spooled: Spooled) {
        let replaced =
            self.queues.entry(spooled.context.clone()).or_default().next.replace(spooled);
        self.delete([replaced], None);
    }

    fn upload_next(&mut self, context: ContextKey, backoff: Backoff, ctx: &mut Context<Self>) {
        let Some(queue) = self.queues.get_mut(&context) else { return };
        let Some(spooled) = queue.next.take() else { return drop(self.queues.remove(&context)) };
        queue.begun = Some(spooled.clone());
        let uploading = fut::wrap_future(self.uploader.clone().upload(spooled, backoff));
        queue.task = Some(ctx.spawn(
            uploading.map(|end, archiver: &mut Self, ctx| archiver.take_end(context, end, ctx)),
        ));
    }

    fn take_end(&mut self, context: ContextKey, end: UploadEnd, ctx: &mut Context<Self>) {
        let Some(queue) = self.queues.get_mut(&context) else { return };
        let mut begun = queue.begun.take();
        match end {
            UploadEnd::Finished => self.upload_next(context, Backoff::default(), ctx),
            UploadEnd::NotBegun { wait, backoff } => {
                queue.next = queue.next.take().or_else(|| begun.take());
                queue.task =
                    Some(ctx.run_later(wait, |archiver, ctx| {
                        archiver.upload_next(context, backoff, ctx)
                    }));
            }
        }
        self.delete([begun], None);
    }

    /// Deleting a large file takes too long for this thread. `done` is dropped afterwards.
    fn delete(
        &self,
        archives: impl IntoIterator<Item = Option<Spooled>>,
        done: Option<oneshot::Sender<()>>,
    ) {
        let (archives, waiting): (Vec<_>, _) =
            (archives.into_iter().flatten().collect(), self.metrics.archives_waiting.clone());
        if !archives.is_empty() {
            spawn_blocking(move || {
                for archive in archives {
                    archive.delete();
                    waiting.dec();
                }
                drop(done);
            });
        }
    }
}

#[derive(Message)]
#[rtype("()")]
pub enum Command {
    Add(Spooled),
    Newest(ContextKey, oneshot::Sender<Option<Spooled>>),
    /// The sender is dropped when nothing of the context is left.
    Forget(ContextKey, oneshot::Sender<()>),
}

impl Handler<Command> for ArchiverActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Add(spooled) => {
                let (context, is_new) =
                    (spooled.context.clone(), !self.queues.contains_key(&spooled.context));
                self.enqueue(spooled);
                if is_new {
                    self.upload_next(context, Backoff::default(), ctx);
                }
            }
            Command::Newest(context, reply) => {
                let _ = reply.send(
                    self.queues
                        .get(&context)
                        .and_then(|queue| queue.next.clone().or(queue.begun.clone())),
                );
            }
            Command::Forget(context, done) => {
                let Queue { begun, next, task } = self.queues.remove(&context).unwrap_or_default();
                task.map(|task| ctx.cancel_future(task));
                self.delete([begun, next], Some(done));
            }
        }
    }
}
