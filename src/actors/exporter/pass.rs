//! One pass of the span fold over a batch of the journal. It fetches what the fold asks for.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;

use crate::actors::tasks::Tasks;
use crate::config::Reloadable;
use crate::domain::journal::Entry;
use crate::domain::trace::{
    Delegation, Destination, Fold, Input, Masker, Need, SIDE_CALL, Span, State, TaskInfo, encode,
};
use crate::dsh::event::Body;
use crate::dsh::frames::Header;
use crate::stores::{JournalBatch, JournalError, JournalStore, TraceCommit, TraceState};
use crate::time::Timestamp;

/// How far back a request that was not captured is rebuilt. All of it would cost the square of a
/// conversation's length.
const REBUILT_MESSAGES: u32 = 100;
/// A small event can bring a large request, so a pass is also bounded by what it makes.
const MAX_PASS_BYTES: usize = 8 << 20;

pub struct Pass<'a> {
    journal: &'a JournalStore,
    tasks: &'a Tasks,
    config: &'a Reloadable,
    masker: &'a Masker,
    destinations: &'a [Destination],
    now: Timestamp,
    states: HashMap<i64, TraceState>,
    commit: TraceCommit,
    bytes: usize,
}

impl<'a> Pass<'a> {
    pub fn new(
        journal: &'a JournalStore,
        tasks: &'a Tasks,
        config: &'a Reloadable,
        masker: &'a Masker,
        destinations: &'a [Destination],
        now: Timestamp,
    ) -> Self {
        Self {
            journal,
            tasks,
            config,
            masker,
            destinations,
            now,
            states: HashMap::new(),
            commit: TraceCommit::default(),
            bytes: 0,
        }
    }

    /// Returns the position reached.
    pub async fn take_all(&mut self, batch: &JournalBatch) -> Result<i64, JournalError> {
        for entry in &batch.entries {
            let mut log = self.state_of(entry.log_id).await?;
            if log.parked_from.is_none() {
                self.take(&mut log, entry, true).await?;
            }
            self.states.insert(entry.log_id, log);
            if self.bytes >= MAX_PASS_BYTES {
                return Ok(entry.position);
            }
        }
        Ok(batch.end)
    }

    /// Goes on with the subagents that were parked, and ends the turns that were abandoned.
    pub async fn revisit(&mut self, position: i64, due_by: Timestamp) -> Result<(), JournalError> {
        let journal = self.journal;
        for (log_id, header) in journal.logs_to_revisit(due_by).await? {
            let mut log = self.state_of(log_id).await?;
            if let Some(from) = log.parked_from.take() {
                let header = Arc::new(header);
                log.due_at = None;
                for (position, event) in journal.traced_events(log_id, from, position).await? {
                    self.take(
                        &mut log,
                        &Entry { position, log_id, header: header.clone(), event },
                        false,
                    )
                    .await?;
                }
            } else if log.due_at.take_if(|due| *due <= due_by).is_some() {
                if let Some(mut older) = log.state.take_older() {
                    self.fold(&header, &mut older, |fold| fold.abandon());
                }
                self.fold(&header, &mut log.state, |fold| fold.abandon());
            }
            self.states.insert(log_id, log);
        }
        Ok(())
    }

    pub fn into_commit(self, position: i64) -> TraceCommit {
        TraceCommit { position, states: self.states.into_iter().collect(), ..self.commit }
    }

    async fn state_of(&mut self, log_id: i64) -> Result<TraceState, JournalError> {
        match self.states.remove(&log_id) {
            Some(log) => Ok(log),
            None => self.journal.trace_state(log_id).await,
        }
    }

    /// Without `may_park`, a subagent whose parent never showed gets a trace of its own.
    async fn take(
        &mut self,
        log: &mut TraceState,
        entry: &Entry,
        may_park: bool,
    ) -> Result<(), JournalError> {
        if entry.is_inherited() {
            return Ok(());
        }
        let (journal, header) = (self.journal, &*entry.header);
        let state = log.state.for_event(&entry.event);
        if matches!(entry.event.body, Body::TurnStart(_)) && state.owner.is_none() {
            let owner = self.tasks.session_owner(&header.id).await;
            state.owner = owner.map_err(|error| JournalError(error.0))?;
        }
        let input = match state.need(header, &entry.event) {
            Need::Nothing => Input::Nothing,
            Need::Delegation => match self.delegation(header, entry.event.time).await? {
                Some(delegation) => Input::Delegation(Box::new(delegation)),
                None if may_park => {
                    log.parked_from = Some(entry.position);
                    log.due_at = Some(self.now.plus(self.config.journal.gap_timeout));
                    return Ok(());
                }
                None => Input::Nothing,
            },
            Need::Request(since) => match journal.request(entry, since).await? {
                Some(captured) => {
                    self.commit.used_requests.push((entry.log_id, captured.started_at));
                    Input::Captured(Box::new(captured))
                }
                None => Input::Messages(journal.messages_before(entry, REBUILT_MESSAGES).await?),
            },
        };
        self.fold(header, state, |fold| fold.event(&entry.event, input));
        if entry.event.kind == SIDE_CALL {
            self.commit.used_side_calls.push(entry.position);
        }
        if let Some(task_id) = state.wanted_task() {
            let record = self.tasks.get(&task_id).await.map_err(|error| JournalError(error.0))?;
            // A webhook can claim any task for its session.
            let record = record.filter(|record| record.context.session_id == header.id);
            state.found_task(record.map(|record| TaskInfo {
                id: task_id,
                owner: record.context.owner,
                traceparent: record.traceparent,
                is_in_langfuse: record.is_in_langfuse,
            }));
        }
        log.due_at =
            log.state.has_open_turn().then(|| self.now.plus(self.config.traces.abandon_after));
        Ok(())
    }

    /// The latest call to the subagent before `time`, or else the first.
    async fn delegation(
        &self,
        child: &Header,
        time: i64,
    ) -> Result<Option<Delegation>, JournalError> {
        let mut known = self.journal.delegations(&child.id).await?;
        known.extend(
            self.commit
                .delegations
                .iter()
                .filter(|delegation| delegation.child_id == child.id)
                .cloned(),
        );
        known.retain(|delegation| Some(&delegation.parent_id) == child.delegating_session());
        Ok(known
            .into_iter()
            .min_by_key(|delegation| (delegation.time > time, delegation.time.abs_diff(time))))
    }

    fn fold(&mut self, header: &Header, state: &mut State, step: impl FnOnce(&mut Fold)) {
        let (settings, masker, mut spans) = (&self.config.traces, self.masker, Vec::<Span>::new());
        let delegations = &mut self.commit.delegations;
        step(&mut Fold {
            header,
            state,
            masker,
            trace_name: &settings.trace_name,
            spans: &mut spans,
            delegations,
        });
        for span in spans {
            for &destination in self.destinations {
                let protobuf = encode(&span, destination, settings, masker).encode_to_vec();
                self.bytes += protobuf.len();
                self.commit.spans.push((destination, header.id.clone(), protobuf));
            }
        }
    }
}
