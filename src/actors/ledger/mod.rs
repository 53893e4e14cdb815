//! The usage ledger: it counts each model call once, and holds callers to their budgets.
//!
//! The model proxy reports the calls of sandboxes, and [`events`] reads the others out of the journal. What waits
//! for the disk is one sum for each row.

mod events;
mod sharing;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::audit::Audit;
use super::batch_writer::{Batch, BatchWriter};
use super::group::ActorGroup;
use crate::a2a::A2aError;
use crate::config::{Budget, LiveSettings, Price};
use crate::domain::audit::{Action, Entry};
use crate::domain::budget::{BudgetSpent, Spending, Standing};
use crate::domain::context::Namespace;
use crate::domain::usage::{Filter, Row, Totals};
use crate::ids::{CallerId, SessionId, TaskId};
use crate::metrics::Metrics;
use crate::stores::redis::SharedSpending;
use crate::stores::{StoreError, UsageStore};
use crate::time::Timestamp;
pub use events::EventCounter;
use sharing::Sharing;

/// How long a check of a budget waits for what has yet to be counted.
const PATIENCE: Duration = Duration::from_secs(5);

/// The handle on the ledger.
#[derive(Clone)]
pub struct Ledger {
    writer: BatchWriter<Totals>,
    store: UsageStore,
    sharing: Option<Sharing>,
    settings: LiveSettings,
    /// Removing a token must not lift the budget of the tasks that it has running.
    last_budgets: Arc<Mutex<HashMap<CallerId, Budget>>>,
    budget_writer: BatchWriter<ChangedBudgets>,
    audit: Audit,
    metrics: Arc<Metrics>,
}

/// What a model call, or new work, is part of.
#[derive(Default)]
pub struct Work {
    pub session_id: Option<SessionId>,
    pub task_id: Option<TaskId>,
    /// What that task, or that browser's turn, has used.
    pub task_tokens: u64,
    /// `None` for new work.
    pub model: Option<String>,
}

impl Work {
    /// Adds its session and its task.
    pub fn describe(&self, entry: Entry) -> Entry {
        self.task_id.iter().fold(self.session_id.iter().fold(entry, Entry::session), Entry::task)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error(transparent)]
    Spent(#[from] BudgetSpent),
    #[error(
        "the model {0:?} has no entry in traces.prices, so the budget usd_per_month cannot be kept with it"
    )]
    Unpriced(String),
    #[error("the usage ledger is out of order, so the budget cannot be kept: {0}")]
    Unknown(String),
}

impl From<Refused> for A2aError {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Spent(spent) => Self::BudgetSpent(spent),
            _ => Self::Unavailable(refused.to_string()),
        }
    }
}

impl Ledger {
    pub async fn start(
        group: &ActorGroup,
        (store, shared): (UsageStore, Option<SharedSpending>),
        settings: LiveSettings,
        audit: Audit,
        metrics: Arc<Metrics>,
    ) -> Result<Self, StoreError> {
        let last_budgets = Arc::new(Mutex::new(store.budgets().await?));
        let budget_writer = BatchWriter::start(group, "list of budgets", store.clone());
        let sharing = shared.map(|shared| Sharing::start(group, store.clone(), shared));
        let writer = BatchWriter::start(group, "usage ledger", (store.clone(), sharing.clone()));
        Ok(Self { writer, store, sharing, settings, last_budgets, budget_writer, audit, metrics })
    }

    pub fn price(&self, model: &str) -> Option<Price> {
        self.settings.borrow().traces.prices.get(model).copied()
    }

    pub fn record(&self, row: Row) {
        self.writer.add(row);
    }

    /// Whether all that was recorded so far is on disk within that time.
    pub async fn flush(&self, patience: Duration) -> bool {
        self.writer.flush(patience).await
    }

    /// This node's, as far as they are on disk.
    pub async fn stored_rows(&self, filter: &Filter) -> Result<Vec<Row>, StoreError> {
        self.store.rows(filter).await
    }

    pub fn budget(&self, caller: &CallerId) -> Budget {
        let (configured, mut last) =
            (self.settings.borrow().auth.budget_of(caller), self.last_budgets());
        let known = last.get(caller).copied().unwrap_or_default();
        let Some(budget) = configured.filter(|budget| *budget != known) else { return known };
        if budget.is_set() {
            last.insert(caller.clone(), budget)
        } else {
            last.remove(caller)
        };
        self.budget_writer.add((caller.clone(), budget));
        budget
    }

