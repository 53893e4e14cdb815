//! What subscribers of a task are told. Text stays unencoded here, so that it can be merged.

use std::sync::Arc;

use serde::Serialize;
use uuid::Uuid;

use super::activity::ToolEvent;
use super::record::{ANSWER_ID, TaskRecord};
use crate::a2a::{
    Artifact, ArtifactUpdate, Message, Metadata, Part, StatusUpdate, StreamEvent, TaskState,
    TaskStatus,
};
use crate::dsh::event::Usage;
use crate::ids::{ContextId, SessionId, TaskId};
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// Without `append`, the text replaces the answer so far.
    Answer {
        text: String,
        append: bool,
        last: bool,
    },
    /// Text that travels in a status message: thoughts, and in the plugin style the answer.
    StatusText {
        kind: Kind,
        message_id: Arc<str>,
        text: String,
    },
    Progress(Arc<Progress>),
    File(Arc<Artifact>),
    State(Arc<StateChange>),
}

#[derive(Debug, PartialEq)]
pub struct Progress {
    message_id: String,
    part: Part,
    about: About,
    /// Roughly what it holds in memory.
    pub weight: usize,
}

#[derive(Debug, PartialEq)]
pub struct StateChange {
    /// The task after the change.
    pub record: Arc<TaskRecord>,
    pub metadata: Metadata,
    /// The work on a message is over, as opposed to paused for a request.
    pub ends_turn: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    #[default]
    StateChange,
    TextContent,
    Thought,
    ToolCall,
    ToolResult,
    NotDelivered,
    Checkout,
}

/// `metadata.dshAgent`
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct About {
    pub kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<ChildSource>,
}

/// The subagent that a tool event comes from.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ChildSource {
    pub session_id: SessionId,
    pub agent_id: SessionId,
    pub parent_session_id: SessionId,
    pub parent_call_id: String,
}

/// The metadata of a status update.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Details<'a> {
    pub dsh_agent: About,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<&'a str>,
    /// Background jobs that were still running when the task stopped waiting for them.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub running_jobs: &'a [String],
    #[serde(skip)]
    pub ends_turn: bool,
}

impl Details<'_> {
    pub fn because(reason: Option<&'static str>) -> Self {
        Self { dsh_agent: About { reason, ..About::default() }, ..Self::default() }
    }

    pub fn into_metadata(self) -> Metadata {
        match serde_json::to_value(self) {
            Ok(serde_json::Value::Object(metadata)) => metadata,
            _ => Metadata::new(),
        }
    }
}

/// What every event of one task's stream repeats.
#[derive(Clone, Debug, Default)]
pub struct StreamHeader {
    pub task_id: TaskId,
    pub context_id: ContextId,
    pub model: String,
}

impl Update {
    pub(super) fn tool(note: &ToolEvent, source: Option<ChildSource>) -> Self {
        let (kind, weight) = match note {
            ToolEvent::Call(call) => (Kind::ToolCall, call.arguments.len()),
            ToolEvent::Result { result, meta, .. } => (
                Kind::ToolResult,
                result.len() + meta.as_ref().map_or(0, |meta| meta.to_string().len()),
            ),
        };
        Self::progress(Part::data(note), About { kind, reason: None, source }, weight)
    }

    pub(super) fn not_delivered(problem: &str) -> Self {
        let about = About { kind: Kind::NotDelivered, ..About::default() };
        Self::progress(Part::text(problem), about, problem.len())
    }

    pub(super) fn checkout(text: &str) -> Self {
        let about = About { kind: Kind::Checkout, ..About::default() };
        Self::progress(Part::text(text), about, text.len())
    }

    fn progress(part: Part, about: About, weight: usize) -> Self {
        Self::Progress(Arc::new(Progress {
            message_id: Uuid::new_v4().to_string(),
            part,
            about,
            weight,
        }))
    }

    /// What a stream of whole answers carries in the place of this update.
    pub fn for_whole_answers(&self) -> impl Iterator<Item = Self> {
        let answer = match self {
            Self::State(change) if change.record.task.status.state.is_terminal() => change
                .record
                .task
                .artifacts
                .iter()
                .find(|artifact| artifact.artifact_id == ANSWER_ID),
            _ => None,
        };
        let text = answer.and_then(|answer| answer.parts.first()?.as_text());
        let answer =
            text.map(|text| Self::Answer { text: text.to_owned(), append: false, last: true });
        answer
            .into_iter()
            .chain(matches!(self, Self::State(_) | Self::File(_)).then(|| self.clone()))
    }

    pub fn into_event(self, header: &StreamHeader) -> StreamEvent {
        match self {
            Self::Answer { text, append, last } => {
                header.artifact(answer_artifact(text), append, last)
            }
            Self::File(artifact) => header.artifact(Arc::unwrap_or_clone(artifact), false, true),
            Self::StatusText { kind, message_id, text } => {
                header.working(&message_id, Part::text(text), About { kind, ..About::default() })
            }
            Self::Progress(progress) => {
                header.working(&progress.message_id, progress.part.clone(), progress.about.clone())
            }
            Self::State(change) => {
                header.status(change.record.task.status.clone(), change.metadata.clone())
            }
        }
    }
}

pub(super) fn answer_artifact(text: String) -> Artifact {
    let (artifact_id, name) = (ANSWER_ID.to_owned(), ANSWER_ID.to_owned());
    Artifact { artifact_id, name, parts: vec![Part::text(text)], ..Artifact::default() }
}

impl StreamHeader {
    pub fn status(&self, status: TaskStatus, metadata: Metadata) -> StreamEvent {
        let (task_id, context_id) = (self.task_id.clone(), self.context_id.clone());
        StreamEvent::StatusUpdate(StatusUpdate { task_id, context_id, status, metadata })
    }

    fn working(&self, message_id: &str, part: Part, dsh_agent: About) -> StreamEvent {
        let message =
            Message::from_agent(&self.context_id, &self.task_id, message_id.into(), vec![part]);
        let status = TaskStatus {
            state: TaskState::Working,
            message: Some(message),
            timestamp: Timestamp::now(),
        };
        self.status(
            status,
            Details { dsh_agent, model: &self.model, ..Details::default() }.into_metadata(),
        )
    }

    pub(super) fn artifact(
        &self,
        artifact: Artifact,
        append: bool,
        last_chunk: bool,
    ) -> StreamEvent {
        let (task_id, context_id) = (self.task_id.clone(), self.context_id.clone());
        StreamEvent::ArtifactUpdate(ArtifactUpdate {
            task_id,
            context_id,
            artifact,
            append,
            last_chunk,
        })
    }
}
