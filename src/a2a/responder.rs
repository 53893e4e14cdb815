//! Writes results, events and errors in the binding and version of their request.

use serde::Serialize;
use serde_json::Value;

use super::error::{Detail, HttpError};
use super::push::{PushConfig, PushConfigList};
use super::{A2aError, StreamEvent, Task, Version, v03};

#[derive(Clone, Debug)]
pub struct Responder {
    pub binding: Binding,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    JsonRpc { id: Value },
    Rest,
}

#[derive(Serialize)]
struct Response<'a, T> {
    jsonrpc: &'static str,
    id: &'a Value,
    #[serde(flatten)]
    outcome: Outcome<'a, T>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome<'a, T> {
    Result(T),
    Error { code: i32, message: String, data: Vec<Detail<'a>> },
}

impl Responder {
    pub fn media_type(&self) -> &'static str {
        match self.binding {
            Binding::JsonRpc { .. } => "application/json",
            Binding::Rest => super::MEDIA_TYPE,
        }
    }

    pub fn result(&self, result: impl Serialize) -> Vec<u8> {
        match &self.binding {
            Binding::JsonRpc { id } => wrapped(id, Outcome::Result(result)),
            Binding::Rest => encode(result),
        }
    }

    pub fn error(&self, error: &A2aError) -> Vec<u8> {
        let (code, message, data) = (error.code(), error.to_string(), error.details());
        match &self.binding {
            Binding::JsonRpc { id } => wrapped::<()>(id, Outcome::Error { code, message, data }),
            Binding::Rest => encode(HttpError::new(error.http_status(), &message, data)),
        }
    }

    /// The result of get and cancel.
    pub fn task(&self, task: Task) -> Vec<u8> {
        match self.version {
            Version::V1 => self.result(task),
            Version::V03 => self.event(StreamEvent::Task(task), false),
        }
    }

    /// One event of a stream. A send's result has the same form.
    pub fn event(&self, event: StreamEvent, ends_stream: bool) -> Vec<u8> {
        match self.version {
            Version::V1 => self.result(event),
            Version::V03 => self.result(v03::Event::new(event, ends_stream)),
        }
    }

    pub fn push_config(&self, config: PushConfig) -> Vec<u8> {
        match self.version {
            Version::V1 => self.result(config),
            Version::V03 => self.result(v03::TaskPushConfig::from(config)),
        }
    }

    pub fn push_configs(&self, list: PushConfigList) -> Vec<u8> {
        match self.version {
            Version::V1 => self.result(list),
            Version::V03 => self.result(v03::convert::<_, v03::TaskPushConfig>(list.configs)),
        }
    }
}

/// Appends a server-sent event.
pub fn push_sse(chunk: &mut Vec<u8>, json: &[u8]) {
    let parts: [&[u8]; 3] = [b"data: ", json, b"\n\n"];
    chunk.reserve(parts.iter().map(|part| part.len()).sum());
    parts.into_iter().for_each(|part| chunk.extend_from_slice(part));
}

fn wrapped<T: Serialize>(id: &Value, outcome: Outcome<'_, T>) -> Vec<u8> {
    encode(Response { jsonrpc: "2.0", id, outcome })
}

fn encode(value: impl Serialize) -> Vec<u8> {
    // From the default of 128 bytes, the buffer of a short task would move four times.
    let mut json = Vec::with_capacity(1024);
    serde_json::to_writer(&mut json, &value).expect("wire types have only string keys");
    json
}
