//! The messages in events. Blocks, sources and usage stay JSON values, because the sinks pass them on whole.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::ids::SessionId;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a message object")]
pub struct Message {
    pub id: Option<String>,
    #[serde(default)]
    pub role: String,
    pub content: Vec<Value>,
    #[serde(default)]
    pub source: Value,
    tool_call_id: Option<String>,
    is_error: Option<bool>,
}

impl Message {
    pub fn blocks<'a>(&'a self, block_type: &'a str) -> impl Iterator<Item = &'a Value> {
        self.content.iter().filter(move |block| block["type"] == block_type)
    }

    pub fn texts(&self) -> Vec<&str> {
        self.blocks("text").filter_map(|block| block["text"].as_str()).collect()
    }

    /// The text of the blocks of one type, with nothing between them.
    pub fn joined(&self, block_type: &str) -> String {
        self.blocks(block_type).filter_map(|block| block["text"].as_str()).collect()
    }

    pub fn sender(&self) -> Source {
        let text = |key: &str| self.source[key].as_str().unwrap_or_default();
        Source {
            kind: text("kind").to_owned(),
            rpc_id: text("rpcId").to_owned(),
            sender_session_id: text("senderSessionId").into(),
        }
    }

    /// The signature of the reasoning block at `index`, with which a model can resume from it.
    pub fn signature(&self, index: usize) -> Option<&str> {
        let replay = &self.source["replayState"]["blocks"][index];
        replay["signature"].as_str().or(replay["thoughtSignature"].as_str())
    }
}

/// Where a message came from. Its JSON is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Source {
    pub kind: String,
    /// The `requestId` of the prompt.
    pub rpc_id: String,
    pub sender_session_id: SessionId,
}

#[derive(Clone, Debug)]
pub struct UserMessage {
    pub message: Message,
    /// The same as dsh wrote it.
    pub json: Value,
}

#[derive(Clone, Debug, Deserialize)]
pub struct AssistantMessage {
    pub message: Message,
    pub usage: Option<Value>,
    pub interrupted: Option<bool>,
    /// Kept as text: it has every delta, and only traces read it.
    stream: Option<Box<RawValue>>,
}

impl AssistantMessage {
    pub fn token_usage(&self) -> Option<Usage> {
        self.usage.as_ref().map(Usage::read)
    }

    /// The records of the model call's stream.
    pub fn stream(&self) -> Vec<Value> {
        self.stream
            .as_ref()
            .and_then(|json| serde_json::from_str(json.get()).ok())
            .unwrap_or_default()
    }
}

/// A model call that failed.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Attempt {
    #[serde(default)]
    pub stream: Vec<Value>,
}

impl Attempt {
    pub fn token_usage(&self) -> Option<Usage> {
        self.stream.iter().rev().find_map(|record| record["chunk"].get("usage")).map(Usage::read)
    }
}

/// Input excludes both cache counts; output includes reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_read_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_write_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<u64>,
}

impl Usage {
    /// Anything of another shape counts as nothing.
    pub fn read(usage: &Value) -> Self {
        Self::deserialize(usage).unwrap_or_default()
    }

    /// With both cache counts.
    pub fn all_input(self) -> u64 {
        let cached = self.cache_read_tokens.into_iter().chain(self.cache_write_tokens);
        cached.fold(self.input_tokens, u64::saturating_add)
    }

    pub fn total(self) -> u64 {
        self.all_input().saturating_add(self.output_tokens)
    }

    /// A count that neither side reported stays absent.
    pub fn plus(self, other: Self) -> Self {
        let sum =
            |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).reduce(u64::saturating_add);
        Self {
            input_tokens: self.input_tokens.saturating_add(other.input_tokens),
            output_tokens: self.output_tokens.saturating_add(other.output_tokens),
            cache_read_tokens: sum(self.cache_read_tokens, other.cache_read_tokens),
            cache_write_tokens: sum(self.cache_write_tokens, other.cache_write_tokens),
            reasoning_tokens: sum(self.reasoning_tokens, other.reasoning_tokens),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolCall {
    pub call_id: String,
    pub name: String,
    /// JSON text as the model wrote it, so possibly malformed.
    pub arguments: String,
}

impl ToolCall {
    /// The log does not say which of several open calls made a child. The least of these is the best
    /// guess, given the child's label and whether the call has a child already.
    pub fn delegation_rank(&self, label: &str, has_child: bool) -> impl Ord + use<> {
        let describes = serde_json::from_str(&self.arguments)
            .is_ok_and(|arguments: Value| arguments["description"] == label);
        (!describes, has_child, !self.name.starts_with("subagent"))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "LoggedResult")]
pub struct ToolResult {
    pub call_id: String,
    pub content: Vec<Value>,
    pub is_error: Option<bool>,
    pub error: Option<Value>,
    /// Kept as text: a tool may put anything here, at any depth.
    pub meta: Option<Box<RawValue>>,
}

impl ToolResult {
    pub fn has_failed(&self) -> bool {
        self.is_error == Some(true) || self.error.is_some()
    }

    /// As the block of dsh 0.1, which is the form that the mirror keeps.
    pub fn to_block(&self) -> Value {
        let mut block =
            json!({ "type": "tool-result", "toolCallId": self.call_id, "content": self.content });
        if let Some(is_error) = self.is_error {
            block["isError"] = is_error.into();
        }
        block
    }
}

#[derive(Deserialize)]
struct LoggedResult {
    message: Message,
    error: Option<Value>,
    meta: Option<Box<RawValue>>,
}

impl From<LoggedResult> for ToolResult {
    fn from(LoggedResult { message, error, meta }: LoggedResult) -> Self {
        // dsh 0.1 wraps the result in one block.
        let wrapped = message.blocks("tool-result").next().cloned().unwrap_or_default();
        let elsewhere = message.source["callId"].as_str().or(wrapped["toolCallId"].as_str());
        Self {
            call_id: message.tool_call_id.or(elsewhere.map(str::to_owned)).unwrap_or_default(),
            content: wrapped["content"].as_array().cloned().unwrap_or(message.content),
            is_error: message.is_error.or(wrapped["isError"].as_bool()),
            error,
            meta,
        }
    }
}
