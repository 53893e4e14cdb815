//! What the A2A bindings share: from a decoded operation to its response.

use std::future::{Ready, ready};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use actix_web::dev::Payload;
use actix_web::error::ErrorInternalServerError;
use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::web::Data;
use actix_web::{FromRequest, HttpRequest, HttpResponse};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout, timeout_at};

use super::body::BodyError;
use super::encoder::Encoder;
use super::{card, header, sse, with_retry_hint};
use crate::a2a::{
    A2aError, Binding, Method, Operation, Placeholders, Responder, StreamEvent, Task, Version,
};
use crate::actors::rpc::A2aRpc;
use crate::actors::stream::KEEP_ALIVE;
use crate::domain::task::Origin;
use crate::domain::trace::parse_traceparent;
use crate::services::a2a::{A2aServices, BY_REFERENCE, Call, Client, Endpoint, Performed};
use crate::services::access::{Access, Requester};
use crate::services::body_memory::Reservation;
use crate::services::downloads::Downloads;
use crate::time::Timestamp;

/// The extractor with which a handler performs an operation.
pub struct A2aBinding {
    pub request: HttpRequest,
    pub endpoint: Arc<Endpoint>,
    rpc: Data<A2aRpc<A2aServices>>,
    access: Data<Access>,
    downloads: Data<Downloads>,
}

impl FromRequest for A2aBinding {
    type Error = actix_web::Error;
    type Future = Ready<actix_web::Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let binding = || {
            let endpoint = request.app_data::<Data<Endpoint>>()?.clone().into_inner();
            let (rpc, access) = (request.app_data().cloned()?, request.app_data().cloned()?);
            let downloads = request.app_data().cloned()?;
            Some(Self { request: request.clone(), endpoint, rpc, access, downloads })
        };
        ready(binding().ok_or_else(|| ErrorInternalServerError("A2A is not set up")))
    }
}

impl A2aBinding {
    pub async fn perform(
        &self,
        requester: Requester,
        (operation, memory): (Operation, Reservation),
        responder: &Responder,
    ) -> Result<HttpResponse, A2aError> {
        let traceparent =
            header(&self.request, "traceparent").filter(|value| parse_traceparent(value).is_some());
        let origin = Origin {
            base_url: format!("{}{}", requester.url, self.endpoint.path),
            traceparent: traceparent.map(str::to_owned),
            version: requester.original_version.unwrap_or(responder.version),
            unattended: false,
        };
        let user_agent = header(&self.request, "user-agent").unwrap_or_default().to_owned();
        let client = Client { endpoint: self.endpoint.clone(), user_agent };
        let (method, silent_since) = (operation.method(), Instant::now());
        let encoder = Rc::new(Encoder {
            keeps_references: requester.is_forwarded
                && header(&self.request, BY_REFERENCE).is_some(),
            responder: responder.clone(),
            requester: requester.clone(),
            endpoint: self.endpoint.clone(),
            downloads: self.downloads.clone(),
        });
        let mut response = HttpResponse::Ok();
        response.content_type(responder.media_type());
        let body = match self
            .rpc
            .perform(Call { requester, operation, origin, client, memory })
            .await??
        {
            Performed::Task(task) => {
                return task_response(task, encoder, method == Method::Send, silent_since).await;
            }
            Performed::Stream(first, rest) => return Ok(sse::respond(*first, rest, encoder)),
            Performed::List(mut list) => {
                let mut placeholders = Placeholders::default();
                list.tasks
                    .iter_mut()
                    .for_each(|task| encoder.prepare_task(task, &mut placeholders));
                return Ok(encoder.respond(response, placeholders.document(responder.result(list))));
            }
            Performed::PushConfig(config) => responder.push_config(config),
            Performed::PushConfigs(list) => responder.push_configs(list),
            Performed::ExtendedCard => {
                card::encode(&self.endpoint, &encoder.requester.url, true, &self.access, responder)
            }
            // Not 204, on which the official Python client fails.
            Performed::Nothing
                if method == Method::DeletePush && responder.binding == Binding::Rest =>
            {
                b"{}".to_vec()
            }
            Performed::Nothing => responder.result(()),
        };
        Ok(response.body(body))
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
    match error {
        A2aError::BudgetSpent(spent) => {
            let wait = spent.resets_at.map(|time| time.since(Timestamp::now()).as_secs() + 1);
            wait.map(|seconds| response.insert_header((RETRY_AFTER, seconds)));
            response.body(responder.error(error))
        }
        _ => with_retry_hint(response.body(responder.error(error))),
    }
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
async fn task_response(
    mut task: BoxFuture<'static, Result<Task, A2aError>>,
    encoder: Rc<Encoder>,
    is_send: bool,
    silent_since: Instant,
) -> Result<HttpResponse, A2aError> {
    let mut response = HttpResponse::Ok();
    response.content_type(encoder.responder.media_type());
    let encode = move |encoder: &Encoder, mut task| {
        let mut placeholders = Placeholders::default();
        encoder.prepare_task(&mut task, &mut placeholders);
        placeholders.document(match is_send {
            true => encoder.responder.event(StreamEvent::Task(task), false),
            false => encoder.responder.task(task),
        })
    };
    if let Ok(result) = timeout_at(silent_since + KEEP_ALIVE, &mut task).await {
        return Ok(encoder.respond(response, encode(&encoder, result?)));
    }
    let body = async_stream::stream! {
        let result = loop {
            yield Ok(Bytes::from_static(b" "));
            if let Ok(result) = timeout(KEEP_ALIVE, &mut task).await {
                break result;
            }
        };
        match result {
            Ok(task) => {
                let mut chunks = encoder.stream(encode(&encoder, task));
                while let Some(chunk) = chunks.next().await {
                    yield chunk;
                }
            }
            // The status 200 has gone out, so only a broken connection still reads as a failure.
            Err(error) if encoder.responder.binding == Binding::Rest => yield Err(io::Error::other(error)),
            Err(error) => yield Ok(encoder.responder.error(&error).into()),
        }
    };
    Ok(response.insert_header(sse::NO_PROXY_BUFFER).streaming(body))
}
