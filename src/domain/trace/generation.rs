//! One model call: its generation, and the `llm-request` span under that.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::capture::{Request, delta_key, mask_chunks};
use super::mask::Masker;
use super::span::{Generation, Kind, Level, Span, bracketed, derive_id};
use crate::dsh::event::{AssistantMessage, Attempt, Usage};
use crate::text::excerpt;

/// Of one model call. More than any model gives.
const MAX_CHUNKS: usize = 400_000;
const NAME_CHARS: usize = 128;

/// What came back from a model.
#[derive(Default)]
pub struct Response {
    pub chunks: Vec<Value>,
    pub first_token: Option<i64>,
    /// The blocks of the logged message. Without one they are put together from the chunks.
    pub blocks: Option<Vec<Value>>,
    pub usage: Option<Value>,
    pub interrupted: bool,
}

impl Response {
    pub fn of_message(reply: &AssistantMessage) -> Self {
        let streamed = Self::from_stream(&reply.stream());
        Self {
            blocks: Some(reply.message.content.clone()),
            usage: reply.usage.clone().or(streamed.usage),
            interrupted: reply.interrupted == Some(true),
            ..streamed
        }
    }

    pub fn of_attempt(attempt: &Attempt) -> Self {
        let streamed = Self::from_stream(&attempt.stream);
        Self {
            interrupted: streamed.chunks.iter().all(|chunk| chunk["type"] != "finish"),
            ..streamed
        }
    }

    /// dsh's log packs a run of deltas into one record.
    fn from_stream(records: &[Value]) -> Self {
        let mut response = Self::default();
        for record in records {
            let (kind, key, deltas) = match record["type"].as_str() {
                Some("text-chunks") => ("text-delta", "text", &record["texts"]),
                Some("reasoning-chunks") => ("reasoning-delta", "text", &record["texts"]),
                Some("tool-call-chunks") => ("tool-call-delta", "argumentsDelta", &record["args"]),
                _ => {
                    response.push(record["chunk"].clone(), record["time"].as_i64());
                    continue;
                }
            };
            let mut time = record["time0"].as_i64();
            // Each chunk gets a copy of these, so their size and the number of chunks are bounded.
            let (index, room) =
                (record["index"].as_u64(), MAX_CHUNKS.saturating_sub(response.chunks.len()));
            let names = ["id", "name"]
                .map(|extra| Some((extra, excerpt(record[extra].as_str()?, NAME_CHARS))));
            for (at, delta) in deltas.as_array().into_iter().flatten().take(room).enumerate() {
                let mut chunk = json!({ "type": kind, "index": index, key: delta });
                for (extra, name) in names.iter().flatten() {
                    chunk[extra] = name.as_ref().into();
                }
                response.push(chunk, time);
                time = time.map(|time| time.saturating_add(record["dt"][at].as_i64().unwrap_or(0)));
            }
        }
        response
    }

    pub fn push(&mut self, chunk: Value, time: Option<i64>) {
        if delta_key(&chunk)
            .is_some_and(|key| chunk[key].as_str().is_some_and(|text| !text.is_empty()))
        {
            self.first_token = self.first_token.or(time);
        }
        self.usage = chunk.get("usage").cloned().or(self.usage.take());
        self.chunks.push(chunk);
    }

    fn blocks_from_chunks(&self) -> Vec<Value> {
        let (mut blocks, mut places) = (Vec::<(&Value, String)>::new(), HashMap::new());
        for (chunk, key) in self.chunks.iter().filter_map(|chunk| Some((chunk, delta_key(chunk)?)))
        {
            let delta = chunk[key].as_str().unwrap_or_default();
            let place = *places.entry(chunk["index"].as_u64()).or_insert(blocks.len());
            match blocks.get_mut(place) {
                Some((_, text)) => text.push_str(delta),
                None => blocks.push((chunk, delta.to_owned())),
            }
        }
        let block = |(first, text): (&Value, String)| match first["type"].as_str() {
            Some("text-delta") => json!({ "type": "text", "text": text }),
            Some("reasoning-delta") => json!({ "type": "reasoning", "text": text }),
            _ => {
                json!({ "type": "tool-call", "id": first["id"], "name": first["name"], "arguments": text })
            }
        };
        blocks.into_iter().map(block).collect()
    }
}

