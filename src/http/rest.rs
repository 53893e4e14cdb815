//! `/a2a/rest/…`: A2A 1.0 over HTTP+JSON.

use actix_web::web::Data;
use actix_web::{HttpResponse, web};

use super::a2a::{self, A2aBinding, requested_version};
use super::auth::{Auth, ClientRoute};
use super::body;
use crate::a2a::rest::Route;
use crate::a2a::{A2aError, Binding, Responder, Version};
use crate::config::Frozen;

/// Follows the path of an agent's JSON-RPC.
pub const PATH: &str = "/rest";

pub async fn any(
    auth: Auth<ClientRoute>,
    binding: A2aBinding,
    body: web::Payload,
    config: Data<Frozen>,
) -> HttpResponse {
    let (request, responder) =
        (&binding.request, Responder { binding: Binding::Rest, version: Version::V1 });
    let performing = async {
        let path = request.match_info().query("operation");
        let route = Route::find(request.method().as_str(), path)?;
        // The paths of 0.3 begin with this, which in 1.0 would be a tenant.
        let implied = if path.starts_with("v1/") { Version::V03 } else { Version::V1 };
        if requested_version(request)?.unwrap_or(implied) != Version::V1 {
            return Err(A2aError::VersionNotSupported("0.3".to_owned()));
        }
        let operation = {
            let body = body::read(request, body, config.limits.body_bytes).await?;
            route.operation(request.query_string(), &body::as_text(&body)?)?
        };
        binding.perform(auth.requester, operation, &responder).await
    };
    performing.await.unwrap_or_else(|error| a2a::error_response(&error, &responder))
}
