//! The routes under `/admin`.

use std::convert::Infallible;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::access::Denied;
use super::forward::relayed;
use super::{Shared, refusal, sse, unavailable};
use crate::a2a::push_sse;
use crate::actors::cluster::Subject;
use crate::actors::import::{Progress, import};
use crate::actors::stream::KEEP_ALIVE;
use crate::config::Role;
use crate::domain::journal::Tracing;
use crate::ids::SessionId;

const SET_ASIDE_SHOWN: u32 = 1000;

#[derive(Deserialize)]
pub struct BackfillQuery {
    #[serde(default)]
    traces: bool,
}

/// Streams a [`Progress`] for each session. It stops when the caller leaves, and can be run again.
pub async fn backfill(
    request: HttpRequest,
    query: web::Query<BackfillQuery>,
    shared: web::Data<Shared>,
) -> Result<HttpResponse, Denied> {
    shared.admit(&request, Role::Admin)?;
    if query.traces && !shared.settings.borrow().exports_traces() {
        return Ok(refusal(StatusCode::BAD_REQUEST, "no trace exporter is configured"));
    }
    let services = shared.operations.services.clone();
    let listed = async { services.dsh.connection()?.client.sessions().await }.await;
    let sessions = match listed {
        Ok(sessions) => sessions,
        Err(error) => return Ok(unavailable(error)),
    };
    let lines = async_stream::stream! {
        let total = sessions.len();
        for (index, session) in sessions.into_iter().rev().enumerate() {
            let tracing = match (query.traces, session.running) {
                (true, _) => Tracing::All,
                // Following would trace these, and must not lose them to a backfill that came first.
                (false, true) => Tracing::Recent,
                (false, false) => Tracing::Never,
            };
            let mut importing = Box::pin(import(&services, &session, tracing));
            let imported = loop {
                match tokio::time::timeout(KEEP_ALIVE, &mut importing).await {
                    Ok(imported) => break imported,
                    Err(_) => yield Ok(Bytes::from_static(sse::COMMENT)),
                }
            };
            let progress = Progress {
                done: index + 1,
                total,
                session_id: session.session_id.clone(),
                error: imported.as_ref().err().map(ToString::to_string),
                new_events: imported.unwrap_or(0),
            };
            let mut chunk = Vec::new();
            push_sse(&mut chunk, &serde_json::to_vec(&progress).unwrap_or_default());
            yield Ok::<_, Infallible>(chunk.into());
        }
    };
    Ok(sse::head().streaming(lines))
}

pub async fn archive(
    request: HttpRequest,
    path: web::Path<SessionId>,
    shared: web::Data<Shared>,
) -> Result<HttpResponse, Denied> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Archived {
        history_id: Option<String>,
    }
    let caller = shared.admit(&request, Role::Admin)?;
    // Only the session's own node can wait for its latest events.
    if let Some(cluster) = &shared.operations.services.cluster {
        match cluster.look(Subject::session(&path)).await.map(|claim| cluster.peer(&claim?.node)) {
            Ok(None) => {}
            Ok(Some(peer)) => {
                let passed = shared.pass_on(&peer, &request, &caller, Bytes::new()).await;
                return Ok(passed.map_or_else(unavailable, relayed));
            }
            Err(error) => return Ok(unavailable(error)),
        }
    }
    // An empty append returns once the events that were waiting are in the journal.
    if let Err(error) = shared.operations.services.journal.append(Vec::new()).await {
        return Ok(unavailable(error));
    }
    Ok(match shared.mirror.archive(&path).await {
        Ok(history_id) => HttpResponse::Ok().json(Archived { history_id }),
        Err(error) => unavailable(format!("the mirror failed: {error}")),
    })
}

pub async fn set_aside(
    request: HttpRequest,
    shared: web::Data<Shared>,
) -> Result<HttpResponse, Denied> {
    shared.admit(&request, Role::Admin)?;
    let items = shared.operations.services.journal.store.list_set_aside(SET_ASIDE_SHOWN).await;
    Ok(items.map_or_else(unavailable, |items| HttpResponse::Ok().json(items)))
}
