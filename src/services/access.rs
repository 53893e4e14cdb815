//! Who is calling, and whether they are let in.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use governor::clock::Clock;
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use serde::{Deserialize, Serialize};

use crate::a2a::Version;
use crate::config::{LiveSettings, Role, Token};
use crate::domain::caller::Caller;
use crate::ids::CallerId;
use crate::secret::Secret;

#[derive(Debug, thiserror::Error)]
pub enum Denied {
    #[error("send one of the relay's tokens as Authorization: Bearer TOKEN")]
    Unknown,
    #[error("this needs a token with the role {}", format!("{:?}", .0).to_lowercase())]
    Role(Role),
    #[error("this is not the node that was meant, or cluster.secret differs")]
    WrongNode,
    #[error("this token has made too many requests (limits.requests_per_minute)")]
    TooFast { wait: Duration },
}

/// A caller who has been let in, and how the request came.
#[derive(Clone, Debug)]
pub struct Requester {
    pub caller: Caller,
    /// The relay's URL as the caller can reach it.
    pub url: String,
    /// Another node has passed the request on, so it is not passed on again.
    pub is_forwarded: bool,
    /// Of the caller's own request, if a node has passed on an A2A operation.
    pub original_version: Option<Version>,
}

/// What a request shows to get in.
pub enum Credentials<'a> {
    /// With the URL at which the relay was reached.
    Token(Option<&'a str>, String),
    Forwarded(Forwarding),
}

/// What a request that one node passes to another says of the original. Nodes of other releases read its JSON.
#[derive(Serialize, Deserialize)]
pub struct Forwarding {
    /// The node that it is meant for. Another may have taken over the address.
    pub node: String,
    pub caller: Caller,
    /// Where the caller reached the cluster.
    pub url: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<Version>,
}

impl Forwarding {
    pub const HEADER: &str = "x-relay-visit";
    pub const SECRET_HEADER: &str = "x-relay-secret";

    pub fn encode(&self) -> String {
        URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).unwrap_or_default())
    }

    fn decode(header: &str) -> Option<Self> {
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(header).ok()?).ok()
    }
}

#[derive(Clone)]
pub struct Access {
    settings: LiveSettings,
    /// Each node of a cluster counts for itself.
    rate: Arc<DefaultKeyedRateLimiter<CallerId>>,
    /// In a cluster, this node's id and `cluster.secret`.
    node: Option<(String, Secret)>,
    /// What the plugin in a launched dsh signs in with.
    capture_token: Secret,
}

impl Access {
    pub fn new(
        settings: LiveSettings,
        requests_per_minute: u32,
        node: Option<(String, Secret)>,
        capture_token: Secret,
    ) -> Self {
        let rate =
            Quota::per_minute(NonZeroU32::new(requests_per_minute).unwrap_or(NonZeroU32::MIN));
        Self { settings, rate: Arc::new(RateLimiter::keyed(rate)), node, capture_token }
    }

    /// A request that another node passes on has been counted there.
    pub async fn authenticate(
        &self,
        credentials: Credentials<'_>,
        role: Role,
    ) -> Result<Requester, Denied> {
        let requester = match credentials {
            Credentials::Forwarded(Forwarding { caller, url, version, .. }) => {
                Requester { caller, url, is_forwarded: true, original_version: version }
            }
            Credentials::Token(token, url) => {
                let caller =
                    identify(&self.settings.borrow().tokens, token).ok_or(Denied::Unknown)?;
                self.count_request(&caller)?;
                Requester { caller, url, is_forwarded: false, original_version: None }
            }
        };
        if requester.caller.has(role) { Ok(requester) } else { Err(Denied::Role(role)) }
    }

    /// Reads the two headers of a request that says that it comes from another node.
    pub fn check_forwarding(&self, secret: &str, header: &str) -> Result<Forwarding, Denied> {
        let is_for_us = |forwarding: &Forwarding| {
            self.node
                .as_ref()
                .is_some_and(|(id, known)| forwarding.node == *id && known.matches(secret))
        };
        Forwarding::decode(header).filter(is_for_us).ok_or(Denied::WrongNode)
    }

    pub fn count_request(&self, caller: &Caller) -> Result<(), Denied> {
        if caller.is_anonymous() {
            return Ok(());
        }
        let checked = self.rate.check_key(&caller.id);
        checked.map_err(|until| Denied::TooFast {
            wait: until.wait_time_from(self.rate.clock().now()),
        })
    }

    pub fn has_tokens(&self) -> bool {
        !self.settings.borrow().tokens.is_empty()
    }

    pub fn is_token(&self, presented: &str) -> bool {
        self.has_tokens() && identify(&self.settings.borrow().tokens, Some(presented)).is_some()
    }

    /// Whether this is the token of the launched dsh, which hands over its model requests.
    pub fn is_capture_token(&self, presented: &str) -> bool {
        self.capture_token.matches(presented)
    }

    /// Waits for a reload after which `token` no longer stands for that caller.
    pub async fn revoked(&self, token: Option<&str>, caller: &Caller) {
        let mut settings = self.settings.clone();
        let is_same = |now: Caller| now.id == caller.id && now.role == caller.role;
        if settings
            .wait_for(|settings| !identify(&settings.tokens, token).is_some_and(is_same))
            .await
            .is_err()
        {
            std::future::pending::<()>().await;
        }
    }
}

/// The caller who holds `presented`. Without tokens, everyone is the anonymous caller.
fn identify(tokens: &[Token], presented: Option<&str>) -> Option<Caller> {
    if tokens.is_empty() {
        return Some(Caller::anonymous());
    }
    let presented = presented?;
    // Every token is compared, so that the time taken does not tell which one it was.
    let holder =
        tokens.iter().fold(
            None,
            |found, known| if known.token.matches(presented) { Some(known) } else { found },
        );
    holder.map(|token| Caller::new(CallerId::Named(token.name.as_str().into()), token.role))
}
