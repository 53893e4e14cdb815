//! The relay's errors as gRPC statuses.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::a2a::{A2aError, Detail};
use crate::services::access::Denied;
use crate::services::agents::NoAgent;

impl From<A2aError> for Status {
    fn from(error: A2aError) -> Self {
        let listed = error.details();
        let code = match error.http_status() {
            404 => Code::NotFound,
            413 | 429 => Code::ResourceExhausted,
            503 => Code::Unavailable,
            _ if listed.iter().any(Detail::is_about_state) => Code::FailedPrecondition,
            _ => Code::InvalidArgument,
        };
        let mut details = ErrorDetails::new();
        for detail in listed {
            match detail {
                Detail::ErrorInfo { reason, domain, metadata } => {
                    let pairs = serde_json::to_value(metadata).and_then(serde_json::from_value);
                    let pairs: HashMap<String, String> = pairs.unwrap_or_default();
                    details.set_error_info(reason, domain, pairs)
                }
                Detail::BadRequest { field_violations: [violation] } => {
                    details.add_bad_request_violation(violation.field, violation.description)
                }
            };
        }
        if let Some(wait) = error.retry_after() {
            details.set_retry_info(Some(wait));
        }
        Self::with_error_details(code, error.to_string(), details)
    }
}

impl From<Denied> for Status {
    fn from(denied: Denied) -> Self {
        let message = denied.to_string();
        match denied {
            Denied::Unknown(..) => Self::unauthenticated(message),
            Denied::Role(_) | Denied::Agent(_) | Denied::NoRole(_) | Denied::WrongNode => {
                Self::permission_denied(message)
            }
            Denied::NoKeys(_) => Self::unavailable(message),
            Denied::TooFast { wait } => {
                let details = ErrorDetails::with_retry_info(Some(wait));
                Self::with_error_details(Code::ResourceExhausted, message, details)
            }
        }
    }
}

impl From<NoAgent> for Status {
    fn from(error: NoAgent) -> Self {
        match error {
            NoAgent::Denied(denied) => denied.into(),
            unknown => A2aError::params("tenant", unknown.to_string()).into(),
        }
    }
}
