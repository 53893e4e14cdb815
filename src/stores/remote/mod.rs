//! Task stores outside the relay, in dsh-a2a's formats. They are written behind `relay.db`, and read
//! for the tasks that it lacks.

mod encoding;
mod outbox;

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Query, StoreError};
use crate::a2a::Task;
use crate::domain::context::Namespace;
use crate::ids::TaskId;
pub use encoding::Summary;
pub use outbox::{TaskOutbox, Unsent};

/// Whose tasks a key or an object name is among.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope(String);

impl Scope {
    /// The anonymous caller has the scope of dsh-a2a's one caller.
    pub fn of(tenant: &str, namespace: &Namespace) -> Self {
        let user = namespace.owner.name().unwrap_or("unknown");
        Self(hex::encode(namespace.digest_of([tenant, user])))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let is_hex = text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        (text.len() == 64 && is_hex).then(|| Self(text.to_owned()))
    }

    /// Early versions of dsh-a2a had no scopes. Their records count as this one's.
    pub fn includes_unscoped(&self) -> bool {
        *self == Self::of("", &Namespace::default())
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RemoteTask {
    pub task: Task,
    /// Absent from dsh-a2a's records.
    pub mark: Option<Mark>,
}

/// What a relay adds to a record's summary. Its JSON is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mark {
    /// The id of the `relay.db` that the task was in.
    pub writer: String,
    pub revision: u32,
    /// That relay still had work to do on it.
    pub unfinished: bool,
}

#[derive(Debug, Default)]
pub struct RemotePage {
    /// Newest status first.
    pub tasks: Vec<RemoteTask>,
    /// Of all pages.
    pub total: u64,
    /// It has ended early for its size.
    pub is_cut: bool,
}

/// No method tries again after an outage or waits without end. Its caller does the retrying.
#[async_trait]
pub trait RemoteTasks: Send + Sync {
    /// Changes nothing unless the task [supersedes](Summary::supersedes) what is stored.
    async fn put(&self, scope: &Scope, task: &RemoteTask) -> Result<(), StoreError>;

    async fn get(&self, scope: &Scope, task_id: &TaskId) -> Result<Option<RemoteTask>, StoreError>;

    /// One that is not there is no error.
    async fn remove(&self, scope: &Scope, task_id: &TaskId) -> Result<(), StoreError>;

    /// The scope stands in for the query's namespace. A record that cannot be read is logged and left out.
    async fn list(&self, scope: &Scope, query: &Query) -> Result<RemotePage, StoreError>;

    /// Whether the store still has all that it had when [`Self::remember`] was told that many rounds.
    async fn remembers(&self, relay_id: &str, rounds: u64) -> Result<bool, StoreError>;

    async fn remember(&self, relay_id: &str, rounds: u64) -> Result<(), StoreError>;

    /// Makes it remember one more round, unless it has lost any of those before. That loss would be hidden.
    async fn count_round(&self, relay_id: &str, before: u64) -> Result<(), StoreError>;

    /// Makes a small write that is about no task, which tells an outage from a task that is refused.
    async fn probe(&self, relay_id: &str) -> Result<(), StoreError>;

    /// How long a caller must leave between two writes of one task.
    fn pace(&self) -> Duration;
}
