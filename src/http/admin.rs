//! The routes under `/admin`, but for those of the cluster.

use std::convert::Infallible;

use actix_web::http::StatusCode;
use actix_web::web::Data;
use actix_web::{HttpResponse, ResponseError, web};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::time::timeout;

use super::auth::{AdminRoute, Auth};
use super::{refusal, sse};
use crate::a2a::push_sse;
use crate::actors::stream::KEEP_ALIVE;
use crate::ids::SessionId;
use crate::services::admin::{Admin, AdminError};

#[derive(Deserialize)]
pub struct BackfillQuery {
    #[serde(default)]
    traces: bool,
}

/// Streams a line of progress for each session.
pub async fn backfill(
    auth: Auth<AdminRoute>,
    query: web::Query<BackfillQuery>,
    admin: Data<Admin>,
) -> Result<HttpResponse, AdminError> {
    let mut progress = Box::pin(admin.backfill(&auth.requester, query.traces).await?);
    Ok(sse::head().streaming(async_stream::stream! {
        loop {
            let mut chunk = Vec::new();
            match timeout(KEEP_ALIVE, progress.next()).await {
                Ok(Some(line)) => push_sse(&mut chunk, &serde_json::to_vec(&line).unwrap_or_default()),
                Ok(None) => return,
                Err(_) => chunk.extend_from_slice(sse::COMMENT),
            }
            yield Ok::<_, Infallible>(Bytes::from(chunk));
        }
    }))
}

pub async fn archive(
    auth: Auth<AdminRoute>,
    session_id: web::Path<SessionId>,
    admin: Data<Admin>,
) -> Result<HttpResponse, AdminError> {
    Ok(HttpResponse::Ok().json(admin.archive(&auth.requester, &session_id).await?))
}

pub async fn set_aside(
    _: Auth<AdminRoute>,
    admin: Data<Admin>,
) -> Result<HttpResponse, AdminError> {
    Ok(HttpResponse::Ok().json(admin.set_aside().await?))
}

impl ResponseError for AdminError {
    fn error_response(&self) -> HttpResponse {
        let status = match self {
            Self::NoExporter => StatusCode::BAD_REQUEST,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        refusal(status, &self.to_string())
    }
}
