//! Model calls as dsh's plugin reports them, made fit for the disk.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::mask::{Masker, Payload};
use crate::a2a::Metadata;
use crate::json::parse_storable;

/// The type of the journal entry that holds a side call, which dsh's own log does not show.
pub const SIDE_CALL: &str = "relay/side-call";
const PARAMETERS: [&str; 4] = ["temperature", "maxTokens", "reasoningEffort", "stop"];

/// A member of a webhook's `requests`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a model call object")]
pub struct ModelCall<'a> {
    after_seq: u32,
    started_at: i64,
    ended_at: Option<i64>,
    #[serde(borrow)]
    request: &'a RawValue,
    #[serde(borrow)]
    chunks: Option<&'a RawValue>,
}

/// Its JSON is a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Captured {
    pub after_seq: u32,
    pub started_at: i64,
    pub request: Request,
    /// A side call's end, and its chunks.
    pub result: Option<(i64, Vec<Value>)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    pub provider: String,
    pub model: String,
    pub purpose: Option<String>,
    pub parameters: Metadata,
    /// Its shape without its content.
    pub outline: Value,
    pub payload: Option<Payload>,
}

impl ModelCall<'_> {
    pub fn capture(&self, masker: &Masker) -> Captured {
        let chunks = self.chunks.map(|chunks| match parse_storable(chunks.get()) {
            Value::Array(chunks) if !masker.captures_content => {
                chunks.iter().map(|chunk| masker.value(blank(chunk))).collect()
            }
            Value::Array(chunks) => mask_chunks(chunks, masker),
            _ => Vec::new(),
        });
        Captured {
            after_seq: self.after_seq,
            started_at: self.started_at,
            request: Request::new(parse_storable(self.request.get()), None, masker),
            result: chunks.map(|chunks| (self.ended_at.unwrap_or(self.started_at), chunks)),
        }
    }
}

impl Request {
    /// `tool_count` is for a request whose `tools` are not at hand.
    pub fn new(request: Value, tool_count: Option<usize>, masker: &Masker) -> Self {
        let text = |key: &str| request[key].as_str().map(|text| masker.text(text).into_owned());
        let count = |key: &str| request[key].as_array().map_or(0, Vec::len);
        let mut messages = request["messages"].as_array().into_iter().flatten();
        let has_system =
            !request["system"].is_null() || messages.any(|message| message["role"] == "system");
        let tool_count = tool_count.unwrap_or(count("tools"));
        let parameter = |key: &str| match request.get(key)? {
            _ if key == "stop" && !masker.captures_content => {
                Some(("stopCount".to_owned(), count(key).into()))
            }
            stop if key == "stop" => Some((key.to_owned(), masker.text(&stop.to_string()).into())),
            value => Some((key.to_owned(), masker.value(value.clone()))),
        };
        Self {
            provider: text("provider").unwrap_or_default(),
            model: text("model").unwrap_or_default(),
            purpose: text("purpose"),
            parameters: PARAMETERS.into_iter().filter_map(parameter).collect(),
            outline: json!({ "messageCount": count("messages"), "hasSystem": has_system, "toolCount": tool_count }),
            payload: masker.payload(request),
        }
    }

    /// The setting may have changed since the request was captured.
    pub fn input(&self, masker: &Masker) -> Payload {
        self.payload
            .clone()
            .filter(|_| masker.captures_content)
            .unwrap_or_else(|| masker.cut(self.outline.clone()))
    }
}

/// The key of a delta's text.
pub fn delta_key(chunk: &Value) -> Option<&'static str> {
    match chunk["type"].as_str()? {
        "text-delta" | "reasoning-delta" => Some("text"),
        "tool-call-delta" => Some("argumentsDelta"),
        _ => None,
    }
}

/// Only what a span without content is made from.
fn blank(chunk: &Value) -> Value {
    let kept = |key: &'static str| Some((key, chunk.get(key)?.clone()));
    let mut blank: Value =
        ["type", "index", "time", "usage"].into_iter().filter_map(kept).collect();
    if let Some(key) = delta_key(chunk) {
        // The first delta that is not empty gives the time of the first token.
        blank[key] = if chunk[key] == "" { "" } else { "…" }.into();
    }
    if let Some(reason) = chunk.get("reason") {
        blank["reason"] =
            json!({ "kind": reason["kind"], "failure": { "code": reason["failure"]["code"] } });
    }
    blank
}

/// A secret can be split across deltas, so a block's are masked as one text. If that changes
/// anything, the first delta gets all of it.
pub fn mask_chunks(mut chunks: Vec<Value>, masker: &Masker) -> Vec<Value> {
    let mut blocks: HashMap<_, (String, Vec<usize>)> = HashMap::new();
    for (at, chunk) in chunks.iter_mut().enumerate() {
        match delta_key(chunk) {
            Some(key) => {
                let (whole, places) = blocks
                    .entry((key, chunk["type"].to_string(), chunk["index"].as_u64()))
                    .or_default();
                whole.push_str(chunk[key].as_str().unwrap_or_default());
                places.push(at);
            }
            None => *chunk = masker.value(chunk.take()),
        }
    }
    for ((key, ..), (whole, places)) in blocks {
        let mut masked = masker.text(&whole).into_owned();
        if masked != whole {
            places.into_iter().for_each(|at| chunks[at][key] = std::mem::take(&mut masked).into());
        }
    }
    chunks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Reloadable;

    #[test]
    fn with_capture_off_a_side_call_keeps_its_measures_and_no_content() {
        let mut config = Reloadable::default();
        config.traces.capture_content = false;
        let usage = json!({"type": "usage", "usage": {"inputTokens": 5}});
        let chunks = json!([
            {"type": "text-delta", "index": 0, "text": "zebra", "time": 7},
            usage,
            {"type": "finish", "reason": {"kind": "error", "failure": {"code": "X", "message": "zebra"}}},
            {"type": "block-end", "block": {"type": "text", "text": "zebra"}},
            "zebra",
        ]);
        let call = json!({"afterSeq": 0, "startedAt": 1, "request": {"system": "zebra"}, "chunks": chunks}).to_string();
        let call: ModelCall = serde_json::from_str(&call).unwrap();
        let captured = call.capture(&Masker::new(&config).unwrap());
        assert!(!json!(captured).to_string().contains("zebra"), "{captured:?}");
        let delta = json!({"type": "text-delta", "index": 0, "text": "…", "time": 7});
        let finish =
            json!({"type": "finish", "reason": {"kind": "error", "failure": {"code": "X"}}});
        assert_eq!(captured.result.unwrap().1[..3], [delta, usage, finish]);
    }
}
