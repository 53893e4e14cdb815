//! What can go wrong with a bucket. No variant holds a token or a URL.

use reqwest::StatusCode;

use crate::stores::StoreError;
use crate::text::root_cause;

#[derive(Debug, thiserror::Error)]
pub enum GcsError {
    #[error("cannot reach GCS: {0}")]
    Unreachable(String),
    #[error("GCS did not answer in time")]
    TimedOut,
    #[error("cannot get a token for GCS with {setting}: {problem}")]
    NoToken { setting: &'static str, problem: String },
    #[error("GCS answered {status}{detail}{}", remedy(*status))]
    Refused { status: StatusCode, detail: String },
    #[error("another writer keeps changing an object in GCS")]
    Changed,
    #[error("GCS sent {0}")]
    Unexpected(&'static str),
    #[error("the object {name} in GCS cannot be read: {problem}")]
    Unreadable { name: String, problem: String },
    #[error("the task's id cannot be part of an object's name")]
    Unnameable,
    #[error("{0}")]
    Local(#[from] std::io::Error),
}

impl GcsError {
    pub(super) fn unreadable(name: &str, problem: impl ToString) -> Self {
        Self::Unreadable { name: name.to_owned(), problem: problem.to_string() }
    }

    /// Whether the same request may work later, with nothing mended.
    pub(super) fn is_passing(&self) -> bool {
        match self {
            Self::Refused { status, .. } => matches!(status.as_u16(), 408 | 429 | 500..),
            other => matches!(other, Self::Unreachable(_) | Self::TimedOut),
        }
    }
}

fn remedy(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED => {
            "; set tasks.gcs.key_file to a key that is still valid, or tasks.gcs.application_default"
        }
        StatusCode::FORBIDDEN => "; give the account roles/storage.objectUser on the bucket",
        StatusCode::NOT_FOUND => "; create the bucket, or correct tasks.gcs.bucket",
        _ => "",
    }
}

impl From<reqwest::Error> for GcsError {
    fn from(error: reqwest::Error) -> Self {
        // The URL of a resumable upload is a credential.
        Self::Unreachable(root_cause(&error.without_url()))
    }
}

impl From<tokio::time::error::Elapsed> for GcsError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::TimedOut
    }
}

impl From<tokio::task::JoinError> for GcsError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Local(error.into())
    }
}

impl From<GcsError> for StoreError {
    fn from(error: GcsError) -> Self {
        Self(error.to_string())
    }
}
