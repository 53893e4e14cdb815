//! `POST /a2a` and `POST /agents/ID`: A2A 1.0 and 0.3 over JSON-RPC.

use actix_web::web::Data;
use actix_web::{HttpResponse, web};
use serde_json::Value;

use super::a2a::{self, A2aBinding, requested_version};
use super::auth::{Auth, ClientRoute};
use super::body::{self, Bodies, Format};
use super::sse;
use crate::a2a::jsonrpc::Request;
use crate::a2a::{A2aError, Binding, Method, Operation, Responder, Version};
use crate::config::Style;
use crate::offload::if_large;

pub async fn post(
    auth: Auth<ClientRoute>,
    binding: A2aBinding,
    body: web::Payload,
    bodies: Data<Bodies>,
) -> HttpResponse {
    let (request, mut decoded) = (&binding.request, Decoded::default());
    let performing = async {
        let limit = bodies.json_limit(&auth.requester);
        let (body, memory) = bodies.read((request, body), Format::Json, limit).await?;
        let version = requested_version(request);
        let decoding = if_large(body.len(), move || {
            let mut decoded = Decoded::default();
            (decoded.read(&body, version).map(|operation| (operation, memory)), decoded)
        });
        let operation;
        (operation, decoded) = decoding.await;
        binding.perform(auth.requester, operation?, &decoded.responder).await
    };
    let performed = performing.await;
    performed.unwrap_or_else(|error| {
        error_response(&error, &decoded.responder, decoded.method, binding.endpoint.agent.style)
    })
}

/// Filled in as far as decoding gets, so that an error is answered in the right form.
struct Decoded {
    responder: Responder,
    method: Option<Method>,
}

impl Default for Decoded {
    fn default() -> Self {
        let binding = Binding::JsonRpc { id: Value::Null };
        Self { responder: Responder { binding, version: Version::V1 }, method: None }
    }
}

impl Decoded {
    fn read(
        &mut self,
        body: &[u8],
        version: Result<Option<Version>, A2aError>,
    ) -> Result<Operation, A2aError> {
        let Self { responder, method } = self;
        let text = body::as_text(body)?;
        let call = Request::parse(&text)?;
        responder.binding = Binding::JsonRpc { id: call.id() };
        responder.version = version?.unwrap_or_else(|| call.implied_version());
        call.operation(*method.insert(call.method(responder.version)?), responder.version)
    }
}

fn error_response(
    error: &A2aError,
    responder: &Responder,
    method: Option<Method>,
    style: Style,
) -> HttpResponse {
    // Clients and proxies act on these by status. All other errors travel with 200.
    if matches!(error.http_status(), 413 | 429 | 503) {
        return a2a::error_response(error, responder);
    }
    let body = responder.error(error);
    // 0.3 clients that expect a stream lose the code of an error that comes as plain JSON.
    match (responder.version, method, style) {
        (Version::V03, Some(Method::Subscribe | Method::SendStreaming), Style::Standard) => {
            sse::single("", &body)
        }
        (Version::V03, Some(Method::Subscribe), Style::Plugin) => {
            sse::single(sse::ERROR_EVENT, &body)
        }
        _ => HttpResponse::Ok().content_type(responder.media_type()).body(body),
    }
}
