//! What a journaled event says, in the shapes of dsh 0.1 and 0.2 alike.
//!
//! Blocks, sources and usage stay JSON values, because the sinks pass them on whole.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::dsh::event::{RawEvent, Usage};
use crate::json::parse_storable;

#[derive(Debug)]
pub enum Fact {
    /// The message, and the same as dsh wrote it.
    User(Message, Value),
    /// From the system or a developer.
    Instruction(Message),
    Assistant(Reply),
    /// A model call that failed.
    Attempt(Attempt),
    ToolResult(ToolResult),
    Title(String),
    TurnEnd,
    Compacted {
        id: Option<String>,
    },
    Other,
}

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
    pub fn blocks<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.content.iter().filter(move |block| block["type"] == kind)
    }

    pub fn texts(&self) -> Vec<&str> {
        self.blocks("text").filter_map(|block| block["text"].as_str()).collect()
    }

    /// The signature of the reasoning block at `index`, with which a model can resume from it.
    pub fn signature(&self, index: usize) -> Option<&str> {
        let replay = &self.source["replayState"]["blocks"][index];
        replay["signature"].as_str().or(replay["thoughtSignature"].as_str())
    }
}

#[derive(Debug, Deserialize)]
pub struct Reply {
    pub message: Message,
    pub usage: Option<Value>,
    pub interrupted: Option<bool>,
}

#[derive(Debug, Deserialize)]
pub struct Attempt {
    #[serde(default)]
    pub stream: Vec<Value>,
}

impl Attempt {
    pub fn usage(&self) -> Option<&Value> {
        self.stream.iter().rev().find_map(|record| record["chunk"].get("usage"))
    }
}

pub fn read_usage(usage: &Value) -> Usage {
    Usage::deserialize(usage).unwrap_or_default()
}

#[derive(Debug, Deserialize)]
#[serde(from = "LoggedResult")]
pub struct ToolResult {
    pub call_id: String,
    pub content: Vec<Value>,
    pub is_error: Option<bool>,
    pub error: Option<Value>,
}

impl ToolResult {
    pub fn has_failed(&self) -> bool {
        self.is_error == Some(true) || self.error.is_some()
    }
}

#[derive(Deserialize)]
struct LoggedResult {
    message: Message,
    error: Option<Value>,
}

impl From<LoggedResult> for ToolResult {
    fn from(LoggedResult { message, error }: LoggedResult) -> Self {
        // Old dsh wraps the result in one block.
        let wrapped = message.blocks("tool-result").next().cloned().unwrap_or_default();
        let elsewhere = message.source["callId"].as_str().or(wrapped["toolCallId"].as_str());
        Self {
            call_id: message.tool_call_id.or(elsewhere.map(str::to_owned)).unwrap_or_default(),
            content: wrapped["content"].as_array().cloned().unwrap_or(message.content),
            is_error: message.is_error.or(wrapped["isError"].as_bool()),
            error,
        }
    }
}

impl ToolResult {
    /// As the block of old dsh, which is the form that the mirror keeps.
    pub fn to_block(&self) -> Value {
        let mut block =
            json!({ "type": "tool-result", "toolCallId": self.call_id, "content": self.content });
        if let Some(is_error) = self.is_error {
            block["isError"] = is_error.into();
        }
        block
    }
}

/// The inclusive range of earlier events that a message takes the place of.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replacement {
    #[serde(alias = "start")]
    pub start_seq: u64,
    #[serde(alias = "end")]
    pub end_seq: u64,
}

#[derive(Debug)]
pub struct Reading {
    pub fact: Fact,
    pub replaces: Option<Replacement>,
}

#[derive(Debug, thiserror::Error)]
#[error("data{path}: {problem}")]
pub struct Unreadable {
    path: String,
    problem: String,
}

fn typed<T: DeserializeOwned>(data: &Value) -> Result<T, Unreadable> {
    serde_path_to_error::deserialize(data).map_err(|error| {
        let path = format!(".{}", error.path());
        Unreadable {
            path: path.trim_end_matches('.').to_owned(),
            problem: error.into_inner().to_string(),
        }
    })
}

/// Events of other types are not even parsed.
pub fn read(event: &RawEvent) -> Result<Reading, Unreadable> {
    #[derive(Deserialize)]
    struct Wrapped {
        message: Message,
    }
    #[derive(Deserialize)]
    struct Title {
        title: String,
    }
    let reader: fn(Value) -> Result<Fact, Unreadable> = match event.kind.as_str() {
        "user/message" => |data| Ok(Fact::User(typed(&data)?, data)),
        "system/message" | "developer/message" => {
            |data| Ok(Fact::Instruction(typed::<Wrapped>(&data)?.message))
        }
        "assistant/message" => |data| typed(&data).map(Fact::Assistant),
        "assistant/attempt" => |data| typed(&data).map(Fact::Attempt),
        "tool/result" => |data| typed(&data).map(Fact::ToolResult),
        "session/title" => |data| Ok(Fact::Title(typed::<Title>(&data)?.title)),
        "turn/end" => |_| Ok(Fact::TurnEnd),
        "compaction/end" => |data| {
            let id = data["compactionId"].as_str().map(str::to_owned);
            Ok(if data["error"].is_null() { Fact::Compacted { id } } else { Fact::Other })
        },
        _ => return Ok(Reading { fact: Fact::Other, replaces: None }),
    };
    let mut envelope = parse_storable(&event.json);
    let replaces = Replacement::deserialize(&envelope["surfaceOp"]).ok();
    let data = envelope.get_mut("data").map(Value::take).unwrap_or_default();
    Ok(Reading { fact: reader(data)?, replaces })
}
