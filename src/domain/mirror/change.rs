//! What each journal entry asks of the mirror, before anything is known of the stored rows.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::rows::{AGENT, INCOMPLETE, MessageRow, message_key};
use super::snapshot;
use crate::a2a::Metadata;
use crate::domain::journal::Entry;
use crate::dsh::event::{Body, Event, Message, ToolResult, Usage};
use crate::ids::SessionId;
use crate::text::excerpt;
use crate::time::Timestamp;

/// The widths of the narrowest columns that hold these.
const ID_CHARS: usize = 100;
const TITLE_CHARS: usize = 255;
const SNAPSHOT_MODEL: &str = "agent-history-provider-summarizer";

#[derive(Debug)]
pub struct Change {
    pub seq: u64,
    pub time: Timestamp,
    pub edit: Edit,
    pub spent: Option<Usage>,
}

#[derive(Debug)]
pub enum Edit {
    Message(Box<MessageRow>),
    ToolResult(ToolResult),
    Title(String),
    /// Only the rollup is saved.
    Touch,
}

/// A session id as it fits its column. A long one keeps its start, and a hash keeps it distinct.
pub fn stored_session_id(id: &SessionId) -> String {
    if id.chars().count() <= ID_CHARS && !id.contains('\0') {
        return id.to_string();
    }
    let start: String = id.replace('\0', "\u{fffd}").chars().take(ID_CHARS - 33).collect();
    format!("{start}~{}", hex::encode(&Sha256::digest(id.as_str())[..16]))
}

/// The other events of an entry's log that its row is made from.
#[derive(Default)]
pub struct Related {
    /// For a compaction, the messages before it. For a reply, the results that arrived before it.
    pub events: Vec<Event>,
    /// Some of the events before a compaction were trimmed, or never came.
    pub incomplete: bool,
}

/// It gets only the types of event that `Sink::reads` lists.
pub fn changes(entry: &Entry, related: &Related) -> Option<Change> {
    if entry.is_inherited() {
        return None;
    }
    let message = |row| Edit::Message(Box::new(row));
    let (edit, spent) = match entry.event.body.content() {
        Body::UserMessage(user) => {
            let mut row =
                row(entry, "user", user.message.id.as_deref(), user.message.joined("text"));
            row.metadata.insert("message".into(), user.json.clone());
            (message(row), None)
        }
        Body::AssistantMessage(reply) => {
            let mut row = model_row(entry, &reply.message);
            if reply.interrupted == Some(true) {
                row.metadata.insert("interrupted".into(), true.into());
            }
            for early in &related.events {
                if let Body::ToolResult(result) = &early.body {
                    row.merge(result);
                }
            }
            (message(MessageRow { tokens: reply.usage.clone(), ..row }), reply.token_usage())
        }
        Body::Compacted { id } => {
            let history = snapshot::history(&related.events);
            let mut row =
                row(entry, "utility_compressor", id.as_deref(), json!(history).to_string());
            row.metadata.insert("sessionId".into(), stored_session_id(&entry.header.id).into());
            row.metadata.insert("newHistoryLength".into(), history.len().into());
            if related.incomplete {
                row.metadata.insert(INCOMPLETE.into(), true.into());
            }
            (message(MessageRow { model: Some(SNAPSHOT_MODEL.into()), ..row }), None)
        }
        // Pruning sends a shortened result again. The mirror keeps the whole one.
        Body::ToolResult(_) if matches!(entry.event.body, Body::Replacement(..)) => return None,
        Body::ToolResult(result) => (Edit::ToolResult(result.clone()), None),
        Body::AssistantAttempt(attempt) => (Edit::Touch, Some(attempt.token_usage()?)),
        Body::Title(title) => (Edit::Title(excerpt(title, TITLE_CHARS).into_owned()), None),
        Body::TurnEnd(_) => (Edit::Touch, None),
        _ => return None,
    };
    Some(Change { seq: entry.event.seq, time: Timestamp(entry.event.time), edit, spent })
}

fn row(entry: &Entry, kind: &str, id: Option<&str>, content: String) -> MessageRow {
    let Entry { header, event, .. } = entry;
    // An id made from the event's identity gives the same row however often it is read.
    let id = id.map_or_else(|| format!("event-{}-{}", event.seq, event.time), str::to_owned);
    let mut metadata = Metadata::from_iter([
        ("id".into(), id.as_str().into()),
        ("event".into(), event.kind.as_str().into()),
        ("seq".into(), event.seq.into()),
        ("sessionCreatedAt".into(), header.created_at.into()),
    ]);
    metadata.extend(header.agent.name().map(|agent| (AGENT.to_owned(), agent.into())));
    let agent_id =
        header.delegating_session().map_or("main".into(), |_| stored_session_id(&header.id));
    MessageRow {
        id: message_key(&header.id, &id),
        kind: kind.to_owned(),
        content,
        agent_id: Some(agent_id),
        metadata,
        created_at: Timestamp(event.time),
        ..MessageRow::default()
    }
}

fn model_row(entry: &Entry, message: &Message) -> MessageRow {
    let thought = |(index, block): (usize, &Value)| {
        let text = block["text"]
            .as_str()
            .filter(|text| block["type"] == "reasoning" && !text.is_empty())?;
        Some(match message.signature(index) {
            Some(signature) => json!({ "content": text, "thoughtSignature": signature }),
            None => json!({ "content": text }),
        })
    };
    let unless_empty = |list: Vec<Value>| (!list.is_empty()).then_some(Value::Array(list));
    let mut row = row(entry, "model", message.id.as_deref(), message.texts().concat());
    if !message.source.is_null() {
        row.metadata.insert("source".into(), message.source.clone());
    }
    MessageRow {
        thoughts: unless_empty(message.content.iter().enumerate().filter_map(thought).collect()),
        tool_calls: unless_empty(message.blocks("tool-call").cloned().collect()),
        model: message.source["model"].as_str().map(|model| excerpt(model, ID_CHARS).into_owned()),
        ..row
    }
}
