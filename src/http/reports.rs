//! `/usage`, `/admin/usage` and `/admin/audit`.

use actix_web::http::StatusCode;
use actix_web::web::{Data, Query};
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use serde::de::DeserializeOwned;

use super::auth::{AdminRoute, Auth, ClientRoute};
use super::refusal;
use crate::domain::usage;
use crate::services::reports::Reports;
use crate::stores::StoreError;
use crate::text::excerpt;

#[derive(Debug, thiserror::Error)]
#[error("the query is not valid: {0}")]
struct BadQuery(String);

pub async fn own_usage(
    auth: Auth<ClientRoute>,
    request: HttpRequest,
    reports: Data<Reports>,
) -> actix_web::Result<HttpResponse> {
    let filter: usage::Filter = filter(&request)?;
    if filter.caller.as_ref().is_some_and(|caller| *caller != auth.requester.caller.id) {
        return Err(BadQuery(
            "this is your own usage; another caller's is at /admin/usage".to_owned(),
        )
        .into());
    }
    Ok(HttpResponse::Ok().json(reports.own_usage(&auth.requester, filter).await?))
}

pub async fn all_usage(
    auth: Auth<AdminRoute>,
    request: HttpRequest,
    reports: Data<Reports>,
) -> actix_web::Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(reports.all_usage(&auth.requester, &filter(&request)?).await?))
}

pub async fn audit(
    auth: Auth<AdminRoute>,
    request: HttpRequest,
    reports: Data<Reports>,
) -> actix_web::Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(reports.audit(&auth.requester, &filter(&request)?).await?))
}

fn filter<T: DeserializeOwned>(request: &HttpRequest) -> Result<T, BadQuery> {
    let filter = Query::from_query(request.query_string()).map(Query::into_inner);
    filter.map_err(|error| BadQuery(excerpt(&crate::text::root_cause(&error), 400).into()))
}

impl ResponseError for BadQuery {
    fn error_response(&self) -> HttpResponse {
        refusal(StatusCode::BAD_REQUEST, &self.to_string())
    }
}

impl ResponseError for StoreError {
    fn error_response(&self) -> HttpResponse {
        refusal(StatusCode::SERVICE_UNAVAILABLE, &self.to_string())
    }
}
