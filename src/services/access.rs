//! Who is calling, and whether they are let in.

use std::collections::HashMap;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::oidc::{Issuer, IssuerError, TokenError, Verified, is_jwt};
use crate::a2a::Version;
use crate::actors::audit::Audit;
use crate::config::{LiveSettings, Oidc, Role, Token};
use crate::domain::audit::{Action, Entry};
use crate::domain::caller::Caller;
use crate::domain::claims::{NoCaller, caller_of};
use crate::ids::{AgentId, CallerId};
use crate::metrics::Metrics;
use crate::secret::Secret;
use crate::time::Timestamp;

/// Of the protected-resource metadata (RFC 9728), which tells a client where to get a token.
pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";
/// An open socket's token is checked again this often, since the issuer may have withdrawn its key.
const RECHECK_EVERY: Duration = Duration::from_mins(5);

#[derive(Debug, thiserror::Error)]
pub enum Denied {
    /// With the URL of the protected-resource metadata, if there is any.
    #[error("{0}")]
    Unknown(Unknown, Option<String>),
    #[error("this needs a token with the role {}", .0.name())]
    Role(Role),
    #[error("this token may not use the agent {0}")]
    Agent(AgentId),
    #[error("no entry of auth.oidc.roles fits this token's claims")]
    NoRole(CallerId),
    #[error("this is not the node that was meant, or cluster.secret differs")]
    WrongNode,
    #[error("this token has made too many requests (limits.requests_per_minute)")]
    TooFast { wait: Duration },
    #[error("no token can be checked, since {0}")]
    NoKeys(IssuerError),
}

/// Why a request has no caller.
#[derive(Debug, thiserror::Error)]
pub enum Unknown {
    #[error("send one of the relay's tokens as Authorization: Bearer TOKEN")]
    Token,
    #[error("the token of {0:?} expired at {1}")]
    Expired(String, Timestamp),
    #[error(transparent)]
    Jwt(TokenError),
    #[error(transparent)]
    Claims(NoCaller),
}

impl From<Unknown> for Denied {
    fn from(cause: Unknown) -> Self {
        Self::Unknown(cause, None)
    }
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

/// What a request asks for, and from where.
pub struct Purpose<'a> {
    pub role: Role,
    pub agent: Option<&'a AgentId>,
    /// These two are for the audit log. This gives the route's pattern, since a path may hold anything.
    pub route: Box<dyn Fn() -> String + 'a>,
    pub address: Option<IpAddr>,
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
    pub settings: LiveSettings,
    pub issuer: Issuer,
    pub rates: Rates,
    /// In a cluster, this node's id and `cluster.secret`.
    pub node: Option<(String, Secret)>,
    /// What the plugin in a launched dsh signs in with.
    pub capture_token: Secret,
    pub audit: Audit,
    pub metrics: Arc<Metrics>,
}

/// Each caller's rate of requests. Each node of a cluster counts for itself.
#[derive(Clone)]
pub struct Rates {
    default: NonZeroU32,
    counts: Arc<Mutex<HashMap<(CallerId, NonZeroU32), DefaultDirectRateLimiter>>>,
}

impl Rates {
    pub fn new(per_minute: u32) -> Self {
        Self {
            default: NonZeroU32::new(per_minute).unwrap_or(NonZeroU32::MIN),
            counts: Arc::default(),
        }
    }

    pub fn count_request(&self, caller: &Caller) -> Result<(), Denied> {
        if caller.is_anonymous() {
            return Ok(());
        }
        let limit = caller.limits.requests_per_minute.unwrap_or(self.default);
        let mut counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        let rate = counts
            .entry((caller.id.clone(), limit))
            .or_insert_with(|| RateLimiter::direct(Quota::per_minute(limit)));
        rate.check()
            .map_err(|until| Denied::TooFast { wait: until.wait_time_from(rate.clock().now()) })
    }
}

impl Access {
    /// A request that another node passes on has been counted there.
    pub async fn authenticate(
        &self,
        credentials: Credentials<'_>,
        purpose: Purpose<'_>,
    ) -> Result<Requester, Denied> {
        let requester = match credentials {
            Credentials::Forwarded(Forwarding { caller, url, version, .. }) => {
                Requester { caller, url, is_forwarded: true, original_version: version }
            }
            Credentials::Token(token, url) => {
                let caller = match self.identify(token).await {
                    Ok((caller, _)) => caller,
                    Err(Denied::Unknown(cause, _)) => {
                        if token.is_some() {
                            self.note_failed_sign_in(&cause, &purpose);
                        }
                        return Err(Denied::Unknown(
                            cause,
                            self.oidc().map(|_| format!("{url}{METADATA_PATH}")),
                        ));
                    }
                    Err(Denied::NoRole(id)) => {
                        return Err(self.refuse(&id, Denied::NoRole(id.clone()), &purpose));
                    }
                    Err(denied) => return Err(denied),
                };
                self.rates.count_request(&caller)?;
                Requester { caller, url, is_forwarded: false, original_version: None }
            }
        };
        self.authorize(&requester.caller, &purpose).map(|()| requester)
    }

