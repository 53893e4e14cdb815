//! The operations that need a task's session while the task is unfinished: get, subscribe and cancel.

use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc;
use tokio::sync::oneshot;

use super::performed::{OpenStream, Performed, Source, cut_off};
use super::reader::TaskReader;
use crate::a2a::{A2aError, Answers, Task, TaskRequest, TaskState};
use crate::actors::audit::Audit;
use crate::actors::registry::Registry;
use crate::actors::session::{Ask, Delivery, Rejection, Until};
use crate::actors::stream::{self, Frame};
use crate::config::Style;
use crate::domain::agent::AgentProfile;
use crate::domain::audit::{Action, Entry};
use crate::domain::caller::Caller;
use crate::domain::task::{ANSWER_ID, StreamHeader, TaskRecord};
use crate::ids::TaskId;
use crate::locks::Shared;
use crate::metrics::Metrics;
use crate::services::slots::{Slot, Slots};

const CANCEL_TIMEOUT: Duration = Duration::from_secs(20);
/// A task can end between reading it and asking its session. Reading again settles that.
pub(super) const ATTEMPTS: usize = 3;

#[derive(Clone)]
pub struct LiveTasks {
    pub agent: Arc<AgentProfile>,
    pub reader: TaskReader,
    pub registry: Registry,
    /// One for each open stream or blocking call.
    pub slots: Slots,
    pub audit: Audit,
    pub metrics: Arc<Metrics>,
}

/// How a caller wants to get a task.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Now(Answers),
    Wait(Until, Answers),
    Stream(Until, Answers),
}

impl Mode {
    /// An answer that is not yet whole may still be withdrawn, and clients would show it in the place of a request.
    fn shown(self, mut task: Task, history: Option<usize>) -> Task {
        let (Self::Now(answers) | Self::Wait(_, answers) | Self::Stream(_, answers)) = self;
        if answers == Answers::Whole && !task.status.state.is_terminal() {
            task.artifacts.retain(|artifact| artifact.artifact_id != ANSWER_ID);
        }
        task.with_history(history)
    }
}

/// The caller's end of a [`Delivery`].
pub(super) enum Updates {
    None,
    Final(oneshot::Receiver<Arc<TaskRecord>>, Slot),
    Stream(mpsc::Receiver<Frame>, Slot),
}

pub(super) fn subscription_end(style: Style) -> Until {
    if style == Style::Plugin { Until::Interrupted } else { Until::Terminal }
}

impl LiveTasks {
    pub(super) async fn get(
        &self,
        caller: &Caller,
        mut request: TaskRequest,
    ) -> Result<Performed, A2aError> {
        if self.agent.style == Style::Plugin
            && request.id.is_empty()
            && !request.context_id.is_empty()
        {
            match self.reader.newest_in(caller, request.context_id).await? {
                Some(newest) => request.id = newest.id,
                None => return Ok(Performed::Nothing),
            }
        }
        // Whoever polls wants the answer so far.
        let mode = Mode::Now(Answers::Deltas);
        let (record, updates) = self.watch(caller, &request.id, mode).await?;
        Ok(self.respond(record, updates, mode, request.history_length))
    }

    pub(super) async fn subscribe(
        &self,
        caller: &Caller,
        task_id: &TaskId,
        answers: Answers,
    ) -> Result<Performed, A2aError> {
        let mode = Mode::Stream(subscription_end(self.agent.style), answers);
        let (record, updates) = self.watch(caller, task_id, mode).await?;
        match record.task.status.state {
            state if state.is_terminal() => Err(A2aError::finished(state)),
            _ => Ok(self.respond(record, updates, mode, None)),
        }
    }

    /// The task as it is now. Only its session knows the text of an unfinished one.
    pub(super) async fn watch(
        &self,
        caller: &Caller,
        task_id: &TaskId,
        mode: Mode,
    ) -> Result<(TaskRecord, Updates), A2aError> {
        for _ in 0..ATTEMPTS {
            let record = self.reader.load(caller, task_id).await?;
            if record.run.is_none() {
                return Ok((record, Updates::None));
            }
            match self.ask(Ask::Watch(record), mode).await {
                Err(Rejection::Error(error)) => return Err(error),
                Err(_) => {}
                Ok(opened) => return Ok(opened),
            }
        }
        Err(kept_changing())
    }

