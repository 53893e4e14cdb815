//! The JSON that dsh-a2a stored. Three encodings are read: its SDK's internal one, A2A 1.0 and A2A
//! 0.3. The first is written.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Mark, RemoteTask};
use crate::a2a::protojson::{Base64, or_default};
use crate::a2a::v03::convert;
use crate::a2a::{self, Content, Cursor, FileContent, Metadata, Role, Task, TaskState, TaskStatus};
use crate::ids::{ContextId, TaskId};
use crate::json::mend_surrogates;
use crate::stores::{Query, StoreError};
use crate::time::Timestamp;

const HEADER: &str = "_dshTaskList";

impl RemoteTask {
    /// Any encoding, with or without a summary header.
    pub fn decode(json: &[u8]) -> Result<Self, StoreError> {
        let stored: StoredTask =
            serde_json::from_str(&mend_surrogates(&String::from_utf8_lossy(json)))?;
        let mark = stored.header.as_ref().and_then(|header| header.relay.clone());
        Ok(Self { task: stored.into(), mark })
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(&StoredTask::from(self.task.clone())).unwrap_or_default()
    }

    /// The summary comes first and on a line of its own, so that dsh-a2a can list by reading only that.
    pub fn encode_with_header(&self) -> String {
        format!("{{\"{HEADER}\":{},\n{}", self.summary().encode(), &self.encode()[1..])
    }

    pub fn summary(&self) -> Summary {
        let Task { id, context_id, status, .. } = &self.task;
        Summary {
            id: id.clone(),
            context_id: context_id.clone(),
            status: BriefStatus { state: State(status.state), timestamp: status.timestamp },
            history: [],
            artifacts: [],
            relay: self.mark.clone(),
        }
    }
}

/// What a listing needs of a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub id: TaskId,
    #[serde(default)]
    pub context_id: ContextId,
    status: BriefStatus,
    #[serde(skip_deserializing)]
    history: [(); 0],
    #[serde(skip_deserializing)]
    artifacts: [(); 0],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relay: Option<Mark>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct BriefStatus {
    state: State,
    #[serde(deserialize_with = "or_default")]
    timestamp: Timestamp,
}

