//! What a client needs to get an OIDC token: the protected-resource metadata, and the console's sign-in.

use actix_web::http::StatusCode;
use actix_web::http::header::CACHE_CONTROL;
use actix_web::web::{self, Data};
use actix_web::{HttpRequest, HttpResponse};
use serde::Serialize;
use url::Url;

use super::auth::{ClientRoute, purpose};
use super::{body, origin, refusal};
use crate::config::Frozen;
use crate::services::access::{Access, METADATA_PATH};
use crate::services::oidc::{Grant, SignIn, SignInError};

const MAX_GRANT_BYTES: usize = 64 << 10;

/// RFC 9728. What follows its path is the path of the resource.
pub async fn metadata(
    request: HttpRequest,
    access: Data<Access>,
    config: Data<Frozen>,
) -> HttpResponse {
    #[derive(Serialize)]
    struct Metadata {
        resource: String,
        authorization_servers: [String; 1],
        bearer_methods_supported: [&'static str; 1],
        scopes_supported: Vec<String>,
    }
    let Some(oidc) = access.oidc() else {
        return refusal(StatusCode::NOT_FOUND, "this relay takes no OIDC tokens (auth.oidc)");
    };
    let path = request.path().strip_prefix(METADATA_PATH).unwrap_or_default();
    HttpResponse::Ok().json(Metadata {
        resource: format!("{}{path}", origin::own_url(&request, &config)),
        authorization_servers: [oidc.issuer],
        bearer_methods_supported: ["header"],
        scopes_supported: oidc.scopes,
    })
}

/// The ways to sign in.
pub async fn ways(access: Data<Access>, sign_in: Data<SignIn>) -> HttpResponse {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Ways {
        has_tokens: bool,
        authorization_url: Option<Url>,
        /// Why there is no such URL, though there should be.
        problem: Option<String>,
    }
    let url = sign_in.authorization_url().await;
    let problem = url.as_ref().err().filter(|_| sign_in.is_on()).map(ToString::to_string);
    let has_tokens = !access.settings.borrow().auth.tokens.is_empty();
    HttpResponse::Ok().json(Ways { has_tokens, authorization_url: url.ok(), problem })
}

pub async fn redeem(
    request: HttpRequest,
    payload: web::Payload,
    access: Data<Access>,
    sign_in: Data<SignIn>,
) -> HttpResponse {
    let body = body::read_small(payload, MAX_GRANT_BYTES).await;
    let Some(grant) = body.and_then(|body| serde_json::from_slice::<Grant>(&body).ok()) else {
        return refusal(
            StatusCode::BAD_REQUEST,
            "send code, verifier and redirectUri, or refreshToken, as JSON",
        );
    };
    let error = match sign_in.redeem(grant).await {
        Ok(tokens) => {
            return HttpResponse::Ok().insert_header((CACHE_CONTROL, "no-store")).json(tokens);
        }
        Err(error) => error,
    };
    let status = match error {
        SignInError::Off => StatusCode::NOT_FOUND,
        SignInError::TooFast => StatusCode::TOO_MANY_REQUESTS,
        SignInError::Issuer(_) | SignInError::Endpoint(_) => StatusCode::SERVICE_UNAVAILABLE,
        SignInError::Refused(_) | SignInError::Token(_) => {
            access.note_failed_sign_in(&error, &purpose::<ClientRoute>(&request));
            StatusCode::UNAUTHORIZED
        }
    };
    refusal(status, &error.to_string())
}
