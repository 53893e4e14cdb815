//! Keeps out what can reach loopback without being the user: web pages, also under their own name by DNS
//! rebinding, and the commands of a launched dsh.

use std::any::Any;
use std::net::IpAddr;

use actix_web::body::{BoxBody, MessageBody};
use actix_web::dev::{Extensions, ServiceRequest, ServiceResponse};
use actix_web::http::header::{self as names, HeaderValue};
use actix_web::http::uri::Authority;
use actix_web::http::{Method, StatusCode};
use actix_web::middleware::Next;
use actix_web::{Error, HttpRequest, HttpResponse, ResponseError, web};
use tokio::net::TcpStream;
use url::Url;

use super::{auth, header, refusal};
use crate::config::Frozen;
use crate::sandbox::loopback::AgentProcesses;
use crate::services::access::Access;

const PREFLIGHT_SECONDS: u32 = 600;
const EXPOSED_HEADERS: &str = "Retry-After, WWW-Authenticate, Mcp-Session-Id";

pub const AGENT_REFUSAL: &str = "this relay has no tokens, so its agents' commands may not call it; auth.allow_agents = true lets them";

/// On a connection that comes from a launched dsh, while there are no tokens.
struct FromAgent;

/// Tells such a connection.
pub fn agent_detector(config: &Frozen, access: Access) -> impl Fn(&TcpStream) -> bool + use<> {
    let launches = config.dsh.enabled && (config.dsh.url.is_empty() || !config.agents.is_empty());
    let agents = (launches && !config.allow_agents).then(AgentProcesses::default);
    move |stream| agents.as_ref().is_some_and(|it| access.is_open() && it.hold_other_end(stream))
}

pub fn mark_agents(config: &Frozen, access: Access) -> impl Fn(&dyn Any, &mut Extensions) + use<> {
    let is_agents = agent_detector(config, access);
    move |connection, data| {
        if connection.downcast_ref().is_some_and(&is_agents) {
            data.insert(FromAgent);
        }
    }
}

pub async fn guard(
    config: web::Data<Frozen>,
    access: web::Data<Access>,
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> Result<ServiceResponse<BoxBody>, Error> {
    let refused = match auth::forwarding(request.request(), &access) {
        // The node that passed it on has checked the original.
        Some(forwarding) => forwarding.err().map(|denied| {
            access.note_failed_sign_in(
                &denied,
                &auth::purpose::<auth::ClientRoute>(request.request()),
            );
            denied.error_response()
        }),
        None => check(request.request(), &config, &access)
            .err()
            .map(|why| refusal(StatusCode::FORBIDDEN, why)),
    };
    if let Some(response) = refused {
        return Ok(request.into_response(response));
    }
    let Some(origin) = request.headers().get(names::ORIGIN).cloned() else {
        return Ok(next.call(request).await?.map_into_boxed_body());
    };
    let mut response = match request.method() {
        &Method::OPTIONS => {
            let answer = preflight(request.request());
            request.into_response(answer)
        }
        _ => next.call(request).await?.map_into_boxed_body(),
    };
    let headers = response.headers_mut();
    headers.insert(names::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(names::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED_HEADERS));
    headers.append(names::VARY, HeaderValue::from_static("Origin"));
    Ok(response)
}

/// The name and port that the caller used. Forwarding headers are not trusted: a page can set them.
fn host(request: &HttpRequest) -> String {
    let named = request.uri().authority().map(Authority::as_str).or(header(request, "host"));
    named.map_or_else(|| request.app_config().local_addr().to_string(), str::to_owned)
}

/// The relay's URL: `server.public_url`, or else as the caller used it, but never with a wildcard address.
pub fn own_url(request: &HttpRequest, config: &Frozen) -> String {
    if !config.server.public_url.is_empty() {
        return config.server.public_url.clone();
    }
    let host = host(request);
    let reachable = [("0.0.0.0:", "127.0.0.1:"), ("[::]:", "[::1]:")].iter().find_map(
        |(wildcard, loopback)| Some(format!("{loopback}{}", host.strip_prefix(wildcard)?)),
    );
    // Unlike a forwarded host, this cannot send anyone's token elsewhere.
    let is_secure =
        header(request, "x-forwarded-proto").is_some_and(|scheme| scheme.starts_with("https"));
    format!("{}://{}", if is_secure { "https" } else { "http" }, reachable.unwrap_or(host))
}

fn check(request: &HttpRequest, config: &Frozen, access: &Access) -> Result<(), &'static str> {
    if request.conn_data::<FromAgent>().is_some() && !auth::is_own_dsh(request, access) {
        return Err(AGENT_REFUSAL);
    }
    let public = Url::parse(&config.server.public_url).ok();
    let host = host(request);
    let name = host
        .parse::<Authority>()
        .map_err(|_| "the Host header is not valid")?
        .host()
        .to_lowercase();
    let is_ours = is_loopback(&name) || public.as_ref().and_then(Url::host_str) == Some(&name);
    // An orchestrator's probes come to the machine's own address, past the proxy.
    let is_probe = config.proxy_authenticates && matches!(request.path(), "/healthz" | "/readyz");
    if access.is_open() && !is_ours && !is_probe && !auth::is_own_dsh(request, access) {
        return Err("that Host is not this relay's; use 127.0.0.1, or set server.public_url");
    }
    let allows = |origin: &str| {
        origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(&host))
            || public.as_ref().is_some_and(|public| public.origin().ascii_serialization() == origin)
            || config.server.allowed_origins.iter().any(|allowed| allowed == origin)
    };
    match header(request, "origin") {
        Some(origin) if !allows(origin) => Err("that Origin is not in server.allowed_origins"),
        _ => Ok(()),
    }
}

fn is_loopback(name: &str) -> bool {
    name == "localhost"
        || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn preflight(request: &HttpRequest) -> HttpResponse {
    let asked = header(request, "access-control-request-headers").unwrap_or_default();
    HttpResponse::NoContent()
        .insert_header((names::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"))
        .insert_header((names::ACCESS_CONTROL_ALLOW_HEADERS, asked))
        .insert_header((names::ACCESS_CONTROL_MAX_AGE, PREFLIGHT_SECONDS))
        .finish()
}
