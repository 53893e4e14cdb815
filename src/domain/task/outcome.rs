//! The ways in which a task's work ends, and what the caller is told for each.

use super::record::{StopCause, TaskRecord};
use super::update::Details;
use crate::a2a::{Message, Part, Task, TaskState, TaskStatus};
use crate::domain::budget::BudgetSpent;
use crate::dsh::event::EndReason;
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub state: TaskState,
    /// Goes in `metadata.dshAgent.reason`.
    pub reason: &'static str,
    pub text: Option<String>,
    /// dsh's code for an error.
    pub code: Option<String>,
}

impl Outcome {
    fn new(state: TaskState, reason: &'static str, text: Option<&str>) -> Self {
        Self { state, reason, text: text.map(str::to_owned), code: None }
    }

    pub fn of_turn(end: &EndReason) -> Self {
        let by_a_person = end.reason.as_ref().is_none_or(|cause| cause.kind == "user");
        match end.kind.as_str() {
            "completed" => Self::new(TaskState::Completed, "completed", None),
            "max-tokens" => Self::new(TaskState::Completed, "max-tokens", None),
            "aborted" if by_a_person => Self::new(TaskState::Canceled, "aborted", None),
            "blocked" => Self::new(TaskState::Failed, "blocked", Some("dsh blocked the turn.")),
            "error"
                if let Some(spent) =
                    end.error.as_ref().and_then(|it| BudgetSpent::find_in(&it.message)) =>
            {
                Self::new(
                    TaskState::Failed,
                    "budget",
                    Some(&format!("The task was stopped, since {spent}.")),
                )
            }
            "error" => {
                let error = end.error.clone().unwrap_or_default();
                let text =
                    if error.message.is_empty() { "Agent turn failed." } else { &error.message };
                Self { code: Some(error.code), ..Self::new(TaskState::Failed, "error", Some(text)) }
            }
            _ => Self::dsh_stopped(),
        }
    }

    pub fn dsh_stopped() -> Self {
        Self::interrupted(
            "dsh stopped before the task was done. Send a new message in this context to go on.",
        )
    }

    pub fn interrupted(text: &str) -> Self {
        Self::new(TaskState::Failed, "interrupted", Some(text))
    }

    /// The work could not be started.
    pub fn failed(text: &str) -> Self {
        Self::new(TaskState::Failed, "failed", Some(text))
    }

    pub fn checkout_failed(text: &str) -> Self {
        Self::new(TaskState::Failed, "checkout", Some(text))
    }

    pub fn stopped(cause: StopCause) -> Self {
        let text = match cause {
            StopCause::Requested => "Task canceled by request.",
            StopCause::Superseded => "Task superseded by a new request.",
        };
        Self::new(TaskState::Canceled, "canceled", Some(text))
    }

    pub fn is_interruption(&self) -> bool {
        self.reason == "interrupted"
    }

    pub fn succeeded(&self) -> bool {
        self.state == TaskState::Completed
    }
}

impl TaskRecord {
    /// Fails a task that no relay is working on any more.
    pub fn abandoned(self, now: Timestamp) -> Self {
        let text =
            "The relay that ran this task is gone. Send a new message in this context to go on.";
        self.interrupted(text, now)
    }

    /// Fails a task that no session holds.
    pub fn interrupted(mut self, text: &str, now: Timestamp) -> Self {
        let Task { id, context_id, .. } = &self.task;
        let message_id = format!("{id}-abandoned");
        let message = Some(Message::from_agent(context_id, id, message_id, vec![Part::text(text)]));
        let details = Details { error: Some(text), ..Details::because(Some("interrupted")) };
        self.task.metadata.extend(details.into_metadata());
        self.task.history.extend(message.clone().map(Into::into));
        self.task.status = TaskStatus { state: TaskState::Failed, message, timestamp: now };
        Self { revision: self.revision.saturating_add(1), run: None, ..self }
    }
}
