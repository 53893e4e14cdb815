//! Which node of a cluster each context, session and message belongs to.
//!
//! A claim names a node and that node's epoch, and is void once the epoch has moved on. So releasing
//! a node is one write. The JSON of nodes and claims is a stored format.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use redis::{AsyncCommands, Script};
use serde::{Deserialize, Serialize};

use super::Redis;
use crate::config;
use crate::ids::TaskId;
use crate::stores::StoreError;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("claims.lua")));

pub type Nodes = BTreeMap<String, Node>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub url: String,
    /// Rises when an admin releases the node.
    pub epoch: u64,
    /// Changes when Redis has lost data.
    pub era: u64,
    /// Redis has all of its claims.
    pub asserted: bool,
    pub released: bool,
    /// By Redis's clock, in epoch milliseconds.
    pub seen: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Claim {
    pub node: String,
    /// It was another node's, until that one was released.
    pub moved: bool,
    /// Of a message's content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The task that a message led to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskId>,
}

/// What a node knows. It goes with every call, so that the first after a loss puts it back.
#[derive(Clone, Debug, Default, Serialize)]
pub struct View {
    pub id: String,
    pub url: String,
    /// These two are those under which it last asserted its claims.
    pub epoch: u64,
    pub era: u64,
    pub serial: u64,
    pub nodes: Nodes,
}

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum ClaimRequest {
    Beat,
    /// A void claim is reported with an empty node.
    Look {
        subjects: BTreeMap<String, Claim>,
    },
    /// Takes those that nobody holds.
    Take {
        subjects: BTreeMap<String, Claim>,
    },
    /// The same, for what the node already has on its disk.
    Assert {
        subjects: BTreeMap<String, Claim>,
        last: bool,
    },
    /// Gives up a message that has led to no task.
    Withdraw {
        subject: String,
    },
    /// Refused unless the node has been silent for that many milliseconds.
    Release {
        node: String,
        silence: i64,
    },
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Refusal {
    /// This node has to assert its claims first.
    Rejoining,
    /// Another has.
    Unsettled,
    NoSuchNode,
    Alive,
}

#[derive(Debug, Deserialize)]
pub struct Answer {
    pub serial: u64,
    pub now: i64,
    pub nodes: Nodes,
    pub refusal: Option<Refusal>,
    #[serde(default)]
    pub claims: BTreeMap<String, Claim>,
}

pub struct Claims {
    redis: Redis,
    prefix: String,
}

impl Claims {
    /// How long the cluster knows a message. Its own node knows it for ever.
    pub const MESSAGE_LIFE: Duration = Duration::from_hours(7 * 24);

    pub fn new(settings: &config::Cluster) -> Result<Self, StoreError> {
        let redis = Redis::new(settings.redis_url.expose())?;
        Ok(Self { redis, prefix: settings.key_prefix.clone() })
    }

    /// Reads them without becoming one.
    pub async fn nodes(&self) -> Result<Nodes, StoreError> {
        let key = format!("{}:nodes", self.prefix);
        let stored: BTreeMap<String, String> = self.redis.connection().await?.hgetall(key).await?;
        stored.into_iter().map(|(id, json)| Ok((id, serde_json::from_str(&json)?))).collect()
    }

    pub async fn call(&self, view: &View, request: &ClaimRequest) -> Result<Answer, StoreError> {
        let key = |name| format!("{}:{name}", self.prefix);
        let mut call = SCRIPT.prepare_invoke();
        call.key(key("nodes")).key(key("serial")).arg(key("claim:"));
        call.arg(serde_json::to_string(view)?).arg(serde_json::to_string(request)?);
        call.arg(Self::MESSAGE_LIFE.as_secs());
        let answer: String = call.invoke_async(&mut *self.redis.connection().await?).await?;
        Ok(serde_json::from_str(&answer)?)
    }
}