    pub fn has_budgets(&self) -> bool {
        self.settings.borrow().auth.has_budgets() || !self.last_budgets().is_empty()
    }

    pub async fn standings(&self, caller: &CallerId) -> Result<Vec<Standing>, StoreError> {
        let budget = self.budget(caller);
        Ok(self.spending(caller, &budget).await?.standings(&budget, 0, Timestamp::now().day()))
    }

    /// On all nodes, as far as that budget needs it.
    async fn spending(&self, caller: &CallerId, budget: &Budget) -> Result<Spending, StoreError> {
        if !budget.counts_all_work() {
            return Ok(Spending::default());
        }
        let today = Timestamp::now().day();
        let others = match &self.sharing {
            Some(sharing) => sharing.of_others(caller, today).await,
            None => Spending::default(),
        };
        if !self.flush(PATIENCE).await {
            return Err(StoreError("relay.db takes no writes".to_owned()));
        }
        Ok(self.store.spending(caller, today).await?.plus(others))
    }

    /// Whether the caller's budgets leave room for it. A refusal goes into the audit log.
    pub async fn admit(
        &self,
        Namespace { owner, agent }: &Namespace,
        work: Work,
    ) -> Result<(), Refused> {
        let (budget, refused) = match self.check(owner, &work).await {
            Err(Refused::Spent(spent)) => (spent.budget.clone(), spent.into()),
            Err(unpriced @ Refused::Unpriced(_)) => ("usd_per_month".to_owned(), unpriced),
            other => return other,
        };
        let entry =
            Entry::new(Action::BudgetRefusal).of(owner).agent(agent).with("budget", &budget);
        self.audit.record(work.describe(entry).with("model", &work.model.unwrap_or_default()));
        self.metrics.budget_refusals.get_or_create(&[("budget", budget)]).inc();
        Err(refused)
    }

    async fn check(&self, caller: &CallerId, work: &Work) -> Result<(), Refused> {
        let budget = self.budget(caller);
        let spending =
            self.spending(caller, &budget).await.map_err(|error| Refused::Unknown(error.0))?;
        spending.check(&budget, work.task_tokens, Timestamp::now().day())?;
        match work
            .model
            .as_ref()
            .filter(|model| budget.usd_per_month.is_some() && self.price(model).is_none())
        {
            Some(model) => Err(Refused::Unpriced(model.clone())),
            None => Ok(()),
        }
    }

    fn last_budgets(&self) -> MutexGuard<'_, HashMap<CallerId, Budget>> {
        self.last_budgets.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Batch for Totals {
    type Item = Row;
    type Store = (UsageStore, Option<Sharing>);

    fn add(&mut self, row: Row) {
        Totals::add(self, row);
    }

    async fn save(&self, (store, sharing): &Self::Store) -> Result<(), StoreError> {
        store.add(self, None).await?;
        sharing.iter().for_each(|sharing| sharing.publish(self));
        Ok(())
    }
}

#[derive(Default)]
struct ChangedBudgets(HashMap<CallerId, Budget>);

impl Batch for ChangedBudgets {
    type Item = (CallerId, Budget);
    type Store = UsageStore;

    fn add(&mut self, (caller, budget): Self::Item) {
        self.0.insert(caller, budget);
    }

    async fn save(&self, store: &UsageStore) -> Result<(), StoreError> {
        store.save_budgets(&self.0).await
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::watch;

    use super::*;
    use crate::config::{Reloadable, Token};
    use crate::testing::Stores;

    #[actix::test]
    async fn the_budget_of_a_removed_token_outlasts_a_restart_and_one_that_was_lifted_does_not() {
        let (stores, ann) = (Stores::open().await, CallerId::from_stored("ann"));
        let after_restart = async |budget: Option<Budget>| {
            let mut config = Reloadable::default();
            let token = |budget| Token { name: "ann".into(), budget, ..Token::default() };
            config.auth.tokens.extend(budget.map(token));
            let (store, settings) =
                (UsageStore(stores.db.clone()), watch::channel(Arc::new(config)).1);
            let (audit, metrics) = (stores.audit.clone(), stores.metrics.clone());
            let ledger = Ledger::start(&stores.group, (store, None), settings, audit, metrics)
                .await
                .unwrap();
            let budget = ledger.budget(&ann);
            assert!(ledger.budget_writer.flush(PATIENCE).await);
            budget
        };
        for budget in [Budget { tokens_per_day: Some(5), ..Budget::default() }, Budget::default()] {
            assert_eq!([after_restart(Some(budget)).await, after_restart(None).await], [budget; 2]);
        }
    }
}
