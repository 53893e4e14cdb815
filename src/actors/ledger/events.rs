//! Counts the model calls that pass no proxy, from dsh's events in the journal. The rows and the position that
//! they reach are one transaction, so a crash counts nothing twice.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Ledger, Refused, Work};
use crate::actors::directory::Directory;
use crate::actors::group::ActorGroup;
use crate::actors::journal::Journal;
use crate::domain::context::{Context, Namespace};
use crate::domain::usage::{Amount, Key, Row, Totals};
use crate::dsh::event::ModelCall;
use crate::ids::{AgentId, CallerId, SessionId};
use crate::stores::{LoggedCall, StoreError};
use crate::text::excerpt;

/// Between two rounds that nobody waits for.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct EventCounter {
    ledger: Ledger,
    journal: Journal,
    directory: Directory,
    /// The agents whose calls the model proxy counts.
    proxied: Arc<[AgentId]>,
    /// Held for one round. It has how far the journal is counted, which the disk may not know if there were no calls.
    round: Arc<Mutex<i64>>,
}

impl EventCounter {
    pub fn start(
        group: &ActorGroup,
        ledger: Ledger,
        journal: Journal,
        directory: Directory,
        proxied: Vec<AgentId>,
    ) -> Self {
        let counter =
            Self { ledger, journal, directory, proxied: proxied.into(), round: Arc::default() };
        group.run("usage ledger's reader", counter.clone().follow());
        counter
    }

    async fn follow(self) {
        let mut head = self.journal.head();
        loop {
            head.mark_unchanged();
            match self.catch_up_and_save().await {
                Err(error) => warn!("cannot count the journal's model calls: {}", error.0),
                Ok(()) => drop(head.changed().await),
            }
            sleep(PAUSE).await;
        }
    }

    /// As [`Ledger::admit`], with all counted that the journal has.
    pub async fn admit(&self, namespace: &Namespace, work: Work) -> Result<(), Refused> {
        if self.ledger.budget(&namespace.owner).counts_all_work() {
            self.catch_up().await.map_err(|error| Refused::Unknown(error.0))?;
        }
        self.ledger.admit(namespace, work).await
    }

    /// Whether the journal has that event of the session within that time.
    pub async fn await_event(&self, session_id: &SessionId, seq: u64, patience: Duration) -> bool {
        let mut head = self.journal.head();
        let is_there =
            async || self.journal.length(session_id).await.is_ok_and(|it| it > Some(seq));
        let arrived = async {
            if !is_there().await {
                // It may only be waiting for others to share its commit.
                drop(self.journal.flush().await);
                while !is_there().await {
                    head.changed().await.ok()?;
                }
            }
            Some(())
        };
        timeout(patience, arrived).await == Ok(Some(()))
    }

    /// Counts all that the journal has been given so far.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        // The last call of a task that has just ended may be waiting for others to share its commit.
        drop(self.journal.flush().await);
        self.count_committed().await
    }

    async fn count_committed(&self) -> Result<(), StoreError> {
        let Ledger { store, sharing, .. } = &self.ledger;
        let head = self.journal.newest_position().await.map_err(|error| StoreError(error.0))?;
        let mut position = self.round.lock().await;
        *position = store.position().await?.max(*position);
        while *position < head {
            let (calls, end) = store.logged_calls((*position, head), &self.proxied).await?;
            let (mut totals, mut contexts) = (Totals::default(), HashMap::new());
            for call in calls {
                let key = (call.header.id.clone(), call.is_followed);
                if !contexts.contains_key(&key) {
                    contexts.insert(key.clone(), self.context_of(&call).await?);
                }
                self.row(call, contexts[&key].as_ref()).into_iter().for_each(|row| totals.add(row));
            }
            if totals.rows().next().is_some() {
                store.add(&totals, Some(end)).await?;
                sharing.iter().for_each(|sharing| sharing.publish(&totals));
            }
            *position = end;
        }
        Ok(())
    }

    /// The journal is trimmed no further than the position on disk.
    async fn catch_up_and_save(&self) -> Result<(), StoreError> {
        self.count_committed().await?;
        let (store, position) = (&self.ledger.store, self.round.lock().await);
        if store.position().await? < *position {
            store.add(&Totals::default(), Some(*position)).await?;
        }
        Ok(())
    }

    /// A subagent's first calls can be here before the directory knows of it.
    async fn context_of(&self, call: &LoggedCall) -> Result<Option<Context>, StoreError> {
        let context = self.directory.context_of(&call.header.id).await?;
        match call.header.delegating_session().filter(|_| call.is_followed && context.is_none()) {
            Some(parent) => self.directory.context_of(parent).await,
            None => Ok(context),
        }
    }

    /// `None` for a call of some other dsh, which has only sent its events here.
    fn row(
        &self,
        LoggedCall { header, is_followed, time, call: ModelCall { model, usage } }: LoggedCall,
        context: Option<&Context>,
    ) -> Option<Row> {
        let (caller, agent) = match context {
            Some(context) => (context.owner.clone(), context.agent.clone()),
            None => is_followed.then_some((CallerId::Anonymous, header.agent))?,
        };
        let amount =
            Amount { calls: 1, ..Amount::reported(usage, self.ledger.price(&model).as_ref()) };
        let key = Key {
            day: time.day(),
            caller,
            agent,
            model: excerpt(&model, Key::MODEL_CHARACTERS).into(),
        };
        (!self.proxied.contains(&key.agent)).then_some(Row { key, amount })
    }
}
