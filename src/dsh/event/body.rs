//! What each type of event says.

use std::ops::Range;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::message::{
    AssistantMessage, Attempt, Message, Source, ToolCall, ToolResult, UserMessage,
};
use super::{EventType, Unreadable, lenient, typed};
use crate::dsh::Refusal;
use crate::ids::SessionId;

/// An event's meaning. Data that only traces show stays a JSON value.
#[derive(Clone, Debug)]
pub enum Body {
    TurnStart(Value),
    TurnEnd(TurnEnd),
    StepStart,
    StepEnd,
    InboxSpliced(Splice),
    UserMessage(UserMessage),
    /// From the system or a developer.
    Instruction(Message),
    AssistantMessage(AssistantMessage),
    /// A model call that failed. What it streamed is withdrawn.
    AssistantAttempt(Attempt),
    RequestHeader(RequestHeader),
    RetryScheduled,
    RetryStarted,
    ToolCall(ToolCall),
    ToolResult(ToolResult),
    /// A tool that a program of the `ptc` preset has called, with its result.
    ProgramCall(ProgramCall),
    ApprovalAsked(ApprovalAsked),
    ApprovalDecided(ApprovalDecided),
    HookInvoked(Value),
    HookResult(Value),
    SubagentCatalog(SubagentCatalog),
    SubagentDescriptor(Value),
    Presented(Presented),
    JobRegistered(Job),
    JobSettled(Job),
    GoalChange(GoalChange),
    Todos(Value),
    Title(String),
    /// A compaction has succeeded.
    Compacted {
        id: Option<String>,
    },
    /// dsh loaded the session from disk, so whatever was running in it is gone. With `is_fork`, the
    /// events before this one are a copy of the parent's.
    Resumed {
        is_fork: bool,
    },
    /// A message that pruning or compaction puts in the place of earlier ones. Nothing new has happened.
    Replacement(Option<SeqRange>, Box<Body>),
    Other,
}

impl Body {
    pub(super) fn decode(event_type: EventType, data: &str) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Instruction {
            message: Message,
        }
        #[derive(Deserialize)]
        struct Title {
            title: String,
        }
        #[derive(Deserialize)]
        struct Header {
            header: RequestHeader,
        }
        let member = |key: &str| typed::<Value>(data).map(|data| data[key].clone());
        Ok(match event_type {
            EventType::TurnStart => Self::TurnStart(typed(data)?),
            EventType::TurnEnd => Self::TurnEnd(typed(data)?),
            EventType::StepStart => Self::StepStart,
            EventType::StepEnd => Self::StepEnd,
            EventType::InboxSpliced => Self::InboxSpliced(typed(data)?),
            EventType::UserMessage => {
                Self::UserMessage(UserMessage { message: typed(data)?, json: typed(data)? })
            }
            EventType::SystemMessage | EventType::DeveloperMessage => {
                Self::Instruction(typed::<Instruction>(data)?.message)
            }
            EventType::AssistantMessage => Self::AssistantMessage(typed(data)?),
            EventType::AssistantAttempt => Self::AssistantAttempt(typed(data)?),
            EventType::AssistantChunk => Self::Other,
            EventType::RequestHeader => Self::RequestHeader(typed::<Header>(data)?.header),
            EventType::RetryScheduled => Self::RetryScheduled,
            EventType::RetryStarted => Self::RetryStarted,
            EventType::ToolCall => Self::ToolCall(typed(data)?),
            EventType::ToolResult => Self::ToolResult(typed(data)?),
            EventType::ProgramCall => Self::ProgramCall(typed(data)?),
            EventType::ApprovalAsked => Self::ApprovalAsked(typed(data)?),
            EventType::ApprovalDecided => Self::ApprovalDecided(typed(data)?),
            EventType::HookInvoked => Self::HookInvoked(typed(data)?),
            EventType::HookResult => Self::HookResult(typed(data)?),
            EventType::SubagentCatalog => Self::SubagentCatalog(typed(data)?),
            EventType::SubagentDescriptor => Self::SubagentDescriptor(typed(data)?),
            EventType::Presented => Self::Presented(typed(data)?),
            EventType::JobRegistered => Self::JobRegistered(typed(data)?),
            EventType::JobSettled => Self::JobSettled(typed(data)?),
            EventType::GoalChange => Self::GoalChange(typed(data)?),
            EventType::TodoWrite => Self::Todos(member("todos")?),
            EventType::Title => Self::Title(typed::<Title>(data)?.title),
            EventType::CompactionEnd if !member("error")?.is_null() => Self::Other,
            EventType::CompactionEnd => {
                Self::Compacted { id: member("compactionId")?.as_str().map(str::to_owned) }
            }
            EventType::SeedEnd => Self::Resumed { is_fork: member("inherited")? == true },
        })
    }

    /// What an event says by its type alone. A turn whose end cannot be read has ended all the same.
    pub(super) fn without_data(event_type: EventType, why: &Unreadable) -> Self {
        match event_type {
            EventType::TurnStart => Self::TurnStart(Value::Null),
            EventType::TurnEnd => {
                let message =
                    format!("dsh ended the turn in a form that the relay cannot read ({why})");
                let error = Some(Refusal { code: "relay/unreadable-event".to_owned(), message });
                let reason = EndReason { kind: "error".to_owned(), error, reason: None };
                Self::TurnEnd(TurnEnd { reason: Some(reason) })
            }
            EventType::AssistantAttempt => Self::AssistantAttempt(Attempt::default()),
            EventType::SeedEnd => Self::Resumed { is_fork: false },
            _ => Self::Other,
        }
    }

    /// The message of a replacement, or else the body itself.
    pub fn content(&self) -> &Self {
        if let Self::Replacement(_, message) = self { message } else { self }
    }
}

/// An inclusive range of earlier events.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SeqRange {
    #[serde(alias = "start")]
    pub start_seq: u64,
    #[serde(alias = "end")]
    pub end_seq: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct TurnEnd {
    pub reason: Option<EndReason>,
}

impl TurnEnd {
    pub fn has_failed(&self) -> bool {
        self.reason
            .as_ref()
            .is_some_and(|reason| matches!(&*reason.kind, "error" | "interrupted" | "blocked"))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, expecting = "an object with a kind")]
pub struct EndReason {
    pub kind: String,
    #[serde(deserialize_with = "lenient")]
    pub error: Option<Refusal>,
    /// Who aborted the turn.
    #[serde(deserialize_with = "lenient")]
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

/// The settings and the tools of the model calls that follow.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct RequestHeader {
    pub config: Value,
    tools: Option<Vec<IgnoredAny>>,
}

impl RequestHeader {
    pub fn tool_count(&self) -> usize {
        self.tools.as_ref().map_or(0, Vec::len)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProgramCall {
    /// The call that runs the program.
    pub root_call_id: String,
    pub name: String,
    pub arguments: Value,
    pub content: Vec<Value>,
    pub is_error: bool,
}

/// An open trace stores its JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApprovalAsked {
    pub id: String,
    pub tool_name: String,
    pub call_id: Option<String>,
    #[serde(default)]
    pub reason: Value,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ApprovalDecided {
    pub id: String,
    #[serde(default, deserialize_with = "lenient")]
    pub outcome: Option<String>,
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
