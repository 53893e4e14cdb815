//! The streams that only the console reads. It changes things through the gateway and A2A alone.

mod conversation;
mod health;
mod sessions;
mod tasks;

use std::time::Duration;

use serde::Serialize;

use super::gateway::Gateway;
use super::gateway::mux::Items;
use super::mirror::Mirror;
use crate::domain::caller::Caller;
use crate::gateway::GatewayError;
pub use conversation::Target;

/// The console as one token sees it.
#[derive(Clone)]
pub struct Console {
    pub caller: Caller,
    pub gateway: Gateway,
    pub mirror: Mirror,
    pub settings: crate::config::LiveSettings,
}

/// Looks again and again, and gives each view that differs from the last. `None` is "as before".
pub fn keep_looking<View: Serialize>(
    pause: Duration,
    mut look: impl AsyncFnMut() -> Result<Option<View>, GatewayError> + 'static,
) -> Items {
    Box::pin(async_stream::try_stream! {
        let mut last = String::new();
        loop {
            if let Some(json) = look().await?.map(encode).filter(|json| *json != last) {
                last.clone_from(&json);
                yield json;
            }
            tokio::time::sleep(pause).await;
        }
    })
}

fn encode(item: impl Serialize) -> String {
    serde_json::to_string(&item).unwrap_or_default()
}
