//! The routes under `/admin/cluster`.

use actix_web::http::StatusCode;
use actix_web::web::Data;
use actix_web::{HttpResponse, web};
use serde::Serialize;

use super::auth::{AdminRoute, Auth};
use super::refusal;
use crate::actors::cluster::{Cluster, ClusterError};
use crate::actors::mailbox::to_completion;
use crate::domain::audit::Entry;
use crate::services::admin::Admin;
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

pub async fn nodes(_: Auth<AdminRoute>, cluster: Data<Option<Cluster>>) -> HttpResponse {
    cluster.as_ref().as_ref().map_or_else(no_cluster, listing)
}

pub async fn release(
    auth: Auth<AdminRoute>,
    node: web::Path<String>,
    admin: Data<Admin>,
    cluster: Data<Option<Cluster>>,
) -> HttpResponse {
    let Some(cluster) = cluster.as_ref() else { return no_cluster() };
    let entry = Entry::admin("release").by(&auth.requester.caller).with("node", &node);
    let releasing = cluster.clone();
    let released = to_completion(async move {
        releasing.release(node.into_inner()).await?;
        admin.audit.record_durably(entry).await;
        Ok(())
    });
    match released.await {
        Ok(()) => listing(cluster),
        Err(error @ ClusterError::NoSuchNode) => refusal(StatusCode::NOT_FOUND, &error.to_string()),
        Err(error @ ClusterError::Alive) => refusal(StatusCode::CONFLICT, &error.to_string()),
        Err(error) => refusal(StatusCode::SERVICE_UNAVAILABLE, &error.to_string()),
    }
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
