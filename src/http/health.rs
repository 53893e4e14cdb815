//! `/healthz`, `/readyz` and `/metrics`.

use actix_web::HttpResponse;
use actix_web::web::Data;

use super::auth::{AdminRoute, Auth};
use crate::domain::usage::Filter;
use crate::services::health::Health;
use crate::services::reports::Reports;
use crate::time::Timestamp;

pub async fn alive() -> &'static str {
    "ok\n"
}

pub async fn ready(health: Data<Health>) -> HttpResponse {
    match health.readiness() {
        Ok(()) => {
            let warnings =
                health.warnings().into_iter().map(|warning| format!("warning: {warning}\n"));
            HttpResponse::Ok().body(format!("ready\n{}", String::from_iter(warnings)))
        }
        Err(problem) => HttpResponse::ServiceUnavailable().body(format!("{problem}\n")),
    }
}

pub async fn metrics(
    _: Auth<AdminRoute>,
    health: Data<Health>,
    reports: Data<Reports>,
) -> HttpResponse {
    let month = Filter { from: Some(Timestamp::now().day().first_of_month()), ..Filter::default() };
    let usage = reports.ledger.stored_rows(&month).await.unwrap_or_default();
    HttpResponse::Ok()
        .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8")
        .body(health.metrics(&usage).await)
}
