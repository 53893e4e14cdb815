//! A finished span, before it is spelled for a destination.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::mask::Payload;
use crate::a2a::Metadata;
use crate::dsh::event::Usage;
use crate::ids::{AgentId, CallerId, SessionId, TaskId};
use crate::text::excerpt;

const EXCERPT_CHARS: usize = 80;

/// What every span of a trace carries. Ids are in hex.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Trace {
    pub id: String,
    /// Of the root session, also inside subagents.
    pub session_id: SessionId,
    pub agent: AgentId,
    pub task_id: Option<TaskId>,
    pub user: Option<CallerId>,
    /// The caller has this trace in Langfuse, with its own name, root, session and user.
    pub is_in_langfuse: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    #[default]
    Default,
    Warning,
    Error,
}

#[derive(Clone, Debug, Default)]
pub enum Kind {
    #[default]
    Plain,
    Root {
        provider: String,
    },
    Tool {
        name: String,
        call_id: String,
    },
    Generation(Box<Generation>),
}

#[derive(Clone, Debug, Default)]
pub struct Generation {
    pub provider: String,
    pub model: String,
    pub parameters: Metadata,
    pub usage: Option<Usage>,
    pub first_token: Option<i64>,
}

#[derive(Clone, Debug, Default)]
pub struct Span {
    pub trace: Trace,
    pub id: String,
    pub parent: Option<String>,
    pub name: String,
    pub kind: Kind,
    /// In epoch milliseconds.
    pub start: i64,
    pub end: i64,
    pub level: Level,
    pub status: Option<String>,
    pub input: Option<Payload>,
    pub output: Option<Payload>,
    pub metadata: Vec<(&'static str, Value)>,
}

impl Span {
    /// Null values are left out.
    pub fn note(&mut self, key: &'static str, value: impl Into<Value>) {
        self.metadata.extend(Some((key, value.into())).filter(|(_, value)| !value.is_null()));
    }
}

/// The same parts always give the same id.
pub fn derive_id(bytes: usize, parts: &impl Serialize) -> String {
    hex::encode(&Sha256::digest(serde_json::to_vec(parts).unwrap_or_default())[..bytes])
}

/// ` [the first line of text]`, or nothing when there is none.
pub fn bracketed(text: Option<&str>) -> String {
    let line = text.and_then(|text| text.lines().map(str::trim).find(|line| !line.is_empty()));
    line.map(|line| format!(" [{}]", excerpt(line, EXCERPT_CHARS))).unwrap_or_default()
}

/// The trace id and the span id of a valid W3C `traceparent`.
pub fn parse_traceparent(header: &str) -> Option<(&str, &str)> {
    let is_hex = |text: &str, digits| {
        text.len() == digits && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_id = |text: &str, digits| is_hex(text, digits) && text.bytes().any(|b| b != b'0');
    match header.split('-').collect::<Vec<_>>()[..] {
        ["00", trace, span, flags] if is_id(trace, 32) && is_id(span, 16) && is_hex(flags, 2) => {
            Some((trace, span))
        }
        _ => None,
    }
}

/// The W3C `baggage` with which Langfuse's SDKs say that they export a trace themselves.
pub fn langfuse_baggage(trace_id: &str) -> String {
    format!("langfuse_trace_id={trace_id}")
}

/// A `traceparent` alone does not show that, since load balancers add one to every request.
pub fn is_in_langfuse(traceparent: &str, baggage: &str) -> bool {
    let Some((trace_id, _)) = parse_traceparent(traceparent) else { return false };
    let mut members = baggage.split(',').filter_map(|member| member.split(';').next());
    members.any(|it| it.replace([' ', '\t'], "").eq_ignore_ascii_case(&langfuse_baggage(trace_id)))
}
