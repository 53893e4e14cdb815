//! `/a2a/rest/…`: A2A 1.0 over HTTP+JSON.

use actix_web::web::Data;
use actix_web::{HttpResponse, web};

use super::a2a::{self, A2aBinding, requested_version};
use super::auth::{Auth, ClientRoute};
use super::body::{self, Bodies, Format};
use crate::a2a::rest::Route;
use crate::a2a::{A2aError, Binding, Responder, Version};
use crate::offload::if_large;

/// Follows the path of an agent's JSON-RPC.
pub const PATH: &str = "/rest";

pub async fn any(
    auth: Auth<ClientRoute>,
    binding: A2aBinding,
    body: web::Payload,
    bodies: Data<Bodies>,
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
        let (body, memory) = bodies.read((request, body), Format::Json, bodies.limit).await?;
        let query = request.query_string().to_owned();
        let decoding = if_large(body.len(), move || {
            route.operation(&query, &body::as_text(&body)?).map(|operation| (operation, memory))
        });
        binding.perform(auth.requester, decoding.await?, &responder).await
    };
    performing.await.unwrap_or_else(|error| a2a::error_response(&error, &responder))
}
