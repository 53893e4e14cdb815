//! One round of writes, from the outbox in `relay.db` to the remote store.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::Mutex;

use crate::a2a::{Part, Task};
use crate::actors::cluster::Cluster;
use crate::domain::context::Namespace;
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::stores::StoreError;
use crate::stores::files::FileStore;
use crate::stores::remote::{Mark, RemoteTask, RemoteTasks, Scope, TaskOutbox, Unsent};
use crate::time::Timestamp;

const TASKS_PER_ROUND: u32 = 256;
const CONCURRENT_WRITES: usize = 8;
const LARGE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct RemoteWriter {
    pub store: Arc<dyn RemoteTasks>,
    pub outbox: TaskOutbox,
    pub relay_id: Arc<str>,
    pub keeps_content: bool,
    /// How long the store keeps a task, if not for ever.
    pub ttl: Option<Duration>,
    pub cluster: Option<Cluster>,
    pub files: FileStore,
    /// Held for a round, so that none writes a task that is being removed.
    pub rounds: Arc<Mutex<()>>,
    /// Held while a task with files is written, which takes many times their size in memory.
    pub large_writes: Arc<Mutex<()>>,
}

/// What a round leaves alone.
pub struct Plan {
    /// Written too recently. They keep their place in the order.
    pub paced: HashSet<TaskId>,
    /// Refused, and not due to be tried again. Nothing waits for them.
    pub refused: Vec<TaskId>,
    /// The store may have lost data since the last round.
    pub is_doubtful: bool,
}

#[derive(Default)]
pub struct Report {
    pub attempted: Vec<TaskId>,
    /// The tasks that failed while the store took another write.
    pub refused: Vec<(TaskId, StoreError)>,
    /// Every task before this position has been written or refused.
    pub done_before: i64,
    /// There may be more to write at once.
    pub has_more: bool,
}

impl RemoteWriter {
    /// Writes the oldest tasks that are due. The error is an outage.
    pub async fn round(&self, plan: &Plan, report: &mut Report) -> Result<(), StoreError> {
        let _round = self.rounds.lock().await;
        if plan.is_doubtful {
            // GCS would otherwise be asked nothing.
            self.store
                .get(&Scope::of("", &Namespace::default()), &"dsh-relay-probe".into())
                .await?;
            self.refill_if_lost().await?;
        }
        let unsent = self.outbox.oldest(TASKS_PER_ROUND, &plan.refused).await?;
        let due: Vec<_> =
            unsent.iter().filter(|task| !plan.paced.contains(&task.task_id)).collect();
        report.has_more = !due.is_empty();
        let done =
            if due.is_empty() { HashSet::new() } else { self.send_all(&due, report).await? };
        let first_left = unsent.iter().find(|task| !done.contains(&task.position));
        let after_last = unsent.last().map_or(0, |task| task.position + 1);
        report.done_before = first_left.map_or(after_last, |task| task.position);
        Ok(())
    }

    /// Returns the positions of the tasks that were written or refused.
    async fn send_all(
        &self,
        due: &[&Unsent],
        report: &mut Report,
    ) -> Result<HashSet<i64>, StoreError> {
        if let Some(cluster) = &self.cluster {
            cluster.confirm().await.map_err(|error| StoreError(error.to_string()))?;
        }
        // This round would hide a loss.
        self.refill_if_lost().await?;
        let writes: Vec<_> = due.iter().map(|task| self.send(task)).collect();
        let mut writes = stream::iter(writes).buffer_unordered(CONCURRENT_WRITES);
        let (mut sent, mut failed) = (Vec::new(), Vec::new());
        // An outage is not tried on all.
        while failed.len() < CONCURRENT_WRITES
            && let Some((task, outcome)) = writes.next().await
        {
            report.attempted.push(task.task_id.clone());
            match outcome {
                Ok(()) => sent.push(task),
                Err(error) => failed.push((task, error)),
            }
        }
        drop(writes);
        if !sent.is_empty() {
            self.store.count_round(&self.relay_id, self.outbox.rounds().await?).await?;
            self.outbox.mark_sent(&sent).await?;
        }
        if let Some((_, error)) = failed.last() {
            self.store.probe(&self.relay_id).await.map_err(|_| error.clone())?;
        }
        let done = sent
            .iter()
            .chain(failed.iter().map(|(task, _)| task))
            .map(|task| task.position)
            .collect();
        report.refused =
            failed.into_iter().map(|(task, error)| (task.task_id.clone(), error)).collect();
        Ok(done)
    }

    async fn send<'a>(&self, task: &'a Unsent) -> (&'a Unsent, Result<(), StoreError>) {
        let sending = async {
            match self.outbox.record(task).await? {
                Some(record) => self.put(record).await,
                None => Ok(()),
            }
        };
        (task, sending.await)
    }

    pub async fn put(&self, record: TaskRecord) -> Result<(), StoreError> {
        let TaskRecord { context, mut task, revision, tenant, run, .. } = record;
        if !self.keeps_content {
            (task.history, task.artifacts) = Default::default();
        }
        task.file_parts_mut().for_each(Part::show_url);
        let is_large = task.size(u64::MAX) > LARGE_BYTES;
        let _alone = if is_large { Some(self.large_writes.lock().await) } else { None };
        self.read_files(&mut task).await?;
        let mark = Mark { writer: self.relay_id.to_string(), revision, unfinished: run.is_some() };
        self.store
            .put(&Scope::of(&tenant, &context.namespace()), &RemoteTask { task, mark: Some(mark) })
            .await
    }

    async fn read_files(&self, task: &mut Task) -> Result<(), StoreError> {
        for content in Vec::from_iter(task.file_parts_mut().filter_map(Part::file_mut)) {
            if let Some(file) = content.as_stored() {
                *content =
                    Bytes::from(tokio::fs::read(self.files.path(&file.sha256)).await?).into();
            }
        }
        Ok(())
    }

    pub async fn refill_if_lost(&self) -> Result<(), StoreError> {
        let rounds = self.outbox.rounds().await?;
        if self.store.remembers(&self.relay_id, rounds).await? {
            return Ok(());
        }
        let since = self.ttl.map(|ttl| Timestamp::now().minus(ttl));
        self.outbox.add_all_since(since.unwrap_or_default()).await?;
        self.store.remember(&self.relay_id, rounds).await
    }
}
