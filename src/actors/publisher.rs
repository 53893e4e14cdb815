//! Writes tasks to Redis or GCS, behind `relay.db`.
//!
//! What waits is a row on disk for each task, so an outage costs no memory and survives a restart. A
//! task is read when its turn comes, so changes that were waiting go out as one write.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::cluster::Cluster;
use crate::config::{Frozen, StoreKind};
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::retry::Backoff;
use crate::stores::StoreError;
use crate::stores::remote::{Mark, RemoteTask, RemoteTasks, Scope, TaskOutbox, Unsent};
use crate::time::Timestamp;

const TASKS_PER_ROUND: u32 = 256;
const CONCURRENT_WRITES: usize = 8;
/// How long a listing waits for the changes that were made before it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);
/// Tasks wait on the store's return, so it is tried more often than other services.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Publisher(Arc<Shared>);

struct Shared {
    store: Arc<dyn RemoteTasks>,
    outbox: TaskOutbox,
    relay_id: Arc<str>,
    config: Arc<Frozen>,
    metrics: Arc<Metrics>,
    /// Everything in the outbox before this position has been written, or else why not.
    sent_before: watch::Sender<Result<i64, StoreError>>,
    /// The tasks that were written too recently to be written again.
    written_at: Mutex<HashMap<TaskId, Instant>>,
}

struct Writer;

impl Actor for Writer {
    type Context = Context<Self>;
}

impl Publisher {
    pub fn start(
        store: Arc<dyn RemoteTasks>,
        outbox: TaskOutbox,
        relay_id: Arc<str>,
        config: Arc<Frozen>,
        metrics: Arc<Metrics>,
        cluster: Option<Cluster>,
    ) -> Self {
        let (sent_before, written_at) = (watch::Sender::new(Ok(0)), Mutex::default());
        let shared = Shared { store, outbox, relay_id, config, metrics, sent_before, written_at };
        let publisher = Self(Arc::new(shared));
        let running = publisher.clone().run(cluster);
        Writer::start_in_arbiter(&Arbiter::new().handle(), |ctx| {
            ctx.spawn(fut::wrap_future(running));
            Writer
        });
        publisher
    }

    pub fn store(&self) -> &dyn RemoteTasks {
        &*self.0.store
    }

    pub fn wrote(&self, mark: &Mark) -> bool {
        mark.writer == *self.0.relay_id
    }

    /// How many tasks wait to be written.
    pub async fn lag(&self) -> i64 {
        self.0.outbox.measure().await.map_or(0, |(waiting, _)| waiting)
    }

    pub fn last_error(&self) -> Option<StoreError> {
        self.0.sent_before.borrow().clone().err()
    }

    /// With `tasks.keep_content` the disk may not last, so a new task is stored remotely first.
    pub async fn accept(&self, record: &TaskRecord) -> Result<(), StoreError> {
        if !self.0.config.tasks.keep_content || record.revision > 1 {
            return Ok(());
        }
        let silent = |_| StoreError(format!("it did not answer within {ACCEPT_TIMEOUT:?}"));
        timeout(ACCEPT_TIMEOUT, self.put(record.clone())).await.map_err(silent)?
    }

