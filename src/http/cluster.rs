//! The routes under `/admin/cluster`.

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, web};
use serde::Serialize;

use super::access::Denied;
use super::{Shared, refusal, unavailable};
use crate::actors::cluster::{Cluster, ClusterError};
use crate::config::Role;
use crate::stores::redis::Node;
use crate::time::Timestamp;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listing<'a> {
    this_node: &'a str,
    nodes: Vec<Member>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Member {
    id: String,
    url: String,
    state: &'static str,
    last_seen: Timestamp,
}

pub async fn nodes(
    request: HttpRequest,
    shared: web::Data<Shared>,
) -> Result<HttpResponse, Denied> {
    shared.admit(&request, Role::Admin)?;
    Ok(shared.operations.services.cluster.as_ref().map_or_else(no_cluster, listing))
}

pub async fn release(
    request: HttpRequest,
    node: web::Path<String>,
    shared: web::Data<Shared>,
) -> Result<HttpResponse, Denied> {
    shared.admit(&request, Role::Admin)?;
    let Some(cluster) = &shared.operations.services.cluster else { return Ok(no_cluster()) };
    Ok(match cluster.release(node.into_inner()).await {
        Ok(()) => listing(cluster),
        Err(error @ ClusterError::NoSuchNode) => refusal(StatusCode::NOT_FOUND, &error.to_string()),
        Err(error @ ClusterError::Alive) => refusal(StatusCode::CONFLICT, &error.to_string()),
        Err(error) => unavailable(error),
    })
}

fn listing(cluster: &Cluster) -> HttpResponse {
    let member = |(id, node, is_up): (String, Node, bool)| {
        let state = match (node.released, is_up, node.asserted) {
            (true, ..) => "released",
            (_, false, _) => "down",
            (_, _, false) => "joining",
            _ => "up",
        };
        Member { id, url: node.url, state, last_seen: Timestamp(node.seen) }
    };
    let nodes = cluster.nodes().into_iter().map(member).collect();
    HttpResponse::Ok().json(Listing { this_node: cluster.id(), nodes })
}

fn no_cluster() -> HttpResponse {
    refusal(StatusCode::NOT_FOUND, "this relay is in no cluster (cluster.redis_url)")
}
