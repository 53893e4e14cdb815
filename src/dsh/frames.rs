//! What travels on the multiplexed WebSocket, and the items of `session/follow`.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::event::{Event, Message};
use super::{Address, DshError, Refusal};
use crate::ids::{AgentId, SessionId};

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub enum ClientFrame<'a, Args> {
    Open { stream_id: &'a str, endpoint: &'a str, payload: Payload<Args> },
    Cancel { stream_id: &'a str },
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(expecting = "an object with args")]
pub struct Payload<Args> {
    pub args: Args,
}

/// A frame with its item left unparsed, since the link only routes it.
#[derive(Debug)]
pub struct ServerFrame<'a> {
    pub stream_id: &'a str,
    /// JSON that has not been checked. Absent when the stream ends.
    pub value: Option<&'a str>,
    pub error: Option<Refusal>,
}

impl<'a> ServerFrame<'a> {
    /// Reads the whole frame, whatever its form.
    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Frame<'a> {
            stream_id: &'a str,
            #[serde(borrow)]
            value: Option<&'a RawValue>,
            error: Option<Refusal>,
        }
        let Frame { stream_id, value, error } = serde_json::from_str(text)?;
        Ok(Self { stream_id, value: value.map(RawValue::get), error })
    }

    /// Splits an item in the exact form that dsh writes, without reading its value. `None` for any
    /// other frame, which needs [`Self::parse`].
    pub fn parse_item(text: &'a str) -> Option<Self> {
        let (stream_id, rest) =
            text.strip_prefix(r#"{"type":"item","streamId":""#)?.split_once('"')?;
        let value = rest.strip_prefix(r#","value":"#)?.strip_suffix('}')?;
        Some(Self { stream_id, value: Some(value), error: None })
    }
}

#[derive(Clone, Debug)]
pub enum FollowItem {
    Snapshot(Box<Snapshot>),
    Event(Box<Event>),
    Live(LiveFrame),
    Other,
}

impl FollowItem {
    pub fn as_event(&self) -> Option<&Event> {
        if let Self::Event(event) = self { Some(event) } else { None }
    }

    pub fn parse(text: &str) -> Result<Self, DshError> {
        // Not a tagged enum: serde would buffer each item, and events keep raw JSON.
        #[derive(Deserialize)]
        struct Item<'a> {
            #[serde(rename = "type")]
            kind: &'a str,
            event: Option<Box<Event>>,
            frame: Option<LiveFrame>,
        }
        let parse = || {
            Ok(match serde_json::from_str(text)? {
                Item { kind: "snapshot", .. } => Self::Snapshot(serde_json::from_str(text)?),
                Item { event: Some(event), .. } => Self::Event(event),
                Item { frame: Some(frame), .. } => Self::Live(frame),
                _ => Self::Other,
            })
        };
        parse().map_err(|error: serde_json::Error| DshError::Protocol(error.to_string()))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    pub header: Header,
    pub records: Vec<Record>,
    #[serde(default)]
    pub projections: Projections,
    #[serde(default)]
    pub assistant_stream: LiveState,
}

/// The journal stores this as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a session header")]
pub struct Header {
    pub id: SessionId,
    pub created_at: i64,
    #[serde(default)]
    pub cwd: Option<String>,
    pub parent_session: Option<SessionId>,
    pub origin: Option<String>,
    #[serde(default)]
    pub is_seeded: bool,
    pub delegation_depth: Option<u32>,
    /// Not dsh's: the relay notes here whose dsh it has read the session from.
    #[serde(rename = "relayAgent", default, skip_serializing_if = "AgentId::is_default")]
    pub agent: AgentId,
}

impl Header {
    /// A session that a person forked has a parent too, but is nobody's subagent.
    pub fn delegating_session(&self) -> Option<&SessionId> {
        let delegated =
            self.origin.as_deref() == Some("subagent") || self.delegation_depth > Some(0);
        self.parent_session.as_ref().filter(|_| delegated)
    }
}

/// A session in dsh's list.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    pub session_id: SessionId,
    pub updated_at: i64,
    pub running: bool,
    /// Its agent is loaded.
    pub agent_available: bool,
    pub parent_session_id: Option<SessionId>,
    pub origin: Option<String>,
    pub cwd: Option<String>,
    pub projections: LogEnd,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LogEnd {
    /// -1 for an empty log.
    pub as_of_seq: Option<i64>,
    pub values: Overview,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Overview {
    pub title: Option<String>,
    /// Counts that do not overlap.
    pub token_usage: Value,
}

impl Summary {
    pub fn is_subagent(&self) -> bool {
        self.origin.as_deref() == Some("subagent")
    }

    /// The parent of a subagent. That of a fork does not count.
    pub fn delegating_session(&self) -> Option<&SessionId> {
        self.parent_session_id.as_ref().filter(|_| self.is_subagent())
    }

    pub fn address(&self) -> Address {
        match self.delegating_session() {
            Some(parent) => Address::child(parent, &self.session_id),
            None => Address::session(&self.session_id),
        }
    }

    /// The number of events, if dsh has it at hand.
    pub fn length(&self) -> Option<u64> {
        self.projections.as_of_seq?.saturating_add(1).try_into().ok()
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Record {
    pub event: Event,
}

#[derive(Debug, Deserialize)]
pub struct Page {
    pub records: Vec<Record>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Projections {
    pub values: ProjectedValues,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ProjectedValues {
    pub inbox: ProjectedInbox,
    pub title: Option<String>,
    pub todos: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct ProjectedInbox {
    pub next_turn: Vec<Message>,
    pub next_step: Vec<Message>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LiveState {
    pub active_attempt: Option<ActiveAttempt>,
}

/// The part of a model call that was streamed before a snapshot.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ActiveAttempt {
    pub next_index: u64,
    pub stream: Vec<StreamRecord>,
}

impl ActiveAttempt {
    /// The deltas of one type of record, joined.
    pub fn joined(&self, record_type: &str) -> String {
        let records = self.stream.iter().filter(|record| record.kind == record_type);
        records.flat_map(|record| &record.texts).map(String::as_str).collect()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct StreamRecord {
    #[serde(rename = "type")]
    pub kind: String,
    pub texts: Vec<String>,
}

/// A model call as it happens. None of this is durable.
#[derive(Clone, Debug, Deserialize)]
pub struct LiveFrame {
    #[serde(rename = "type")]
    pub kind: LiveKind,
    #[serde(default)]
    pub index: u64,
    pub chunk: Option<Chunk>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LiveKind {
    Start,
    Chunk,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Chunk {
    #[serde(rename = "type")]
    pub kind: ChunkKind,
    #[serde(default)]
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChunkKind {
    TextDelta,
    ReasoningDelta,
    #[serde(other)]
    Other,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_reads_the_same_in_any_order_of_its_members() {
        let value = r#"{"text":"a \",\"value\":}"}"#;
        for text in [
            format!(r#"{{"type":"item","streamId":"7","value":{value}}}"#),
            format!(r#"{{"value":{value}, "streamId":"7", "type":"item"}}"#),
        ] {
            let frame = ServerFrame::parse(&text).unwrap();
            let fast = ServerFrame::parse_item(&text);
            assert!(fast.is_none_or(|fast| (fast.stream_id, fast.value) == ("7", Some(value))));
            assert_eq!((frame.stream_id, frame.value), ("7", Some(value)));
        }
        assert!(ServerFrame::parse(r#"{"type":"end","streamId":"7"}"#).unwrap().value.is_none());
    }
}
