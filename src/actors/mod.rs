//! The actors, one to a file or folder. Each is reached through a handle, which also keeps its store
//! private. `docs/architecture.md` shows how they connect.

pub mod archiver;
pub mod audit;
mod batch_writer;
pub mod cluster;
pub mod directory;
pub mod exporter;
pub mod group;
pub mod heartbeat;
pub mod journal;
pub mod ledger;
pub mod mailbox;
pub mod mirror;
pub mod mux;
pub mod pool;
pub mod publisher;
pub mod pusher;
pub mod quota;
pub mod registry;
pub mod repos;
pub mod retention;
pub mod rpc;
pub mod session;
mod sink;
pub mod stream;
pub mod tasks;
pub mod worker;
