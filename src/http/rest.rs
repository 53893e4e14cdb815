//! `/a2a/rest/…`: A2A 1.0 over HTTP+JSON.

use actix::Addr;
use actix_web::{HttpRequest, HttpResponse, web};

use super::a2a::{self, requested_version};
use super::access::Denied;
use super::{Shared, body};
use crate::a2a::rest::Route;
use crate::a2a::{A2aError, Binding, Responder, Version};
use crate::actors::rpc::A2aRpc;
use crate::config::Role;

/// Follows `a2a.base_path`.
pub const PATH: &str = "/rest";

pub async fn any(
    request: HttpRequest,
    body: web::Payload,
    shared: web::Data<Shared>,
    rpc: web::Data<Addr<A2aRpc>>,
) -> Result<HttpResponse, Denied> {
    let caller = shared.admit(&request, Role::Client)?;
    let responder = Responder { binding: Binding::Rest, version: Version::V1 };
    let performing = async {
        let route =
            Route::find(request.method().as_str(), request.match_info().query("operation"))?;
        if requested_version(&request)? != Version::V1 {
            return Err(A2aError::VersionNotSupported("0.3".to_owned()));
        }
        let body = body::read(&request, body, shared.config().limits.body_bytes).await?;
        let operation = route.operation(request.query_string(), &body::as_text(&body)?)?;
        a2a::perform(&shared, &rpc, (&request, body), (caller, operation), &responder).await
    };
    Ok(performing.await.unwrap_or_else(|error| a2a::error_response(&error, &responder)))
}
