//! The gateways of the other nodes of a cluster. Without a cluster there are none.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::SelectAll;
use futures_util::{SinkExt, StreamExt, stream};
use reqwest::{Method, Response, StatusCode};
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;

use super::Items;
use super::error::GatewayError;
use crate::a2a::TRY_AGAIN;
use crate::actors::cluster::{Cluster, Peer};
use crate::actors::directory::Directory;
use crate::dsh::frames::{ClientFrame, Payload, ServerFrame};
use crate::dsh::{Outcome, ServerResponse, UPLOAD};
use crate::ids::SessionId;
use crate::services::access::Requester;
use crate::services::peers::{PeerError, Peers};
use crate::text::root_cause;

/// For a call that goes to every node.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(10);
/// A node pings its sockets more often than this.
const SILENCE: Duration = Duration::from_secs(45);
const REJOIN_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct RemoteGateways {
    pub cluster: Option<Cluster>,
    pub peers: Peers,
    pub directory: Directory,
    /// What this gateway's routes begin with, on every node.
    pub path: String,
}

impl RemoteGateways {
    pub(super) fn peers(&self) -> Vec<Peer> {
        self.cluster.iter().flat_map(Cluster::peers).collect()
    }

    /// `None` unless another node has the session.
    pub async fn owner_of(&self, session_id: &SessionId) -> Result<Option<Peer>, GatewayError> {
        let Some(cluster) = &self.cluster else { return Ok(None) };
        match cluster.owner_of(session_id).await {
            // Nobody can be released without Redis, so what is here stays here.
            Err(_) if self.directory.owner_of(session_id).await?.is_some() => Ok(None),
            owner => Ok(owner?),
        }
    }

    pub(super) async fn call(
        &self,
        peer: &Peer,
        requester: &Requester,
        method: &str,
        args: &Value,
    ) -> Result<Outcome, GatewayError> {
        let request =
            self.peers.request(peer, Method::POST, &format!("{}/api/{method}", self.path));
        let response = request
            .with(|request| request.json(&json!({ "payload": Payload { args } })))
            .send_as(requester)
            .await?;
        read(peer, response, |response: ServerResponse| response.result).await
    }

    pub(super) async fn call_briefly(
        &self,
        peer: &Peer,
        requester: &Requester,
        method: &str,
        args: &Value,
    ) -> Result<Outcome, GatewayError> {
        let called = timeout(BRIEF_TIMEOUT, self.call(peer, requester, method, args)).await;
        called.map_err(|elapsed| PeerError::down(peer, elapsed))?
    }

    pub(super) async fn upload(
        &self,
        peer: &Peer,
        requester: &Requester,
        session_id: &SessionId,
        name: &str,
        bytes: Bytes,
    ) -> Result<Outcome, GatewayError> {
        let request =
            self.peers.request(peer, Method::POST, &format!("{}/api/{UPLOAD}", self.path));
        let request = request.with(|request| {
            request.query(&[("sessionId", session_id.as_str()), ("name", name)]).body(bytes)
        });
        read(peer, request.send_as(requester).await?, |outcome| outcome).await
    }

    /// One stream of another node's, on a socket of its own. `base` is what that socket's route begins with.
    pub fn stream(
        &self,
        peer: Peer,
        requester: &Requester,
        (base, endpoint): (&str, &str),
        args: Value,
    ) -> Items {
        let open = ClientFrame::Open { stream_id: "0", endpoint, payload: Payload { args } };
        let open = Message::text(serde_json::to_string(&open).unwrap_or_default());
        let (peers, requester, base) = (self.peers.clone(), requester.clone(), base.to_owned());
        Box::pin(async_stream::try_stream! {
            let mut socket = peers.dial(&peer, &requester, &base).await?;
            socket.send(open).await.map_err(|error| PeerError::down(&peer, root_cause(&error)))?;
            loop {
                let message = timeout(SILENCE, socket.next()).await.ok().flatten().and_then(Result::ok);
                let message = message.ok_or_else(|| PeerError::down(&peer, "its socket has closed"))?;
                let Message::Text(text) = message else { continue };
                match ServerFrame::parse(&text).map_err(|error| PeerError::down(&peer, error))? {
                    ServerFrame { value: Some(item), .. } => yield item.to_owned(),
                    ServerFrame { error: Some(refusal), .. } => Err(GatewayError::Dsh(refusal))?,
                    _ => break,
                }
            }
        })
    }

    /// The items of that stream on every other node, also on those that join or come back later. It has no errors.
    pub fn streams_of_all(
        &self,
        requester: &Requester,
        (base, endpoint): (&str, &'static str),
        args: Value,
    ) -> Items {
        if self.cluster.is_none() || requester.is_forwarded {
            return stream::empty().boxed_local();
        }
        let (remote, requester, base) = (self.clone(), requester.clone(), base.to_owned());
        Box::pin(async_stream::stream! {
            let (mut open, mut streams) = (HashSet::new(), SelectAll::new());
            let mut rejoin = tokio::time::interval(REJOIN_EVERY);
            loop {
                let (node, item): (String, Option<String>) = tokio::select! {
                    Some(next) = streams.next() => next,
                    _ = rejoin.tick() => {
                        let is_new = |peer: &Peer| !peer.is_silent && open.insert(peer.id.clone());
                        for peer in remote.peers().into_iter().filter(is_new) {
                            streams.push(labelled(peer.id.clone(), remote.stream(peer, &requester, (&base, endpoint), args.clone())));
                        }
                        continue;
                    }
                };
                match item {
                    Some(item) => yield Ok(item),
                    None => drop(open.remove(&node)),
                }
            }
        })
    }
}

/// Each item with its node, and `None` at the end.
fn labelled(
    node: String,
    items: Items,
) -> impl futures_util::Stream<Item = (String, Option<String>)> {
    let items = items.filter_map(|item| std::future::ready(item.ok())).map(Some);
    items.chain(stream::iter([None])).map(move |item| (node.clone(), item))
}

/// A refusal that came with a status of its own becomes the error that has that status.
async fn read<T: serde::de::DeserializeOwned>(
    peer: &Peer,
    response: Response,
    outcome: fn(T) -> Outcome,
) -> Result<Outcome, GatewayError> {
    let status = response.status();
    let outcome = outcome(response.json().await.map_err(|error| PeerError::failed(peer, error))?);
    let problem =
        || outcome.refusal().unwrap_or_default().message.trim_end_matches(TRY_AGAIN).to_owned();
    match status {
        StatusCode::PAYLOAD_TOO_LARGE => Err(GatewayError::TooLarge(problem())),
        StatusCode::TOO_MANY_REQUESTS => Err(GatewayError::Busy(problem())),
        StatusCode::SERVICE_UNAVAILABLE => Err(GatewayError::Unavailable(problem())),
        _ => Ok(outcome),
    }
}
