//! Bearer tokens.

use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderValue, WWW_AUTHENTICATE};
use actix_web::{HttpRequest, HttpResponse, ResponseError};

use super::{Shared, header, refusal};
use crate::auth::{Caller, identify, same_secret};
use crate::config::Role;

#[derive(Debug, thiserror::Error)]
pub enum Denied {
    #[error("send one of the relay's tokens as Authorization: Bearer TOKEN")]
    Unknown,
    #[error("this needs a token with the role {}", format!("{:?}", .0).to_lowercase())]
    Role(Role),
    #[error("this is not the node that was meant, or cluster.secret differs")]
    Stranger,
}

impl ResponseError for Denied {
    fn status_code(&self) -> StatusCode {
        match self {
            Self::Unknown => StatusCode::UNAUTHORIZED,
            Self::Role(_) => StatusCode::FORBIDDEN,
            Self::Stranger => StatusCode::MISDIRECTED_REQUEST,
        }
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = refusal(self.status_code(), &self.to_string());
        if let Self::Unknown = self {
            let challenge = HeaderValue::from_static("Bearer realm=\"dsh-relay\"");
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

impl Shared {
    pub(super) fn has_tokens(&self) -> bool {
        !self.settings.borrow().auth.tokens.is_empty()
    }

    pub(super) fn admit(&self, request: &HttpRequest, role: Role) -> Result<Caller, Denied> {
        let caller = match self.visit(request) {
            Some(visit) => visit?.caller,
            None => identify(&self.settings.borrow().auth.tokens, bearer(request))
                .ok_or(Denied::Unknown)?,
        };
        if caller.has(role) { Ok(caller) } else { Err(Denied::Role(role)) }
    }

    /// Whether this is the launched dsh, handing over its model requests.
    pub(super) fn is_own_dsh(&self, request: &HttpRequest) -> bool {
        request.path() == "/webhooks/dsh"
            && bearer(request).is_some_and(|token| same_secret(self.capture_token.expose(), token))
    }
}

fn bearer(request: &HttpRequest) -> Option<&str> {
    let (scheme, token) = header(request, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
