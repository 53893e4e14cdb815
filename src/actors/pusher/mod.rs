//! Sends push notifications of tasks.
//!
//! How far a config has been served is stored with the notifications that serve it. A task is compared with
//! that after each save and at each start, so a crash between the two writes loses no end.

mod actor;
mod delivery;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use actix::prelude::*;
use url::Url;

use super::group::ActorGroup;
use super::mailbox::{ask, into_stream};
use super::tasks::{SavedTasks, Tasks};
use crate::a2a::push::PushConfig;
use crate::a2a::{A2aError, Version};
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::net::{FetchError, Notifier};
use crate::stores::StoreError;
use crate::stores::files::FileStore;
use crate::stores::push::PushStore;
use actor::{Command, PusherActor};
use delivery::Delivery;

const CONFIGS_PER_TASK: u32 = 16;

/// The handle on the pusher, and on the push configs.
#[derive(Clone)]
pub struct Pusher {
    actor: Addr<PusherActor>,
    store: PushStore,
    notifier: Notifier,
}

impl Pusher {
    pub async fn start(
        group: &ActorGroup,
        (store, files): (PushStore, FileStore),
        notifier: Notifier,
        (tasks, saved): (&Tasks, SavedTasks),
        metrics: Arc<Metrics>,
    ) -> Result<Self, StoreError> {
        let mut actor = PusherActor::new(Delivery {
            store: store.clone(),
            notifier: notifier.clone(),
            files,
            metrics,
        });
        for (task_id, has_ended) in store.tasks().await? {
            match tasks.get(&task_id).await? {
                Some(record) if has_ended && record.task.status.state.is_terminal() => {}
                None if has_ended => {}
                Some(record) => actor.resume(task_id, Some(record)),
                None => {
                    store.end(&task_id).await?;
                    actor.resume(task_id, None);
                }
            }
        }
        let waiting = store.configs_with_pushes().await?;
        // A notification of A2A 0.3 is the whole task, whose encoding would hold up the sessions.
        let actor = group.start_on_new_thread("pusher", |ctx| {
            waiting.into_iter().for_each(|key| actor.deliver(key, ctx));
            ctx.add_stream(into_stream(saved));
            actor
        });
        Ok(Self { actor, store, notifier })
    }

    /// Refuses at once a URL that nothing would be sent to.
    pub async fn check_url(&self, url: &Url) -> Result<(), FetchError> {
        self.notifier.check(url).await
    }

    /// The config is notified of every save that follows. Its task need not be stored yet.
    pub async fn set(&self, config: &PushConfig, version: Version) -> Result<(), A2aError> {
        ask(&self.actor, |done| Command::Watch(config.task_id.clone(), done)).await?;
        match self.store.set(config, version, CONFIGS_PER_TASK).await? {
            true => Ok(()),
            false => Err(A2aError::params(
                "taskId",
                format!("has {CONFIGS_PER_TASK} push configs already"),
            )),
        }
    }

    /// Oldest first.
    pub async fn configs(&self, task_id: &TaskId) -> Result<Vec<PushConfig>, StoreError> {
        self.store.configs(task_id).await
    }

    pub async fn delete(&self, task_id: &TaskId, id: &str) -> Result<(), StoreError> {
        self.store.delete(task_id, id).await
    }

    /// For a task that has no config after all.
    pub fn unwatch(&self, task_id: TaskId) {
        self.actor.do_send(Command::Unwatch(task_id));
    }

    /// Brings the task's configs up to this record.
    pub fn notify(&self, record: TaskRecord) {
        self.actor.do_send(Command::Notify(Arc::new(record)));
    }
}
