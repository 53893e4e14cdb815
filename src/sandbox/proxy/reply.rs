//! What the proxies answer with.

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::json;

use crate::actors::ledger::Refused;
use crate::stores::StoreError;

pub type BodyError = Box<dyn std::error::Error + Send + Sync>;
pub type Reply = Response<UnsyncBoxBody<Bytes, BodyError>>;

/// Why a proxy does not pass a request on. The sandbox reads it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// In the form of the model APIs' errors. The status line says it too, since that is all that most
    /// programs show of a proxy's answer.
    pub(super) fn into_reply(self) -> Reply {
        let error = json!({ "type": "relay_error", "message": self.message });
        let mut reply = json(json!({ "type": "error", "error": error }).to_string());
        *reply.status_mut() = self.status;
        if let Ok(reason) = hyper::ext::ReasonPhrase::try_from(self.message) {
            reply.extensions_mut().insert(reason);
        }
        reply
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        Self::unavailable(error)
    }
}

/// On 402 dsh ends the turn, where it would try again after 429.
impl From<Refused> for Refusal {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Unknown(_) => Self::unavailable(refused),
            _ => Self::new(StatusCode::PAYMENT_REQUIRED, refused),
        }
    }
}

pub fn whole(body: impl Into<Bytes>) -> UnsyncBoxBody<Bytes, BodyError> {
    Full::new(body.into()).map_err(BodyError::from).boxed_unsync()
}

pub fn json(text: String) -> Reply {
    let mut reply = Response::new(whole(text));
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

/// Removes the headers that are about one connection, and not about the message.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    const ALWAYS: &str = "connection,keep-alive,proxy-connection,proxy-authenticate,\
        proxy-authorization,te,transfer-encoding,upgrade";
    let lists = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let names = lists.chain([ALWAYS]).flat_map(|list| list.split(','));
    let names: Vec<HeaderName> = names.filter_map(|name| name.trim().parse().ok()).collect();
    for name in names {
        headers.remove(name);
    }
}
