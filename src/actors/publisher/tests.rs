//! The publisher with a `relay.db`, and a remote store that fails on demand.

use std::collections::HashSet;
use std::sync::Mutex;

use super::*;
use crate::testing::{Stores, submitted, until};

#[derive(Default)]
struct FakeRemote(Mutex<State>);

#[derive(Default)]
struct State {
    is_down: bool,
    /// It refuses the tasks whose id begins with `bad`.
    is_picky: bool,
    is_emptied_at_next_write: bool,
    stored: HashSet<TaskId>,
    rounds: Option<u64>,
}

impl FakeRemote {
    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.0.lock().unwrap())
    }

    fn if_up<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T, StoreError> {
        self.with(|state| {
            if state.is_down { Err(StoreError("it is down".into())) } else { Ok(change(state)) }
        })
    }

    async fn gets(&self, task_id: &str) {
        until(task_id, async || self.with(|state| state.stored.contains(task_id))).await;
    }
}

#[async_trait::async_trait]
impl RemoteTasks for FakeRemote {
    async fn put(&self, _: &Scope, RemoteTask { task, .. }: &RemoteTask) -> Result<(), StoreError> {
        self.if_up(|state| match state.is_picky && task.id.starts_with("bad") {
            true => Err(StoreError("not this one".into())),
            false => {
                if std::mem::take(&mut state.is_emptied_at_next_write) {
                    *state = State::default();
                }
                state.stored.insert(task.id.clone());
                Ok(())
            }
        })?
    }

    async fn get(&self, _: &Scope, _: &TaskId) -> Result<Option<RemoteTask>, StoreError> {
        self.if_up(|_| None)
    }

    async fn remove(&self, _: &Scope, task_id: &TaskId) -> Result<(), StoreError> {
        self.if_up(|state| _ = state.stored.remove(task_id))
    }

    async fn list(&self, _: &Scope, _: &Query) -> Result<RemotePage, StoreError> {
        unreachable!("publishing reads nothing")
    }

    async fn remembers(&self, _: &str, rounds: u64) -> Result<bool, StoreError> {
        self.if_up(|state| state.rounds >= Some(rounds))
    }

    async fn remember(&self, _: &str, rounds: u64) -> Result<(), StoreError> {
        self.if_up(|state| state.rounds = Some(rounds))
    }

    async fn count_round(&self, _: &str, before: u64) -> Result<(), StoreError> {
        self.if_up(|state| {
            if state.rounds >= Some(before) {
                state.rounds = Some(before + 1);
            }
        })
    }

    async fn probe(&self, _: &str) -> Result<(), StoreError> {
        self.if_up(|_| ())
    }

    fn pace(&self) -> Duration {
        Duration::ZERO
    }
}

async fn start(state: State) -> (Stores, Arc<FakeRemote>, Publisher) {
    let (stores, remote) = (Stores::open().await, Arc::new(FakeRemote(Mutex::new(state))));
    let (target, settings) = (
        (remote.clone() as _, stores.outbox.clone(), stores.files.clone()),
        config::Tasks::default(),
    );
    let publisher = Publisher::start(
        &stores.group,
        target,
        "relay".into(),
        &settings,
        None,
        stores.metrics.clone(),
    );
    (stores, remote, publisher)
}

#[actix::test]
async fn tasks_that_the_store_refuses_hold_up_neither_others_nor_a_listing() {
    let (stores, remote, publisher) = start(State { is_picky: true, ..State::default() }).await;
    // More than one round takes.
    let bad: Vec<_> = (0..300).map(|number| submitted(&format!("bad {number}"))).collect();
    futures_util::future::join_all(bad.iter().map(|record| stores.save(record))).await;
    stores.save(&submitted("good")).await;
    remote.gets("good").await;
    publisher.flush().await.unwrap();
    assert!(publisher.outage().is_none() && publisher.refusal().is_some());

    remote.with(|state| state.is_picky = false);
    until("all are written", async || publisher.lag().await == 0 && publisher.refusal().is_none())
        .await;
    assert_eq!(remote.with(|state| state.stored.len()), 301);
}

#[actix::test]
async fn an_outage_fails_a_flush_and_loses_nothing() {
    let (stores, remote, publisher) = start(State { is_down: true, ..State::default() }).await;
    stores.save(&submitted("waiting")).await;
    until("a flush fails", async || publisher.flush().await.is_err()).await;
    assert_eq!(publisher.lag().await, 1);

    remote.with(|state| state.is_down = false);
    remote.gets("waiting").await;
    until("a flush works", async || publisher.flush().await.is_ok()).await;
}

#[actix::test]
async fn a_store_that_has_lost_its_data_gets_every_task_again() {
    let (stores, remote, publisher) = start(State::default()).await;
    stores.save(&submitted("old")).await;
    until("it is written", async || publisher.lag().await == 0).await;
    remote.with(|state| *state = State::default());
    stores.save(&submitted("new")).await;
    remote.gets("old").await;

    // Also in the middle of a round, after its check.
    until("all is written", async || publisher.lag().await == 0).await;
    remote.with(|state| state.is_emptied_at_next_write = true);
    for id in ["during", "after"] {
        stores.save(&submitted(id)).await;
        until("it is written", async || publisher.lag().await == 0).await;
    }
    remote.gets("old").await;
}
