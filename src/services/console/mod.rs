//! The streams that only the console reads. It changes things through the gateway and A2A alone.

mod conversation;
mod sessions;
mod tasks;
mod views;
pub mod workspace;

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::access::Requester;
use super::gateway::{Gateway, GatewayError, Items, typed};
use super::health::Health;
use crate::config::Role;
use crate::time::Timestamp;
pub use conversation::{Conversations, Target};
pub use sessions::SessionLists;
pub use tasks::{NAMESPACES_PATH, TaskPages};

/// What the console's routes begin with.
pub const PATH: &str = "/console";
const HEALTH_EVERY: Duration = Duration::from_secs(1);
const PULSE_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Console {
    pub gateway: Gateway,
    pub sessions: SessionLists,
    pub conversations: Conversations,
    pub tasks: TaskPages,
    pub health: Health,
}

impl Console {
    /// Opens one of the console's streams, or one of the gateway's.
    pub async fn open(
        &self,
        requester: &Requester,
        endpoint: &str,
        args: Value,
    ) -> Result<Items, GatewayError> {
        let (caller, remote) = (requester.caller.clone(), &self.gateway.remote);
        match endpoint {
            "sessions" => {
                let own = self.sessions.clone().watch(caller, typed(&args, "")?);
                Ok(stream::select(own, remote.streams_of_all(requester, (PATH, "sessions"), args))
                    .boxed_local())
            }
            "conversation" | "history" => {
                let target: Target = typed(&args, "")?;
                if let Some(owner) = remote.owner_of(target.claimed_session()).await? {
                    return Ok(remote.stream(owner, requester, (PATH, endpoint), args));
                }
                if endpoint == "conversation" {
                    return self.conversations.watch(&caller, target).await;
                }
                let (before, is_stored) = (typed(&args, "/before")?, typed(&args, "/isStored")?);
                Ok(stream::iter([self
                    .conversations
                    .history(&caller, &target, before, is_stored)
                    .await])
                .boxed_local())
            }
            "tasks" => Ok(self.tasks.clone().watch(requester.clone(), typed(&args, "")?)),
            "health" if caller.has(Role::Admin) => {
                let health = self.health.clone();
                Ok(views::every(HEALTH_EVERY, async move || Ok(health.report().await)))
            }
            "health" => {
                Err(GatewayError::Forbidden("health needs a token with the role admin".into()))
            }
            // A page cannot see pings, so it has no other way to notice a dead connection.
            "pulse" => Ok(views::every(PULSE_EVERY, async || Ok(Timestamp::now()))),
            _ => self.gateway.open(requester, endpoint, args).await,
        }
    }
}
