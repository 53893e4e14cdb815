//! What each node of a cluster has counted for each caller this month.
//!
//! A node writes its whole figure and never an increase, so a write may be repeated, and what Redis loses comes back.

use std::collections::HashMap;

use jiff::civil::Date;
use redis::AsyncCommands;
use serde::{Deserialize, Serialize};

use super::Redis;
use crate::domain::budget::Spending;
use crate::ids::CallerId;
use crate::stores::StoreError;

/// Past the end of any month.
const TTL_SECONDS: i64 = 35 * 86_400;

#[derive(Serialize, Deserialize)]
struct Figure {
    day: Date,
    #[serde(flatten)]
    spending: Spending,
}

#[derive(Clone)]
pub struct SharedSpending {
    pub redis: Redis,
    pub key_prefix: String,
    pub node: String,
}

impl SharedSpending {
    pub async fn publish(
        &self,
        today: Date,
        all: &[(CallerId, Spending)],
    ) -> Result<(), StoreError> {
        let mut commands = redis::pipe();
        for (caller, spending) in all {
            let (key, figure) =
                (self.key(caller, today), Figure { day: today, spending: *spending });
            commands
                .hset(&key, &self.node, serde_json::to_string(&figure)?)
                .expire(&key, TTL_SECONDS);
        }
        Ok(commands.exec_async(&mut *self.redis.connection().await?).await?)
    }

    /// By node, without this one.
    pub async fn of_others(
        &self,
        caller: &CallerId,
        today: Date,
    ) -> Result<Vec<(String, Spending)>, StoreError> {
        let figures: HashMap<String, String> =
            self.redis.connection().await?.hgetall(self.key(caller, today)).await?;
        let read = |(node, json): (String, String)| {
            let Figure { day, spending } = serde_json::from_str(&json).ok()?;
            let tokens_today = if day == today { spending.tokens_today } else { 0 };
            Some((node, Spending { tokens_today, ..spending }))
        };
        Ok(figures.into_iter().filter(|(node, _)| *node != self.node).filter_map(read).collect())
    }

    pub(super) fn key(&self, caller: &CallerId, today: Date) -> String {
        format!("{}:spending:{}:{}", self.key_prefix, today.strftime("%Y-%m"), caller.as_stored())
    }
}
