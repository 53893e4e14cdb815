//! `POST /admin/prune` and `POST /admin/erase`

use std::convert::Infallible;

use actix_web::http::StatusCode;
use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use tokio::time::timeout;

use super::auth::{AdminRoute, Auth};
use super::{refusal, sse};
use crate::actors::retention::{Erasure, Report};
use crate::actors::stream::KEEP_ALIVE;
use crate::domain::context::is_plain_id;
use crate::services::removal::{Pruning, Removal};

pub async fn prune(
    auth: Auth<AdminRoute>,
    request: HttpRequest,
    removal: Data<Removal>,
) -> HttpResponse {
    match web::Query::<Pruning>::from_query(request.query_string()) {
        Ok(pruning) if pruning.retention().has_zero() => {
            refusal(StatusCode::BAD_REQUEST, "a time must not be 0")
        }
        Ok(pruning) => respond(async move { removal.prune(&auth.requester, *pruning).await }),
        Err(error) => refusal(StatusCode::BAD_REQUEST, &error.to_string()),
    }
}

pub async fn erase(
    auth: Auth<AdminRoute>,
    request: HttpRequest,
    removal: Data<Removal>,
) -> HttpResponse {
    let problem = match web::Query::<Erasure>::from_query(request.query_string()) {
        Err(error) => error.to_string(),
        // A script's empty variable must not erase all that the caller has.
        Ok(erasure) if erasure.context_id.as_ref().is_some_and(|id| id.is_empty()) => {
            "contextId is empty".to_owned()
        }
        Ok(erasure) if erasure.agent.as_ref().is_some_and(|id| !is_plain_id(id.as_str())) => {
            "agent is not the id of an agent".to_owned()
        }
        Ok(erasure) => {
            return respond(async move { removal.erase(&auth.requester, &erasure).await });
        }
    };
    refusal(StatusCode::BAD_REQUEST, &problem)
}

/// The work goes on if the caller hangs up. Spaces before its report keep a client with a read timeout waiting.
fn respond(work: impl Future<Output = Report> + 'static) -> HttpResponse {
    let mut work = actix::spawn(work);
    let mut response = HttpResponse::Ok();
    response.content_type("application/json").insert_header(sse::NO_PROXY_BUFFER);
    response.streaming(async_stream::stream! {
        let report = loop {
            match timeout(KEEP_ALIVE, &mut work).await {
                Ok(report) => break report,
                Err(_) => yield Ok::<_, Infallible>(Bytes::from_static(b" ")),
            }
        };
        let report = report.unwrap_or_else(|error| Report { problems: vec![error.to_string()], ..Report::default() });
        yield Ok(serde_json::to_vec(&report).unwrap_or_default().into());
    })
}
