//! `POST /a2a` and `POST /agents/ID`: A2A 1.0 and 0.3 over JSON-RPC.

use actix_web::web::Data;
use actix_web::{HttpResponse, web};
use serde_json::Value;

use super::a2a::{self, A2aBinding, requested_version};
use super::auth::{Auth, ClientRoute};
use super::{body, sse};
use crate::a2a::jsonrpc::Request;
use crate::a2a::{A2aError, Binding, Method, Responder, Version};
use crate::config::{Frozen, Style};

pub async fn post(
    auth: Auth<ClientRoute>,
    binding: A2aBinding,
    body: web::Payload,
    config: Data<Frozen>,
) -> HttpResponse {
    let request = &binding.request;
    // Decoding fills these in as far as it gets, so that an error is answered in the right form.
    let mut responder =
        Responder { binding: Binding::JsonRpc { id: Value::Null }, version: Version::V1 };
    let mut method = None;
    let performing = async {
        let operation = {
            let body =
                body::read(request, body, body::json_limit(&config, &auth.requester)).await?;
            let text = body::as_text(&body)?;
            let call = Request::parse(&text)?;
            responder.binding = Binding::JsonRpc { id: call.id() };
            responder.version =
                requested_version(request)?.unwrap_or_else(|| call.implied_version());
            call.operation(*method.insert(call.method(responder.version)?), responder.version)?
        };
        binding.perform(auth.requester, operation, &responder).await
    };
    let performed = performing.await;
    performed.unwrap_or_else(|error| {
        error_response(&error, &responder, method, binding.endpoint.agent.style)
    })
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
