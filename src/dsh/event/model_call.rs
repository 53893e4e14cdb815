//! What the events that end a model call say of its usage.

use serde::Deserialize;

use super::{Attempt, Usage};

#[derive(Debug, PartialEq)]
pub struct ModelCall {
    pub model: String,
    pub usage: Usage,
}

impl ModelCall {
    /// The type of the event with a compaction's summary.
    pub const COMPACTION: &str = "compaction/summary";

    /// Reads a reply, a failed attempt or a compaction's summary. An attempt names no model, so `request` is
    /// the `request/header` before it. `None` if the event reports no usage.
    pub fn read(json: &str, request: Option<&str>) -> Option<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Envelope<Data> {
            data: Data,
            #[serde(default)]
            surface_op: serde_json::Value,
        }
        #[derive(Default, Deserialize)]
        struct Part {
            usage: Option<Usage>,
            model: Option<String>,
            message: Option<Box<Part>>,
            source: Option<Box<Part>>,
            header: Option<Box<Part>>,
            config: Option<Box<Part>>,
        }
        let json = crate::json::mend_surrogates(json);
        let Envelope { data, surface_op } = serde_json::from_str::<Envelope<Part>>(&json).ok()?;
        // A message that takes the place of an earlier one repeats its usage.
        if surface_op.is_object() {
            return None;
        }
        let usage = match data.message.is_none() && data.usage.is_none() {
            true => serde_json::from_str::<Envelope<Attempt>>(&json).ok()?.data.token_usage()?,
            false => data.usage?,
        };
        let requested = || {
            let request = crate::json::mend_surrogates(request?);
            serde_json::from_str::<Envelope<Part>>(&request).ok()?.data.header?.config?.model
        };
        let model = data.model.or_else(|| data.message?.source?.model).or_else(requested);
        Some(Self { model: model.unwrap_or_default(), usage })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn replies_attempts_and_summaries_count_and_a_replacement_does_not() {
        let usage = json!({ "inputTokens": 3, "outputTokens": 4 });
        let read = |data, surface_op| {
            let event = json!({ "data": data, "surfaceOp": surface_op }).to_string();
            ModelCall::read(&event, Some(r#"{"data":{"header":{"config":{"model":"asked"}}}}"#))
                .map(|call| (call.model, call.usage.total()))
        };
        let reply = json!({ "message": { "source": { "model": "m" } }, "usage": usage });
        assert_eq!(read(reply.clone(), json!("append")), Some(("m".into(), 7)));
        assert_eq!(read(reply, json!({ "op": "replace" })), None);
        assert_eq!(
            read(json!({ "model": "s", "usage": usage }), json!(null)),
            Some(("s".into(), 7))
        );
        let attempt = json!({ "stream": [{ "chunk": { "usage": usage } }] });
        let odd = r#"{"data":{"header":{"config":{"model":5}}}}"#;
        assert_eq!(
            ModelCall::read(&json!({ "data": attempt }).to_string(), Some(odd)).unwrap().model,
            ""
        );
        assert_eq!(read(attempt, json!(null)), Some(("asked".into(), 7)));
        assert_eq!(read(json!({ "stream": [] }), json!(null)), None);
    }
}
