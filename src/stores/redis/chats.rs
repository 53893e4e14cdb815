//! The chats of a cluster: a list for each hash of messages.

use std::time::Duration;

use redis::AsyncCommands;

use super::Redis;
use crate::stores::StoreError;

/// A list expires as a whole, so one that keeps getting new entries needs a bound.
const ALIKE_CHATS: isize = 1000;

#[derive(Clone)]
pub struct SharedChats {
    pub redis: Redis,
    pub key_prefix: String,
}

impl SharedChats {
    pub async fn put(&self, digest: &[u8], json: String, keep: Duration) -> Result<(), StoreError> {
        let (key, mut commands) = (self.key(digest), redis::pipe());
        commands
            .lpush(&key, json)
            .ltrim(&key, 0, ALIKE_CHATS - 1)
            .expire(&key, keep.as_secs() as i64);
        Ok(commands.exec_async(&mut *self.redis.connection().await?).await?)
    }

    pub async fn take(&self, digest: &[u8]) -> Result<Option<String>, StoreError> {
        Ok(self.redis.connection().await?.lpop(self.key(digest), None).await?)
    }

    pub async fn remove(&self, digest: &[u8], json: String) -> Result<bool, StoreError> {
        Ok(self.redis.connection().await?.lrem(self.key(digest), 1, json).await?)
    }

    fn key(&self, digest: &[u8]) -> String {
        format!("{}:chat:{}", self.key_prefix, hex::encode(digest))
    }
}
