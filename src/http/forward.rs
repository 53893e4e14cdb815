//! Passes a request on to the node of the cluster that owns what it is about.

use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::access::Denied;
use super::{Shared, header};
use crate::a2a::{A2aError, Version};
use crate::actors::cluster::Peer;
use crate::actors::rpc::{Claimed, Owner, Place};
use crate::auth::same_secret;
use crate::domain::caller::Caller;
use crate::text::root_cause;

const SECRET_HEADER: &str = "x-relay-secret";
const VISIT_HEADER: &str = "x-relay-visit";
const REQUEST_HEADERS: [&str; 4] =
    ["content-type", "content-encoding", "traceparent", Version::HEADER];
/// These describe one hop, or are added again on the way out.
const DROPPED_HEADERS: [&str; 4] = ["connection", "content-length", "date", "transfer-encoding"];

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Streams have keep-alives, but a message's file URLs are fetched before its answer begins.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(90);
/// For a read that the store can answer too.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// What a forwarded request says of the original.
#[derive(Serialize, Deserialize)]
pub struct Visit {
    /// The node that it is meant for. Another may have taken over the address.
    node: String,
    pub caller: Caller,
    /// Where the caller reached the cluster.
    pub url: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreached {
    #[error(
        "node {0}, which owns this, is down ({1}); it goes on when that node is back or released"
    )]
    Down(String, String),
    #[error("this has just moved to another node")]
    Moved,
}

impl From<Unreached> for A2aError {
    fn from(error: Unreached) -> Self {
        Self::Unavailable(error.to_string())
    }
}

pub enum Routed {
    Here(Claimed),
    Answered(HttpResponse),
}

pub fn client() -> reqwest::Result<reqwest::Client> {
    // A proxy from the environment would be handed the secret. A node closes idle connections after 5 s.
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let client = client.connect_timeout(CONNECT_TIMEOUT).read_timeout(SILENCE_TIMEOUT);
    client.pool_idle_timeout(Duration::from_secs(2)).build()
}

impl Shared {
    /// `None` for a request that does not say that it comes from another node.
    pub(super) fn visit(&self, request: &HttpRequest) -> Option<Result<Visit, Denied>> {
        let (secret, cluster) =
            (header(request, SECRET_HEADER)?, &self.operations.services.cluster);
        let read = || {
            let json = URL_SAFE_NO_PAD.decode(header(request, VISIT_HEADER)?).ok()?;
            let visit: Visit = serde_json::from_slice(&json).ok()?;
            let is_for_us = visit.node == cluster.as_ref()?.id();
            (is_for_us && same_secret(self.config().cluster.secret.expose(), secret))
                .then_some(visit)
        };
        Some(read().ok_or(Denied::Stranger))
    }

    /// The headers with which `peer` takes a request as the caller's.
    pub(super) fn credentials(
        &self,
        peer: &Peer,
        caller: &Caller,
        url: String,
    ) -> [(&'static str, String); 2] {
        let visit = Visit { node: peer.id.clone(), caller: caller.clone(), url };
        let visit = URL_SAFE_NO_PAD.encode(serde_json::to_vec(&visit).unwrap_or_default());
        [(SECRET_HEADER, self.config().cluster.secret.expose().to_owned()), (VISIT_HEADER, visit)]
    }

    pub(super) async fn route(
        &self,
        place: Place,
        request: &HttpRequest,
        caller: &Caller,
        body: Bytes,
    ) -> Result<Routed, Unreached> {
        let Owner { peer, fallback } = match place {
            Place::Here(claimed) => return Ok(Routed::Here(claimed)),
            Place::There(owner) => owner,
        };
        let passing = self.pass_on(&peer, request, caller, body);
        let Some(claimed) = fallback else { return Ok(Routed::Answered(relayed(passing.await?))) };
        Ok(match tokio::time::timeout(READ_TIMEOUT, passing).await {
            Ok(Ok(response)) => Routed::Answered(relayed(response)),
            _ => Routed::Here(claimed),
        })
    }

    pub(super) async fn pass_on(
        &self,
        peer: &Peer,
        request: &HttpRequest,
        caller: &Caller,
        body: Bytes,
    ) -> Result<reqwest::Response, Unreached> {
        let down = |why: String| Unreached::Down(peer.id.clone(), why);
        if self.visit(request).is_some() {
            return Err(Unreached::Moved);
        }
        if peer.is_silent {
            return Err(down("it has stopped beating".to_owned()));
        }
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let method = request.method().as_str().parse().unwrap_or_default();
        let mut passed = self.peers.request(method, format!("{}{target}", peer.url)).body(body);
        let kept = REQUEST_HEADERS
            .into_iter()
            .filter_map(|name| Some((name, header(request, name)?.to_owned())));
        for (name, value) in kept.chain(self.credentials(peer, caller, self.own_url(request))) {
            passed = passed.header(name, value);
        }
        self.operations.services.metrics.cluster_forwards.inc();
        let response =
            passed.send().await.map_err(|error| down(root_cause(&error.without_url())))?;
        if response.status().as_u16() == StatusCode::MISDIRECTED_REQUEST.as_u16() {
            return Err(down("its address has another node, or another cluster.secret".to_owned()));
        }
        Ok(response)
    }
}

/// If the owner dies in mid-stream, the caller's connection breaks as it would have with the owner.
pub fn relayed(response: reqwest::Response) -> HttpResponse {
    let status = StatusCode::from_u16(response.status().as_u16());
    let mut relayed = HttpResponse::build(status.unwrap_or(StatusCode::BAD_GATEWAY));
    for (name, value) in response.headers() {
        if !DROPPED_HEADERS.contains(&name.as_str()) {
            relayed.append_header((name.as_str(), value.as_bytes()));
        }
    }
    relayed.streaming(response.bytes_stream().map_err(reqwest::Error::without_url))
}
