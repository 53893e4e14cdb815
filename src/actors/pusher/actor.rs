//! Turns saved tasks into queued notifications, and runs a delivery for each config that has some.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::oneshot;
use tracing::error;

use super::delivery::Delivery;
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::stores::push::ConfigKey;
use crate::time::Timestamp;

/// After its task's end, for a receiver that is down.
const CONFIG_LIFE: Duration = Duration::from_hours(24);
const RETRY_EVERY: Duration = Duration::from_secs(1);
const EXPIRE_EVERY: Duration = Duration::from_mins(1);

pub struct PusherActor {
    delivery: Delivery,
    /// The tasks that may have configs.
    watched: HashSet<TaskId>,
    /// Each task's saves that have yet to be turned into notifications. Of those that fail, only the newest is kept.
    saves: HashMap<TaskId, Vec<Arc<TaskRecord>>>,
    is_enqueuing: bool,
    /// The configs whose delivery runs, and whether more has been queued since it began.
    delivering: HashMap<ConfigKey, bool>,
}

impl Actor for PusherActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(RETRY_EVERY, Self::enqueue_all);
        ctx.run_interval(EXPIRE_EVERY, |pusher, ctx| {
            let store = pusher.delivery.store.clone();
            let expiring = async move { store.expire(Timestamp::now().minus(CONFIG_LIFE)).await };
            ctx.wait(expiring.into_actor(pusher).map(|expired, pusher, _| {
                expired.iter().flatten().for_each(|task_id| _ = pusher.watched.remove(task_id));
            }));
        });
        self.enqueue_all(ctx);
    }
}

impl PusherActor {
    pub fn new(delivery: Delivery) -> Self {
        let (watched, saves, delivering) = Default::default();
        Self { delivery, watched, saves, is_enqueuing: false, delivering }
    }

    /// Goes on with a task that had configs before a restart.
    pub fn resume(&mut self, task_id: TaskId, record: Option<TaskRecord>) {
        self.saves.extend(record.map(|record| (task_id.clone(), vec![Arc::new(record)])));
        self.watched.insert(task_id);
    }

    pub fn deliver(&mut self, key: ConfigKey, ctx: &mut Context<Self>) {
        if let Some(has_more) = self.delivering.get_mut(&key) {
            return *has_more = true;
        }
        self.delivering.insert(key, false);
        ctx.spawn(self.delivery.clone().send_all(key).into_actor(self).map(
            move |(), pusher, ctx| {
                if pusher.delivering.remove(&key) == Some(true) {
                    pusher.deliver(key, ctx);
                }
            },
        ));
    }

    fn take(&mut self, record: Arc<TaskRecord>, ctx: &mut Context<Self>) {
        if record.task.status.state.is_terminal() {
            self.watched.remove(&record.task.id);
        }
        self.saves.entry(record.task.id.clone()).or_default().push(record);
        self.enqueue_all(ctx);
    }

    fn enqueue_all(&mut self, ctx: &mut Context<Self>) {
        if self.is_enqueuing || self.saves.is_empty() {
            return;
        }
        self.is_enqueuing = true;
        let (store, saves) = (self.delivery.store.clone(), std::mem::take(&mut self.saves));
        let enqueuing = async move {
            let (mut queued, mut failed) = (Vec::new(), HashMap::new());
            for record in saves.into_values().flatten() {
                match store.enqueue(&record).await {
                    Ok(configs) => queued.extend(configs),
                    Err(error) => {
                        error!(%error, "cannot queue a push notification");
                        failed.insert(record.task.id.clone(), record);
                    }
                }
            }
            (queued, failed)
        };
        ctx.spawn(enqueuing.into_actor(self).map(|(queued, failed), pusher, ctx| {
            pusher.is_enqueuing = false;
            queued.into_iter().for_each(|key| pusher.deliver(key, ctx));
            if failed.is_empty() {
                pusher.enqueue_all(ctx);
            }
            for (task_id, record) in failed {
                pusher.saves.entry(task_id).or_default().insert(0, record);
            }
        }));
    }
}

impl StreamHandler<Arc<TaskRecord>> for PusherActor {
    fn handle(&mut self, record: Arc<TaskRecord>, ctx: &mut Context<Self>) {
        if self.watched.contains(&record.task.id) {
            self.take(record, ctx);
        }
    }
}

#[derive(Message)]
#[rtype("()")]
pub enum Command {
    Watch(TaskId, oneshot::Sender<()>),
    Unwatch(TaskId),
    Notify(Arc<TaskRecord>),
}

impl Handler<Command> for PusherActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Watch(task_id, done) => {
                self.watched.insert(task_id);
                let _ = done.send(());
            }
            Command::Unwatch(task_id) => drop(self.watched.remove(&task_id)),
            Command::Notify(record) => self.take(record, ctx),
        }
    }
}
