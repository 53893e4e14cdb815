//! What the A2A bindings share: from a decoded operation to its response.

use std::future::{Ready, ready};
use std::io;
use std::sync::Arc;

use actix_web::dev::Payload;
use actix_web::error::ErrorInternalServerError;
use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::web::Data;
use actix_web::{FromRequest, HttpRequest, HttpResponse};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt};
use tokio::time::{Instant, timeout, timeout_at};

use super::body::BodyError;
use super::card::Cards;
use super::encoder::{Encoded, Encoder};
use super::{header, request_head, sse};
use crate::a2a::{A2aError, Binding, Document, Operation, Responder, Version};
use crate::actors::stream::KEEP_ALIVE;
use crate::services::a2a::{BY_REFERENCE, Endpoint};
use crate::services::access::Requester;
use crate::services::agents::Agents;
use crate::services::body_memory::Reservation;

/// The extractor with which a handler performs an operation.
pub struct A2aBinding {
    pub request: HttpRequest,
    pub endpoint: Arc<Endpoint>,
    agents: Data<Agents>,
    cards: Data<Cards>,
}

impl FromRequest for A2aBinding {
    type Error = actix_web::Error;
    type Future = Ready<actix_web::Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let binding = || {
            let endpoint = request.app_data::<Data<Endpoint>>()?.clone().into_inner();
            let (agents, cards) = (request.app_data().cloned()?, request.app_data().cloned()?);
            Some(Self { request: request.clone(), endpoint, agents, cards })
        };
        ready(binding().ok_or_else(|| ErrorInternalServerError("A2A is not set up")))
    }
}

impl A2aBinding {
    pub async fn perform(
        &self,
        requester: Requester,
        operation: (Operation, Reservation),
        responder: &Responder,
    ) -> Result<HttpResponse, A2aError> {
        let encoder = Arc::new(Encoder {
            keeps_references: requester.is_forwarded
                && header(&self.request, BY_REFERENCE).is_some(),
            max_inline_bytes: None,
            responder: responder.clone(),
            client: self.agents.client(request_head(&self.request, requester), &self.endpoint),
        });
        let (mut response, silent_since) = (HttpResponse::Ok(), Instant::now());
        response.content_type(responder.media_type());
        Ok(match encoder.perform(operation, &self.cards).await? {
            Encoded::Ready(document) => encoder.respond(response, document),
            Encoded::Stream(first, rest) => sse::respond(*first, rest, encoder),
            Encoded::Pending(mut result) => {
                match timeout_at(silent_since + KEEP_ALIVE, &mut result).await {
                    Ok(document) => encoder.respond(response, document?),
                    Err(_) => {
                        response.insert_header(sse::NO_PROXY_BUFFER);
                        response.streaming(after_spaces(result, encoder))
                    }
                }
            }
        })
    }
}

pub fn requested_version(request: &HttpRequest) -> Result<Option<Version>, A2aError> {
    let mut query = url::form_urlencoded::parse(request.query_string().as_bytes());
    let from_query =
        query.find(|(name, _)| name.eq_ignore_ascii_case(Version::HEADER)).map(|pair| pair.1);
    Version::negotiate(
        header(request, Version::HEADER).or(from_query.as_deref()).unwrap_or_default(),
    )
}

/// The error under its own HTTP status.
pub fn error_response(error: &A2aError, responder: &Responder) -> HttpResponse {
    let status = StatusCode::from_u16(error.http_status()).unwrap_or(StatusCode::BAD_REQUEST);
    let mut response = HttpResponse::build(status);
    response.content_type("application/json");
    error.retry_after().map(|wait| response.insert_header((RETRY_AFTER, wait.as_secs())));
    response.body(responder.error(error))
}

impl From<BodyError> for A2aError {
    fn from(error: BodyError) -> Self {
        match error {
            BodyError::TooLarge(_) => Self::TooLarge(error.to_string()),
            BodyError::Broken(_) | BodyError::NotText => Self::Parse(error.to_string()),
            BodyError::NoRoom => Self::Busy(error.to_string()),
            BodyError::Disk(_) => Self::Unavailable(error.to_string()),
        }
    }
}

/// A result that takes long is preceded by spaces, which JSON allows, so that clients and proxies
/// with a read timeout keep waiting.
fn after_spaces(
    mut result: BoxFuture<'static, Result<Document, A2aError>>,
    encoder: Arc<Encoder>,
) -> impl Stream<Item = io::Result<Bytes>> {
    async_stream::stream! {
        let result = loop {
            yield Ok(Bytes::from_static(b" "));
            if let Ok(result) = timeout(KEEP_ALIVE, &mut result).await {
                break result;
            }
        };
        match result {
            Ok(document) => {
                let mut chunks = encoder.stream(document);
                while let Some(chunk) = chunks.next().await {
                    yield chunk;
                }
            }
            // The status 200 has gone out, so only a broken connection still reads as a failure.
            Err(error) if encoder.responder.binding == Binding::Rest => yield Err(io::Error::other(error)),
            Err(error) => yield Ok(encoder.responder.error(&error).into()),
        }
    }
}
