//! `POST /a2a`: A2A 1.0 and 0.3 over JSON-RPC.

use actix::Addr;
use actix_web::{HttpRequest, HttpResponse, web};
use serde_json::Value;

use super::a2a::{self, requested_version};
use super::access::Denied;
use super::{Shared, body, sse};
use crate::a2a::jsonrpc::Request;
use crate::a2a::{A2aError, Binding, Method, Responder, Version};
use crate::actors::rpc::A2aRpc;
use crate::config::{Role, Style};

pub async fn post(
    request: HttpRequest,
    body: web::Payload,
    shared: web::Data<Shared>,
    rpc: web::Data<Addr<A2aRpc>>,
) -> Result<HttpResponse, Denied> {
    let caller = shared.admit(&request, Role::Client)?;
    let config = shared.config();
    // Decoding fills these in as far as it gets, so that an error is answered in the right form.
    let mut responder =
        Responder { binding: Binding::JsonRpc { id: Value::Null }, version: Version::V1 };
    let mut method = None;
    let performing = async {
        let body = body::read(&request, body, config.limits.body_bytes).await?;
        let operation = {
            let text = body::as_text(&body)?;
            let call = Request::parse(&text)?;
            responder.binding = Binding::JsonRpc { id: call.id() };
            responder.version = requested_version(&request)?;
            call.operation(*method.insert(call.method(responder.version)?), responder.version)?
        };
        a2a::perform(&shared, &rpc, (&request, body), (caller, operation), &responder).await
    };
    let performed = performing.await;
    Ok(performed
        .unwrap_or_else(|error| error_response(&error, &responder, method, config.a2a.style)))
}

fn error_response(
    error: &A2aError,
    responder: &Responder,
    method: Option<Method>,
    style: Style,
) -> HttpResponse {
    // Clients and proxies act on these by status. All other errors travel with 200.
    if matches!(error, A2aError::TooLarge(_) | A2aError::Busy(_) | A2aError::Unavailable(_)) {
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
