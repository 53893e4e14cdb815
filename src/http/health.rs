//! `/healthz`, `/readyz` and `/metrics`.

use actix_web::HttpResponse;
use actix_web::web::Data;

use super::auth::{AdminRoute, Auth};
use crate::services::health::Health;

pub async fn alive() -> &'static str {
    "ok\n"
}

pub async fn ready(health: Data<Health>) -> HttpResponse {
    match health.readiness() {
        Ok(()) => HttpResponse::Ok().body("ready\n"),
        Err(problem) => HttpResponse::ServiceUnavailable().body(format!("{problem}\n")),
    }
}

pub async fn metrics(_: Auth<AdminRoute>, health: Data<Health>) -> HttpResponse {
    HttpResponse::Ok()
        .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8")
        .body(health.metrics().await)
}
