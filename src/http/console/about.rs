//! What the page is told of the relay, its agents and the caller when it starts.

use actix_web::HttpResponse;
use actix_web::web::Data;
use serde::Serialize;

use crate::config::{Frozen, Role};
use crate::domain::agent::Workspaces;
use crate::http::auth::{Auth, ClientRoute};
use crate::http::mcp;
use crate::ids::{AgentId, CallerId};
use crate::services::access::Requester;
use crate::services::agents::Agents;

pub struct IsDemo(pub bool);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct About<'a> {
    caller: &'a CallerId,
    is_admin: bool,
    is_demo: bool,
    has_dsh: bool,
    /// There are several, though the caller may have only one.
    has_agents: bool,
    /// Those that the caller may use, the default one first.
    agents: Vec<Agent<'a>>,
    url: &'a str,
    mcp_url: Option<String>,
    body_bytes: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Agent<'a> {
    id: &'a AgentId,
    name: &'a str,
    description: &'a str,
    url: String,
    takes_repo: bool,
    repos: &'a [String],
    default_repo: Option<&'a str>,
}

pub async fn get(
    auth: Auth<ClientRoute>,
    (config, agents, is_demo): (Data<Frozen>, Data<Agents>, Data<IsDemo>),
) -> HttpResponse {
    let Requester { caller, url, .. } = &auth.requester;
    let offered = agents.offered_to(caller).map(|endpoint| Agent {
        id: &endpoint.agent.id,
        name: &endpoint.agent.name,
        description: &endpoint.agent.description,
        url: format!("{url}{}", endpoint.path),
        takes_repo: matches!(endpoint.agent.workspaces, Workspaces::PerSession(_)),
        repos: &endpoint.agent.repos,
        default_repo: endpoint.agent.default_repo.as_deref(),
    });
    HttpResponse::Ok().json(About {
        caller: &caller.id,
        is_admin: caller.has(Role::Admin),
        is_demo: is_demo.0,
        has_dsh: config.dsh.enabled,
        has_agents: !config.agents.is_empty(),
        agents: offered.collect(),
        url,
        mcp_url: (config.a2a.base_path != mcp::PATH).then(|| format!("{url}{}", mcp::PATH)),
        body_bytes: config.limits.body_bytes,
    })
}
