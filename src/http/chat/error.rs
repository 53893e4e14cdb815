//! The relay's errors in the form of OpenAI's.

use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::{HttpResponse, ResponseError};
use serde::Serialize;

use crate::a2a::A2aError;
use crate::http::auth::with_advice;
use crate::services::access::Denied;
use crate::services::agents::NoAgent;
use crate::services::chats::ChatError;

/// The official clients send a request again after a 429 or a 5xx, unless they get this.
const NO_RETRY: (&str, &str) = ("x-should-retry", "false");
const NO_QUOTA: &str = "insufficient_quota";

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(transparent)]
    Agent(#[from] NoAgent),
    #[error(transparent)]
    Chat(#[from] ChatError),
}

impl From<Denied> for ApiError {
    fn from(denied: Denied) -> Self {
        Self::Agent(denied.into())
    }
}

impl From<A2aError> for ApiError {
    fn from(error: A2aError) -> Self {
        Self::Chat(error.into())
    }
}

#[derive(Serialize)]
pub struct ErrorBody<'a> {
    error: Problem<'a>,
}

#[derive(Serialize)]
struct Problem<'a> {
    message: String,
    #[serde(rename = "type")]
    kind: &'static str,
    param: Option<&'a str>,
    code: Option<&'a str>,
}

impl ApiError {
    pub fn body(&self) -> ErrorBody<'_> {
        let (status, code) = self.status_and_code();
        let kind = match status {
            _ if code == Some(NO_QUOTA) => NO_QUOTA,
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let param = match self {
            Self::Agent(NoAgent::Unknown { .. }) => Some("model"),
            Self::Chat(ChatError::Refused(A2aError::InvalidParams { field, .. })) => Some(&**field),
            _ => None,
        };
        ErrorBody { error: Problem { message: self.to_string(), kind, param, code } }
    }

    fn status_and_code(&self) -> (u16, Option<&str>) {
        match self {
            Self::Agent(NoAgent::Unknown { .. }) => (404, Some("model_not_found")),
            Self::Agent(NoAgent::Denied(Denied::Unknown(..))) => (401, Some("invalid_api_key")),
            Self::Agent(NoAgent::Denied(denied)) => (denied.status_code().as_u16(), None),
            Self::Chat(ChatError::Refused(A2aError::BudgetSpent(_))) => (429, Some(NO_QUOTA)),
            Self::Chat(ChatError::Refused(error)) => (error.http_status(), None),
            Self::Chat(ChatError::Stopped { reason, .. }) => match reason.as_str() {
                "budget" => (429, Some(NO_QUOTA)),
                reason => (502, Some(reason)),
            },
        }
    }
}

impl ResponseError for ApiError {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.status_and_code().0).unwrap_or(StatusCode::BAD_REQUEST)
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        match self {
            Self::Agent(NoAgent::Denied(denied)) => {
                return with_advice(denied, response.json(self.body()));
            }
            Self::Chat(ChatError::Refused(error)) => {
                error
                    .retry_after()
                    .map(|wait| response.insert_header((RETRY_AFTER, wait.as_secs())));
            }
            _ => {}
        }
        if matches!(self.status_and_code(), (502, _) | (_, Some(NO_QUOTA))) {
            response.insert_header(NO_RETRY);
        }
        response.json(self.body())
    }
}
