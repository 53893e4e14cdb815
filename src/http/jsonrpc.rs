//! `POST /a2a`: A2A 1.0 and 0.3 over JSON-RPC.

use std::convert::Infallible;

use actix::Addr;
use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::time::timeout;

use super::a2a::{Outcome, dispatch};
use super::access::Denied;
use super::body::{self, BodyError};
use super::{Shared, header, sse};
use crate::a2a::jsonrpc::{Method, Request, Responder};
use crate::a2a::{A2aError, StreamEvent, Task, Version};
use crate::actors::rpc::{A2aRpc, Performed};
use crate::actors::stream::KEEP_ALIVE;
use crate::config::{Role, Style};
use crate::text;

const JSON: &str = "application/json";

pub async fn post(
    request: HttpRequest,
    body: web::Payload,
    shared: web::Data<Shared>,
    rpc: web::Data<Addr<A2aRpc>>,
) -> Result<HttpResponse, Denied> {
    let caller = shared.admit(&request, Role::Client)?;
    let config = shared.config();
    // Decoding fills these in as far as it gets, so that an error is answered in the right form.
    let mut responder = Responder { id: Value::Null, version: Version::V1 };
    let mut method = None;
    let perform = async {
        let body = body::read(&request, body, config.limits.body_bytes).await?;
        let operation = {
            let text = text::decode(&body)
                .ok_or_else(|| A2aError::Parse("the body is not UTF-8".into()))?;
            let call = Request::parse(&text)?;
            responder.id = call.id();
            responder.version = requested_version(&request)?;
            call.operation(*method.insert(call.method(responder.version)?), responder.version)?
        };
        dispatch(&shared, &rpc, (&request, body), caller, operation).await
    };
    let performed = match perform.await {
        Ok(Outcome::Forwarded(response)) => return Ok(response),
        Ok(Outcome::Performed(performed)) => Ok(performed),
        Err(error) => Err(error),
    };
    Ok(match performed {
        Ok(Performed::Task(task)) => {
            task_response(task, responder, method == Some(Method::Send)).await
        }
        Ok(Performed::List(list)) => json(responder.result(list)),
        Ok(Performed::Nothing) => json(responder.result(())),
        Ok(Performed::Stream(stream)) => sse::respond(*stream, responder),
        Err(error) => error_response(&error, &responder, method, config.a2a.style),
    })
}

pub fn requested_version(request: &HttpRequest) -> Result<Version, A2aError> {
    let mut query = url::form_urlencoded::parse(request.query_string().as_bytes());
    let from_query =
        query.find(|(name, _)| name.eq_ignore_ascii_case(Version::HEADER)).map(|pair| pair.1);
    Version::negotiate(
        header(request, Version::HEADER).or(from_query.as_deref()).unwrap_or_default(),
    )
}

impl From<BodyError> for A2aError {
    fn from(error: BodyError) -> Self {
        match error {
            BodyError::TooLarge(_) => Self::TooLarge(error.to_string()),
            BodyError::Broken(_) => Self::Parse(error.to_string()),
        }
    }
}

fn json(body: Vec<u8>) -> HttpResponse {
    HttpResponse::Ok().content_type(JSON).body(body)
}

/// A result that takes long is preceded by spaces, which JSON allows, so that clients and proxies
/// with a read timeout keep waiting.
async fn task_response(
    mut task: BoxFuture<'static, Result<Task, A2aError>>,
    responder: Responder,
    is_send: bool,
) -> HttpResponse {
    let encode = move |result| match result {
        Ok(task) if is_send => responder.event(StreamEvent::Task(task), false),
        Ok(task) => responder.task(task),
        Err(error) => responder.error(&error),
    };
    if let Ok(result) = timeout(KEEP_ALIVE, &mut task).await {
        return json(encode(result));
    }
    let body = async_stream::stream! {
        loop {
            yield Ok::<_, Infallible>(Bytes::from_static(b" "));
            if let Ok(result) = timeout(KEEP_ALIVE, &mut task).await {
                yield Ok(encode(result).into());
                break;
            }
        }
    };
    HttpResponse::Ok().content_type(JSON).insert_header(sse::NO_PROXY_BUFFER).streaming(body)
}

fn error_response(
    error: &A2aError,
    responder: &Responder,
    method: Option<Method>,
    style: Style,
) -> HttpResponse {
    let body = responder.error(error);
    // Clients and proxies act on these by status. All other errors travel with 200.
    let status = match error {
        A2aError::TooLarge(_) => {
            return HttpResponse::PayloadTooLarge().content_type(JSON).body(body);
        }
        A2aError::Busy(_) => Some(StatusCode::TOO_MANY_REQUESTS),
        A2aError::Unavailable(_) => Some(StatusCode::SERVICE_UNAVAILABLE),
        _ => None,
    };
    if let Some(status) = status {
        return HttpResponse::build(status)
            .insert_header((RETRY_AFTER, 2))
            .content_type(JSON)
            .body(body);
    }
    // 0.3 clients that expect a stream lose the code of an error that comes as plain JSON.
    match (responder.version, method, style) {
        (Version::V03, Some(Method::Subscribe | Method::SendStreaming), Style::Standard) => {
            sse::single("", &body)
        }
        (Version::V03, Some(Method::Subscribe), Style::Plugin) => {
            sse::single("event: error\n", &body)
        }
        _ => json(body),
    }
}
