//! Tasks, messages and stream events in their A2A 1.0 JSON form.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Part;
use super::protojson::{enum_number, or_default};
use crate::ids::{ContextId, TaskId};
use crate::time::Timestamp;

pub type Metadata = serde_json::Map<String, serde_json::Value>;

/// The discriminants are the protocol's numbers, which the stores keep too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TaskState {
    #[default]
    Unspecified = 0,
    Submitted = 1,
    Working = 2,
    Completed = 3,
    Failed = 4,
    Canceled = 5,
    InputRequired = 6,
    Rejected = 7,
    AuthRequired = 8,
}

impl TaskState {
    /// Each state with its 1.0 and 0.3 names, in the order of the numbers.
    const ALL: [(Self, &str, &str); 9] = [
        (Self::Unspecified, "TASK_STATE_UNSPECIFIED", "unknown"),
        (Self::Submitted, "TASK_STATE_SUBMITTED", "submitted"),
        (Self::Working, "TASK_STATE_WORKING", "working"),
        (Self::Completed, "TASK_STATE_COMPLETED", "completed"),
        (Self::Failed, "TASK_STATE_FAILED", "failed"),
        (Self::Canceled, "TASK_STATE_CANCELED", "canceled"),
        (Self::InputRequired, "TASK_STATE_INPUT_REQUIRED", "input-required"),
        (Self::Rejected, "TASK_STATE_REJECTED", "rejected"),
        (Self::AuthRequired, "TASK_STATE_AUTH_REQUIRED", "auth-required"),
    ];

    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Canceled | Self::Rejected)
    }

    pub fn is_active(self) -> bool {
        matches!(self, Self::Submitted | Self::Working)
    }

    pub fn from_label(label: &str) -> Option<Self> {
        Self::ALL.iter().find(|state| state.2 == label).map(|state| state.0)
    }

    /// The name in 0.3, which also reads well in a sentence.
    pub fn label(self) -> &'static str {
        Self::ALL[self as usize].2
    }
}

impl Serialize for TaskState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(Self::ALL[*self as usize].1)
    }
}

impl<'de> Deserialize<'de> for TaskState {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::ALL[enum_number(deserializer, &Self::ALL.map(|state| state.1))?].0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Role {
    #[default]
    #[serde(rename = "ROLE_UNSPECIFIED")]
    Unspecified,
    #[serde(rename = "ROLE_USER")]
    User,
    #[serde(rename = "ROLE_AGENT")]
    Agent,
}

impl<'de> Deserialize<'de> for Role {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let role = serde_json::Value::deserialize(deserializer)?;
        let is = |name: &str| role.as_str().is_some_and(|role| role.eq_ignore_ascii_case(name));
        let number = match role {
            _ if is("user") => 1,
            _ if is("agent") => 2,
            _ => enum_number(role, &["ROLE_UNSPECIFIED", "ROLE_USER", "ROLE_AGENT"])
                .map_err(serde::de::Error::custom)?,
        };
        Ok([Self::Unspecified, Self::User, Self::Agent][number])
    }
}

/// As in the protocol, an empty `contextId` or `taskId` is an absent one. It is read in the form of either version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a message object")]
pub struct Message {
    #[serde(alias = "message_id", default = "new_id", deserialize_with = "or_new_id")]
    pub message_id: String,
    #[serde(alias = "context_id", deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "ContextId::is_empty")]
    pub context_id: ContextId,
    #[serde(alias = "task_id", deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "TaskId::is_empty")]
    pub task_id: TaskId,
    pub role: Role,
    #[serde(deserialize_with = "or_default")]
    pub parts: Vec<Part>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<String>,
    #[serde(alias = "reference_task_ids", deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reference_task_ids: Vec<String>,
}

fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

/// Early versions of A2A had no `messageId`. A repeat of such a message is a new one.
fn or_new_id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_else(new_id))
}

impl Message {
    pub fn from_agent(
        context_id: &ContextId,
        task_id: &TaskId,
        message_id: String,
        parts: Vec<Part>,
    ) -> Self {
        Self {
            message_id,
            context_id: context_id.clone(),
            task_id: task_id.clone(),
            role: Role::Agent,
            parts,
            ..Self::default()
        }
    }

    pub fn size(&self, inline_bytes: u64) -> usize {
        let ids = self.extensions.iter().chain(&self.reference_task_ids).map(|id| id.len() + 3);
        let parts = self.parts.iter().map(|part| part.size(inline_bytes));
        parts.chain(ids).sum::<usize>() + crate::json::size_of_object(&self.metadata)
    }

    /// The text parts, a line break between them.
    pub fn text(&self) -> String {
        self.parts.iter().filter_map(Part::as_text).collect::<Vec<_>>().join("\n")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskStatus {
    pub state: TaskState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Message>,
    pub timestamp: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Artifact {
    pub artifact_id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub description: String,
    pub parts: Vec<Part>,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Task {
    pub id: TaskId,
    pub context_id: ContextId,
    pub status: TaskStatus,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<Artifact>,
    /// Shared, since a task is copied for each write.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Arc<Message>>,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

impl Task {
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        let messages = self.history.iter().map(Arc::as_ref).chain(&self.status.message);
        let parts = messages.flat_map(|message| &message.parts);
        parts.chain(self.artifacts.iter().flat_map(|artifact| &artifact.parts))
    }

    pub fn file_parts_mut(&mut self) -> impl Iterator<Item = &mut Part> {
        let has_files =
            |message: &&mut Arc<Message>| message.parts.iter().any(|it| it.file().is_some());
        let history = self.history.iter_mut().filter(has_files).map(Arc::make_mut);
        let parts = history.chain(&mut self.status.message).flat_map(|message| &mut message.parts);
        let parts = parts.chain(self.artifacts.iter_mut().flat_map(|artifact| &mut artifact.parts));
        parts.filter(|part| part.file().is_some())
    }

    /// Roughly that of its JSON, with stored files of up to `inline_bytes` in it.
    pub fn size(&self, inline_bytes: u64) -> usize {
        let messages = self.history.iter().map(Arc::as_ref).chain(&self.status.message);
        let artifacts = self.artifacts.iter().flat_map(|artifact| &artifact.parts);
        let sizes = messages.map(|message| message.size(inline_bytes));
        sizes.chain(artifacts.map(|part| part.size(inline_bytes))).sum()
    }

    /// Keeps the newest `length` messages; all of them when there is no length.
    pub fn with_history(mut self, length: Option<usize>) -> Self {
        let surplus = length.map_or(0, |length| self.history.len().saturating_sub(length));
        self.history.drain(..surplus);
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatusUpdate {
    pub task_id: TaskId,
    pub context_id: ContextId,
    pub status: TaskStatus,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ArtifactUpdate {
    pub task_id: TaskId,
    pub context_id: ContextId,
    pub artifact: Artifact,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub append: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub last_chunk: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamEvent {
    Task(Task),
    StatusUpdate(StatusUpdate),
    ArtifactUpdate(ArtifactUpdate),
}

impl StreamEvent {
    /// With the id of their task.
    pub fn file_parts_mut(&mut self) -> (TaskId, Vec<&mut Part>) {
        let (task_id, parts) = match self {
            Self::Task(task) => return (task.id.clone(), task.file_parts_mut().collect()),
            Self::ArtifactUpdate(update) => (&update.task_id, Some(&mut update.artifact.parts)),
            Self::StatusUpdate(update) => {
                (&update.task_id, update.status.message.as_mut().map(|message| &mut message.parts))
            }
        };
        (
            task_id.clone(),
            parts.into_iter().flatten().filter(|part| part.file().is_some()).collect(),
        )
    }
}