    /// Returns once the session has taken the cancel. The result waits for the turn to stop.
    pub(super) async fn cancel(
        &self,
        caller: &Caller,
        task_id: &TaskId,
    ) -> Result<Performed, A2aError> {
        for _ in 0..ATTEMPTS {
            let (record, locks) = self.reader.hold(caller, task_id).await?;
            match record.task.status.state {
                TaskState::Canceled => return Ok(Performed::task(record.task)),
                state if state.is_terminal() => return Err(A2aError::NotCancelable(state)),
                _ => {}
            }
            // No slot: a relay that is full of streams must still take a cancel.
            let (waiter, ended) = oneshot::channel();
            match self
                .registry
                .ask(Ask::Cancel(record), Some(Delivery::Final(waiter)), Until::Terminal)
                .await
            {
                Err(Rejection::Error(error)) => return Err(error),
                Err(_) => {}
                Ok(record) => {
                    let entry =
                        Entry::new(Action::Cancel).by(caller).agent(&self.agent.id).task(task_id);
                    self.audit.record_durably(entry.session(&record.context.session_id)).await;
                    return Ok(Performed::Task(Box::pin(confirm_cancel(ended, locks))));
                }
            }
        }
        Err(kept_changing())
    }

    pub(super) async fn ask(
        &self,
        ask: Ask,
        mode: Mode,
    ) -> Result<(TaskRecord, Updates), Rejection> {
        let (delivery, updates, until) = match mode {
            Mode::Now(_) => (None, Updates::None, Until::Terminal),
            Mode::Wait(until, _) => {
                let (waiter, ended) = oneshot::channel();
                (Some(Delivery::Final(waiter)), Updates::Final(ended, self.slot()?), until)
            }
            Mode::Stream(until, answers) => {
                let slot = self.slot()?;
                let (sender, frames) = stream::open(self.metrics.clone());
                (Some(Delivery::Stream(sender, answers)), Updates::Stream(frames, slot), until)
            }
        };
        Ok((Arc::unwrap_or_clone(self.registry.ask(ask, delivery, until).await?), updates))
    }

    fn slot(&self) -> Result<Slot, Rejection> {
        self.slots.take().ok_or_else(|| {
            let problem = format!(
                "{} streams and blocking calls are open (limits.open_streams)",
                self.slots.limit
            );
            Rejection::Error(A2aError::Busy(problem))
        })
    }

    pub(super) fn respond(
        &self,
        record: TaskRecord,
        updates: Updates,
        mode: Mode,
        history: Option<usize>,
    ) -> Performed {
        let first = mode.shown(record.task, history);
        let source = match (updates, mode) {
            (Updates::None, Mode::Stream(..)) => Source::Nothing,
            (Updates::None, _) => return Performed::task(first),
            (Updates::Stream(frames, slot), _) => {
                let (task_id, context_id) = (first.id.clone(), first.context_id.clone());
                let header = StreamHeader { task_id, context_id, model: self.agent.model.clone() };
                Source::Session { frames, header, _slot: slot }
            }
            (Updates::Final(ended, slot), _) => {
                return Performed::Task(Box::pin(async move {
                    let _slot = slot;
                    let record = ended.await.map_err(|_| cut_off(&first.id))?;
                    Ok(mode.shown(Arc::unwrap_or_clone(record).task, history))
                }));
            }
        };
        Performed::Stream(first.into(), OpenStream(source))
    }
}

async fn confirm_cancel(
    ended: oneshot::Receiver<Arc<TaskRecord>>,
    _locks: Vec<Shared>,
) -> Result<Task, A2aError> {
    match tokio::time::timeout(CANCEL_TIMEOUT, ended).await {
        Ok(Ok(record)) => Ok(record.task.clone()),
        _ => Err(A2aError::Unavailable(
            "the cancel is stored, but dsh has not yet confirmed that the turn has stopped"
                .to_owned(),
        )),
    }
}

pub(super) fn kept_changing() -> A2aError {
    A2aError::Unavailable("the task kept changing while it was read".to_owned())
}