    /// Called by itself where only the body names the agent.
    pub fn authorize(&self, caller: &Caller, purpose: &Purpose) -> Result<(), Denied> {
        let denied = match purpose.agent.filter(|agent| !caller.may_use(agent)) {
            _ if !caller.has(purpose.role) => Denied::Role(purpose.role),
            Some(agent) => Denied::Agent(agent.clone()),
            None => return Ok(()),
        };
        Err(self.refuse(&caller.id, denied, purpose))
    }

    /// `cause` must not repeat what was presented.
    pub fn note_failed_sign_in(&self, cause: &dyn std::fmt::Display, purpose: &Purpose) {
        self.metrics.sign_in_failures.inc();
        self.audit.record(
            purpose.describe(Entry::new(Action::SignInFailure).with("cause", &cause.to_string())),
        );
    }

    fn refuse(&self, caller: &CallerId, denied: Denied, purpose: &Purpose) -> Denied {
        self.audit.record(purpose.describe(
            Entry::new(Action::AccessRefusal).of(caller).with("cause", &denied.to_string()),
        ));
        denied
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

    /// Everyone is then the anonymous caller.
    pub fn is_open(&self) -> bool {
        self.settings.borrow().auth.is_open()
    }

    pub fn oidc(&self) -> Option<Oidc> {
        Some(&self.settings.borrow().auth.oidc).filter(|oidc| oidc.is_on()).cloned()
    }

    /// Whether it is one of the settings' tokens, or has the form of the issuer's.
    pub fn may_be_token(&self, presented: &str) -> bool {
        let auth = &self.settings.borrow().auth;
        find(&auth.tokens, presented).is_some() || (auth.oidc.is_on() && is_jwt(presented))
    }

    /// Whether this is the token of the launched dsh, which hands over its model requests.
    pub fn is_capture_token(&self, presented: &str) -> bool {
        self.capture_token.matches(presented)
    }

    /// Waits until `token` expires, or for a reload after which it no longer gives that caller the same rights.
    pub async fn revoked(&self, token: Option<&str>, caller: &Caller) {
        let mut settings = self.settings.clone();
        let is_same = |now: &Caller| {
            (&now.id, now.role, &now.agents) == (&caller.id, caller.role, &caller.agents)
        };
        loop {
            settings.mark_unchanged();
            let Some((_, expires)) =
                self.identify(token).await.ok().filter(|(now, _)| is_same(now))
            else {
                return;
            };
            let left = expires.map_or(RECHECK_EVERY, |time| time.since(Timestamp::now()));
            tokio::select! {
                Ok(()) = settings.changed() => {}
                () = tokio::time::sleep(left.min(RECHECK_EVERY)) => {}
            }
        }
    }

    /// The caller who holds `presented`, and until when.
    async fn identify(
        &self,
        presented: Option<&str>,
    ) -> Result<(Caller, Option<Timestamp>), Denied> {
        let settings = self.settings.borrow().clone();
        let auth = &settings.auth;
        if auth.is_open() {
            return Ok((Caller::anonymous(), None));
        }
        let presented = presented.ok_or(Unknown::Token)?;
        if let Some(token) = find(&auth.tokens, presented) {
            return match token.expires.filter(|time| *time <= Timestamp::now()) {
                Some(time) => Err(Unknown::Expired(token.name.clone(), time).into()),
                None => Ok((Caller::holder_of(token), token.expires)),
            };
        }
        if !auth.oidc.is_on() || !is_jwt(presented) {
            return Err(Unknown::Token.into());
        }
        let Verified { claims, expires } =
            self.issuer.verify(presented, &auth.oidc).await.map_err(|error| match error {
                TokenError::NoKeys(cause) => Denied::NoKeys(cause),
                error => Unknown::Jwt(error).into(),
            })?;
        match caller_of(&claims, &auth.oidc) {
            Ok(caller) => Ok((caller, Some(expires))),
            Err(NoCaller::Role(id)) => Err(Denied::NoRole(id)),
            Err(error) => Err(Unknown::Claims(error).into()),
        }
    }
}

impl Purpose<'_> {
    fn describe(&self, entry: Entry) -> Entry {
        let address = self.address.map(|address| address.to_string()).unwrap_or_default();
        self.agent
            .into_iter()
            .fold(entry, Entry::agent)
            .with("route", &(self.route)())
            .with("address", &address)
    }
}

fn find<'a>(tokens: &'a [Token], presented: &str) -> Option<&'a Token> {
    let presented = Sha256::digest(presented);
    let matches =
        |token: &Token| token.digest().is_some_and(|digest| digest.ct_eq(&presented).into());
    // Every token is compared, so that the time taken does not tell which one it was.
    tokens.iter().fold(None, |found, token| if matches(token) { Some(token) } else { found })
}
