//! Where tasks, the journal and the mirror are kept.

pub mod gcs;
mod journal;
mod memory;
mod mirror;
mod node;
pub mod push;
pub mod redis;
mod relay_db;
pub mod remote;
mod sessions;
mod sqlite;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use async_trait::async_trait;

use crate::a2a::{A2aError, Cursor, TaskState};
use crate::task::{Context, MessageKey, TaskRecord};
use crate::time::Timestamp;
pub use journal::{
    JournalError, JournalStore, LoggedSession, SessionQuery, Stretch, TraceCommit, TraceState,
    WaitingSpan,
};
pub use memory::MemoryTasks;
pub use mirror::{MirrorDb, MirrorError, SessionChanges, Target};
pub use node::NodeStore;
pub use relay_db::RelayDb;
pub use sessions::SessionStore;
pub use sqlite::SqliteTasks;

/// Holds only a description, since one failure is reported to every write of its batch.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the task store failed: {0}")]
pub struct StoreError(pub String);

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self(format!("a stored task is not valid: {error}"))
    }
}

impl From<StoreError> for A2aError {
    fn from(error: StoreError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

#[derive(Clone, Debug)]
pub struct Write {
    pub record: Arc<TaskRecord>,
    /// The message that this write accepts. If its owner has sent it before, nothing is written.
    pub message: Option<MessageKey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Written {
    /// Also when a write without a message came too late to matter.
    Done,
    RepeatedMessage,
    /// The task has moved on since the message was added to it, so the message is not accepted.
    Overtaken,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SeenMessage {
    pub task_id: String,
    pub digest: String,
}

#[derive(Clone, Debug, Default)]
pub struct Query {
    pub owner: String,
    pub context_id: Option<String>,
    pub state: Option<TaskState>,
    /// Inclusive.
    pub changed_since: Option<Timestamp>,
    pub after: Option<Cursor>,
    pub limit: usize,
}

#[derive(Debug)]
pub struct Listing {
    /// Newest status first.
    pub records: Vec<TaskRecord>,
    /// Of all pages.
    pub total: u64,
}

#[async_trait]
pub trait TaskStore: Send + Sync {
    /// Applies the writes in order, all or none, and returns once they are durable. A write with
    /// a message also stores its context. A terminal task, or a later revision, is never overwritten.
    async fn write(&self, batch: &[Write]) -> Result<Vec<Written>, StoreError>;

    async fn get(&self, task_id: &str) -> Result<Option<TaskRecord>, StoreError>;

    async fn list(&self, query: &Query) -> Result<Listing, StoreError>;

    async fn sessions_with_unfinished_tasks(&self) -> Result<Vec<String>, StoreError>;

    async fn unfinished(&self, session_id: &str) -> Result<Vec<TaskRecord>, StoreError>;

    async fn count_unfinished(&self, owner: &str, except: &[String]) -> Result<usize, StoreError>;

    async fn context(&self, owner: &str, context_id: &str) -> Result<Option<Context>, StoreError>;

    async fn session_owner(&self, session_id: &str) -> Result<Option<String>, StoreError>;

    async fn sessions_of(&self, owner: &str) -> Result<Vec<String>, StoreError>;

    /// Stores a context that has no task. False if its session or its id is taken.
    async fn add_context(&self, context: &Context) -> Result<bool, StoreError>;

    async fn message(
        &self,
        owner: &str,
        message_id: &str,
    ) -> Result<Option<SeenMessage>, StoreError>;
}