impl Summary {
    pub fn decode(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn state(&self) -> TaskState {
        self.status.state.0
    }

    pub fn revision(&self) -> u32 {
        self.relay.as_ref().map_or(0, |mark| mark.revision)
    }

    pub fn cursor(&self) -> Cursor {
        Cursor { timestamp: self.status.timestamp, task_id: self.id.clone() }
    }

    /// A late write never reopens a finished task, or takes back a later one.
    pub fn supersedes(&self, stored: &Self) -> bool {
        !stored.state().is_terminal() && self.revision() > stored.revision()
    }

    /// Whether it counts towards the query's total.
    pub fn matches(&self, query: &Query) -> bool {
        query.context_id.as_ref().is_none_or(|id| *id == self.context_id)
            && query.state.is_none_or(|state| state == self.state())
            && query.changed_since.is_none_or(|since| since <= self.status.timestamp)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(into = "u8", try_from = "Value")]
struct State(TaskState);

impl From<State> for u8 {
    fn from(state: State) -> Self {
        state.0 as Self
    }
}

impl TryFrom<Value> for State {
    type Error = serde_json::Error;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let of_v03 = value.as_str().and_then(TaskState::from_label);
        of_v03.map_or_else(|| TaskState::deserialize(value), Ok).map(Self)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredTask {
    #[serde(rename = "_dshTaskList", default, skip_serializing)]
    header: Option<Summary>,
    id: TaskId,
    #[serde(default)]
    context_id: ContextId,
    status: Status,
    #[serde(default, deserialize_with = "or_default")]
    history: Vec<Message>,
    #[serde(default, deserialize_with = "or_default")]
    artifacts: Vec<Artifact>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

#[derive(Serialize, Deserialize)]
struct Status {
    #[serde(flatten)]
    brief: BriefStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Message {
    message_id: String,
    context_id: ContextId,
    task_id: TaskId,
    role: Value,
    parts: Vec<Part>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
    extensions: Vec<String>,
    reference_task_ids: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Artifact {
    artifact_id: String,
    name: String,
    description: String,
    parts: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metadata: Option<Metadata>,
    extensions: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase", expecting = "a part is in no known encoding")]
enum Part {
    Internal {
        content: Case,
        #[serde(default)]
        filename: String,
        #[serde(default)]
        media_type: String,
        #[serde(default, deserialize_with = "or_default")]
        #[serde(skip_serializing_if = "Metadata::is_empty")]
        metadata: Metadata,
    },
    /// Of A2A 1.0 or 0.3.
    Standard(a2a::Part),
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "$case", content = "value", rename_all = "lowercase")]
enum Case {
    Text(String),
    Url(String),
    Data(Value),
    Raw(JsBytes),
}

/// The two ways in which JavaScript writes bytes as JSON.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum JsBytes {
    Buffer(Buffer),
    ByIndex(BTreeMap<String, u8>),
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type")]
struct Buffer {
    data: Vec<u8>,
}

impl From<JsBytes> for Base64 {
    fn from(bytes: JsBytes) -> Self {
        Self(match bytes {
            JsBytes::Buffer(buffer) => buffer.data.into(),
            JsBytes::ByIndex(members) => {
                let mut members: Vec<_> = members.into_iter().collect();
                // The keys are numbers, so a shorter one is smaller. The sort is stable.
                members.sort_by_key(|(index, _)| index.len());
                members.into_iter().map(|(_, byte)| byte).collect()
            }
        })
    }
}

impl From<Part> for a2a::Part {
    fn from(part: Part) -> Self {
        match part {
            Part::Standard(part) => part,
            Part::Internal { content, filename, media_type, metadata } => {
                let content = match content {
                    Case::Text(text) => Content::Text(text),
                    Case::Url(url) => Content::Url(url),
                    Case::Data(data) => Content::Data(data),
                    Case::Raw(bytes) => Content::Raw(FileContent::Inline(bytes.into())),
                };
                Self { content, filename, media_type, metadata }
            }
        }
    }
}

impl From<a2a::Part> for Part {
    fn from(a2a::Part { content, filename, media_type, metadata }: a2a::Part) -> Self {
        let content = match content {
            // The publisher has read the stored ones.
            Content::Raw(file) => {
                let data = file.as_inline().map(|bytes| bytes.to_vec()).unwrap_or_default();
                Case::Raw(JsBytes::Buffer(Buffer { data }))
            }
            Content::Data(data) => Case::Data(data),
            Content::Url(url) => Case::Url(url),
            Content::Text(text) => Case::Text(text),
        };
        Self::Internal { content, filename, media_type, metadata }
    }
}

impl From<StoredTask> for Task {
    fn from(task: StoredTask) -> Self {
        let Status { brief: BriefStatus { state, timestamp }, message } = task.status;
        let artifact =
            |Artifact { artifact_id, name, description, parts, metadata, .. }| a2a::Artifact {
                artifact_id,
                name,
                description,
                parts: convert(parts),
                metadata: metadata.unwrap_or_default(),
            };
        Self {
            id: task.id,
            context_id: task.context_id,
            status: TaskStatus { state: state.0, timestamp, message: message.map(Into::into) },
            history: task.history.into_iter().map(|message| Arc::new(message.into())).collect(),
            artifacts: task.artifacts.into_iter().map(artifact).collect(),
            metadata: task.metadata,
        }
    }
}

impl From<Task> for StoredTask {
    fn from(Task { id, context_id, status, artifacts, history, metadata }: Task) -> Self {
        let brief = BriefStatus { state: State(status.state), timestamp: status.timestamp };
        let status = Status { brief, message: status.message.map(Into::into) };
        let history =
            history.into_iter().map(|message| Arc::unwrap_or_clone(message).into()).collect();
        let artifacts = convert(artifacts);
        Self { header: None, id, context_id, status, history, artifacts, metadata }
    }
}

impl From<a2a::Artifact> for Artifact {
    fn from(
        a2a::Artifact { artifact_id, name, description, parts, metadata }: a2a::Artifact,
    ) -> Self {
        let metadata = Some(metadata).filter(|it| !it.is_empty());
        Self {
            artifact_id,
            name,
            description,
            parts: convert(parts),
            metadata,
            extensions: Vec::new(),
        }
    }
}

impl From<Message> for a2a::Message {
    fn from(message: Message) -> Self {
        let Message { message_id, context_id, task_id, metadata, extensions, .. } = message;
        let is_users = message.role == 1 || message.role == "user" || message.role == "ROLE_USER";
        let role = if is_users { Role::User } else { Role::Agent };
        let (parts, reference_task_ids) = (convert(message.parts), message.reference_task_ids);
        Self {
            message_id,
            context_id,
            task_id,
            role,
            parts,
            metadata,
            extensions,
            reference_task_ids,
        }
    }
}

impl From<a2a::Message> for Message {
    fn from(message: a2a::Message) -> Self {
        let a2a::Message { message_id, context_id, task_id, metadata, extensions, .. } = message;
        let (role, parts) = ((message.role as u8).into(), convert(message.parts));
        let reference_task_ids = message.reference_task_ids;
        Self {
            message_id,
            context_id,
            task_id,
            role,
            parts,
            metadata,
            extensions,
            reference_task_ids,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_written_is_the_sdks_encoding_and_reads_back() {
        let parts = json!([{"text": "Hi"}, {"raw": "aGk=", "filename": "a"}]);
        let message = json!({"messageId": "m", "role": "ROLE_AGENT", "parts": parts});
        let time = "2026-01-02T03:04:05.678Z";
        let status = json!({"state": 6, "timestamp": time, "message": message});
        let task = serde_json::from_value(json!({"id": "t", "contextId": "c", "status": status}));
        let mark = Mark { writer: "w".into(), revision: 3, unfinished: true };
        let remote = RemoteTask { task: task.unwrap(), mark: Some(mark) };

        let text = remote.encode_with_header();
        let (header, _) = text.split_once(",\n\"id\":\"t\"").unwrap();
        assert!(
            header.starts_with(r#"{"_dshTaskList":{"id":"t","contextId":"c","status":{"state":6,"#)
        );
        let json: Value = serde_json::from_str(&text).unwrap();
        let raw = json!({"$case": "raw", "value": {"type": "Buffer", "data": [104, 105]}});
        let expected = json!({
            "messageId": "m", "contextId": "", "taskId": "", "role": 2, "extensions": [], "referenceTaskIds": [],
            "parts": [
                {"content": {"$case": "text", "value": "Hi"}, "filename": "", "mediaType": ""},
                {"content": raw, "filename": "a", "mediaType": ""},
            ],
        });
        assert_eq!(json["status"], json!({"state": 6, "timestamp": time, "message": expected}));
        assert_eq!((&json["history"], json.get("metadata")), (&json!([]), None));
        assert_eq!(RemoteTask::decode(text.as_bytes()).unwrap(), remote);
    }

    #[test]
    fn bytes_by_index_are_in_the_order_of_their_numbers() {
        let members: Metadata = (0..12u8).map(|n| (n.to_string(), n.into())).collect();
        let bytes: JsBytes = serde_json::from_value(members.into()).unwrap();
        assert_eq!(Base64::from(bytes).0, (0..12).collect::<Vec<u8>>());
    }
}
