//! Tells push receivers of their tasks.
//!
//! What a config has been told is stored with the notifications that tell it. A task is compared with
//! that after each save and at each start, so a crash between the two writes loses no end.

mod sender;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::mpsc;
use tracing::error;

use super::task_store::Tasks;
use crate::a2a::push::PushConfig;
use crate::a2a::{A2aError, Version};
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::net::Notifier;
use crate::stores::StoreError;
use crate::stores::push::PushStore;
use crate::time::Timestamp;
use sender::Senders;

const CONFIGS_PER_TASK: u32 = 16;
/// After its task's end, for a receiver that is down.
const CONFIG_LIFE: Duration = Duration::from_hours(24);
const RETRY_EVERY: Duration = Duration::from_secs(1);
const EXPIRE_EVERY: Duration = Duration::from_mins(1);

/// The other actors' handle on the pusher.
#[derive(Clone)]
pub struct Pushes {
    pub store: PushStore,
    pub notifier: Notifier,
    pusher: Addr<Pusher>,
}

impl Pushes {
    pub async fn start(
        store: PushStore,
        notifier: Notifier,
        (tasks, mut saved): (Tasks, mpsc::UnboundedReceiver<Arc<TaskRecord>>),
        metrics: Arc<Metrics>,
    ) -> Result<Self, StoreError> {
        let senders = Senders::new(store.clone(), notifier.clone(), metrics);
        store.configs_with_pushes().await?.into_iter().for_each(|key| senders.wake(key));
        let (mut watched, mut untold) = (HashSet::new(), HashMap::new());
        for (task_id, has_ended) in store.tasks().await? {
            match tasks.get(&task_id).await? {
                Some(record) if has_ended && record.task.status.state.is_terminal() => continue,
                Some(record) => drop(untold.insert(task_id.clone(), vec![Arc::new(record)])),
                None if has_ended => continue,
                None => store.end(&task_id).await?,
            }
            watched.insert(task_id);
        }
        let pusher = Pusher::create(|ctx| {
            ctx.add_stream(futures_util::stream::poll_fn(move |context| saved.poll_recv(context)));
            Pusher { store: store.clone(), senders, watched, untold, telling: false }
        });
        Ok(Self { store, notifier, pusher })
    }

    /// The config hears of every save that follows. Its task need not be stored yet.
    pub async fn set(&self, config: &PushConfig, version: Version) -> Result<(), A2aError> {
        let stopped = |_| A2aError::Unavailable("the relay is stopping".to_owned());
        self.pusher.send(Order::Watch(config.task_id.clone())).await.map_err(stopped)?;
        match self.store.set(config, version, CONFIGS_PER_TASK).await? {
            true => Ok(()),
            false => Err(A2aError::params(
                "taskId",
                format!("has {CONFIGS_PER_TASK} push configs already"),
            )),
        }
    }

    /// For a task that has no config after all.
    pub fn unwatch(&self, task_id: TaskId) {
        self.pusher.do_send(Order::Unwatch(task_id));
    }

    /// Brings a new config up to the task as it is.
    pub fn tell(&self, record: TaskRecord) {
        self.pusher.do_send(Order::Tell(Arc::new(record)));
    }
}

struct Pusher {
    store: PushStore,
    senders: Senders,
    /// The tasks that may have configs.
    watched: HashSet<TaskId>,
    /// Each task's saves that wait for their turn. Of those that fail, only the newest is kept.
    untold: HashMap<TaskId, Vec<Arc<TaskRecord>>>,
    telling: bool,
}

impl Actor for Pusher {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(RETRY_EVERY, Self::tell_all);
        ctx.run_interval(EXPIRE_EVERY, |pusher, ctx| {
            let store = pusher.store.clone();
            let expiring = async move { store.expire(Timestamp::now().minus(CONFIG_LIFE)).await };
            ctx.wait(expiring.into_actor(pusher).map(|expired, pusher, _| {
                expired.iter().flatten().for_each(|task_id| _ = pusher.watched.remove(task_id));
            }));
        });
        self.tell_all(ctx);
    }
}

impl Pusher {
    fn take(&mut self, record: Arc<TaskRecord>, ctx: &mut Context<Self>) {
        if record.task.status.state.is_terminal() {
            self.watched.remove(&record.task.id);
        }
        self.untold.entry(record.task.id.clone()).or_default().push(record);
        self.tell_all(ctx);
    }

    fn tell_all(&mut self, ctx: &mut Context<Self>) {
        if self.telling || self.untold.is_empty() {
            return;
        }
        self.telling = true;
        let (store, senders) = (self.store.clone(), self.senders.clone());
        let untold = std::mem::take(&mut self.untold);
        let telling = async move {
            let mut failed = HashMap::new();
            for record in untold.into_values().flatten() {
                match store.tell(&record).await {
                    Ok(configs) => configs.into_iter().for_each(|key| senders.wake(key)),
                    Err(error) => {
                        error!(%error, "cannot queue a push notification");
                        failed.insert(record.task.id.clone(), record);
                    }
                }
            }
            failed
        };
        ctx.spawn(telling.into_actor(self).map(|failed, pusher, ctx| {
            pusher.telling = false;
            if failed.is_empty() {
                pusher.tell_all(ctx);
            }
            for (task_id, record) in failed {
                pusher.untold.entry(task_id).or_default().insert(0, record);
            }
        }));
    }
}

impl StreamHandler<Arc<TaskRecord>> for Pusher {
    fn handle(&mut self, record: Arc<TaskRecord>, ctx: &mut Context<Self>) {
        if self.watched.contains(&record.task.id) {
            self.take(record, ctx);
        }
    }
}

#[derive(Message)]
#[rtype("()")]
enum Order {
    Watch(TaskId),
    Unwatch(TaskId),
    Tell(Arc<TaskRecord>),
}

impl Handler<Order> for Pusher {
    type Result = ();

    fn handle(&mut self, order: Order, ctx: &mut Context<Self>) {
        match order {
            Order::Watch(task_id) => drop(self.watched.insert(task_id)),
            Order::Unwatch(task_id) => drop(self.watched.remove(&task_id)),
            Order::Tell(record) => self.take(record, ctx),
        }
    }
}
