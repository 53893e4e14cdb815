//! The actors, one to a file or folder. `docs/architecture.md` shows how they connect.

pub mod archiver;
pub mod cluster;
pub mod console;
pub mod directory;
pub mod exporter;
mod feed;
pub mod gateway;
pub mod group;
pub mod import;
pub mod journal;
pub mod launcher;
pub mod link;
pub mod mirror;
mod outbox;
pub mod publisher;
pub mod pusher;
pub mod quota;
pub mod registry;
pub mod rpc;
mod session;
mod sink;
pub mod stream;
pub mod task_store;
pub mod watcher;

use std::sync::Arc;

use crate::config::Frozen;
use crate::dsh::Model;
use crate::metrics::Metrics;

/// The handles that sessions and operations work through.
#[derive(Clone)]
pub struct Services {
    /// As at the start. What SIGHUP reloads reaches its users by a channel.
    pub config: Arc<Frozen>,
    pub agent: Arc<crate::domain::agent::AgentProfile>,
    pub metrics: Arc<Metrics>,
    pub dsh: link::Dsh,
    pub tasks: task_store::Tasks,
    pub journal: journal::Journal,
    pub directory: directory::Directory,
    /// With a task store in Redis or GCS.
    pub publisher: Option<publisher::Publisher>,
    pub archiver: Option<archiver::Archiver>,
    pub cluster: Option<cluster::Cluster>,
    /// `agent.provider` and `agent.model`, as found in dsh's catalog.
    pub model: Option<Model>,
}
