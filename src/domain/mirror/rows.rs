//! The rows of `ai_messages` and `ai_chat_histories`.

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::a2a::Metadata;
use crate::dsh::event::ToolResult;
use crate::ids::SessionId;
use crate::time::Timestamp;

/// Keys of a rollup's metadata, as dsh-storage named them.
pub const LAST_USAGE: &str = "dsh-storage:lastUsage";
pub const PARENT: &str = "dsh-storage:parentSessionId";
pub const BASELINE: &str = "dsh-storage:token-baseline";
pub const ARCHIVING: &str = "dsh-storage:archive-in-progress";
/// In the metadata of the rollup of a caller's session, and of the rollups and rows of one of `[[agents]]`.
pub const AGENT: &str = "dsh-relay:agent";
/// In the metadata of the rollup of a caller's session.
pub const CALLER: &str = "dsh-relay:caller";
/// In the metadata of a compaction's row that may lack part of the conversation.
pub const INCOMPLETE: &str = "incomplete";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MessageRow {
    pub id: String,
    pub kind: String,
    pub content: String,
    pub thoughts: Option<Value>,
    pub model: Option<String>,
    pub tokens: Option<Value>,
    pub tool_calls: Option<Value>,
    pub agent_id: Option<String>,
    pub metadata: Metadata,
    pub created_at: Timestamp,
    /// Another program has set `deleted_at`.
    pub deleted: bool,
}

impl MessageRow {
    /// dsh's id for the message. The first rows ever written have a key that is not made from it.
    pub fn logical_id(&self) -> &str {
        self.metadata.get("id").and_then(Value::as_str).unwrap_or(&self.id)
    }

    /// Orders rows whose times the database has rounded to the same second.
    pub fn recency(&self) -> (i64, Option<i64>, Option<i64>) {
        let number = |key| self.metadata.get(key).and_then(Value::as_i64);
        (self.created_at.0.div_euclid(1000), number("sessionCreatedAt"), number("seq"))
    }

    /// 0 for a row that the plugin wrote without one.
    pub fn seq(&self) -> u64 {
        self.metadata.get("seq").and_then(Value::as_u64).unwrap_or(0)
    }

    pub fn calls(&self) -> &[Value] {
        self.tool_calls.as_ref().and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn holds_call(&self, call_id: &str) -> bool {
        self.kind == "model"
            && !self.deleted
            && self.calls().iter().any(|call| call["id"] == call_id)
    }

    /// Puts a result into its call, if this row has that.
    pub fn merge(&mut self, result: &ToolResult) {
        if let Some(call) = self.call_mut(&result.call_id.as_str().into()) {
            call.insert("result".into(), result.to_block());
            call.extend(result.error.clone().map(|error| ("error".to_owned(), error)));
        }
    }

    pub fn call_mut(&mut self, call_id: &Value) -> Option<&mut Metadata> {
        let calls = self.tool_calls.as_mut()?.as_array_mut()?;
        calls.iter_mut().find(|call| call["id"] == *call_id)?.as_object_mut()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rollup {
    pub id: String,
    pub title: Option<String>,
    pub message_count: i64,
    pub total_tokens: i64,
    pub first_message_at: Option<Timestamp>,
    pub last_message_at: Option<Timestamp>,
    pub metadata: Metadata,
}

impl Rollup {
    /// The seq of the last event whose spending it counts.
    pub fn mark(&self) -> Option<u64> {
        self.metadata.get(LAST_USAGE)?["key"].as_str()?.parse().ok()
    }

    /// Ids are opaque. These have the length and the first letter of the plugin's.
    pub fn new_id() -> String {
        format!("c{}", &uuid::Uuid::new_v4().simple().to_string()[..24])
    }
}

pub fn message_key(session_id: &SessionId, message_id: &str) -> String {
    hex::encode(&Sha256::digest(format!("message {session_id}\0{message_id}"))[..18])
}
