//! Redis, as a task store and as a cluster's record of claims, spending and chats. What must be atomic is a script.

mod chats;
mod check;
mod claims;
mod pool;
mod spending;
mod tasks;

use super::StoreError;
pub use chats::SharedChats;
pub use check::check_cluster;
pub use claims::{Answer, Claim, ClaimRequest, Claims, Node, Nodes, Refusal, View};
use pool::Connection;
pub use pool::Redis;
pub use spending::SharedSpending;
pub use tasks::RedisTasks;

impl From<redis::RedisError> for StoreError {
    fn from(error: redis::RedisError) -> Self {
        Self(format!("Redis: {error}"))
    }
}
