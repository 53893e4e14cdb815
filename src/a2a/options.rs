//! `metadata.dshAgent` of a message: this relay's extension of A2A.

use serde::{Deserialize, Serialize};

use super::{A2aError, SendRequest};
use crate::json;

/// The key of the metadata.
pub const OPTIONS_KEY: &str = "dshAgent";

/// How a stream carries the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answers {
    /// Once, at the end, and without thoughts or tool events.
    Whole,
    Deltas,
}

/// Other keys are ignored, since a client may send back what the relay wrote under the same key.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MessageOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answers: Option<Answers>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unattended: Option<bool>,
}

impl SendRequest {
    /// Some frameworks can set only the metadata of the request. That of the message wins.
    pub fn options(&self) -> Result<MessageOptions, A2aError> {
        let own = read("message.metadata", self.message.metadata.get(OPTIONS_KEY))?;
        let outer = read("metadata", self.metadata.get(OPTIONS_KEY))?;
        Ok(MessageOptions {
            answers: own.answers.or(outer.answers),
            unattended: own.unattended.or(outer.unattended),
        })
    }
}

fn read(place: &str, options: Option<&serde_json::Value>) -> Result<MessageOptions, A2aError> {
    let Some(options) = options.filter(|options| options.is_object()) else {
        return Ok(MessageOptions::default());
    };
    serde_path_to_error::deserialize(options).map_err(|error| {
        let (key, problem) = json::describe(&error);
        A2aError::params(format!("{place}.{OPTIONS_KEY}.{}", key.unwrap_or_default()), problem)
    })
}
