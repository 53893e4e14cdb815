//! The extractor by which every handler learns who is calling.

use std::marker::PhantomData;

use actix_web::dev::Payload;
use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use actix_web::web::Data;
use actix_web::{FromRequest, HttpRequest, HttpResponse, ResponseError};
use futures_util::future::LocalBoxFuture;

use super::{header, origin, refusal};
use crate::config::{Frozen, Role};
use crate::ids::AgentId;
use crate::services::access::{
    Access, Credentials, Denied, Forwarding, Purpose, Requester, Unknown,
};

/// A request that has been let in to a route of the kind `R`.
pub struct Auth<R> {
    pub requester: Requester,
    /// What it was let in with.
    pub token: Option<String>,
    route: PhantomData<R>,
}

/// On the routes of one agent, which only those may call who may use it.
pub struct ForAgent(pub AgentId);

/// A kind of route: the role that it needs, and where its token is.
pub trait Route: 'static {
    const ROLE: Role;

    fn token(request: &HttpRequest, _: &Access) -> Option<String> {
        bearer(request).map(str::to_owned)
    }
}

pub struct ClientRoute;
pub struct AdminRoute;
pub struct WebhookRoute;
pub struct SocketRoute;

impl Route for ClientRoute {
    const ROLE: Role = Role::Client;
}

impl Route for AdminRoute {
    const ROLE: Role = Role::Admin;
}

impl Route for WebhookRoute {
    const ROLE: Role = Role::Webhook;
}

impl Route for SocketRoute {
    const ROLE: Role = Role::Client;

    /// A browser cannot set a header on a WebSocket, so the token may be a subprotocol or in the query.
    fn token(request: &HttpRequest, access: &Access) -> Option<String> {
        let query = url::form_urlencoded::parse(request.query_string().as_bytes());
        let from_query =
            query.filter(|(name, _)| name == "token").map(|(_, token)| token.into_owned());
        let others = bearer(request).into_iter().chain(subprotocols(request)).map(str::to_owned);
        let offered: Vec<_> = others.chain(from_query).take(8).collect();
        // One that is wrong goes into the audit log.
        let any = || offered.iter().rfind(|token| *token != "bearer");
        offered.iter().find(|token| access.may_be_token(token)).or_else(any).cloned()
    }
}

impl<R: Route> FromRequest for Auth<R> {
    type Error = Denied;
    type Future = LocalBoxFuture<'static, Result<Self, Denied>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let registered =
                request.app_data::<Data<Access>>().zip(request.app_data::<Data<Frozen>>());
            let (access, config) = registered.ok_or(Unknown::Token)?;
            let token = R::token(&request, access);
            let credentials = match forwarding(&request, access) {
                Some(forwarding) => {
                    let forwarding = forwarding?;
                    let public =
                        Some(config.server.public_url.clone()).filter(|url| !url.is_empty());
                    Credentials::Forwarded(Forwarding {
                        url: public.unwrap_or(forwarding.url),
                        ..forwarding
                    })
                }
                None => Credentials::Token(token.as_deref(), origin::own_url(&request, config)),
            };
            let requester = access.authenticate(credentials, purpose::<R>(&request)).await?;
            Ok(Self { requester, token, route: PhantomData })
        })
    }
}

pub fn purpose<R: Route>(request: &HttpRequest) -> Purpose<'_> {
    Purpose {
        role: R::ROLE,
        agent: request.app_data().map(|ForAgent(agent)| agent),
        route: Box::new(|| {
            format!("{} {}", request.method(), request.match_pattern().unwrap_or_default())
        }),
        address: request.peer_addr().map(|address| address.ip()),
    }
}

/// `None` for a request that does not say that it comes from another node.
pub fn forwarding(request: &HttpRequest, access: &Access) -> Option<Result<Forwarding, Denied>> {
    let secret = header(request, Forwarding::SECRET_HEADER)?;
    Some(access.check_forwarding(secret, header(request, Forwarding::HEADER).unwrap_or_default()))
}

/// Whether this is the launched dsh, handing over its model requests.
pub fn is_own_dsh(request: &HttpRequest, access: &Access) -> bool {
    request.path() == crate::services::webhooks::PATH
        && bearer(request).is_some_and(|token| access.is_capture_token(token))
}

pub fn subprotocols(request: &HttpRequest) -> impl Iterator<Item = &str> {
    header(request, "sec-websocket-protocol")
        .into_iter()
        .flat_map(|list| list.split(','))
        .map(str::trim)
}

fn bearer(request: &HttpRequest) -> Option<&str> {
    bearer_in(header(request, "authorization")?)
}

pub fn bearer_in(authorization: &str) -> Option<&str> {
    let (scheme, token) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl ResponseError for Denied {
    fn status_code(&self) -> StatusCode {
        match self {
            Self::Unknown(..) => StatusCode::UNAUTHORIZED,
            Self::Role(_) | Self::Agent(_) | Self::NoRole(_) => StatusCode::FORBIDDEN,
            Self::NoKeys(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::WrongNode => StatusCode::MISDIRECTED_REQUEST,
            Self::TooFast { .. } => StatusCode::TOO_MANY_REQUESTS,
        }
    }

    fn error_response(&self) -> HttpResponse {
        with_advice(self, refusal(self.status_code(), &self.to_string()))
    }
}

/// Adds the header that tells a client how to get in.
pub fn with_advice(denied: &Denied, mut response: HttpResponse) -> HttpResponse {
    let (name, value) = match denied {
        Denied::Unknown(_, metadata) => {
            const PLAIN: &str = "Bearer realm=\"dsh-relay\"";
            let with_url = metadata
                .as_ref()
                .and_then(|url| format!("{PLAIN}, resource_metadata={url:?}").try_into().ok());
            (WWW_AUTHENTICATE, with_url.unwrap_or(HeaderValue::from_static(PLAIN)))
        }
        Denied::TooFast { wait } => (RETRY_AFTER, (wait.as_secs() + 1).into()),
        _ => return response,
    };
    response.headers_mut().insert(name, value);
    response
}
