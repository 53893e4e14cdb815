//! Tells the other nodes of a cluster what callers have spent here, and reads what they have spent there.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use jiff::civil::Date;
use tokio::sync::Notify;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::debug;

use crate::actors::group::ActorGroup;
use crate::domain::budget::Spending;
use crate::domain::usage::Totals;
use crate::ids::CallerId;
use crate::stores::redis::SharedSpending;
use crate::stores::{StoreError, UsageStore};
use crate::time::Timestamp;

/// Every figure is written again this often, which mends a failed write and a Redis that has lost its data.
const REPEAT_EVERY: Duration = Duration::from_secs(15);
/// A model call waits no longer for a Redis that is down.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Sharing {
    shared: SharedSpending,
    state: Arc<Mutex<State>>,
    has_changed: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// Those whose figure has yet to be written.
    changed: BTreeSet<CallerId>,
    /// What was last read of each other node, and on which day.
    known: HashMap<CallerId, HashMap<String, (Date, Spending)>>,
}

impl Sharing {
    pub fn start(group: &ActorGroup, store: UsageStore, shared: SharedSpending) -> Self {
        let sharing = Self { shared, state: Arc::default(), has_changed: Arc::default() };
        group.run("sharing of budgets", sharing.clone().run(store));
        sharing
    }

    /// Call once they are on disk.
    pub fn publish(&self, totals: &Totals) {
        self.state().changed.extend(totals.rows().map(|row| row.key.caller));
        self.has_changed.notify_one();
    }

    /// While Redis is down, or has lost a figure, the last that was read stands.
    pub async fn of_others(&self, caller: &CallerId, today: Date) -> Spending {
        let read = timeout(READ_TIMEOUT, self.shared.of_others(caller, today)).await;
        let mut state = self.state();
        let known = state.known.entry(caller.clone()).or_default();
        known.extend(
            read.into_iter().flatten().flatten().map(|(node, spending)| (node, (today, spending))),
        );
        known.retain(|_, (day, _)| day.first_of_month() == today.first_of_month());
        known.values().fold(Spending::default(), |sum, (day, spending)| {
            sum.plus(if *day == today {
                *spending
            } else {
                Spending { tokens_today: 0, ..*spending }
            })
        })
    }

    async fn run(self, store: UsageStore) {
        let mut repeats = interval(REPEAT_EVERY);
        repeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_repeat = tokio::select! {
                () = self.has_changed.notified() => false,
                _ = repeats.tick() => true,
            };
            // The cluster's own heartbeat reports an outage.
            if let Err(error) = self.write(&store, is_repeat).await {
                debug!("cannot share what callers have spent: {}", error.0);
            }
        }
    }

    async fn write(&self, store: &UsageStore, is_repeat: bool) -> Result<(), StoreError> {
        let (today, mut callers) =
            (Timestamp::now().day(), std::mem::take(&mut self.state().changed));
        if is_repeat {
            callers.extend(store.callers_since(today.first_of_month()).await?);
        }
        let mut all = Vec::new();
        for caller in callers {
            let spending = store.spending(&caller, today).await?;
            all.push((caller, spending));
        }
        if all.is_empty() { Ok(()) } else { self.shared.publish(today, &all).await }
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
