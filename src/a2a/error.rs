//! Every error that an A2A caller can see, and how it goes on the wire.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::TaskState;
use crate::domain::budget::BudgetSpent;
use crate::ids::{AgentId, TaskId};
use crate::text::excerpt;
use crate::time::Timestamp;

/// Ends the message of an error that time may mend.
pub const TRY_AGAIN: &str = "; try again shortly";
/// What such an error asks a client to wait.
pub const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum A2aError {
    #[error("{0}")]
    Parse(String),
    #[error("{0}")]
    InvalidRequest(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    MethodNotFound(String),
    #[error("{field}: {problem}")]
    InvalidParams { field: String, problem: String },
    /// A limit is reached. The same request can succeed later.
    #[error("{0}{TRY_AGAIN}")]
    Busy(String),
    #[error(transparent)]
    BudgetSpent(BudgetSpent),
    /// Something that the relay needs is down. The same request can succeed later.
    #[error("{0}{TRY_AGAIN}")]
    Unavailable(String),
    #[error("there is no task {:?}", excerpt(.0, 100))]
    TaskNotFound(TaskId),
    #[error("the task is {} and cannot be canceled", .0.label())]
    NotCancelable(TaskState),
    #[error("the task has no push config {:?}", excerpt(.0, 100))]
    PushConfigNotFound(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("A2A version {:?} is not served here; send A2A-Version: 1.0, or 0.3 over JSON-RPC", excerpt(.0, 20))]
    VersionNotSupported(String),
    /// One that another node has reported, and that this one only passes on.
    #[error("{message}")]
    FromPeer { code: i32, reason: String, message: String },
}

/// The `error` of a JSON-RPC response.
#[derive(Deserialize)]
pub(super) struct ReceivedError {
    code: i32,
    message: String,
    data: Value,
}

impl ReceivedError {
    pub fn into_error(self, http_status: u16) -> A2aError {
        let Self { code, message, data } = self;
        let text = |pointer: &str| data.pointer(pointer).and_then(Value::as_str);
        let problem = message.strip_suffix(TRY_AGAIN).unwrap_or(&message).to_owned();
        let violation =
            text("/1/fieldViolations/0/field").zip(text("/1/fieldViolations/0/description"));
        match (text("/0/reason").unwrap_or_default(), text("/0/metadata/taskId"), violation) {
            _ if http_status == 413 => A2aError::TooLarge(message),
            ("RESOURCE_EXHAUSTED", ..) => A2aError::Busy(problem),
            ("BUDGET_SPENT", ..) if let Some(spent) = BudgetSpent::find_in(&message) => {
                A2aError::BudgetSpent(spent)
            }
            ("UNAVAILABLE", ..) => A2aError::Unavailable(problem),
            (_, Some(task_id), _) => A2aError::TaskNotFound(task_id.into()),
            (_, _, Some((field, problem))) => A2aError::params(field, problem),
            (reason, ..) => A2aError::FromPeer { code, reason: reason.to_owned(), message },
        }
    }
}

/// An entry of `error.data`, in the form of `google.rpc`.
#[derive(Debug, Serialize)]
#[serde(tag = "@type")]
pub enum Detail<'a> {
    #[serde(rename = "type.googleapis.com/google.rpc.ErrorInfo")]
    ErrorInfo {
        reason: &'a str,
        domain: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        metadata: Option<About<'a>>,
    },
    #[serde(rename = "type.googleapis.com/google.rpc.BadRequest", rename_all = "camelCase")]
    BadRequest { field_violations: [Violation<'a>; 1] },
}

#[derive(Debug, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum About<'a> {
    Task {
        task_id: &'a str,
    },
    Budget {
        budget: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        resets_at: Option<Timestamp>,
    },
}

#[derive(Debug, Serialize)]
pub struct Violation<'a> {
    pub field: &'a str,
    pub description: &'a str,
}

impl Detail<'_> {
    /// Which makes its status `FAILED_PRECONDITION`.
    pub fn is_about_state(&self) -> bool {
        matches!(
            self,
            Self::ErrorInfo {
                reason: "TASK_NOT_CANCELABLE" | "UNSUPPORTED_OPERATION" | "VERSION_NOT_SUPPORTED",
                ..
            }
        )
    }
}

/// An error outside JSON-RPC, in the form of the HTTP+JSON binding.
#[derive(Serialize)]
pub struct HttpError<'a> {
    error: Problem<'a>,
}

#[derive(Serialize)]
struct Problem<'a> {
    code: u16,
    status: &'static str,
    message: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    details: Vec<Detail<'a>>,
}

