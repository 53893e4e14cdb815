//! The A2A protocol as data. The types are those of 1.0; `v03` converts at the edge.

pub mod card;
mod error;
mod file;
pub mod jsonrpc;
mod operation;
mod options;
mod part;
mod placeholders;
pub mod protobuf;
pub mod protojson;
pub mod push;
mod requests;
mod responder;
pub mod rest;
mod types;
pub mod v03;

use serde::{Deserialize, Serialize};

pub use error::{A2aError, Detail, HttpError, RETRY_AFTER, TRY_AGAIN};
pub use file::{FileContent, FileHash, StoredFile};
pub use operation::{Method, Operation, named_if_wrong, read_body};
pub use options::{Answers, MessageOptions, OPTIONS_KEY, RepoOption, text_or_object};
pub use part::{Content, Part};
pub use placeholders::{Document, Placeholders};
pub use requests::*;
pub use responder::{Binding, Responder, push_sse};
pub use types::*;

pub const MEDIA_TYPE: &str = "application/a2a+json";

/// The protocol version that a request is written in and must be answered in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    #[default]
    #[serde(rename = "1.0")]
    V1,
    #[serde(rename = "0.3")]
    V03,
}

impl Version {
    pub const HEADER: &str = "A2A-Version";

    /// Reads the value of [`Self::HEADER`]. Only major and minor count, and 0.2 has the requests of 0.3.
    /// `None` if it is blank.
    pub fn negotiate(requested: &str) -> Result<Option<Self>, A2aError> {
        let mut numbers = requested.trim().split('.');
        match (numbers.next(), numbers.next()) {
            (Some(""), None) => Ok(None),
            (Some("1"), None | Some("0")) => Ok(Some(Self::V1)),
            (Some("0"), Some("2" | "3")) => Ok(Some(Self::V03)),
            _ => Err(A2aError::VersionNotSupported(requested.to_owned())),
        }
    }
}
