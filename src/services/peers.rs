//! Requests to the other nodes of a cluster, in the name of a caller.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::header::{HeaderMap, HeaderName};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::access::{Forwarding, Requester};
use crate::a2a::{A2aError, Version};
use crate::actors::cluster::{Cluster, Peer};
use crate::dsh::socket::{self, Socket};
use crate::metrics::Metrics;
use crate::secret::Secret;
use crate::text::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Streams have keep-alives, but a message's file URLs are fetched before its answer begins.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(90);
const GATHER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error(
        "node {0}, which owns this, is down ({1}); it goes on when that node is back or released"
    )]
    Down(String, String),
    #[error("this has just moved to another node")]
    Moved,
}

impl PeerError {
    pub fn down(peer: &Peer, cause: impl ToString) -> Self {
        Self::Down(peer.id.clone(), cause.to_string())
    }

    pub fn failed(peer: &Peer, error: reqwest::Error) -> Self {
        Self::down(peer, root_cause(&error.without_url()))
    }
}

impl From<PeerError> for A2aError {
    fn from(error: PeerError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

#[derive(Clone)]
pub struct Peers {
    http: reqwest::Client,
    secret: Secret,
    metrics: Arc<Metrics>,
}

/// A request to another node, without its credentials.
pub struct PeerRequest<'a> {
    peers: &'a Peers,
    peer: &'a Peer,
    http: RequestBuilder,
    version: Option<Version>,
}

impl Peers {
    pub fn new(secret: Secret, metrics: Arc<Metrics>) -> reqwest::Result<Self> {
        Ok(Self { http: Self::client()?, secret, metrics })
    }

    pub fn client() -> reqwest::Result<reqwest::Client> {
        // A proxy from the environment would be handed the secret.
        let client =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let client = client.connect_timeout(CONNECT_TIMEOUT).read_timeout(SILENCE_TIMEOUT);
        client.pool_idle_timeout(Duration::from_secs(2)).build()
    }

    pub fn request<'a>(&'a self, peer: &'a Peer, method: Method, path: &str) -> PeerRequest<'a> {
        let http = self.http.request(method, format!("{}{path}", peer.url));
        PeerRequest { peers: self, peer, http, version: None }
    }

    /// What every other node answers to a GET, and the ids of those that give no answer. A request that was
    /// passed on is for this node alone.
    pub async fn gather<T: DeserializeOwned>(
        &self,
        cluster: Option<&Cluster>,
        requester: &Requester,
        path: &str,
        query: &impl Serialize,
    ) -> (Vec<T>, Vec<String>) {
        let ask = async |peer: Peer| {
            let request = self
                .request(&peer, Method::GET, path)
                .with(|it| it.query(query).timeout(GATHER_TIMEOUT));
            let answer = async {
                request.send_as(requester).await.ok()?.error_for_status().ok()?.json().await.ok()
            };
            answer.await.ok_or(peer.id)
        };
        let peers =
            cluster.filter(|_| !requester.is_forwarded).map(Cluster::peers).unwrap_or_default();
        let (mut answers, mut missing) = (Vec::new(), Vec::new());
        for answer in join_all(peers.into_iter().map(ask)).await {
            answer.map_or_else(|node| missing.push(node), |answer| answers.push(answer));
        }
        (answers, missing)
    }

    /// Opens the multiplexed WebSocket whose route begins with `base`.
    pub async fn dial(
        &self,
        peer: &Peer,
        requester: &Requester,
        base: &str,
    ) -> Result<Socket, PeerError> {
        let headers = self.credentials(peer, requester, None)?;
        socket::dial(&format!("{}{base}", peer.url), headers)
            .await
            .map_err(|cause| PeerError::down(peer, cause))
    }

    /// The headers with which `peer` takes a request as the caller's.
    fn credentials(
        &self,
        peer: &Peer,
        requester: &Requester,
        version: Option<Version>,
    ) -> Result<HeaderMap, PeerError> {
        if requester.is_forwarded {
            return Err(PeerError::Moved);
        }
        let (caller, url) = (requester.caller.clone(), requester.url.clone());
        let forwarding = Forwarding { node: peer.id.clone(), caller, url, version }.encode();
        let header = |(name, value): (_, &str)| {
            Some((HeaderName::from_static(name), value.try_into().ok()?))
        };
        let headers =
            [(Forwarding::SECRET_HEADER, self.secret.expose()), (Forwarding::HEADER, &forwarding)];
        Ok(headers.into_iter().filter_map(header).collect())
    }
}

impl PeerRequest<'_> {
    /// Adds a body, a query or headers.
    pub fn with(self, add: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        Self { http: add(self.http), ..self }
    }

    /// Says which version of A2A the caller spoke.
    pub fn for_version(self, version: Version) -> Self {
        Self { version: Some(version), ..self }
    }

    pub async fn send_as(self, requester: &Requester) -> Result<Response, PeerError> {
        let Self { peers, peer, http, version } = self;
        let credentials = peers.credentials(peer, requester, version)?;
        if peer.is_silent {
            return Err(PeerError::down(peer, "it has stopped beating"));
        }
        peers.metrics.cluster_forwards.inc();
        let response = http
            .headers(credentials)
            .send()
            .await
            .map_err(|error| PeerError::failed(peer, error))?;
        if response.status() == StatusCode::MISDIRECTED_REQUEST {
            return Err(PeerError::down(
                peer,
                "its address has another node, or another cluster.secret",
            ));
        }
        Ok(response)
    }
}
