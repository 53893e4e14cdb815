//! The `result` of a call.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{DshError, Refusal};

/// The response to a call, as far as it is read.
#[derive(Deserialize)]
pub struct ServerResponse {
    pub result: Outcome,
}

/// Its parts stay JSON text, so that the gateway passes them on whole.
#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    #[serde(default)]
    pub ok: bool,
    #[serde(default, deserialize_with = "even_null", skip_serializing_if = "Option::is_none")]
    value: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Box<RawValue>>,
}

fn even_null<'de, D: serde::Deserializer<'de>>(json: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(json).map(Some)
}

impl Outcome {
    pub const DONE: Self = Self { ok: true, value: None, error: None };

    pub fn of(value: impl Serialize) -> Self {
        Self { value: to_raw_value(&value).ok(), ..Self::DONE }
    }

    pub fn refused(refusal: &Refusal) -> Self {
        Self { ok: false, value: None, error: to_raw_value(&refusal.on_the_wire()).ok() }
    }

    pub fn size(&self) -> usize {
        self.value.as_ref().map_or(0, |json| json.get().len())
    }

    pub fn refusal(&self) -> Option<Refusal> {
        serde_json::from_str(self.error.as_ref()?.get()).ok()
    }

    pub fn into_value<T: DeserializeOwned>(self, method: &str) -> Result<T, DshError> {
        let unreadable = |error| DshError::Protocol(format!("{method}: {error}"));
        match self.error {
            Some(refusal) => {
                Err(DshError::Refused(serde_json::from_str(refusal.get()).map_err(unreadable)?))
            }
            None => serde_json::from_str(self.value.as_deref().map_or("null", RawValue::get))
                .map_err(unreadable),
        }
    }
}
