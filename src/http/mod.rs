//! The HTTP surfaces, one to a file. Handlers decode and encode, and leave the work to actors.

mod a2a;
mod access;
mod admin;
mod body;
mod card;
mod cluster;
mod console;
mod files;
mod forward;
mod gateway;
mod health;
mod jsonrpc;
mod origin;
mod rest;
mod socket;
mod spans;
mod sse;
mod webhooks;

use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::Actor;
use actix_web::dev::Server;
use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::middleware::from_fn;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use tokio::sync::Semaphore;
use tracing_actix_web::TracingLogger;

use crate::a2a::HttpError;
use crate::actors::gateway::Gateway;
use crate::actors::mirror::Mirror;
use crate::actors::rpc::{A2aRpc, Operations};
use crate::config::{Frozen, Style};
use crate::secret::Secret;
pub use forward::client as peer_client;

/// Streams are ended before the server is stopped, so only ordinary requests are left to wait for.
const SHUTDOWN_SECONDS: u64 = 5;
/// Longer than clients and proxies commonly keep an idle connection. If the relay closed it first, a
/// request already on its way would be lost.
const KEEP_ALIVE: Duration = Duration::from_mins(2);

/// What the handlers of every worker share.
pub struct Shared {
    pub operations: Operations,
    pub gateway: Gateway,
    pub mirror: Mirror,
    /// With the tokens and the sinks as last reloaded.
    pub settings: crate::config::LiveSettings,
    /// One permit for each webhook in progress.
    pub webhooks: Semaphore,
    /// One permit for each browser's socket.
    pub sockets: Arc<Semaphore>,
    /// What the plugin in a launched dsh signs in with.
    pub capture_token: Secret,
    /// For requests to other nodes.
    pub peers: reqwest::Client,
    pub is_demo: bool,
}

impl Shared {
    fn config(&self) -> &Frozen {
        &self.operations.services.config
    }

    /// The relay's URL as this caller can reach it.
    fn own_url(&self, request: &HttpRequest) -> String {
        match (self.config().server.public_url.as_str(), self.visit(request)) {
            ("", Some(Ok(visit))) => visit.url,
            ("", _) => origin::url(request),
            (public, _) => public.to_owned(),
        }
    }

    fn a2a_url(&self, request: &HttpRequest) -> String {
        self.own_url(request) + &self.config().a2a.base_path
    }
}

pub fn serve(listener: TcpListener, shared: Shared) -> std::io::Result<Server> {
    let shared = web::Data::new(shared);
    let app = move || {
        let rpc = A2aRpc(Rc::new(shared.operations.clone())).start();
        App::new()
            .app_data(shared.clone())
            .app_data(web::Data::new(rpc))
            .wrap(from_fn(origin::guard))
            .wrap(TracingLogger::<spans::WithoutQuery>::new())
            .configure(|routes| add_routes(routes, shared.config()))
            .configure(console::add_routes)
            .default_service(web::to(no_route))
    };
    // Without half-closed connections, a subscriber's leaving is noticed at once.
    let server =
        HttpServer::new(app).h1_allow_half_closed(false).tcp_nodelay(true).keep_alive(KEEP_ALIVE);
    Ok(server.disable_signals().shutdown_timeout(SHUTDOWN_SECONDS).listen(listener)?.run())
}

fn add_routes(routes: &mut web::ServiceConfig, config: &Frozen) {
    let base = &config.a2a.base_path;
    routes
        .service(web::resource([base.clone(), format!("{base}/")]).post(jsonrpc::post))
        .service(
            web::resource(format!("{base}/files/{{task}}/{{artifact}}/{{name}}")).get(files::get),
        )
        .service(web::resource(format!("{base}{}/{{operation:.*}}", rest::PATH)).to(rest::any))
        .service(
            web::resource(format!("{}/api/remote.mux", gateway::PATH)).get(gateway::streams::get),
        )
        .service(
            web::resource(format!("{}/api/{{method:.*}}", gateway::PATH)).to(gateway::calls::any),
        )
        .service(web::resource("/webhooks/dsh").post(webhooks::post))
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

async fn no_route(request: HttpRequest, shared: web::Data<Shared>) -> HttpResponse {
    let (method, base) = (request.method(), &shared.config().a2a.base_path);
    let message = format!(
        "there is no such {method} route; A2A is at POST {base}, its card at /.well-known/agent-card.json"
    );
    refusal(StatusCode::NOT_FOUND, &message)
}

fn refusal(status: StatusCode, message: &str) -> HttpResponse {
    HttpResponse::build(status).json(HttpError::new(status.as_u16(), message, Vec::new()))
}

fn unavailable(error: impl ToString) -> HttpResponse {
    let mut response = refusal(StatusCode::SERVICE_UNAVAILABLE, &error.to_string());
    response.headers_mut().insert(RETRY_AFTER, 2.into());
    response
}

fn header<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}