    /// Waits a little for the changes made so far to be written, unless the store is failing.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let (_, newest) = self.0.outbox.measure().await?;
        let mut progress = self.0.sent_before.subscribe();
        let is_over = |sent: &Result<i64, _>| !sent.as_ref().is_ok_and(|sent| *sent <= newest);
        if newest > 0 {
            drop(timeout(FLUSH_TIMEOUT, progress.wait_for(is_over)).await);
        }
        self.last_error().filter(|_| newest > 0).map_or(Ok(()), Err)
    }

    /// Writes every task again if the store is new to this relay, or has lost data.
    pub async fn refill_if_lost(&self) -> Result<(), StoreError> {
        let Shared { store, outbox, relay_id, config, .. } = &*self.0;
        let rounds = outbox.rounds().await?;
        if store.remembers(relay_id, rounds).await? {
            return Ok(());
        }
        let ttl = Duration::from_secs(config.tasks.redis.ttl_seconds.into());
        let since = (config.tasks.store == StoreKind::Redis).then(|| Timestamp::now().minus(ttl));
        outbox.add_all_since(since.unwrap_or_default()).await?;
        store.remember(relay_id, rounds).await
    }

    async fn run(self, cluster: Option<Cluster>) {
        let (Shared { outbox, metrics, sent_before, .. }, mut backoff) =
            (&*self.0, Backoff::default());
        let mut is_doubtful = true;
        loop {
            let round = async {
                if is_doubtful {
                    self.refill_if_lost().await?;
                }
                self.round(cluster.as_ref()).await
            };
            let outcome = round.await;

            is_doubtful = outcome.is_err();
            let was_up = metrics.remote_store_up.set(outcome.is_ok().into()) == 1;
            match outcome {
                Ok(pause) => {
                    if !was_up {
                        info!("the task store takes writes");
                    }
                    backoff.reset();
                    drop(timeout(pause, outbox.bell.notified()).await);
                }
                Err(problem) => {
                    let wait = backoff.next_wait().min(LONGEST_WAIT);
                    error!(retry_in = ?wait, "{problem}");
                    metrics.remote_store_errors.inc();
                    metrics.last_errors.record("tasks", &problem);
                    sent_before.send_modify(|sent| *sent = Err(problem));
                    sleep(wait).await;
                }
            }
        }
    }

    /// Writes the oldest tasks that are due. Returns how long it is until there is more to do.
    async fn round(&self, cluster: Option<&Cluster>) -> Result<Duration, StoreError> {
        let Shared { store, outbox, relay_id, sent_before, .. } = &*self.0;
        let unsent = outbox.oldest(TASKS_PER_ROUND).await?;
        let waits: Vec<_> = unsent.iter().map(|task| self.wait_for(&task.task_id)).collect();
        let due = unsent.iter().zip(&waits).filter(|(_, wait)| wait.is_zero());
        let due: Vec<_> = due.map(|(task, _)| task).collect();
        if !due.is_empty() {
            if let Some(cluster) = cluster {
                cluster.confirm().await.map_err(|error| StoreError(error.to_string()))?;
            }
            // This round would hide a loss.
            self.refill_if_lost().await?;
            let writes: Vec<_> = due.iter().map(|task| self.send(task)).collect();
            let mut writes = stream::iter(writes).buffer_unordered(CONCURRENT_WRITES);
            let (mut sent, mut failures) = (Vec::new(), Vec::new());
            // One task that the store refuses holds up no other, and an outage is not tried on all.
            while let Some(outcome) =
                writes.next().await.filter(|_| failures.len() < CONCURRENT_WRITES)
            {
                match outcome {
                    Ok(task) => sent.push(task),
                    Err(error) => failures.push(error),
                }
            }
            if !sent.is_empty() {
                store.remember(relay_id, outbox.rounds().await? + 1).await?;
                outbox.mark_sent(&sent).await?;
            }
            failures.pop().map_or(Ok(()), Err)?;
        }
        let first_left = unsent.iter().zip(&waits).find(|(_, wait)| !wait.is_zero());
        let reached = first_left.map(|(task, _)| task.position);
        let reached = reached.or(unsent.last().map(|task| task.position + 1));
        sent_before.send_modify(|sent| *sent = Ok(reached.or(sent.clone().ok()).unwrap_or(0)));
        Ok(waits.into_iter().min().unwrap_or(Duration::MAX))
    }

    async fn send<'a>(&self, task: &'a Unsent) -> Result<&'a Unsent, StoreError> {
        if let Some(record) = self.0.outbox.record(task).await? {
            self.put(record).await?;
        }
        Ok(task)
    }

    async fn put(&self, record: TaskRecord) -> Result<(), StoreError> {
        let TaskRecord { context, mut task, revision, tenant, run, .. } = record;
        if !self.0.config.tasks.keep_content {
            (task.history, task.artifacts) = Default::default();
        }
        let mark =
            Mark { writer: self.0.relay_id.to_string(), revision, unfinished: run.is_some() };
        let task = RemoteTask { task, mark: Some(mark) };
        let written = self.0.store.put(&Scope::of(&tenant, &context.owner), &task).await;
        let mut written_at = self.0.written_at.lock().unwrap_or_else(PoisonError::into_inner);
        written_at.retain(|_, at| at.elapsed() < self.0.store.pace());
        written_at.insert(task.task.id, Instant::now());
        written
    }

    fn wait_for(&self, task_id: &TaskId) -> Duration {
        let written_at = self.0.written_at.lock().unwrap_or_else(PoisonError::into_inner);
        let since = written_at.get(task_id).map_or(Duration::MAX, Instant::elapsed);
        self.0.store.pace().saturating_sub(since)
    }
}
