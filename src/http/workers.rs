//! `/admin/workers`

use actix_web::http::StatusCode;
use actix_web::web::{Data, Path};
use actix_web::{HttpResponse, ResponseError};

use super::auth::{AdminRoute, Auth};
use super::refusal;
use crate::services::workers::{Workers, WorkersError};

pub async fn list(
    auth: Auth<AdminRoute>,
    workers: Data<Workers>,
) -> Result<HttpResponse, WorkersError> {
    Ok(HttpResponse::Ok().json(workers.list(&auth.requester).await?))
}

pub async fn stop(
    auth: Auth<AdminRoute>,
    id: Path<String>,
    workers: Data<Workers>,
) -> Result<HttpResponse, WorkersError> {
    workers.stop(&auth.requester, id.parse().map_err(|_| WorkersError::NotFound)?).await?;
    Ok(HttpResponse::Accepted().finish())
}

impl ResponseError for WorkersError {
    fn error_response(&self) -> HttpResponse {
        let status = match self {
            Self::NotFound => StatusCode::NOT_FOUND,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        refusal(status, &self.to_string())
    }
}
