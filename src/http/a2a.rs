//! What the A2A bindings share: from a decoded operation to its response.

use actix::Addr;
use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::body::BodyError;
use super::forward::Routed;
use super::{Shared, card, header, sse};
use crate::a2a::{A2aError, Binding, Operation, Responder, StreamEvent, Task, Version};
use crate::actors::rpc::{A2aRpc, Perform, Performed};
use crate::actors::stream::KEEP_ALIVE;
use crate::domain::caller::Caller;
use crate::domain::task::Origin;
use crate::domain::trace::parse_traceparent;

/// `body` is the request's, in case it has to be passed on.
pub async fn perform(
    shared: &Shared,
    rpc: &Addr<A2aRpc>,
    (request, body): (&HttpRequest, Bytes),
    (caller, operation): (Caller, Operation),
    responder: &Responder,
) -> Result<HttpResponse, A2aError> {
    let caller = Caller { tenant: operation.tenant().to_owned(), ..caller };
    let place = shared.operations.place(&caller, &operation).await?;
    let claimed = match shared.route(place, request, &caller, body).await? {
        Routed::Here(claimed) => claimed,
        Routed::Answered(response) => return Ok(response),
    };
    let traceparent =
        header(request, "traceparent").filter(|value| parse_traceparent(value).is_some());
    let (base_url, version) = (shared.a2a_url(request), responder.version);
    let origin = Origin { base_url, traceparent: traceparent.map(str::to_owned), version };
    let (is_send, is_delete) =
        (matches!(operation, Operation::Send(_)), matches!(operation, Operation::DeletePush(_)));
    let performed = rpc.send(Perform { caller, operation, origin, claimed }).await;
    let body =
        match performed.map_err(|_| A2aError::Unavailable("the relay is stopping".into()))?? {
            Performed::Task(task) => return task_response(task, responder.clone(), is_send).await,
            Performed::Stream(stream) => return Ok(sse::respond(*stream, responder.clone())),
            Performed::List(list) => responder.result(list),
            Performed::PushConfig(config) => responder.push_config(config),
            Performed::PushConfigs(list) => responder.push_configs(list),
            Performed::ExtendedCard => card::extended(shared, request, responder),
            // Not 204, on which the official Python client fails.
            Performed::Nothing if is_delete && responder.binding == Binding::Rest => b"{}".to_vec(),
            Performed::Nothing => responder.result(()),
        };
    Ok(HttpResponse::Ok().content_type(responder.media_type()).body(body))
}

pub fn requested_version(request: &HttpRequest) -> Result<Version, A2aError> {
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
    if matches!(error, A2aError::Busy(_) | A2aError::Unavailable(_)) {
        response.insert_header((RETRY_AFTER, 2));
    }
    response.content_type("application/json").body(responder.error(error))
}

impl From<BodyError> for A2aError {
    fn from(error: BodyError) -> Self {
        match error {
            BodyError::TooLarge(_) => Self::TooLarge(error.to_string()),
            BodyError::Broken(_) | BodyError::NotText => Self::Parse(error.to_string()),
        }
    }
}

/// A result that takes long is preceded by spaces, which JSON allows, so that clients and proxies
/// with a read timeout keep waiting.
async fn task_response(
    mut task: BoxFuture<'static, Result<Task, A2aError>>,
    responder: Responder,
    is_send: bool,
) -> Result<HttpResponse, A2aError> {
    let mut response = HttpResponse::Ok();
    response.content_type(responder.media_type());
    let encode = move |responder: &Responder, task| match is_send {
        true => responder.event(StreamEvent::Task(task), false),
        false => responder.task(task),
    };
    if let Ok(result) = timeout(KEEP_ALIVE, &mut task).await {
        return Ok(response.body(encode(&responder, result?)));
    }
    let body = async_stream::stream! {
        let result = loop {
            yield Ok(Bytes::from_static(b" "));
            if let Ok(result) = timeout(KEEP_ALIVE, &mut task).await {
                break result;
            }
        };
        yield match result {
            Ok(task) => Ok(encode(&responder, task).into()),
            // The status 200 has gone out, so only a broken connection still reads as a failure.
            Err(error) if responder.binding == Binding::Rest => Err(error),
            Err(error) => Ok(responder.error(&error).into()),
        };
    };
    Ok(response.insert_header(sse::NO_PROXY_BUFFER).streaming(body))
}
