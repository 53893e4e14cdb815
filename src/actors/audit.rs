//! Keeps the audit log. While `relay.db` takes no writes, up to [`MAX_WAITING`] entries wait.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use super::batch_writer::{Batch, BatchWriter};
use super::group::ActorGroup;
use crate::domain::audit::{Action, Entry, Filter};
use crate::ids::CallerId;
use crate::metrics::Metrics;
use crate::stores::{AuditStore, StoreError};

const MAX_WAITING: usize = 100_000;
/// Of one kind, for one caller. All failed sign-ins count as one caller's.
const REFUSALS_PER_MINUTE: NonZeroU32 = NonZeroU32::new(60).expect("it is not 0");
/// A disk that is slow or full holds a request up for no longer.
const PATIENCE: Duration = Duration::from_secs(1);

/// The handle on the audit log.
#[derive(Clone)]
pub struct Audit {
    writer: BatchWriter<Waiting>,
    store: AuditStore,
    refusals: Arc<Mutex<RefusalsByKind>>,
    metrics: Arc<Metrics>,
}

struct Refusals {
    rate: DefaultDirectRateLimiter,
    /// Since the last that was recorded.
    left_out: u64,
}

type RefusalsByKind = HashMap<(Action, Option<CallerId>), Refusals>;

impl Audit {
    pub fn start(group: &ActorGroup, store: AuditStore, metrics: Arc<Metrics>) -> Self {
        let writer = BatchWriter::start(group, "audit log", (store.clone(), metrics.clone()));
        Self { writer, store, refusals: Arc::default(), metrics }
    }

    pub fn record(&self, mut entry: Entry) {
        if entry.action.is_refusal() {
            let mut all = self.refusals.lock().unwrap_or_else(PoisonError::into_inner);
            let Refusals { rate, left_out } =
                all.entry((entry.action, entry.caller.clone())).or_insert_with(|| Refusals {
                    rate: RateLimiter::direct(Quota::per_minute(REFUSALS_PER_MINUTE)),
                    left_out: 0,
                });
            if rate.check().is_err() {
                self.metrics.audit_left_out.inc();
                return *left_out += 1;
            }
            if *left_out > 0 {
                entry = entry.with("leftOutBefore", &std::mem::take(left_out).to_string());
            }
        }
        self.writer.add(entry);
    }

    /// For what a caller is about to be told is done.
    pub async fn record_durably(&self, entry: Entry) {
        self.record(entry);
        self.flush().await;
    }

    pub async fn flush(&self) {
        self.writer.flush(PATIENCE).await;
    }

    /// Newest first.
    pub async fn list(&self, filter: &Filter, limit: u32) -> Result<Vec<Entry>, StoreError> {
        self.flush().await;
        self.store.list(filter, limit).await
    }
}

#[derive(Default)]
struct Waiting {
    entries: Vec<Entry>,
    left_out: u64,
}

impl Batch for Waiting {
    type Item = Entry;
    type Store = (AuditStore, Arc<Metrics>);

    fn add(&mut self, entry: Entry) {
        if self.entries.len() < MAX_WAITING { self.entries.push(entry) } else { self.left_out += 1 }
    }

    async fn save(&self, (store, metrics): &Self::Store) -> Result<(), StoreError> {
        store
            .add(&self.entries)
            .await
            .inspect(|()| _ = metrics.audit_left_out.inc_by(self.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Stores;

    #[actix::test]
    async fn entries_wait_for_the_disk_and_only_refusals_are_bounded_in_rate() {
        let stores = Stores::open().await;
        let (audit, [ann, bob]) = (&stores.audit, ["ann", "bob"].map(CallerId::from_stored));
        let writer = stores.db.hold_writer().await;
        for _ in 0..100 {
            audit.record(Entry::new(Action::Send).of(&ann));
            audit.record(Entry::new(Action::EgressRefusal).of(&ann));
        }
        audit.record_durably(Entry::new(Action::EgressRefusal).of(&bob)).await;
        drop(writer);
        tokio::time::sleep(Duration::from_millis(100)).await;
        audit.record(Entry::new(Action::EgressRefusal).of(&ann));

        let list = async |action, caller: &CallerId| {
            let filter =
                Filter { action: Some(action), caller: Some(caller.clone()), ..Filter::default() };
            audit.list(&filter, 1000).await.unwrap()
        };
        assert_eq!(list(Action::Send, &ann).await.len(), 100);
        assert_eq!(list(Action::EgressRefusal, &bob).await.len(), 1);
        let refusals = list(Action::EgressRefusal, &ann).await;
        let left_out: usize = refusals
            .iter()
            .flat_map(|it| it.detail.get("leftOutBefore"))
            .map(|it| it.parse::<usize>().unwrap())
            .sum();
        assert!(
            refusals.len() < 100 && refusals.len() + left_out == 101,
            "{} and {left_out}",
            refusals.len()
        );

        audit.store.remove_before(refusals[0].time, false).await.unwrap();
        assert_eq!(audit.list(&Filter::default(), 1000).await.unwrap(), refusals[..1]);
    }
}
