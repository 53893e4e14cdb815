//! The HTTP surfaces, one to a file. Handlers decode and encode, and each takes the service that it needs.

mod a2a;
mod admin;
mod assets;
mod auth;
mod body;
mod card;
mod cluster;
mod console;
mod files;
mod gateway;
mod health;
mod jsonrpc;
mod origin;
mod rest;
mod socket;
mod spans;
mod sse;
mod streams;
mod webhooks;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::Server;
use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::middleware::from_fn;
use actix_web::web::Data;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use tracing_actix_web::TracingLogger;

use crate::a2a::HttpError;
use crate::actors::cluster::Cluster;
use crate::actors::rpc::A2aRpc;
use crate::config::{Frozen, LiveSettings, Style};
use crate::domain::agent::AgentProfile;
use crate::metrics::Metrics;
use crate::services;
use crate::services::a2a::A2aService;
use crate::services::access::Access;
use crate::services::admin::Admin;
use crate::services::console::Console;
use crate::services::downloads::Downloads;
use crate::services::gateway::Gateway;
use crate::services::health::Health;
use crate::services::webhooks::Webhooks;

/// Streams are ended before the server is stopped, so only ordinary requests are left to wait for.
const SHUTDOWN_SECONDS: u64 = 5;
/// Longer than clients and proxies commonly keep an idle connection. If the relay closed it first, a
/// request already on its way would be lost.
const KEEP_ALIVE: Duration = Duration::from_mins(2);
/// After a 429 or a 503.
const RETRY_SECONDS: u64 = 2;

/// The arguments of [`serve`]. No handler sees this: each part is registered by itself.
pub struct Api {
    pub config: Arc<Frozen>,
    pub settings: LiveSettings,
    pub agent: Arc<AgentProfile>,
    pub access: Access,
    pub a2a: A2aService,
    pub gateway: Gateway,
    pub console: Console,
    pub downloads: Downloads,
    pub webhooks: Webhooks,
    pub admin: Admin,
    pub health: Health,
    pub cluster: Option<Cluster>,
    pub metrics: Arc<Metrics>,
    pub is_demo: bool,
}

pub fn serve(listener: TcpListener, api: Api) -> std::io::Result<Server> {
    let limits = &api.config.limits;
    let sockets = Data::new(streams::Sockets::new(limits, api.metrics.clone()));
    let intake = Data::new(webhooks::Intake::new(limits, api.settings.clone()));
    let (agent, base_path, access) =
        (api.agent.clone(), api.config.a2a.base_path.clone(), api.access.clone());
    let cards = Data::new(card::Cards { agent, base_path, access });
    let api = Arc::new(api);
    let app = move || {
        App::new()
            .app_data(Data::from(api.config.clone()))
            .app_data(Data::from(api.agent.clone()))
            .app_data(Data::new(api.access.clone()))
            .app_data(Data::new(A2aRpc::start(api.a2a.clone())))
            .app_data(Data::new(api.gateway.clone()))
            .app_data(Data::new(api.console.clone()))
            .app_data(Data::new(api.downloads.clone()))
            .app_data(Data::new(api.webhooks.clone()))
            .app_data(Data::new(api.admin.clone()))
            .app_data(Data::new(api.health.clone()))
            .app_data(Data::new(api.cluster.clone()))
            .app_data(Data::new(console::IsDemo(api.is_demo)))
            .app_data(cards.clone())
            .app_data(sockets.clone())
            .app_data(intake.clone())
            .wrap(from_fn(origin::guard))
            .wrap(TracingLogger::<spans::WithoutQuery>::new())
            .configure(|routes| add_routes(routes, &api.config))
            .configure(console::add_routes)
            .default_service(web::to(no_route))
    };
    // Without half-closed connections, a subscriber's leaving is noticed at once.
    let server =
        HttpServer::new(app).h1_allow_half_closed(false).tcp_nodelay(true).keep_alive(KEEP_ALIVE);
    Ok(server.disable_signals().shutdown_timeout(SHUTDOWN_SECONDS).listen(listener)?.run())
}

fn add_routes(routes: &mut web::ServiceConfig, config: &Frozen) {
    let (base, gateway) = (&config.a2a.base_path, services::gateway::PATH);
    routes
        // Each by itself, since a list of paths is matched by a regex.
        .service(web::resource(base).post(jsonrpc::post))
        .service(web::resource(format!("{base}/")).post(jsonrpc::post))
        .service(
            web::resource(format!("{base}/files/{{task}}/{{artifact}}/{{name}}")).get(files::get),
        )
        .service(web::resource(format!("{base}{}/{{operation:.*}}", rest::PATH)).to(rest::any))
        .service(web::resource(format!("{gateway}/api/remote.mux")).get(gateway::socket))
        .service(web::resource(format!("{gateway}/api/{{method:.*}}")).to(gateway::call))
        .service(web::resource(services::webhooks::PATH).post(webhooks::post))
        .service(web::resource("/admin/backfill").post(admin::backfill))
        .service(web::resource("/admin/sessions/{id}/archive").post(admin::archive))
        .service(web::resource("/admin/set-aside").get(admin::set_aside))
        .service(web::resource("/admin/cluster").get(cluster::nodes))
        .service(web::resource("/admin/cluster/{node}/release").post(cluster::release))
        .service(web::resource("/healthz").get(health::alive))
        .service(web::resource("/readyz").get(health::ready))
        .service(web::resource("/metrics").get(health::metrics));
    if config.dsh.enabled {
        let paths = ["/.well-known/agent-card.json", "/.well-known/agent.json"];
        routes.service(web::resource(paths).get(card::get));
    }
    if config.a2a.style == Style::Plugin {
        routes.route("/", web::post().to(jsonrpc::post));
    }
}

async fn no_route(request: HttpRequest, config: Data<Frozen>) -> HttpResponse {
    let (method, base) = (request.method(), &config.a2a.base_path);
    let message = format!(
        "there is no such {method} route; A2A is at POST {base}, its card at /.well-known/agent-card.json"
    );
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
        response.headers_mut().insert(RETRY_AFTER, RETRY_SECONDS.into());
    }
    response
}

fn header<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}
