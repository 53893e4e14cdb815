//! `/console/…`: the page, and what it needs besides the gateway. Only that page may rely on these routes.

use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse, guard, web};
use serde::{Deserialize, Serialize};

use super::a2a::{self, A2aBinding};
use super::auth::{AdminRoute, Auth, ClientRoute, SocketRoute};
use super::streams::{SocketError, Sockets};
use super::{assets, files, oidc, resource};
use crate::a2a::{A2aError, Binding, Operation, Responder, TaskRequest, Version};
use crate::config::{Frozen, Role};
use crate::domain::caller::Caller;
use crate::ids::{AgentId, CallerId, TaskId};
use crate::services::a2a::Endpoint;
use crate::services::access::{Access, Denied, Requester};
use crate::services::console::{Console, NAMESPACES_PATH, PATH, Target};
use crate::services::downloads::Downloads;

pub struct IsDemo(pub bool);

pub fn add_routes(routes: &mut web::ServiceConfig) {
    let at = |path: &str| resource(format!("{PATH}{path}"));
    routes
        .service(resource("/").guard(guard::Get()).to(assets::get))
        .service(at("/api/about").get(about))
        .service(at("/api/sign-in").get(oidc::ways).post(oidc::redeem))
        .service(at("/api/remote.mux").get(socket))
        .service(at("/api/file").get(file))
        .service(at("/api/cancel").post(cancel))
        .service(at(NAMESPACES_PATH).get(namespaces))
        .service(at("/{file}").get(assets::get));
}

/// For another node.
async fn namespaces(
    auth: Auth<AdminRoute>,
    console: Data<Console>,
) -> actix_web::Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(console.tasks.used_namespaces(&auth.requester).await?))
}

async fn about(
    auth: Auth<ClientRoute>,
    config: Data<Frozen>,
    base: Data<Endpoint>,
    is_demo: Data<IsDemo>,
) -> HttpResponse {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct About<'a> {
        agent: &'a str,
        caller: &'a CallerId,
        is_admin: bool,
        is_demo: bool,
        has_dsh: bool,
        has_agents: bool,
        url: &'a str,
        a2a_url: String,
        body_bytes: usize,
    }
    let Requester { caller, url, .. } = &auth.requester;
    HttpResponse::Ok().json(About {
        agent: &base.agent.name,
        caller: &caller.id,
        is_admin: caller.has(Role::Admin),
        is_demo: is_demo.0,
        has_dsh: config.dsh.enabled,
        has_agents: !config.agents.is_empty(),
        url,
        a2a_url: format!("{url}{}", config.a2a.base_path),
        body_bytes: config.limits.body_bytes,
    })
}

async fn socket(
    auth: Result<Auth<SocketRoute>, Denied>,
    upgrade: (HttpRequest, web::Payload),
    (sockets, access, console): (Data<Sockets>, Data<Access>, Data<Console>),
) -> Result<HttpResponse, SocketError> {
    sockets.serve(auth?, upgrade, access, async move |requester, endpoint, args| {
        console.open(&requester, &endpoint, args).await
    })
}

async fn file(
    auth: Auth<ClientRoute>,
    request: HttpRequest,
    downloads: Data<Downloads>,
) -> actix_web::Result<HttpResponse> {
    #[derive(Deserialize)]
    struct Place {
        seq: u64,
        index: usize,
    }
    let target = web::Query::<Target>::from_query(request.query_string())?;
    let Place { seq, index } = web::Query::from_query(request.query_string())?.0;
    let found = downloads
        .of_event(&auth.requester, &target, (seq, index), files::conditions(&request))
        .await;
    Ok(files::respond(found?, &request)?)
}

/// A2A's cancel, which an admin may do in the name of the task's owner.
async fn cancel(
    auth: Auth<ClientRoute>,
    mut binding: A2aBinding,
    console: Data<Console>,
) -> actix_web::Result<HttpResponse> {
    #[derive(Deserialize)]
    struct Task {
        id: TaskId,
        owner: CallerId,
        #[serde(default)]
        agent: AgentId,
    }
    let Task { id, owner, agent } = web::Query::from_query(binding.request.query_string())?.0;
    let responder = Responder { binding: Binding::Rest, version: Version::V1 };
    let asking = &auth.requester.caller;
    let owner =
        (asking.may_use(&agent) && (asking.has(Role::Admin) || asking.id == owner)).then(|| {
            Caller { acting_admin: Some(asking.id.clone()), ..Caller::new(owner, Role::Client) }
        });
    let canceling = async {
        let caller = owner.ok_or_else(|| A2aError::TaskNotFound(id.clone()))?;
        binding.endpoint = Endpoint::of(console.tasks.a2a.of(&agent)?.reader.agent.clone());
        let operation = Operation::Cancel(TaskRequest { id, ..TaskRequest::default() });
        binding
            .perform(
                Requester { caller, ..auth.requester },
                (operation, Default::default()),
                &responder,
            )
            .await
    };
    Ok(canceling.await.unwrap_or_else(|error| a2a::error_response(&error, &responder)))
}
