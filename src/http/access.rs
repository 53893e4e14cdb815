//! Bearer tokens.

use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use actix_web::{HttpRequest, HttpResponse, ResponseError};

use super::{Shared, header, refusal};
use crate::actors::quota::TooFast;
use crate::auth::{identify, same_secret};
use crate::config::Role;
use crate::domain::caller::Caller;

#[derive(Debug, thiserror::Error)]
pub enum Denied {
    #[error("send one of the relay's tokens as Authorization: Bearer TOKEN")]
    Unknown,
    #[error("this needs a token with the role {}", format!("{:?}", .0).to_lowercase())]
    Role(Role),
    #[error("this is not the node that was meant, or cluster.secret differs")]
    Stranger,
    #[error(transparent)]
    TooFast(#[from] TooFast),
}

impl ResponseError for Denied {
    fn status_code(&self) -> StatusCode {
        match self {
            Self::Unknown => StatusCode::UNAUTHORIZED,
            Self::Role(_) => StatusCode::FORBIDDEN,
            Self::Stranger => StatusCode::MISDIRECTED_REQUEST,
            Self::TooFast(_) => StatusCode::TOO_MANY_REQUESTS,
        }
    }

    fn error_response(&self) -> HttpResponse {
        self.with_headers(refusal(self.status_code(), &self.to_string()))
    }
}

impl Denied {
    /// Adds what tells a client how to get in.
    pub fn with_headers(&self, mut response: HttpResponse) -> HttpResponse {
        let (name, value) = match self {
            Self::Unknown => {
                (WWW_AUTHENTICATE, HeaderValue::from_static("Bearer realm=\"dsh-relay\""))
            }
            Self::TooFast(TooFast { wait }) => (RETRY_AFTER, (wait.as_secs() + 1).into()),
            Self::Role(_) | Self::Stranger => return response,
        };
        response.headers_mut().insert(name, value);
        response
    }
}

impl Shared {
    pub(super) fn has_tokens(&self) -> bool {
        !self.settings.borrow().tokens.is_empty()
    }

    pub(super) fn admit(&self, request: &HttpRequest, role: Role) -> Result<Caller, Denied> {
        self.admit_holder(request, bearer(request), role)
    }

    /// A request that another node passes on has been counted there.
    pub(super) fn admit_holder(
        &self,
        request: &HttpRequest,
        token: Option<&str>,
        role: Role,
    ) -> Result<Caller, Denied> {
        let caller = match self.visit(request) {
            Some(visit) => visit?.caller,
            None => {
                let caller =
                    identify(&self.settings.borrow().tokens, token).ok_or(Denied::Unknown)?;
                self.operations.quota.count_request(&caller)?;
                caller
            }
        };
        if caller.has(role) { Ok(caller) } else { Err(Denied::Role(role)) }
    }

    /// Whether this is the launched dsh, handing over its model requests.
    pub(super) fn is_own_dsh(&self, request: &HttpRequest) -> bool {
        request.path() == "/webhooks/dsh"
            && bearer(request).is_some_and(|token| same_secret(self.capture_token.expose(), token))
    }
}

pub fn bearer(request: &HttpRequest) -> Option<&str> {
    let (scheme, token) = header(request, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
