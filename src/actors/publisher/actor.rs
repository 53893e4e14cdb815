//! Decides when the next round is, and which tasks it leaves alone.
//!
//! A task that the store refuses while it takes others is tried again at its own pace, and holds up none.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
use tracing::{error, info};

use super::Progress;
use super::round::{Plan, RemoteWriter, Report};
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::retry::{Backoff, PROBE_EVERY};
use crate::stores::StoreError;

/// Tasks wait on the store's return, so it is tried more often than other services.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct PublisherActor {
    writer: RemoteWriter,
    progress: watch::Sender<Progress>,
    metrics: Arc<Metrics>,
    /// When each task that was just written may be written again.
    paced: HashMap<TaskId, Instant>,
    refused: HashMap<TaskId, Refused>,
    /// Between rounds during an outage.
    backoff: Backoff,
}

struct Refused {
    error: StoreError,
    backoff: Backoff,
    retry_at: Instant,
}

impl Actor for PublisherActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.run_round(true, ctx);
    }
}

impl PublisherActor {
    pub(super) fn new(
        writer: RemoteWriter,
        progress: watch::Sender<Progress>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (paced, refused, backoff) = Default::default();
        Self { writer, progress, metrics, paced, refused, backoff }
    }

    fn run_round(&mut self, is_doubtful: bool, ctx: &mut Context<Self>) {
        let (writer, began) = (self.writer.clone(), Instant::now());
        self.paced.retain(|_, until| *until > began);
        let waiting = self.refused.iter().filter(|(_, refused)| refused.retry_at > began);
        let plan = Plan {
            paced: self.paced.keys().cloned().collect(),
            refused: waiting.map(|(id, _)| id.clone()).collect(),
            is_doubtful,
        };
        let round = async move {
            let mut report = Report::default();
            (writer.round(&plan, &mut report).await, report)
        };
        ctx.spawn(round.into_actor(self).map(move |(outcome, report), publisher, ctx| {
            report.attempted.iter().for_each(|task_id| publisher.pace(task_id.clone()));
            let was_up = publisher.metrics.remote_store_up.set(outcome.is_ok().into()) == 1;
            match outcome {
                Ok(()) => {
                    if !was_up {
                        info!("the task store takes writes");
                    }
                    publisher.take_report(report, began, ctx);
                }
                Err(outage) => publisher.take_outage(outage, ctx),
            }
        }));
    }

    fn take_report(&mut self, report: Report, began: Instant, ctx: &mut Context<Self>) {
        self.backoff.reset();
        for (task_id, error) in report.refused {
            let mut backoff =
                self.refused.remove(&task_id).map(|known| known.backoff).unwrap_or_default();
            let wait = backoff.next_wait();
            error!(task = task_id.as_str(), retry_in = ?wait, "{error}");
            self.count_error(&error);
            self.refused
                .insert(task_id, Refused { error, backoff, retry_at: Instant::now() + wait });
        }
        // One that was due has been written, or has left the outbox, unless the round did not get to it.
        let is_settled = |id: &TaskId| {
            report.attempted.contains(id) || (!report.has_more && !self.paced.contains_key(id))
        };
        self.refused.retain(|id, refused| refused.retry_at > began || !is_settled(id));
        self.progress.send_modify(|progress| {
            let refusal = self.refused.values().next().map(|refused| refused.error.clone());
            *progress = Progress {
                done_before: progress.done_before.max(report.done_before),
                outage: None,
                refusal,
            };
        });
        if report.has_more {
            return self.run_round(false, ctx);
        }
        let retries =
            self.refused.values().map(|refused| refused.retry_at).filter(|at| *at > began);
        let next = self.paced.values().copied().chain(retries).min();
        let pause = next.map_or(PROBE_EVERY, |at| at.saturating_duration_since(Instant::now()));
        let outbox = self.writer.outbox.clone();
        let waiting =
            async move { timeout(pause, outbox.added()).await.is_err() && next.is_none() };
        ctx.spawn(
            waiting
                .into_actor(self)
                .map(|is_idle, publisher, ctx| publisher.run_round(is_idle, ctx)),
        );
    }

    fn take_outage(&mut self, outage: StoreError, ctx: &mut Context<Self>) {
        let wait = self.backoff.next_wait().min(LONGEST_WAIT).max(self.writer.store.pace());
        error!(retry_in = ?wait, "{outage}");
        self.count_error(&outage);
        self.progress.send_modify(|progress| progress.outage = Some(outage));
        ctx.run_later(wait, |publisher, ctx| publisher.run_round(true, ctx));
    }

    fn count_error(&self, error: &StoreError) {
        self.metrics.remote_store_errors.inc();
        self.metrics.last_errors.record("tasks", error);
    }

    fn pace(&mut self, task_id: TaskId) {
        let pace = self.writer.store.pace();
        if !pace.is_zero() {
            self.paced.insert(task_id, Instant::now() + pace);
        }
    }
}

/// Writes a task outside a round.
#[derive(Message)]
#[rtype("()")]
pub struct Accept(pub TaskRecord, pub oneshot::Sender<Result<(), StoreError>>);

impl Handler<Accept> for PublisherActor {
    type Result = ();

    fn handle(&mut self, Accept(record, done): Accept, ctx: &mut Context<Self>) {
        let (writer, task_id) = (self.writer.clone(), record.task.id.clone());
        let writing = async move { timeout(ACCEPT_TIMEOUT, writer.put(record)).await };
        ctx.spawn(writing.into_actor(self).map(|written, publisher, _| {
            publisher.pace(task_id);
            let too_slow =
                |_| Err(StoreError(format!("it did not answer within {ACCEPT_TIMEOUT:?}")));
            let _ = done.send(written.unwrap_or_else(too_slow));
        }));
    }
}
