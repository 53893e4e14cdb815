//! The HTTP surfaces, one to a file. Handlers decode and encode, and each takes the service that it needs.

mod a2a;
mod admin;
mod agents;
mod auth;
mod body;
mod card;
pub mod chat;
mod cluster;
mod console;
mod contexts;
mod encoder;
mod files;
mod gateway;
pub mod grpc;
mod health;
mod jsonrpc;
mod mcp;
mod oidc;
mod origin;
mod removal;
mod reports;
mod rest;
mod socket;
mod spans;
mod spool;
mod sse;
mod streams;
mod webhooks;
mod workers;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::Server;
use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::middleware::from_fn;
use actix_web::web::Data;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, Resource, web};
use tokio_util::sync::CancellationToken;
use tracing_actix_web::TracingLogger;

use crate::a2a::HttpError;
use crate::actors::cluster::Cluster;
use crate::actors::rpc::A2aRpc;
use crate::config::{Frozen, LiveSettings};
use crate::metrics::Metrics;
use crate::services;
use crate::services::a2a::{A2aServices, AGENTS_PATH, Endpoint};
use crate::services::access::{Access, METADATA_PATH, Requester};
use crate::services::admin::Admin;
use crate::services::agents::{Agents, RequestHead};
use crate::services::chats::Chats;
use crate::services::console::Console;
use crate::services::contexts::Contexts;
use crate::services::downloads::Downloads;
use crate::services::gateway::Gateway;
use crate::services::health::Health;
use crate::services::oidc::SignIn;
use crate::services::peers::Peers;
use crate::services::removal::{ERASE_PATH, PRUNE_PATH, Removal};
use crate::services::reports::{ALL_USAGE_PATH, AUDIT_PATH, Reports, USAGE_PATH};
use crate::services::webhooks::Webhooks;
use crate::services::workers::{WORKERS_PATH, Workers};

/// Streams are ended before the server is stopped, so only ordinary requests are left to wait for.
const SHUTDOWN_SECONDS: u64 = 5;
/// Longer than clients and proxies commonly keep an idle connection. If the relay closed it first, a
/// request already on its way would be lost.
const KEEP_ALIVE: Duration = Duration::from_mins(2);

/// The arguments of [`serve`]. No handler sees this: each part is registered by itself.
pub struct Api {
    pub config: Arc<Frozen>,
    pub settings: LiveSettings,
    /// `a2a.base_path`
    pub base: Arc<Endpoint>,
    /// `/agents/ID`, each with the gateway under it.
    pub agents: Vec<(Arc<Endpoint>, Gateway)>,
    pub access: Access,
    pub a2a: A2aServices,
    pub chats: Chats,
    pub gateway: Gateway,
    pub console: Console,
    pub contexts: Contexts,
    pub downloads: Downloads,
    pub webhooks: Webhooks,
    pub admin: Admin,
    pub workers: Workers,
    pub health: Health,
    pub reports: Reports,
    pub removal: Removal,
    pub sign_in: SignIn,
    pub cluster: Option<Cluster>,
    pub peers: Peers,
    pub metrics: Arc<Metrics>,
    pub is_demo: bool,
}

impl Api {
    /// For the current thread.
    fn start_agents(&self) -> Agents {
        let offered = self.agents.iter().filter(|_| self.config.dsh.enabled);
        Agents {
            endpoints: offered.map(|(endpoint, _)| endpoint.clone()).collect(),
            rpc: A2aRpc::start(self.a2a.clone()),
            downloads: Arc::new(self.downloads.clone()),
            access: self.access.clone(),
        }
    }
}

pub struct Listeners {
    pub http: TcpListener,
    pub grpc: Option<TcpListener>,
}

