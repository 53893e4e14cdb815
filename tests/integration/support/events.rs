//! A session's log, written by hand, for what a real dsh cannot be made to send.

use std::ops::RangeBounds;

use super::*;

/// 2026-01-02 03:04:05 UTC. Each event is a second after the one before.
pub const START: i64 = 1_767_323_045_000;

#[derive(Clone)]
pub struct Log {
    pub header: Value,
    pub events: Vec<Value>,
}

impl Log {
    pub fn new(session_id: &str) -> Self {
        Self { header: json!({"id": session_id, "createdAt": START}), events: Vec::new() }
    }

    pub fn event(&mut self, kind: &str, data: Value) -> &mut Self {
        let seq = self.events.len();
        let time = self.events.last().map_or(START, |last| last["time"].as_i64().unwrap() + 1000);
        self.events.push(json!({"type": kind, "seq": seq, "time": time, "data": data}));
        self
    }

    /// Sets a member of the last event's envelope.
    pub fn with(&mut self, key: &str, value: Value) -> &mut Self {
        self.events.last_mut().unwrap()[key] = value;
        self
    }

    pub fn user(&mut self, id: &str, words: &str) -> &mut Self {
        let content = json!([{"type": "text", "text": words}]);
        self.event(
            "user/message",
            json!({"id": id, "role": "user", "content": content, "source": {"kind": "user"}}),
        )
    }

    /// Spends 100 tokens.
    pub fn model(&mut self, id: &str, content: Value) -> &mut Self {
        let source = json!({"kind": "model", "model": "flash", "replayState": {"blocks": [{"signature": "sig"}]}});
        let usage = json!({"inputTokens": 50, "outputTokens": 10, "cacheReadTokens": 30, "cacheWriteTokens": 10});
        let message = json!({"id": id, "role": "assistant", "content": content, "source": source});
        self.event("assistant/message", json!({"message": message, "usage": usage}))
    }

    pub fn says(&mut self, id: &str, words: &str) -> &mut Self {
        self.model(id, json!([{"type": "text", "text": words}]))
    }

    /// Spends 5 tokens.
    pub fn failed_attempt(&mut self) -> &mut Self {
        let usage = json!({"type": "usage", "usage": {"inputTokens": 5, "outputTokens": 0}});
        self.event("assistant/attempt", json!({"stream": [{"type": "chunk", "chunk": usage}]}))
    }

    pub fn result(&mut self, call_id: &str, words: &str) -> &mut Self {
        let message = json!({"role": "tool", "toolCallId": call_id, "content": [{"type": "text", "text": words}], "isError": false});
        self.event("tool/result", json!({"message": message}))
    }

    pub fn batch(&self, range: impl RangeBounds<usize>) -> Value {
        let events = &self.events[(range.start_bound().cloned(), range.end_bound().cloned())];
        json!({"session": self.header, "events": events})
    }
}

pub fn call_block(id: &str) -> Value {
    json!({"type": "tool-call", "id": id, "name": "bash", "arguments": r#"{"command":"ls"}"#})
}
