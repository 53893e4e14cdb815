//! The A2A protocol as data. The types are those of 1.0; `v03` converts at the edge.

pub mod card;
mod error;
pub mod jsonrpc;
mod part;
pub mod protojson;
mod requests;
mod types;
pub mod v03;

pub use error::A2aError;
pub use part::{Content, Part};
pub use requests::*;
pub use types::*;

/// The protocol version that a request is written in and must be answered in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V03,
}

impl Version {
    pub const HEADER: &str = "A2A-Version";

    /// Reads the value of [`Self::HEADER`]. Only major and minor count, and silence means 0.3.
    pub fn negotiate(requested: &str) -> Result<Self, A2aError> {
        let mut numbers = requested.trim().split('.');
        match (numbers.next(), numbers.next()) {
            (Some("1"), Some("0")) => Ok(Self::V1),
            (Some("0"), Some("3")) | (Some(""), None) => Ok(Self::V03),
            _ => Err(A2aError::VersionNotSupported(requested.to_owned())),
        }
    }
}
