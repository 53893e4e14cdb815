//! `/healthz`, `/readyz` and `/metrics`.

use actix_web::{HttpRequest, HttpResponse, web};

use super::Shared;
use super::access::Denied;
use crate::config::Role;
use crate::domain::journal::Sink;

pub async fn alive() -> &'static str {
    "ok\n"
}

/// Needs no token, so it names what is down and leaves the cause to the log.
pub async fn ready(shared: web::Data<Shared>) -> HttpResponse {
    let services = &shared.operations.services;
    let problem = if services.config.dsh.enabled && services.dsh.connection().is_err() {
        "the link to dsh is down\n"
    } else if services.tasks.lag() > 0 {
        "the task store is not taking writes\n"
    } else if services.config.tasks.keep_content
        && services.publisher.as_ref().is_some_and(|publisher| publisher.last_error().is_some())
    {
        "the remote task store is not taking writes\n"
    } else {
        return HttpResponse::Ok().body("ready\n");
    };
    HttpResponse::ServiceUnavailable().body(problem)
}

pub async fn metrics(
    request: HttpRequest,
    shared: web::Data<Shared>,
) -> Result<HttpResponse, Denied> {
    shared.admit(&request, Role::Admin)?;
    let services = &shared.operations.services;
    for (sink, enabled) in Sink::all(&shared.settings.borrow()) {
        services.metrics.measure_lag(sink, enabled, *services.journal.head.borrow());
    }
    if let Some(publisher) = &services.publisher {
        services.metrics.remote_store_lag_tasks.set(publisher.lag().await);
    }
    Ok(HttpResponse::Ok()
        .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8")
        .body(services.metrics.render()))
}
