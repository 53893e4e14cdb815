//! Google Cloud Storage, through its JSON API: tasks under dsh-a2a's names, and workspace archives.

mod archives;
mod bucket;
mod cache;
mod credentials;
mod error;
mod listing;
#[cfg(test)]
#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../../tests/integration/support/gcs/mock.rs"]
pub mod mock;
mod names;
mod resumable;
mod tasks;
#[cfg(test)]
mod tests;

pub use archives::{ArchiveId, Archives};
pub use bucket::Bucket;
pub use error::GcsError;
pub use names::ContextKey;
pub use resumable::Upload;
pub use tasks::GcsTasks;