impl<'a> HttpError<'a> {
    pub fn new(code: u16, message: &'a str, details: Vec<Detail<'a>>) -> Self {
        let is_about_state = details.first().is_some_and(Detail::is_about_state);
        let status = match code {
            401 => "UNAUTHENTICATED",
            403 => "PERMISSION_DENIED",
            404 => "NOT_FOUND",
            429 => "RESOURCE_EXHAUSTED",
            503 => "UNAVAILABLE",
            _ if is_about_state || matches!(code, 409 | 421) => "FAILED_PRECONDITION",
            _ => "INVALID_ARGUMENT",
        };
        Self { error: Problem { code, status, message, details } }
    }
}

impl A2aError {
    pub fn params(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::InvalidParams { field: field.into(), problem: problem.into() }
    }

    pub fn no_agent(agent: &AgentId) -> Self {
        Self::Unsupported(format!("this relay has no agent {:?}", excerpt(agent.as_str(), 100)))
    }

    pub fn finished(state: TaskState) -> Self {
        Self::Unsupported(format!(
            "the task is {}; to go on, send a message with its contextId and no taskId",
            state.label()
        ))
    }

    pub fn code(&self) -> i32 {
        self.code_and_reason().0
    }

    /// As the HTTP+JSON binding has it.
    pub fn http_status(&self) -> u16 {
        match self {
            Self::TaskNotFound(_) | Self::PushConfigNotFound(_) | Self::MethodNotFound(_) => 404,
            Self::FromPeer { code: -32001 | -32601, .. } => 404,
            Self::TooLarge(_) => 413,
            Self::Busy(_) | Self::BudgetSpent(_) => 429,
            Self::Unavailable(_) => 503,
            _ => 400,
        }
    }

    pub fn reason(&self) -> &str {
        self.code_and_reason().1
    }

    /// How long it is of no use to send the same again. `None` if that is for ever.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Busy(_) | Self::Unavailable(_) => Some(RETRY_AFTER),
            Self::BudgetSpent(spent) => {
                Some(spent.resets_at?.since(Timestamp::now()) + Duration::from_secs(1))
            }
            _ => None,
        }
    }

    fn code_and_reason(&self) -> (i32, &str) {
        match self {
            Self::Parse(_) => (-32700, "PARSE_ERROR"),
            Self::InvalidRequest(_) | Self::TooLarge(_) => (-32600, "INVALID_REQUEST"),
            Self::MethodNotFound(_) => (-32601, "METHOD_NOT_FOUND"),
            Self::InvalidParams { .. } => (-32602, "INVALID_PARAMS"),
            Self::Busy(_) => (-32603, "RESOURCE_EXHAUSTED"),
            Self::BudgetSpent(_) => (-32603, "BUDGET_SPENT"),
            Self::Unavailable(_) => (-32603, "UNAVAILABLE"),
            Self::TaskNotFound(_) | Self::PushConfigNotFound(_) => (-32001, "TASK_NOT_FOUND"),
            Self::NotCancelable(_) => (-32002, "TASK_NOT_CANCELABLE"),
            Self::Unsupported(_) => (-32004, "UNSUPPORTED_OPERATION"),
            Self::VersionNotSupported(_) => (-32009, "VERSION_NOT_SUPPORTED"),
            Self::FromPeer { code, reason, .. } => (*code, reason),
        }
    }

    pub fn details(&self) -> Vec<Detail<'_>> {
        let metadata = match self {
            Self::TaskNotFound(task_id) => Some(About::Task { task_id }),
            Self::BudgetSpent(spent) => {
                Some(About::Budget { budget: &spent.budget, resets_at: spent.resets_at })
            }
            _ => None,
        };
        let reason = self.reason();
        let mut details = vec![Detail::ErrorInfo { reason, domain: "a2a-protocol.org", metadata }];
        if let Self::InvalidParams { field, problem } = self {
            let field_violations = [Violation { field, description: problem }];
            details.push(Detail::BadRequest { field_violations });
        }
        details
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::a2a::{Binding, Responder, Version, jsonrpc};

    #[test]
    fn an_error_that_another_node_reports_reaches_the_caller_unchanged() {
        let text = || "a problem".to_owned();
        let responders = [Binding::JsonRpc { id: 1.into() }, Binding::Rest]
            .map(|binding| Responder { binding, version: Version::V1 });
        for error in [
            A2aError::Parse(text()),
            A2aError::InvalidRequest(text()),
            A2aError::TooLarge(text()),
            A2aError::MethodNotFound(text()),
            A2aError::params("message.parts", text()),
            A2aError::Busy(text()),
            A2aError::Unavailable(text()),
            A2aError::TaskNotFound("t".into()),
            A2aError::NotCancelable(TaskState::Failed),
            A2aError::PushConfigNotFound(text()),
            A2aError::Unsupported(text()),
            A2aError::VersionNotSupported(text()),
        ] {
            let sent = String::from_utf8(responders[0].error(&error)).unwrap();
            let received =
                jsonrpc::read_response::<()>(error.http_status(), &sent).unwrap().unwrap_err();
            for responder in &responders {
                assert_eq!(responder.error(&received), responder.error(&error), "{error:?}");
            }
        }
    }
}