/// `span` has its ids and times. Returns it filled in, and the span that goes under it.
pub fn spans(
    mut span: Span,
    request: &Request,
    rebuilt: bool,
    mut response: Response,
    masker: &Masker,
) -> [Span; 2] {
    let mut raw = Span {
        id: derive_id(8, &(&span.id, "llm-request")),
        parent: Some(span.id.clone()),
        ..span.clone()
    };
    let blocks = response.blocks.take().unwrap_or_else(|| response.blocks_from_chunks());
    let of_type = |kind| blocks.iter().filter(move |block| block["type"] == kind);
    let text: String = of_type("text").filter_map(|block| block["text"].as_str()).collect();

    span.name = format!(
        "llm-call{}{}",
        bracketed(request.purpose.as_deref()),
        bracketed(masker.content(&text).as_deref())
    );
    span.input = Some(request.input(masker));
    span.output = masker.payload(reply(text, of_type("reasoning"), of_type("tool-call")));
    let finish = response
        .chunks
        .iter()
        .rfind(|chunk| chunk["type"] == "finish")
        .map(|chunk| &chunk["reason"]);
    let (reason, failure) =
        finish.map_or((&Value::Null, &Value::Null), |finish| (&finish["kind"], &finish["failure"]));
    let incomplete = finish.is_none() && response.interrupted;
    span.level = match reason.as_str() {
        Some("error") => Level::Error,
        _ if reason == "aborted" || response.interrupted => Level::Warning,
        _ => Level::Default,
    };
    span.status = failure["message"].as_str().and_then(|message| masker.content(message));
    span.note("purpose", request.purpose.clone());
    span.note("finishReason", reason.clone());
    span.note("errorCode", failure["code"].clone());
    span.note("incomplete", incomplete.then_some(true));
    span.note("toolCallCount", of_type("tool-call").count());
    span.note("inputRebuilt", rebuilt.then_some(true));
    span.kind = Kind::Generation(Box::new(Generation {
        provider: request.provider.clone(),
        model: request.model.clone(),
        parameters: request.parameters.clone(),
        usage: response.usage.as_ref().map(Usage::read),
        first_token: response.first_token,
    }));

    (raw.name, raw.input) = ("llm-request".to_owned(), span.input.clone());
    raw.note("provider", request.provider.as_str());
    raw.note("chunkCount", response.chunks.len());
    raw.note("inputRebuilt", rebuilt.then_some(true));
    if masker.captures_content {
        // The start of a list of chunks tells nothing, so one that overflows is dropped whole.
        raw.output = Some(masker.cut(mask_chunks(response.chunks, masker).into()))
            .filter(|list| !list.truncated);
        raw.note("truncated", raw.output.is_none().then_some(true));
    }
    [span, raw]
}

/// Plain text if that is all there is, and otherwise in the shape that Langfuse renders as a chat.
fn reply<'a>(
    text: String,
    thoughts: impl Iterator<Item = &'a Value>,
    calls: impl Iterator<Item = &'a Value>,
) -> Value {
    let thinking: Vec<_> =
        thoughts.map(|block| json!({ "type": "thinking", "content": block["text"] })).collect();
    let function = |call: &Value| json!({ "name": call["name"], "arguments": call["arguments"] });
    let calls: Vec<_> = calls
        .map(|call| json!({ "id": call["id"], "type": "function", "function": function(call) }))
        .collect();
    if thinking.is_empty() && calls.is_empty() {
        return Some(text).filter(|text| !text.is_empty()).into();
    }
    let members = [
        ("role", "assistant".into()),
        ("content", text.into()),
        ("thinking", thinking.into()),
        ("tool_calls", calls.into()),
    ];
    members
        .into_iter()
        .filter(|(_, value): &(_, Value)| value != "" && *value != json!([]))
        .collect()
}
