//! `/mcp`: MCP over Streamable HTTP. The official SDK speaks the protocol, and this hands it the request.

mod call;
mod elicitation;
mod result;
mod server;
mod sessions;
mod tools;

use std::convert::Infallible;
use std::sync::Arc;

use actix_web::body::SizedStream;
use actix_web::http::StatusCode;
use actix_web::web::{self, Data};
use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Body;
use hyper::header::HeaderMap;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::a2a::error_response;
use super::auth::{Auth, ClientRoute};
use super::body::{self, Bodies, Format};
use super::files::relayed;
use super::{header, request_head, sse};
use crate::a2a::protojson::or_default;
use crate::a2a::{A2aError, Binding, Responder, Version, read_body};
use crate::actors::stream::KEEP_ALIVE;
use crate::json::mend_surrogates;
use crate::offload::if_large;
use crate::services::agents::{Agents, RequestHead};
use crate::services::body_memory::Reservation;
use server::McpServer;
pub use sessions::Sessions;

pub const PATH: &str = "/mcp";
const SESSION_HEADER: &str = "mcp-session-id";
/// Of what the SDK keeps for as long as a session or a call lasts.
const KEPT_BYTES: usize = 64 << 10;

pub async fn any(
    auth: Auth<ClientRoute>,
    (request, payload): (HttpRequest, web::Payload),
    bodies: Data<Bodies>,
    agents: Data<Agents>,
    sessions: Data<Sessions>,
) -> HttpResponse {
    let serving = async {
        let reading =
            bodies.read((&request, payload), Format::Json, bodies.json_limit(&auth.requester));
        let (body, memory) = reading.await?;
        let (body, opens_session) = if_large(body.len(), move || checked(body)).await?;
        if opens_session {
            sessions.check_room(&auth.requester.caller.id).await?;
        }
        let head = request_head(&request, auth.requester);
        Ok(serve(&request, (body, memory), head, &agents, &sessions).await)
    };
    serving.await.unwrap_or_else(|error| {
        let binding = Binding::JsonRpc { id: serde_json::Value::Null };
        error_response(&error, &Responder { binding, version: Version::V1 })
    })
}

/// What the relay reads of a message before the SDK does.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "one JSON-RPC message")]
struct Outline {
    method: String,
    #[serde(deserialize_with = "or_default")]
    params: Params,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Params {
    #[serde(rename = "_meta")]
    meta: Option<Box<RawValue>>,
}

/// The body as UTF-8, within the limits, and whether it opens a session.
fn checked(body: Bytes) -> Result<(Bytes, bool), A2aError> {
    if body.is_empty() {
        return Ok((body, false));
    }
    let text = body::as_text(&body)?;
    let Outline { method, params } = read_body(&text)?;
    let opens_session = method == "initialize";
    let kept = if opens_session { text.len() } else { params.meta.map_or(0, |it| it.get().len()) };
    if kept > KEPT_BYTES {
        let problem = format!("an initialize request, or a _meta, may have {KEPT_BYTES} bytes");
        return Err(A2aError::InvalidRequest(problem));
    }
    Ok((mend_surrogates(&text).into_owned().into(), opens_session))
}

async fn serve(
    request: &HttpRequest,
    (body, memory): (Bytes, Reservation),
    mut head: RequestHead,
    agents: &Data<Agents>,
    sessions: &Sessions,
) -> HttpResponse {
    let method = request.method().as_str().parse().unwrap_or_default();
    let (mut headers, session) = (protocol_headers(request), header(request, SESSION_HEADER));
    if let Some(peer) = session.and_then(|id| sessions.node_of(id)) {
        let passed_on = sessions.peers.request(&peer, method, PATH);
        let passed_on = passed_on.with(|it| it.headers(headers).body(body));
        // A client that is told so begins a new session, and its tasks are not tied to the old one.
        let gone = |_| HttpResponse::NotFound().body("the node that has this session is down");
        return passed_on.send_as(&head.requester).await.map_or_else(gone, relayed);
    }
    if let Some(own) = session.and_then(|id| Sessions::own_part(id).try_into().ok()) {
        headers.insert(SESSION_HEADER, own);
    }
    let manager = sessions.manager_of(&head.requester.caller.id);
    let mut passed = hyper::Request::new(Full::new(body));
    (*passed.method_mut(), *passed.headers_mut()) = (method, headers);
    // What another node passes on is a whole request, whose context may be on a third.
    head.requester.is_forwarded = false;
    passed.extensions_mut().insert(head);
    passed.extensions_mut().insert(Arc::new(memory));
    let config = StreamableHttpServerConfig::default()
        // `origin::guard` has checked it.
        .disable_allowed_hosts()
        .with_max_request_body_bytes(usize::MAX)
        .with_sse_keep_alive(Some(KEEP_ALIVE))
        .with_cancellation_token(sessions.stopping.clone());
    let server =
        McpServer { agents: agents.clone().into_inner(), stopping: sessions.stopping.clone() };
    let service = StreamableHttpService::new(move || Ok(server.clone()), manager, config);
    respond(service.handle(passed).await, sessions)
}

/// Without the token, which is nothing to the SDK or to another node.
fn protocol_headers(request: &HttpRequest) -> HeaderMap {
    const USUAL: [&str; 7] =
        ["accept", "baggage", "content-type", "host", "last-event-id", "traceparent", "user-agent"];
    let headers = request.headers().iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    let kept = headers.filter(|(name, _)| name.starts_with("mcp-") || USUAL.contains(name));
    let mut kept: HeaderMap = kept
        .filter_map(|(name, value)| Some((name.try_into().ok()?, value.try_into().ok()?)))
        .collect();
    // Over HTTP/2 there is none, and the SDK insists.
    kept.entry("host").or_insert(hyper::header::HeaderValue::from_static("localhost"));
    kept
}

fn respond(
    response: hyper::Response<BoxBody<Bytes, Infallible>>,
    sessions: &Sessions,
) -> HttpResponse {
    let (parts, body) = response.into_parts();
    let mut response =
        HttpResponse::build(StatusCode::from_u16(parts.status.as_u16()).unwrap_or_default());
    for (name, value) in &parts.headers {
        match value.to_str() {
            Ok(id) if name == SESSION_HEADER => {
                response.insert_header((SESSION_HEADER, sessions.public_id(id)))
            }
            _ => response.append_header((name.as_str(), value.as_bytes())),
        };
    }
    match body.size_hint().exact() {
        Some(length) => response.body(SizedStream::new(length, body.into_data_stream())),
        None => response.insert_header(sse::NO_PROXY_BUFFER).streaming(body.into_data_stream()),
    }
}
