//! Writes tasks to Redis or GCS, behind `relay.db`.
//!
//! What waits is a row on disk for each task, so an outage costs no memory and survives a restart. A
//! task is read when its turn comes, so changes that were waiting go out as one write.

mod actor;
mod round;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::{MutexGuard, watch};
use tokio::time::timeout;

use super::cluster::Cluster;
use super::group::ActorGroup;
use super::mailbox::ask;
use crate::config::{self, StoreKind};
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::stores::files::FileStore;
use crate::stores::remote::{Mark, RemotePage, RemoteTask, RemoteTasks, Scope, TaskOutbox};
use crate::stores::{Query, StoreError};
use actor::{Accept, PublisherActor};
use round::RemoteWriter;

/// How long a listing waits for the changes that were made before it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// The handle on the publisher, and on the remote store.
#[derive(Clone)]
pub struct Publisher {
    actor: Addr<PublisherActor>,
    writer: RemoteWriter,
    progress: watch::Receiver<Progress>,
}

#[derive(Default)]
struct Progress {
    /// Every task in the outbox before this position has been written, or refused.
    done_before: i64,
    /// Why the store takes nothing.
    outage: Option<StoreError>,
    /// Why it does not take some task, while it takes others.
    refusal: Option<StoreError>,
}

impl Publisher {
    pub fn start(
        group: &ActorGroup,
        (store, outbox, files): (Arc<dyn RemoteTasks>, TaskOutbox, FileStore),
        relay_id: Arc<str>,
        settings: &config::Tasks,
        cluster: Option<Cluster>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let ttl = (settings.store == StoreKind::Redis)
            .then(|| Duration::from_secs(settings.redis.ttl_seconds.into()));
        let writer = RemoteWriter {
            store,
            outbox,
            relay_id,
            keeps_content: settings.keep_content,
            ttl,
            cluster,
            files,
            rounds: Arc::default(),
            large_writes: Arc::default(),
        };
        let (sender, progress) = watch::channel(Progress::default());
        let actor = PublisherActor::new(writer.clone(), sender, metrics);
        Self { actor: group.start_on_new_thread("publisher", |_| actor), writer, progress }
    }

    pub async fn get(
        &self,
        scope: &Scope,
        task_id: &TaskId,
    ) -> Result<Option<RemoteTask>, StoreError> {
        self.writer.store.get(scope, task_id).await
    }

    pub async fn list(&self, scope: &Scope, query: &Query) -> Result<RemotePage, StoreError> {
        self.writer.store.list(scope, query).await
    }

    /// Whether the record is this relay's.
    pub fn wrote(&self, mark: &Mark) -> bool {
        mark.writer == *self.writer.relay_id
    }

    /// `tasks.keep_content`: the disk may not last, so the remote store is the one that counts.
    pub fn keeps_content(&self) -> bool {
        self.writer.keeps_content
    }

    /// How many tasks wait to be written.
    pub async fn lag(&self) -> i64 {
        self.writer.outbox.measure().await.map_or(0, |(waiting, _)| waiting)
    }

    /// Why the store takes no writes, if it does not.
    pub fn outage(&self) -> Option<StoreError> {
        self.progress.borrow().outage.clone()
    }

    /// Why the store refuses some task, if it does.
    pub fn refusal(&self) -> Option<StoreError> {
        self.progress.borrow().refusal.clone()
    }

    /// If it [keeps content](Self::keeps_content), stores a new task remotely, which must come first.
    pub async fn accept(&self, record: &TaskRecord) -> Result<(), StoreError> {
        if !self.keeps_content() || record.revision > 1 {
            return Ok(());
        }
        ask(&self.actor, |done| Accept(record.clone(), done)).await?
    }

    /// Nothing is written until the result is dropped. Hold it until the tasks are gone from `relay.db` too.
    pub async fn pause(&self) -> MutexGuard<'_, ()> {
        self.writer.rounds.lock().await
    }

    pub async fn remove(&self, scope: &Scope, task_id: &TaskId) -> Result<(), StoreError> {
        self.writer.store.remove(scope, task_id).await
    }

    /// Waits a little for the changes made so far to be written. Fails if some wait and the store is down.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let (_, newest) = self.writer.outbox.measure().await?;
        if newest == 0 {
            return Ok(());
        }
        let is_over =
            |progress: &Progress| progress.outage.is_some() || progress.done_before > newest;
        drop(timeout(FLUSH_TIMEOUT, self.progress.clone().wait_for(is_over)).await);
        self.outage().map_or(Ok(()), Err)
    }

    /// Writes every task again if the store is new to this relay, or has lost data.
    pub async fn refill_if_lost(&self) -> Result<(), StoreError> {
        self.writer.refill_if_lost().await
    }
}
