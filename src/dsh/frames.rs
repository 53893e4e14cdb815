//! What travels on the multiplexed WebSocket, and the items of `session/follow`.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::event::{Event, Message};
use super::{DshError, Refusal};

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub enum ClientFrame<'a, Args> {
    Open { stream_id: &'a str, endpoint: &'a str, payload: Payload<Args> },
    Cancel { stream_id: &'a str },
}

#[derive(Debug, Serialize)]
pub struct Payload<Args> {
    pub args: Args,
}

/// A frame with its item left unparsed, since the link only routes it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServerFrame<'a> {
    pub stream_id: &'a str,
    /// Absent when the stream ends.
    #[serde(borrow)]
    pub value: Option<&'a RawValue>,
    pub error: Option<Refusal>,
}

#[derive(Clone, Debug)]
pub enum FollowItem {
    Snapshot(Box<Snapshot>),
    Event(Box<Event>),
    Live(LiveFrame),
    Other,
}

impl FollowItem {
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

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub created_at: i64,
    #[serde(default)]
    pub cwd: String,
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
