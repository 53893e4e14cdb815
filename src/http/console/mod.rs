//! `/console/…`: the page, and what it needs besides the gateway. Only that page may rely on these routes.

mod assets;
mod streams;

use actix::Addr;
use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::access::Denied;
use super::forward::relayed;
use super::gateway::peers;
use super::{Shared, a2a, files, refusal, unavailable};
use crate::a2a::{A2aError, Binding, Operation, Responder, TaskRequest, Version};
use crate::actors::console::{Console, Target};
use crate::actors::rpc::A2aRpc;
use crate::config::Role;
use crate::domain::caller::Caller;
use crate::gateway::GatewayError;
use crate::ids::{CallerId, TaskId};

const PATH: &str = "/console";

pub fn add_routes(routes: &mut web::ServiceConfig) {
    routes.route("/", web::get().to(assets::get)).service(
        web::scope(PATH)
            .route("/api/about", web::get().to(about))
            .route("/api/remote.mux", web::get().to(streams::get))
            .route("/api/file", web::get().to(file))
            .route("/api/cancel", web::post().to(cancel))
            .route("/{file}", web::get().to(assets::get)),
    );
}

impl Shared {
    fn console(&self, caller: Caller) -> Console {
        let (gateway, mirror, settings) =
            (self.gateway.clone(), self.mirror.clone(), self.settings.clone());
        Console { caller, gateway, mirror, settings }
    }
}

async fn about(request: HttpRequest, shared: web::Data<Shared>) -> Result<HttpResponse, Denied> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct About<'a> {
        agent: &'a str,
        caller: &'a str,
        is_admin: bool,
        is_demo: bool,
        has_dsh: bool,
        url: String,
        a2a_url: String,
        body_bytes: usize,
    }
    let (caller, config) = (shared.admit(&request, Role::Client)?, shared.config());
    Ok(HttpResponse::Ok().json(About {
        agent: &config.agent.name,
        caller: caller.id.as_stored(),
        is_admin: caller.has(Role::Admin),
        is_demo: shared.is_demo,
        has_dsh: config.dsh.enabled,
        url: shared.own_url(&request),
        a2a_url: shared.a2a_url(&request),
        body_bytes: config.limits.body_bytes,
    }))
}

async fn file(request: HttpRequest, shared: web::Data<Shared>) -> actix_web::Result<HttpResponse> {
    #[derive(Deserialize)]
    struct Place {
        seq: u64,
        index: usize,
    }
    let caller = shared.admit(&request, Role::Client)?;
    let target = web::Query::<Target>::from_query(request.query_string())?;
    let place = web::Query::<Place>::from_query(request.query_string())?;
    let opening = async {
        if let Some(owner) =
            peers::owner_of(&shared, target.parent_id.as_ref().unwrap_or(&target.session_id))
                .await?
        {
            return Ok(relayed(shared.pass_on(&owner, &request, &caller, Bytes::new()).await?));
        }
        let (name, file) =
            shared.console(caller).presented_file(&target, place.seq, place.index).await?;
        Ok(files::download(file.into(), &name).await.unwrap_or_else(unavailable))
    };
    Ok(opening.await.unwrap_or_else(|error| match error {
        GatewayError::Unavailable(_) => unavailable(error),
        _ => refusal(StatusCode::NOT_FOUND, &error.to_string()),
    }))
}

/// A2A's cancel, which an admin may do in the name of the task's owner.
async fn cancel(
    request: HttpRequest,
    shared: web::Data<Shared>,
    rpc: web::Data<Addr<A2aRpc>>,
) -> actix_web::Result<HttpResponse> {
    #[derive(Deserialize)]
    struct Task {
        id: TaskId,
        owner: CallerId,
    }
    let caller = shared.admit(&request, Role::Client)?;
    let Task { id, owner } = web::Query::from_query(request.query_string())?.0;
    let responder = Responder { binding: Binding::Rest, version: Version::V1 };
    let owner = shared.console(caller).task_owners().into_iter().find(|known| known.id == owner);
    let canceling = async {
        let owner = owner.ok_or_else(|| A2aError::TaskNotFound(id.clone()))?;
        let operation = Operation::Cancel(TaskRequest { id, ..TaskRequest::default() });
        a2a::perform(&shared, &rpc, (&request, Bytes::new()), (owner, operation), &responder).await
    };
    Ok(canceling.await.unwrap_or_else(|error| a2a::error_response(&error, &responder)))
}
