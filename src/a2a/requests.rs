//! The parameters and results of the operations, with the checks that need no stored state.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::protojson::{integer, or_default};
use super::push::PushConfig;
use super::{A2aError, Message, Role, Task, TaskState};
use crate::ids::{ContextId, TaskId};
use crate::time::Timestamp;

const MAX_ID_BYTES: usize = 1024;
const MAX_PARTS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(expecting = "an object with a message")]
pub struct SendRequest {
    pub message: Message,
    #[serde(default, deserialize_with = "or_default")]
    pub configuration: SendConfiguration,
    #[serde(default, deserialize_with = "or_default")]
    pub tenant: String,
    #[serde(default)]
    pub metadata: Value,
    /// Of the message as it came, set before its files are stored.
    #[serde(skip)]
    pub digest: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object")]
pub struct SendConfiguration {
    #[serde(alias = "history_length", deserialize_with = "history_length")]
    pub history_length: Option<usize>,
    #[serde(alias = "return_immediately", deserialize_with = "or_default")]
    pub return_immediately: bool,
    /// What 0.3 has in the place of `returnImmediately`.
    pub blocking: Option<bool>,
    #[serde(alias = "task_push_notification_config")]
    pub task_push_notification_config: Option<PushConfig>,
}

impl SendConfiguration {
    pub fn is_blocking(&self) -> bool {
        !self.return_immediately && self.blocking != Some(false)
    }
}

impl SendRequest {
    pub fn check(&self) -> Result<(), A2aError> {
        let message = &self.message;
        if message.message_id.is_empty() {
            return Err(A2aError::params("message.messageId", "must not be empty"));
        }
        for (field, id) in [
            ("message.messageId", message.message_id.as_str()),
            ("message.contextId", &message.context_id),
            ("message.taskId", &message.task_id),
            ("tenant", &self.tenant),
        ] {
            if id.len() > MAX_ID_BYTES || id.contains(char::is_control) {
                let rule =
                    format!("must be at most {MAX_ID_BYTES} bytes, without control characters");
                return Err(A2aError::params(field, rule));
            }
        }
        if message.role == Role::Agent {
            return Err(A2aError::params(
                "message.role",
                "must be ROLE_USER (\"user\" in A2A 0.3)",
            ));
        }
        if !(1..=MAX_PARTS).contains(&message.parts.len()) {
            return Err(A2aError::params("message.parts", format!("needs 1 to {MAX_PARTS} parts")));
        }
        Ok(())
    }
}

/// The parameters of get, cancel and subscribe.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object with the task's id")]
pub struct TaskRequest {
    #[serde(deserialize_with = "or_default")]
    pub id: TaskId,
    /// Stands in for a missing `id`.
    #[serde(alias = "task_id", deserialize_with = "or_default", skip_serializing)]
    pub task_id: TaskId,
    #[serde(alias = "history_length", deserialize_with = "history_length")]
    pub history_length: Option<usize>,
    #[serde(deserialize_with = "or_default")]
    pub tenant: String,
    /// Clients of dsh-a2a may name a context instead of a task.
    #[serde(deserialize_with = "or_default")]
    pub context_id: ContextId,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object")]
pub struct ListRequest {
    #[serde(alias = "context_id", deserialize_with = "or_default")]
    pub context_id: ContextId,
    pub status: TaskState,
    #[serde(deserialize_with = "or_default")]
    pub tenant: String,
    #[serde(alias = "status_timestamp_after")]
    pub status_timestamp_after: Option<Timestamp>,
    #[serde(alias = "page_size", deserialize_with = "integer")]
    pub page_size: Option<i64>,
    #[serde(alias = "page_token", deserialize_with = "or_default")]
    pub page_token: String,
    #[serde(alias = "history_length", deserialize_with = "history_length")]
    pub history_length: Option<usize>,
    #[serde(alias = "include_artifacts", deserialize_with = "or_default")]
    pub include_artifacts: bool,
}

impl ListRequest {
    /// A2A's limit.
    pub const MAX_PAGE_SIZE: i64 = 100;

    pub fn page_size(&self) -> Result<usize, A2aError> {
        match self.page_size.unwrap_or(50) {
            size @ 1..=Self::MAX_PAGE_SIZE => Ok(size as usize),
            _ => Err(A2aError::params("pageSize", format!("must be 1 to {}", Self::MAX_PAGE_SIZE))),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskList {
    pub tasks: Vec<Task>,
    pub next_page_token: String,
    pub page_size: usize,
    pub total_size: u64,
}

/// A place in the listing order. A page resumes strictly after it, so ties lose nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    pub timestamp: Timestamp,
    pub task_id: TaskId,
}

impl Cursor {
    pub fn at(task: &Task) -> Self {
        Self { timestamp: task.status.timestamp, task_id: task.id.clone() }
    }

    pub fn token(&self) -> String {
        URL_SAFE_NO_PAD.encode(format!("{}|{}", self.timestamp.0, self.task_id))
    }

    pub fn from_token(token: &str) -> Result<Option<Self>, A2aError> {
        if token.is_empty() {
            return Ok(None);
        }
        let parse = || {
            let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
            let (millis, task_id) = text.split_once('|')?;
            Some(Self { timestamp: Timestamp(millis.parse().ok()?), task_id: task_id.into() })
        };
        parse().map(Some).ok_or_else(|| A2aError::params("pageToken", "is not a nextPageToken"))
    }
}

pub(super) fn history_length<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<usize>, D::Error> {
    let length = integer(deserializer)?.map(usize::try_from).transpose();
    length.map_err(|_| serde::de::Error::custom("must not be negative"))
}
