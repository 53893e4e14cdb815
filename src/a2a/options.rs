//! `metadata.dshAgent` of a message: this relay's extension of A2A.

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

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
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MessageOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answers: Option<Answers>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unattended: Option<bool>,
    #[serde(default, deserialize_with = "text_or_object", skip_serializing_if = "Option::is_none")]
    pub repo: Option<RepoOption>,
    /// Without a `taskId` it is refused where it would be taken for a reply.
    #[serde(rename = "newTask", skip_serializing_if = "Option::is_none")]
    pub new_task: Option<bool>,
}

/// The repository that a context starts from. An unknown key is refused, or a misspelt `ref` would give the
/// wrong commit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a name, a URL or an object")]
pub struct RepoOption {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub url: String,
    /// The git bundle among the parts, or else the one that was uploaded to the context.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bundle: bool,
    #[serde(rename = "ref", skip_serializing_if = "String::is_empty")]
    pub reference: String,
}

impl RepoOption {
    /// A name has neither a colon nor a slash.
    pub fn of_name_or_url(text: String) -> Self {
        match text.contains([':', '/']) {
            true => Self { url: text, ..Self::default() },
            false => Self { name: text, ..Self::default() },
        }
    }
}

pub fn text_or_object<'de, D: Deserializer<'de>>(from: D) -> Result<Option<RepoOption>, D::Error> {
    match Value::deserialize(from)? {
        Value::String(text) => Ok((!text.is_empty()).then(|| RepoOption::of_name_or_url(text))),
        other => Option::deserialize(other).map_err(de::Error::custom),
    }
}

impl SendRequest {
    /// Some frameworks can set only the metadata of the request. That of the message wins.
    pub fn options(&self) -> Result<MessageOptions, A2aError> {
        let own = read("message.metadata", self.message.metadata.get(OPTIONS_KEY))?;
        let outer = read("metadata", self.metadata.get(OPTIONS_KEY))?;
        Ok(MessageOptions {
            answers: own.answers.or(outer.answers),
            unattended: own.unattended.or(outer.unattended),
            repo: own.repo.or(outer.repo),
            new_task: own.new_task.or(outer.new_task),
        })
    }
}

fn read(place: &str, options: Option<&Value>) -> Result<MessageOptions, A2aError> {
    let Some(options) = options.filter(|options| options.is_object()) else {
        return Ok(MessageOptions::default());
    };
    serde_path_to_error::deserialize(options).map_err(|error| {
        let (key, problem) = json::describe(&error);
        A2aError::params(format!("{place}.{OPTIONS_KEY}.{}", key.unwrap_or_default()), problem)
    })
}
