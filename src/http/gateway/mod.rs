//! `/dsh/api/…`: dsh's remote protocol, behind the relay's tokens.

pub mod calls;
pub mod peers;
pub mod streams;

use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::{HttpResponse, ResponseError};
use serde::Serialize;
use serde_json::Value;

use super::access::Denied;
use super::body::BodyError;
use super::forward::Unreached;
use crate::a2a::A2aError;
use crate::dsh::{Outcome, Refusal};
use crate::gateway::GatewayError;

pub const PATH: &str = "/dsh";

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error(transparent)]
    Gateway(#[from] GatewayError),
    #[error("this route is a WebSocket: {0}")]
    NoUpgrade(String),
}

impl From<BodyError> for Failure {
    fn from(error: BodyError) -> Self {
        Self::Gateway(A2aError::from(error).into())
    }
}

impl From<Unreached> for GatewayError {
    fn from(error: Unreached) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// Where a result goes in a response.
enum Form {
    Reply {
        rpc_id: Value,
    },
    /// As dsh answers an upload.
    Bare,
}

impl Form {
    fn respond(&self, status: StatusCode, result: Outcome) -> HttpResponse {
        #[derive(Serialize)]
        #[serde(tag = "type", rename = "server-response", rename_all = "camelCase")]
        struct Reply<'a> {
            rpc_id: &'a Value,
            result: Outcome,
        }
        match self {
            Self::Reply { rpc_id } => HttpResponse::build(status).json(Reply { rpc_id, result }),
            Self::Bare => HttpResponse::build(status).json(result),
        }
    }

    /// As with dsh, a refusal travels with 200 unless clients and proxies act on its status.
    fn refuse(&self, failure: &Failure) -> HttpResponse {
        let error = match failure {
            Failure::Gateway(error) => error,
            Failure::NoUpgrade(_) => {
                let refusal = GatewayError::BadRequest(failure.to_string()).refusal();
                return self.respond(StatusCode::BAD_REQUEST, Outcome::refused(&refusal));
            }
            Failure::Denied(denied) => {
                let code = match denied {
                    Denied::Unknown => "gateway/unauthenticated",
                    Denied::TooFast(_) => "gateway/rate-limited",
                    Denied::Role(_) | Denied::Stranger => "gateway/forbidden",
                };
                let refusal = Refusal { code: code.to_owned(), message: denied.to_string() };
                return denied
                    .with_headers(self.respond(denied.status_code(), Outcome::refused(&refusal)));
            }
        };
        let status = match error {
            GatewayError::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            GatewayError::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            GatewayError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::OK,
        };
        let mut response = self.respond(status, Outcome::refused(&error.refusal()));
        if matches!(error, GatewayError::Busy(_) | GatewayError::Unavailable(_)) {
            response.headers_mut().insert(RETRY_AFTER, 2.into());
        }
        response
    }
}
