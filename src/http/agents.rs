//! The routes of each agent, and `GET /agents`.

use std::sync::Arc;

use actix_web::web::{self, Data};
use actix_web::{HttpResponse, Resource, guard};
use serde::Serialize;

use super::auth::{Auth, ClientRoute, ForAgent};
use super::{Api, card, contexts, files, gateway, jsonrpc, resource, rest};
use crate::ids::AgentId;
use crate::services::a2a::{AGENTS_PATH, Endpoint};
use crate::services::agents::Agents;
use crate::services::contexts::CONTEXTS_PATH;
use crate::services::gateway::Gateway;

const CARD_PATHS: [&str; 2] = ["/.well-known/agent-card.json", "/.well-known/agent.json"];

/// Those of `a2a.base_path`, which come first and also answer at the root.
pub fn add_base_routes(routes: &mut web::ServiceConfig, api: &Api) {
    // For `a2a.base_path = "/agents"`, this must take only GET and come before it.
    routes.service(resource(AGENTS_PATH).guard(guard::Get()).to(list));
    add_a2a_routes(routes, &api.base, api.config.dsh.enabled);
    routes.service(
        resource("/")
            .app_data(ForAgent(api.base.agent.id.clone()))
            .guard(guard::Post())
            .to(jsonrpc::post),
    );
    for path in CARD_PATHS.into_iter().filter(|_| api.config.dsh.enabled) {
        routes.service(resource(path).get(card::get));
    }
    add_gateway_routes(routes, &api.gateway, None);
}

pub fn add_routes(routes: &mut web::ServiceConfig, api: &Api) {
    for (endpoint, gateway) in &api.agents {
        add_a2a_routes(routes, endpoint, api.config.dsh.enabled);
        add_gateway_routes(routes, gateway, Some(&endpoint.agent.id));
    }
}

/// Each path by itself, since a list of paths is matched by a regex.
fn add_a2a_routes(routes: &mut web::ServiceConfig, endpoint: &Arc<Endpoint>, has_card: bool) {
    let at = |path: &str| -> Resource {
        resource(format!("{}{path}", endpoint.path))
            .app_data(Data::from(endpoint.clone()))
            .app_data(ForAgent(endpoint.agent.id.clone()))
    };
    for path in ["", "/"] {
        // Some clients are given the URL of the card, and others that of JSON-RPC. This is both.
        let rpc = at(path).post(jsonrpc::post);
        routes.service(if has_card { rpc.get(card::get) } else { rpc });
    }
    for path in CARD_PATHS.into_iter().filter(|_| has_card) {
        routes.service(at(path).get(card::get));
        routes.service(at(&format!("{}{path}", rest::PATH)).get(card::get));
    }
    routes.service(at("/files/{task}/{artifact}/{name}").get(files::get));
    let of_context = |path| at(&format!("{CONTEXTS_PATH}/{{context}}{path}"));
    routes
        .service(of_context("").delete(contexts::delete))
        .service(of_context("/bundle").put(contexts::upload))
        .service(of_context("/files").get(contexts::list))
        .service(of_context("/files/{path:.*}").get(contexts::download));
    routes.service(at(&format!("{}/{{operation:.*}}", rest::PATH)).to(rest::any));
}

fn add_gateway_routes(routes: &mut web::ServiceConfig, service: &Gateway, agent: Option<&AgentId>) {
    let data = Data::new(service.clone());
    let at = |path| {
        let route = resource(format!("{}/api/{path}", service.remote.path)).app_data(data.clone());
        agent.into_iter().fold(route, |route, agent| route.app_data(ForAgent(agent.clone())))
    };
    routes
        .service(at("remote.mux").get(gateway::socket))
        .service(at("{method:.*}").to(gateway::call));
}

#[derive(Serialize)]
struct Listing<'a> {
    agents: Vec<Listed<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listed<'a> {
    id: &'a AgentId,
    name: &'a str,
    description: &'a str,
    url: String,
    card_url: String,
}

async fn list(auth: Auth<ClientRoute>, agents: Data<Agents>) -> HttpResponse {
    let agents = agents.offered_to(&auth.requester.caller).map(|endpoint| {
        let (agent, url) = (&endpoint.agent, format!("{}{}", auth.requester.url, endpoint.path));
        let card_url = format!("{url}{}", CARD_PATHS[0]);
        Listed { id: &agent.id, name: &agent.name, description: &agent.description, url, card_url }
    });
    HttpResponse::Ok().json(Listing { agents: agents.collect() })
}
