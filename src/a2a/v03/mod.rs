//! A2A 0.3, as its JSON-RPC binding writes it, converted to and from the 1.0 types. Messages and parts are
//! only written here, since those of 1.0 read both forms.

mod push;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::protojson::or_default;
use super::requests::history_length;
use super::{self as v1, Content, FileContent, Metadata};
use crate::ids::{ContextId, TaskId};
use crate::time::Timestamp;
use push::PushConfig;
pub use push::{PushRequest, TaskPushConfig};

#[derive(Deserialize)]
#[serde(expecting = "an object with a message")]
pub struct SendRequest {
    message: v1::Message,
    #[serde(default, deserialize_with = "or_default")]
    configuration: SendConfiguration,
    #[serde(default)]
    metadata: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object")]
struct SendConfiguration {
    #[serde(deserialize_with = "history_length")]
    history_length: Option<usize>,
    blocking: Option<bool>,
    #[serde(deserialize_with = "or_default")]
    return_immediately: bool,
    push_notification_config: Option<PushConfig>,
}

impl From<SendRequest> for v1::SendRequest {
    fn from(SendRequest { message, configuration, metadata }: SendRequest) -> Self {
        let configuration = v1::SendConfiguration {
            history_length: configuration.history_length,
            return_immediately: configuration.return_immediately,
            blocking: configuration.blocking,
            task_push_notification_config: configuration.push_notification_config.map(Into::into),
        };
        Self { message, configuration, tenant: String::new(), metadata, digest: String::new() }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    User,
    Agent,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename = "message", rename_all = "camelCase")]
struct Message {
    message_id: String,
    role: Role,
    parts: Vec<Part>,
    #[serde(skip_serializing_if = "ContextId::is_empty")]
    context_id: ContextId,
    #[serde(skip_serializing_if = "TaskId::is_empty")]
    task_id: TaskId,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    extensions: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reference_task_ids: Vec<String>,
}

impl From<v1::Message> for Message {
    fn from(message: v1::Message) -> Self {
        Self {
            role: if message.role == v1::Role::User { Role::User } else { Role::Agent },
            parts: convert(message.parts),
            message_id: message.message_id,
            task_id: message.task_id,
            context_id: message.context_id,
            reference_task_ids: message.reference_task_ids,
            extensions: message.extensions,
            metadata: message.metadata,
        }
    }
}

#[derive(Serialize)]
struct Part {
    #[serde(flatten)]
    body: PartBody,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum PartBody {
    Text { text: String },
    File { file: File },
    Data { data: Value },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct File {
    #[serde(flatten)]
    source: FileSource,
    #[serde(skip_serializing_if = "String::is_empty")]
    name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    mime_type: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum FileSource {
    Inline { bytes: FileContent },
    Linked { uri: String },
}

impl From<v1::Part> for Part {
    fn from(part: v1::Part) -> Self {
        let file = |source| PartBody::File {
            file: File { source, name: part.filename, mime_type: part.media_type },
        };
        let body = match part.content {
            Content::Text(text) => PartBody::Text { text },
            Content::Raw(bytes) => file(FileSource::Inline { bytes }),
            Content::Url(uri) => file(FileSource::Linked { uri }),
            Content::Data(data) if data.is_object() => PartBody::Data { data },
            // 0.3 has objects only.
            Content::Data(value) => PartBody::Data { data: serde_json::json!({ "value": value }) },
        };
        Self { body, metadata: part.metadata }
    }
}

#[derive(Serialize)]
struct Status {
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    timestamp: Timestamp,
}

impl From<v1::TaskStatus> for Status {
    fn from(v1::TaskStatus { state, message, timestamp }: v1::TaskStatus) -> Self {
        Self { state: state.label(), message: message.map(Into::into), timestamp }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Artifact {
    artifact_id: String,
    parts: Vec<Part>,
    #[serde(skip_serializing_if = "String::is_empty")]
    name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    description: String,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

impl From<v1::Artifact> for Artifact {
    fn from(
        v1::Artifact { artifact_id, name, description, parts, metadata }: v1::Artifact,
    ) -> Self {
        Self { artifact_id, parts: convert(parts), name, description, metadata }
    }
}

/// A task or a stream event, tagged with its `kind`.
#[derive(Serialize)]
pub struct Event(Tagged);

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case", rename_all_fields = "camelCase")]
enum Tagged {
    Task {
        id: TaskId,
        context_id: ContextId,
        status: Status,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        artifacts: Vec<Artifact>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        history: Vec<Message>,
        #[serde(skip_serializing_if = "Metadata::is_empty")]
        metadata: Metadata,
    },
    StatusUpdate {
        task_id: TaskId,
        context_id: ContextId,
        status: Status,
        r#final: bool,
        #[serde(skip_serializing_if = "Metadata::is_empty")]
        metadata: Metadata,
    },
    ArtifactUpdate {
        task_id: TaskId,
        context_id: ContextId,
        artifact: Artifact,
        append: bool,
        last_chunk: bool,
    },
}

impl Event {
    /// `ends_stream` becomes the `final` of a status update.
    pub fn new(event: v1::StreamEvent, ends_stream: bool) -> Self {
        Self(match event {
            v1::StreamEvent::Task(task) => Tagged::Task {
                id: task.id,
                context_id: task.context_id,
                status: task.status.into(),
                artifacts: convert(task.artifacts),
                history: task
                    .history
                    .into_iter()
                    .map(|it| Arc::unwrap_or_clone(it).into())
                    .collect(),
                metadata: task.metadata,
            },
            v1::StreamEvent::StatusUpdate(update) => Tagged::StatusUpdate {
                task_id: update.task_id,
                context_id: update.context_id,
                status: update.status.into(),
                r#final: ends_stream,
                metadata: update.metadata,
            },
            v1::StreamEvent::ArtifactUpdate(update) => Tagged::ArtifactUpdate {
                task_id: update.task_id,
                context_id: update.context_id,
                artifact: update.artifact.into(),
                append: update.append,
                last_chunk: update.last_chunk,
            },
        })
    }
}

pub fn convert<From, To: std::convert::From<From>>(items: Vec<From>) -> Vec<To> {
    items.into_iter().map(To::from).collect()
}
