//! The model proxy. It adds the keys, which the sandbox never has, to the calls that dsh needs.

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderMap};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use tokio::sync::{Semaphore, SemaphorePermit};
use url::Url;

use super::counting::CountedCall;
use super::reply::{self, BodyError, Refusal, Reply};
use super::routes::{Kind, Route, Routes};
use super::{Account, CAPTURE_PATH, Records, files};
use crate::actors::ledger::Work;
use crate::sandbox::Meter;
use crate::text::{excerpt, root_cause};

/// dsh's limit for an upload, and room for its form.
const MAX_BODY_BYTES: u32 = 129 << 20;
/// Of one sandbox's requests together. More wait.
const HELD_BYTES: usize = 256 << 20;
/// Of a reply that is read whole.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// Each request is charged this much, so that a sandbox makes at most 256 a second for long.
const REQUEST_COST: usize = 16 << 10;

/// No other header is passed on, so none can change what a call means or whose account it uses.
const PASSED: &str = "accept content-type user-agent last-event-id session_id x-client-request-id \
    x-session-affinity http-referer x-title anthropic-version anthropic-beta";
const PASSED_PREFIXES: [&str; 3] = ["x-deepseek-harness-", "x-stainless-", "mcp-"];

pub struct ModelProxy {
    routes: Routes,
    account: Account,
    meter: Meter,
    held: Semaphore,
}

impl ModelProxy {
    pub fn new(routes: Routes, account: Account, meter: Meter) -> Self {
        Self { routes, account, meter, held: Semaphore::new(HELD_BYTES) }
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Result<Reply, Refusal> {
        let (head, body) = request.into_parts();
        self.meter.charge(REQUEST_COST).await;
        let (body, _held) = self.read(body).await?;
        let (path, Account { namespace, records, capture, .. }) = (head.uri.path(), &self.account);
        if let (CAPTURE_PATH, Some(capture)) = (path, capture) {
            self.meter.charge(body.len()).await;
            return capture(body).await.map(reply::json);
        }
        let not_passed = || {
            let (method, path) = (&head.method, excerpt(path, 200));
            Refusal::new(
                StatusCode::FORBIDDEN,
                format!("the relay does not pass on {method} {path} for this agent"),
            )
        };
        let (route, rest) = self.routes.find(&head.method, path).ok_or_else(not_passed)?;
        match (route.kind, records) {
            (Kind::Mcp, _) => send(route, route.url.clone(), &head, body).await,
            (_, None) => Err(not_passed()),
            (Kind::Files, Some(Records { uploads, .. })) => {
                files::answer(uploads, (route, rest), &head, body).await
            }
            (Kind::Tool, Some(Records { ledger, .. })) => {
                ledger.admit(namespace, Work::default()).await?;
                send(route, route.url.clone(), &head, body).await
            }
            (Kind::Model, Some(Records { uploads, ledger, .. })) => {
                let body = files::check_references(uploads, body).await?;
                let call = CountedCall::admit(ledger, namespace, body.clone()).await?;
                call.count(send(route, route.url.clone(), &head, body).await)
            }
        }
    }

    async fn read(&self, body: Incoming) -> Result<(Bytes, SemaphorePermit<'_>), Refusal> {
        let too_large = || {
            let problem = format!("a request may have at most {} MiB", MAX_BODY_BYTES >> 20);
            Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, problem)
        };
        let size = body.size_hint().exact().map_or(Ok(MAX_BODY_BYTES), u32::try_from);
        let size = size.ok().filter(|size| *size <= MAX_BODY_BYTES).ok_or_else(too_large)?;
        let held = self.held.acquire_many(size).await.map_err(Refusal::unavailable)?;
        let read = Limited::new(body, size as usize).collect().await.map_err(|_| too_large())?;
        Ok((read.to_bytes(), held))
    }
}

/// A reply that succeeds is streamed as it comes.
pub(super) async fn send(
    route: &Route,
    url: Url,
    head: &Parts,
    body: Bytes,
) -> Result<Reply, Refusal> {
    let is_passed = |name: &str| {
        PASSED.split(' ').any(|it| it == name)
            || PASSED_PREFIXES.iter().any(|it| name.starts_with(it))
    };
    let passed = head.headers.iter().filter(|(name, _)| is_passed(name.as_str()));
    let mut headers: HeaderMap =
        passed.map(|(name, value)| (name.clone(), value.clone())).collect();
    headers.extend(route.headers.clone());
    let request = route.client.request(head.method.clone(), url).headers(headers).body(body);
    let response = request.send().await.map_err(|error| {
        let (host, cause) =
            (route.url.host_str().unwrap_or_default(), root_cause(&error.without_url()));
        Refusal::new(StatusCode::BAD_GATEWAY, format!("the relay cannot reach {host}: {cause}"))
    })?;
    let mut reply =
        Response::from(response).map(|body| body.map_err(BodyError::from).boxed_unsync());
    reply::remove_hop_by_hop(reply.headers_mut());
    for name in [header::SET_COOKIE, header::LOCATION, header::WWW_AUTHENTICATE] {
        reply.headers_mut().remove(name);
    }
    if reply.status().is_success() {
        return Ok(reply);
    }
    // Some servers quote the key that they refuse.
    let (mut head, mut text) = read_whole(reply).await?;
    for secret in secrets(route) {
        text = text.replace(&secret, "[secret]");
    }
    head.headers.remove(header::CONTENT_LENGTH);
    Ok(Response::from_parts(head, reply::whole(text)))
}

pub(super) async fn read_whole(
    reply: Reply,
) -> Result<(hyper::http::response::Parts, String), Refusal> {
    let (head, body) = reply.into_parts();
    let read = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(|_| {
        Refusal::new(
            StatusCode::BAD_GATEWAY,
            format!("the server's answer {} cannot be read", head.status),
        )
    })?;
    Ok((head, String::from_utf8_lossy(&read.to_bytes()).into_owned()))
}

/// The last word of each header, and the URL's path and query, where an MCP server's token may be.
fn secrets(route: &Route) -> Vec<String> {
    let values = route.headers.values().map(|value| String::from_utf8_lossy(value.as_bytes()));
    let words = values.filter_map(|value| Some(value.split(' ').next_back()?.to_owned()));
    let path = (route.kind == Kind::Mcp).then(|| route.url.path().to_owned());
    let in_url = route.url.query_pairs().map(|(_, value)| value.into_owned()).chain(path);
    words.chain(in_url).filter(|secret| secret.len() >= 8).collect()
}
