//! Where tasks, the journal and the mirror are kept.

mod audit;
pub mod bundles;
mod chats;
mod columns;
pub mod disk;
pub mod dsh_home;
pub mod files;
pub mod gcs;
mod journal;
mod kept_archives;
mod memory;
mod mirror;
mod node;
pub mod parking;
pub mod push;
pub mod redis;
mod relay_db;
pub mod remote;
pub mod repos;
mod sessions;
mod sqlite;
mod summaries;
#[cfg(test)]
mod tests;
pub mod trash;
pub mod uploads;
mod usage;
pub mod workers;
pub mod workspace;
pub mod workspace_listing;

use std::sync::Arc;

use async_trait::async_trait;

use crate::a2a::{A2aError, Cursor, TaskState};
use crate::domain::context::Namespace;
use crate::domain::task::{Context, MessageKey, TaskRecord};
use crate::dsh::DshError;
use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};
use crate::time::Timestamp;
pub use audit::AuditStore;
pub use chats::{ChatStore, LastTurn};
pub use journal::{
    JournalBatch, JournalError, JournalStore, LoggedSession, SessionQuery, SpanBacklog,
    TraceCommit, TraceState, WaitingSpan,
};
pub use kept_archives::KeptArchives;
pub use memory::MemoryTasks;
pub use mirror::{MirrorDb, MirrorError, OwnedRollup, SessionChanges, Target};
pub use node::NodeStore;
pub use relay_db::{RelayDb, RewriteIf};
pub use sessions::{SessionStore, Subagent};
pub use sqlite::SqliteTasks;
pub use summaries::SummaryStore;
pub use usage::{LoggedCall, UsageStore};

/// Holds only a description, since one failure is reported to every write of its batch.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the task store failed: {0}")]
pub struct StoreError(pub String);

impl From<StoreError> for DshError {
    fn from(error: StoreError) -> Self {
        Self::Store(error.to_string())
    }
}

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
    /// The message that this write accepts. If its owner has sent it to that agent before, nothing is written.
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
    pub task_id: TaskId,
    pub digest: String,
}

#[derive(Clone, Debug, Default)]
pub struct Query {
    pub namespace: Namespace,
    pub context_id: Option<ContextId>,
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
    /// It has ended early, at [`PAGE_BYTES`].
    pub is_cut: bool,
}

/// A page of tasks ends before the one that would take it past this, unless that is its first.
pub const PAGE_BYTES: usize = 16 << 20;
/// How many tasks or contexts retention looks at together.
pub const REMOVAL_BATCH: usize = 200;

#[async_trait]
pub trait TaskStore: Send + Sync {
    /// Applies the writes in order, all or none, and returns once they are durable. A write with
    /// a message also stores its context. A terminal task, or a later revision, is never overwritten.
    async fn write(&self, batch: &[Write]) -> Result<Vec<Written>, StoreError>;

    async fn get(&self, task_id: &TaskId) -> Result<Option<TaskRecord>, StoreError>;

    async fn list(&self, query: &Query) -> Result<Listing, StoreError>;

    async fn sessions_with_unfinished_tasks(&self)
    -> Result<Vec<(AgentId, SessionId)>, StoreError>;

    async fn unfinished(&self, session_id: &SessionId) -> Result<Vec<TaskRecord>, StoreError>;

    async fn count_unfinished(
        &self,
        owner: &CallerId,
        except: &[TaskId],
    ) -> Result<usize, StoreError>;

    async fn context(
        &self,
        namespace: &Namespace,
        context_id: &ContextId,
    ) -> Result<Option<Context>, StoreError>;

    async fn context_of(&self, session_id: &SessionId) -> Result<Option<Context>, StoreError>;

    /// At those agents, or at all.
    async fn sessions_of(
        &self,
        owner: &CallerId,
        agents: Option<&[AgentId]>,
    ) -> Result<Vec<SessionId>, StoreError>;

    /// Each that has a context or a task.
    async fn namespaces(&self) -> Result<Vec<Namespace>, StoreError>;

    /// Stores a context that has no task. False if its session or its id is taken.
    async fn add_context(&self, context: &Context) -> Result<bool, StoreError>;

    async fn message(
        &self,
        namespace: &Namespace,
        message_id: &str,
    ) -> Result<Option<SeenMessage>, StoreError>;

    /// Some of the tasks without work whose status is older than that, oldest first.
    async fn ended_before(
        &self,
        time: Timestamp,
        after: Option<&Cursor>,
    ) -> Result<Vec<TaskRecord>, StoreError>;

    /// With their messages. One that has been written since is left.
    async fn remove(&self, records: &[TaskRecord]) -> Result<(), StoreError>;

    /// Some of the contexts that were made before that, in the order of their sessions' ids.
    async fn contexts_before(
        &self,
        time: Timestamp,
        after: &SessionId,
    ) -> Result<Vec<Context>, StoreError>;

    /// Those that are not named for their contexts' sessions.
    async fn shared_workspaces(&self) -> Result<Vec<std::path::PathBuf>, StoreError>;

    /// The sessions keep their owners, under context ids that no caller can choose.
    async fn detach(&self, sessions: &[SessionId]) -> Result<(), StoreError>;

    /// With `keeps_owners`, for sessions that dsh still has, they only leave [`Self::contexts_before`].
    async fn remove_contexts(
        &self,
        sessions: &[SessionId],
        keeps_owners: bool,
    ) -> Result<(), StoreError>;
}
