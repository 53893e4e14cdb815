//! The durable events of a session's log.

use std::ops::{Deref, Range};
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::Refusal;
use crate::ids::SessionId;

/// An event's identity and its whole JSON, which is what the journal keeps.
#[derive(Clone, Debug)]
pub struct RawEvent {
    pub seq: u64,
    pub time: i64,
    pub kind: String,
    pub json: Arc<str>,
}

impl RawEvent {
    /// `None` if the event's `data` is not of that shape.
    pub fn data<T: DeserializeOwned>(&self) -> Option<T> {
        #[derive(Deserialize)]
        struct Holder<T> {
            data: T,
        }
        serde_json::from_str(&self.json).ok().map(|holder: Holder<T>| holder.data)
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub raw: RawEvent,
    pub body: Body,
}

impl Deref for Event {
    type Target = RawEvent;

    fn deref(&self) -> &RawEvent {
        &self.raw
    }
}

/// The events that the relay acts on. dsh adds types with each release.
#[derive(Clone, Debug)]
pub enum Body {
    TurnStart,
    TurnEnd(TurnEnd),
    StepStart,
    StepEnd,
    InboxSpliced(Splice),
    AssistantMessage(AssistantMessage),
    /// A model call that failed. What it streamed is withdrawn.
    AssistantAttempt,
    ToolCall(ToolCall),
    ToolResult(ToolResult),
    /// A tool that a program of the `ptc` preset has called, with its result.
    ProgramCall(ProgramCall),
    ApprovalAsked(ApprovalAsked),
    ApprovalDecided(ApprovalDecided),
    SubagentCatalog(SubagentCatalog),
    Presented(Presented),
    JobRegistered(Job),
    JobSettled(Job),
    GoalChange(GoalChange),
    /// dsh loaded the session from disk, so whatever was running in it is gone.
    Resumed,
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a> {
    #[serde(rename = "type")]
    kind: String,
    seq: u64,
    time: i64,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    #[serde(default)]
    surface_op: Value,
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let envelope: Envelope = serde_json::from_str(json).map_err(Error::custom)?;
        let body = envelope.body().map_err(|error| {
            Error::custom(format!("event {} ({}): {error}", envelope.seq, envelope.kind))
        })?;
        let Envelope { seq, time, kind, .. } = envelope;
        Ok(Self { raw: RawEvent { seq, time, kind, json: json.into() }, body })
    }
}

impl Envelope<'_> {
    fn body(&self) -> serde_json::Result<Body> {
        use serde_json::from_str;
        let data = self.data.map_or("{}", RawValue::get);
        // Pruning and compaction send old messages again, as replacements. Nothing new happened.
        if self.surface_op.is_object() {
            return Ok(Body::Other);
        }
        Ok(match self.kind.as_str() {
            "turn/start" => Body::TurnStart,
            "turn/end" => Body::TurnEnd(from_str(data)?),
            "step/start" => Body::StepStart,
            "step/end" => Body::StepEnd,
            "agent/inbox/spliced" => Body::InboxSpliced(from_str(data)?),
            "assistant/message" => Body::AssistantMessage(from_str(data)?),
            "assistant/attempt" => Body::AssistantAttempt,
            "tool/call" => Body::ToolCall(from_str(data)?),
            "tool/result" => Body::ToolResult(from_str(data)?),
            "tool/ptc-dispatch" => from_str(data).map_or(Body::Other, Body::ProgramCall),
            "approval/asked" => Body::ApprovalAsked(from_str(data)?),
            "approval/decided" => Body::ApprovalDecided(from_str(data)?),
            "subagent/catalog" => Body::SubagentCatalog(from_str(data)?),
            "deliverables/presented" => Body::Presented(from_str(data)?),
            "job/registered" => Body::JobRegistered(from_str(data)?),
            "job/settled" => Body::JobSettled(from_str(data)?),
            "goal/change" => Body::GoalChange(from_str(data)?),
            "session/end-seed" => Body::Resumed,
            _ => Body::Other,
        })
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct TurnEnd {
    pub reason: Option<EndReason>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct EndReason {
    pub kind: String,
    pub error: Option<Refusal>,
    /// Who aborted the turn.
    pub reason: Option<Source>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum InboxTarget {
    NextTurn,
    NextStep,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Splice {
    pub target: InboxTarget,
    pub start: usize,
    #[serde(default)]
    pub removed_count: usize,
    #[serde(default)]
    pub inserted: Vec<Message>,
    /// Present when the removed messages were discarded, not taken by a turn.
    pub outcome: Option<String>,
}

impl Splice {
    /// What it removes from a queue of that length.
    pub fn range_in(&self, length: usize) -> Range<usize> {
        self.start.min(length)..self.start.saturating_add(self.removed_count).min(length)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Message {
    pub id: String,
    pub content: Vec<Block>,
    pub source: Source,
    pub tool_call_id: String,
    pub is_error: bool,
}

impl Message {
    /// The blocks of one type, joined with nothing between them.
    pub fn joined(&self, block_type: &str) -> String {
        let blocks = self.content.iter().filter(|block| block.kind == block_type);
        blocks.map(|block| block.text.as_str()).collect()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Block {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attachment: Option<Value>,
}

/// Where a message came from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Source {
    pub kind: String,
    /// The `requestId` of the prompt.
    pub rpc_id: String,
    pub sender_session_id: SessionId,
}

#[derive(Clone, Debug, Deserialize)]
pub struct AssistantMessage {
    pub message: Message,
    pub usage: Option<Usage>,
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

#[derive(Clone, Debug, Deserialize)]
pub struct ToolResult {
    pub message: Message,
    pub error: Option<ToolError>,
    /// Kept as text: a tool may put anything here, at any depth.
    pub meta: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProgramCall {
    /// The call that runs the program.
    pub root_call_id: String,
    pub name: String,
    pub arguments: Value,
    pub content: Vec<Block>,
    pub is_error: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ToolError {
    pub name: String,
    pub code: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApprovalAsked {
    pub id: String,
    pub tool_name: String,
    pub call_id: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ApprovalDecided {
    pub id: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SubagentCatalog {
    pub child_id: SessionId,
    /// The `description` that the delegating call gave.
    #[serde(default)]
    pub label: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Presented {
    pub files: Vec<PresentedFile>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct PresentedFile {
    pub path: String,
    #[serde(default)]
    pub description: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub job_id: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct GoalChange {
    pub goal: Option<Goal>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Goal {
    pub id: String,
    pub revision: u64,
    pub phase: String,
    /// Only `goals/get` reports this; the log does not.
    pub activation: String,
}
