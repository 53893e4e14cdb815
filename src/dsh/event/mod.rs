//! The durable events of a session's log, in the shapes of dsh 0.1 and 0.2 alike. This is the one place
//! that decodes them, whether they come by following, by webhook or out of the journal.

mod body;
mod message;
mod model_call;
#[cfg(test)]
mod tests;
mod types;

use std::ops::{Deref, Range};
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::bounds::check_event;
use crate::json;
pub use body::*;
pub use message::*;
pub use model_call::ModelCall;
pub use types::EventType;

/// An event's identity and its whole JSON, which is what the journal keeps.
#[derive(Clone, Debug)]
pub struct RawEvent {
    pub seq: u64,
    pub time: i64,
    /// Its `type`.
    pub kind: String,
    pub json: Arc<str>,
}

/// An event with its meaning.
#[derive(Clone, Debug)]
pub struct Event {
    pub raw: RawEvent,
    pub body: Body,
    /// Set if the type is known and the data is not of its shape. The body is then what the type alone says.
    pub unreadable: Option<Unreadable>,
}

/// Where an event's data departs from the shape of its type.
#[derive(Clone, Debug, thiserror::Error)]
#[error("data{path}: {problem}")]
pub struct Unreadable {
    path: String,
    problem: String,
}

impl RawEvent {
    pub fn event_type(&self) -> Option<EventType> {
        EventType::from_name(&self.kind)
    }

    /// The usage of an `assistant/message`, in one pass over text that holds every delta of the reply.
    pub fn reply_usage(&self) -> Option<Usage> {
        #[derive(Deserialize)]
        struct Reply {
            data: Data,
        }
        #[derive(Deserialize)]
        struct Data {
            usage: Value,
        }
        serde_json::from_str(&self.json).ok().map(|reply: Reply| Usage::read(&reply.data.usage))
    }

    /// Where its JSON has an array that most sessions have alike: the system prompt, or the tools' schemas.
    pub fn repeated_array(&self) -> Option<Range<usize>> {
        #[derive(Deserialize)]
        struct Part<'a> {
            #[serde(borrow, alias = "header", alias = "message")]
            data: Option<Box<Part<'a>>>,
            #[serde(borrow, alias = "content")]
            tools: Option<&'a RawValue>,
        }
        if !matches!(self.event_type()?, EventType::SystemMessage | EventType::RequestHeader) {
            return None;
        }
        let array = serde_json::from_str::<Part>(&self.json).ok()?.data?.data?.tools?.get();
        let start = array.as_ptr().addr() - self.json.as_ptr().addr();
        Some(start..start + array.len())
    }

    /// Decodes it for a sink, so with values that [every database takes](json::parse_storable).
    pub fn decode(self) -> Event {
        let Some(event_type) = self.event_type() else {
            return Event { raw: self, body: Body::Other, unreadable: None };
        };
        let text = json::storable_text(&self.json);
        let (body, unreadable) =
            serde_json::from_str::<Content>(&text).unwrap_or_default().decode(event_type);
        Event { raw: self, body, unreadable }
    }
}

impl Deref for Event {
    type Target = RawEvent;

    fn deref(&self) -> &RawEvent {
        &self.raw
    }
}

/// Fails only for an event without a sound identity.
impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Envelope<'a> {
            #[serde(rename = "type")]
            kind: String,
            seq: u64,
            time: i64,
            #[serde(borrow)]
            data: Option<&'a RawValue>,
            #[serde(default)]
            surface_op: Value,
        }
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let Envelope { kind, seq, time, data, surface_op } =
            serde_json::from_str(json).map_err(Error::custom)?;
        check_event(&kind, seq, time).map_err(Error::custom)?;
        let raw = RawEvent { seq, time, kind, json: json.into() };
        let (body, unreadable) = match raw.event_type() {
            Some(event_type) => Content { data, surface_op }.decode(event_type),
            None => (Body::Other, None),
        };
        Ok(Self { raw, body, unreadable })
    }
}

/// What an event holds besides its identity.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Content<'a> {
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    surface_op: Value,
}

impl Content<'_> {
    fn decode(self, event_type: EventType) -> (Body, Option<Unreadable>) {
        let (body, unreadable) =
            match Body::decode(event_type, self.data.map_or("{}", RawValue::get)) {
                Ok(body) => (body, None),
                Err(unreadable) => (Body::without_data(event_type, &unreadable), Some(unreadable)),
            };
        if !self.surface_op.is_object() {
            return (body, unreadable);
        }
        let range = SeqRange::deserialize(&self.surface_op).ok();
        (Body::Replacement(range, Box::new(body)), unreadable)
    }
}

/// Finding the path of a mistake takes time, so it is done only once there is one.
fn typed<T: DeserializeOwned>(data: &str) -> Result<T, Unreadable> {
    serde_json::from_str(data).or_else(|_| {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(data)).map_err(
            |error| {
                let (path, problem) = json::describe(&error);
                Unreadable {
                    path: path.map(|path| format!(".{path}")).unwrap_or_default(),
                    problem,
                }
            },
        )
    })
}

/// For a member that must not make its event unreadable: any other shape counts as the default.
fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    member: D,
) -> Result<T, D::Error> {
    Value::deserialize(member).map(|value| T::deserialize(value).unwrap_or_default())
}
