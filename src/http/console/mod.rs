//! `/console/…`: the page, and what it needs besides the gateway. Only that page may rely on these routes.

mod about;
mod assets;
mod workspace;

use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse, guard, web};
use serde::Deserialize;

use super::a2a::{self, A2aBinding};
use super::auth::{AdminRoute, Auth, ClientRoute, SocketRoute};
use super::streams::{SocketError, Sockets};
use super::{files, oidc, resource};
use crate::a2a::{A2aError, Binding, Operation, Responder, TaskRequest, Version};
use crate::config::Role;
use crate::domain::caller::Caller;
use crate::ids::{AgentId, CallerId, TaskId};
use crate::services::a2a::Endpoint;
use crate::services::access::{Access, Denied, Requester};
use crate::services::console::{Console, NAMESPACES_PATH, PATH, Target};
use crate::services::downloads::Downloads;
pub use about::IsDemo;

pub fn add_routes(routes: &mut web::ServiceConfig) {
    let at = |path: &str| resource(format!("{PATH}{path}"));
    routes
        .service(resource("/").guard(guard::Get()).to(assets::get))
        .service(at("/api/about").get(about::get))
        .service(at("/api/sign-in").get(oidc::ways).post(oidc::redeem))
        .service(at("/api/remote.mux").get(socket))
        .service(at("/api/file").get(file))
        .service(at("/api/changes").get(workspace::changes))
        .service(at("/api/workspace").get(workspace::list))
        .service(at("/api/workspace/file").get(workspace::download))
        .service(at("/api/cancel").post(cancel))
        .service(at(NAMESPACES_PATH).get(namespaces))
        .service(at("/vendor/{file}").get(assets::get))
        .service(at("/{file}").get(assets::get));
}

/// For another node.
async fn namespaces(
    auth: Auth<AdminRoute>,
    console: Data<Console>,
) -> actix_web::Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(console.tasks.used_namespaces(&auth.requester).await?))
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
