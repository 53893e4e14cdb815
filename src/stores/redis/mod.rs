//! Redis, as a task store and as a cluster's record of claims, spending and chats. What must be atomic is a script.

mod chats;
mod claims;
mod spending;
mod tasks;

use std::time::Duration;

use bb8_redis::RedisConnectionManager;
use bb8_redis::bb8::{Pool, PooledConnection};

use super::StoreError;
pub use chats::SharedChats;
pub use claims::{Answer, Claim, ClaimRequest, Claims, Node, Nodes, Refusal, View};
pub use spending::SharedSpending;
pub use tasks::RedisTasks;

const CONNECTIONS: u32 = 16;
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// The client's own half second is too little for a large task.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

type Connection<'a> = PooledConnection<'a, RedisConnectionManager>;

impl From<redis::RedisError> for StoreError {
    fn from(error: redis::RedisError) -> Self {
        Self(format!("Redis: {error}"))
    }
}

#[derive(Clone)]
pub struct Redis(Pool<RedisConnectionManager>);

impl Redis {
    /// Connects when it is first used.
    pub fn new(url: &str) -> Result<Self, StoreError> {
        let pool = Pool::builder().max_size(CONNECTIONS).connection_timeout(CONNECT_TIMEOUT);
        Ok(Self(pool.build_unchecked(RedisConnectionManager::new(url)?)))
    }

    /// Runs a script, which some servers and users may not.
    pub async fn check(&self) -> Result<(), StoreError> {
        Ok(redis::Script::new("return 1").invoke_async(&mut *self.connection().await?).await?)
    }

    async fn connection(&self) -> Result<Connection<'_>, StoreError> {
        let Ok(mut connection) = self.0.get().await else {
            // The pool only says that it timed out. A connection of our own shows why.
            self.0.dedicated_connection().await?;
            return Err(StoreError("Redis: every connection is busy".to_owned()));
        };
        connection.set_response_timeout(REPLY_TIMEOUT);
        Ok(connection)
    }
}
