//! The gateway in a cluster: a session's calls and streams go to its node, and the rest to all.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use actix_web::HttpRequest;
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::{LocalBoxStream, SelectAll};
use futures_util::{SinkExt, StreamExt, stream};
use reqwest::header::HeaderName;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;

use super::streams::Visitor;
use crate::actors::cluster::{Peer, Subject};
use crate::actors::gateway::mux::Items;
use crate::domain::caller::Caller;
use crate::dsh::frames::{ClientFrame, Payload, ServerFrame};
use crate::dsh::{Outcome, socket};
use crate::gateway::GatewayError;
use crate::http::Shared;
use crate::http::forward::Unreached;
use crate::ids::SessionId;
use crate::text::root_cause;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A node pings its sockets more often than this.
const SILENCE: Duration = Duration::from_secs(45);
const REJOIN_EVERY: Duration = Duration::from_secs(1);

/// `None` unless another node has the session.
pub async fn owner_of(
    shared: &Shared,
    session_id: &SessionId,
) -> Result<Option<Peer>, GatewayError> {
    let services = &shared.operations.services;
    let Some(cluster) = &services.cluster else { return Ok(None) };
    match cluster.look(Subject::session(session_id)).await {
        Ok(claim) => Ok(claim.and_then(|claim| cluster.peer(&claim.node))),
        // Nobody can be released without Redis, so what is here stays here.
        Err(_) if services.directory.audience(session_id).await?.owner.is_some() => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// What each other node answers to the same call.
pub async fn ask_all(
    shared: &Shared,
    (request, body): (&HttpRequest, Bytes),
    caller: &Caller,
) -> Vec<Result<Outcome, GatewayError>> {
    #[derive(Deserialize)]
    struct Reply {
        result: Outcome,
    }
    let cluster = shared.operations.services.cluster.as_ref();
    let ask = async |peer: Peer| {
        let down = |cause: String| Unreached::Down(peer.id.clone(), cause);
        let asking = async {
            let reply =
                shared.pass_on(&peer, request, caller, body.clone()).await?.json::<Reply>().await;
            reply.map_err(|error| down(root_cause(&error.without_url())))
        };
        Ok(timeout(CALL_TIMEOUT, asking).await.map_err(|error| down(error.to_string()))??.result)
    };
    join_all(cluster.iter().flat_map(|cluster| cluster.peers()).map(ask)).await
}

/// One stream of another node's, on a socket of its own.
pub fn stream(visitor: Rc<Visitor>, peer: Peer, endpoint: String, args: Value) -> Items {
    Box::pin(async_stream::try_stream! {
        let down = |cause: String| GatewayError::from(Unreached::Down(peer.id.clone(), cause));
        if visitor.is_peer {
            Err(Unreached::Moved)?;
        }
        let credentials = visitor.shared.credentials(&peer, &visitor.caller, visitor.url.clone());
        let header = |(name, value): (_, String)| Some((HeaderName::from_static(name), value.try_into().ok()?));
        let base = format!("{}{}", peer.url, visitor.base);
        let mut socket = socket::dial(&base, credentials.into_iter().filter_map(header).collect()).await.map_err(down)?;
        let open = ClientFrame::Open { stream_id: "0", endpoint: &endpoint, payload: Payload { args } };
        let open = Message::text(serde_json::to_string(&open).unwrap_or_default());
        socket.send(open).await.map_err(|error| down(root_cause(&error)))?;
        loop {
            let message = timeout(SILENCE, socket.next()).await.ok().flatten().and_then(Result::ok);
            let Message::Text(text) = message.ok_or_else(|| down("its socket has closed".to_owned()))? else {
                continue;
            };
            match ServerFrame::parse(&text).map_err(|error| down(error.to_string()))? {
                ServerFrame { value: Some(item), .. } => yield item.to_owned(),
                ServerFrame { error: Some(refusal), .. } => Err(GatewayError::Dsh(refusal))?,
                _ => break,
            }
        }
    })
}

/// The items of that stream on every other node, also on those that join or come back later.
pub fn streams_of_all(
    visitor: Rc<Visitor>,
    endpoint: &'static str,
    args: Value,
) -> LocalBoxStream<'static, String> {
    let Some(cluster) =
        visitor.shared.operations.services.cluster.clone().filter(|_| !visitor.is_peer)
    else {
        return stream::empty().boxed_local();
    };
    Box::pin(async_stream::stream! {
        let (mut open, mut streams) = (HashSet::new(), SelectAll::new());
        let mut rejoin = tokio::time::interval(REJOIN_EVERY);
        loop {
            let (node, item): (String, Option<String>) = tokio::select! {
                Some(next) = streams.next() => next,
                _ = rejoin.tick() => {
                    for peer in cluster.peers().into_iter().filter(|peer| !peer.is_silent && open.insert(peer.id.clone())) {
                        let node = peer.id.clone();
                        let items = self::stream(visitor.clone(), peer, endpoint.to_owned(), args.clone());
                        let items = items.filter_map(|item| std::future::ready(item.ok())).map(Some);
                        streams.push(items.chain(stream::iter([None])).map(move |item| (node.clone(), item)));
                    }
                    continue;
                }
            };
            match item {
                Some(item) => yield item,
                None => drop(open.remove(&node)),
            }
        }
    })
}