/// `stopping` ends the streams that are about no task, and the gRPC server.
pub fn serve(
    listeners: Listeners,
    api: Api,
    stopping: &CancellationToken,
) -> std::io::Result<(Server, Option<grpc::Server>)> {
    let limits = &api.config.limits;
    let sockets = Data::new(streams::Sockets::new(limits, api.metrics.clone()));
    let intake = Data::new(webhooks::Intake::new(limits, api.settings.clone()));
    let (memory, files) = (api.health.body_memory.clone(), api.downloads.files.clone());
    let bodies = Data::new(body::Bodies::new(limits, memory, files, api.metrics.clone()));
    let cards =
        Data::new(card::Cards { access: api.access.clone(), grpc: api.config.grpc.clone() });
    let mcp_sessions = Data::new(mcp::Sessions::new(&api, stopping.clone()));
    let on_connect = origin::mark_agents(&api.config, api.access.clone());
    let api = Arc::new(api);
    let http_port = listeners.http.local_addr()?.port();
    let grpc = listeners.grpc.map(|listener| {
        let shared = (bodies.clone().into_inner(), cards.clone().into_inner());
        grpc::Server::start(listener, api.clone(), shared, http_port, stopping.clone())
    });
    let app = move || {
        crate::runtime::keep_until_thread_ends();
        App::new()
            .app_data(Data::from(api.config.clone()))
            .app_data(Data::from(api.base.clone()))
            .app_data(Data::new(api.access.clone()))
            .app_data(Data::new(api.start_agents()))
            .app_data(Data::new(api.chats.clone()))
            .app_data(Data::new(api.console.clone()))
            .app_data(Data::new(api.contexts.clone()))
            .app_data(Data::new(api.downloads.clone()))
            .app_data(Data::new(api.webhooks.clone()))
            .app_data(Data::new(api.admin.clone()))
            .app_data(Data::new(api.workers.clone()))
            .app_data(Data::new(api.health.clone()))
            .app_data(Data::new(api.reports.clone()))
            .app_data(Data::new(api.removal.clone()))
            .app_data(Data::new(api.sign_in.clone()))
            .app_data(Data::new(api.cluster.clone()))
            .app_data(Data::new(console::IsDemo(api.is_demo)))
            .app_data(cards.clone())
            .app_data(mcp_sessions.clone())
            .app_data(sockets.clone())
            .app_data(intake.clone())
            .app_data(bodies.clone())
            .wrap(from_fn(origin::guard))
            .wrap(TracingLogger::<spans::WithoutQuery>::new())
            .configure(|routes| agents::add_base_routes(routes, &api))
            .configure(add_routes)
            .configure(|routes| agents::add_routes(routes, &api))
            .configure(console::add_routes)
            .default_service(web::to(no_route))
    };
    // Without half-closed connections, a subscriber's leaving is noticed at once.
    let server = HttpServer::new(app)
        .on_connect(on_connect)
        .h1_allow_half_closed(false)
        .tcp_nodelay(true)
        .keep_alive(KEEP_ALIVE);
    let server = server.disable_signals().shutdown_timeout(SHUTDOWN_SECONDS);
    Ok((server.listen(listeners.http)?.run(), grpc))
}

fn add_routes(routes: &mut web::ServiceConfig) {
    routes
        .service(resource(services::webhooks::PATH).post(webhooks::post))
        .service(resource(mcp::PATH).post(mcp::any).get(mcp::any).delete(mcp::any))
        .service(resource(chat::COMPLETIONS_PATH).post(chat::complete))
        .service(resource("/v1/models").get(chat::models))
        .service(resource("/v1/models/{id}").get(chat::model))
        .service(resource("/admin/backfill").post(admin::backfill))
        .service(resource("/admin/sessions/{id}/archive").post(admin::archive))
        .service(resource("/admin/set-aside").get(admin::set_aside))
        .service(resource(WORKERS_PATH).get(workers::list))
        .service(resource(format!("{WORKERS_PATH}/{{id}}/stop")).post(workers::stop))
        .service(resource(PRUNE_PATH).post(removal::prune))
        .service(resource(ERASE_PATH).post(removal::erase))
        .service(resource(USAGE_PATH).get(reports::own_usage))
        .service(resource(ALL_USAGE_PATH).get(reports::all_usage))
        .service(resource(AUDIT_PATH).get(reports::audit))
        .service(resource(METADATA_PATH).get(oidc::metadata))
        .service(resource(format!("{METADATA_PATH}/{{path:.*}}")).get(oidc::metadata))
        .service(resource("/admin/cluster").get(cluster::nodes))
        .service(resource("/admin/cluster/{node}/release").post(cluster::release))
        .service(resource("/healthz").get(health::alive))
        .service(resource("/readyz").get(health::ready))
        .service(resource("/metrics").get(health::metrics));
}

/// Every route is made here, and logged, so that a test can tell whether it has tried them all. `clippy.toml`
/// forbids the other ways.
#[allow(clippy::disallowed_methods)]
fn resource(pattern: impl AsRef<str>) -> Resource {
    tracing::trace!("route {}", pattern.as_ref());
    web::resource(pattern.as_ref())
}

async fn no_route(request: HttpRequest, config: Data<Frozen>) -> HttpResponse {
    let (method, base) = (request.method(), &config.a2a.base_path);
    let message = match request.path().starts_with(AGENTS_PATH) {
        true => format!(
            "there is no such agent, or no such {method} route; GET {AGENTS_PATH} lists the agents"
        ),
        false => format!(
            "there is no such {method} route; A2A is at POST {base}, its card at /.well-known/agent-card.json"
        ),
    };
    refusal(StatusCode::NOT_FOUND, &message)
}

/// An error outside JSON-RPC and the gateway.
fn refusal(status: StatusCode, message: &str) -> HttpResponse {
    with_retry_hint(HttpResponse::build(status).json(HttpError::new(
        status.as_u16(),
        message,
        Vec::new(),
    )))
}

/// Adds `Retry-After` if the status is one that time may mend.
fn with_retry_hint(mut response: HttpResponse) -> HttpResponse {
    if matches!(response.status(), StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
    {
        response.headers_mut().insert(RETRY_AFTER, crate::a2a::RETRY_AFTER.as_secs().into());
    }
    response
}

fn request_head(request: &HttpRequest, requester: Requester) -> RequestHead {
    RequestHead {
        requester,
        user_agent: header(request, "user-agent").unwrap_or_default().to_owned(),
        traceparent: header(request, "traceparent").map(str::to_owned),
        baggage: header(request, "baggage").unwrap_or_default().to_owned(),
        address: request.peer_addr().map(|address| address.ip()),
    }
}

fn header<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}
