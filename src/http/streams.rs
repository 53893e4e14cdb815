//! A browser's multiplexed socket, as both the gateway and the console serve it.

use std::rc::Rc;
use std::sync::Arc;

use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse, web};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::auth::{Auth, SocketRoute, subprotocols};
use super::socket;
use crate::actors::mux::{CloseReason, Mux, NewStream, Outgoing};
use crate::config::Limits;
use crate::metrics::Metrics;
use crate::services::access::{Access, Denied, Requester};
use crate::services::gateway::{GatewayError, Items};
use crate::services::slots::Slots;

const STREAMS_PER_SOCKET: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error("{0} sockets are open (limits.open_sockets)")]
    Full(usize),
    #[error("this route is a WebSocket: {0}")]
    NoUpgrade(String),
}

/// The limits of browsers' sockets.
pub struct Sockets {
    slots: Slots,
    buffer_bytes: usize,
    metrics: Arc<Metrics>,
}

impl Sockets {
    pub fn new(limits: &Limits, metrics: Arc<Metrics>) -> Self {
        let slots = Slots::new(limits.open_sockets, metrics.open_sockets.clone());
        Self { slots, buffer_bytes: limits.socket_buffer_bytes, metrics }
    }

    /// Serves a socket whose streams come from `open`, which gets each one's endpoint and arguments.
    pub fn serve(
        &self,
        Auth { requester, token, .. }: Auth<SocketRoute>,
        (request, payload): (HttpRequest, web::Payload),
        access: Data<Access>,
        open: impl AsyncFn(Rc<Requester>, String, Value) -> Result<Items, GatewayError> + 'static,
    ) -> Result<HttpResponse, SocketError> {
        let slot = self.slots.take().ok_or(SocketError::Full(self.slots.limit))?;
        // A browser needs one of its protocols back, and better not the token.
        let protocol =
            subprotocols(&request).min_by_key(|protocol| Some(*protocol) == token.as_deref());
        let outgoing = Outgoing::new(self.buffer_bytes, self.metrics.clone());
        let (response, texts) =
            socket::accept((&request, payload), protocol, outgoing.clone(), slot)
                .map_err(|error| SocketError::NoUpgrade(error.to_string()))?;

        let (requester, open) = (Rc::new(requester), Rc::new(open));
        let revoked = stream::once(until_revoked(access.clone(), requester.clone(), token));
        let texts = texts.map(|text| Some(Ok(text))).chain(stream::iter([None]));
        let incoming = stream::select(texts, revoked.map(|()| Some(Err(CloseReason::Revoked))));
        let incoming = incoming.scan((), |(), frame| std::future::ready(frame));
        Mux::start(incoming, outgoing, move |NewStream { endpoint, args, others }| {
            let (admitted, requester, open) =
                (admit_stream(&access, &requester, others), requester.clone(), open.clone());
            let opening = async move {
                admitted?;
                open(requester, endpoint, args).await
            };
            stream::once(opening).try_flatten().map_err(|error| error.refusal()).boxed_local()
        });
        Ok(response)
    }
}

/// The node that passes a socket's streams on watches the token, and counts the requests.
async fn until_revoked(access: Data<Access>, requester: Rc<Requester>, token: Option<String>) {
    match requester.is_forwarded {
        true => std::future::pending().await,
        false => access.revoked(token.as_deref(), &requester.caller).await,
    }
}

fn admit_stream(access: &Access, requester: &Requester, others: usize) -> Result<(), GatewayError> {
    if others >= STREAMS_PER_SOCKET {
        return Err(GatewayError::Busy(format!(
            "{STREAMS_PER_SOCKET} streams are open on this socket"
        )));
    }
    match requester.is_forwarded {
        true => Ok(()),
        false => access
            .rates
            .count_request(&requester.caller)
            .map_err(|denied| GatewayError::Busy(denied.to_string())),
    }
}
