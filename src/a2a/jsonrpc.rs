//! The JSON-RPC binding's requests, and its responses as another node reads them.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::ReceivedError;
use super::operation::check_shape;
use super::{A2aError, Method, Operation, Version};
use crate::text::excerpt;

/// Each method with its 1.0 name and, where it has one, its 0.3 name.
const METHODS: [(Method, &str, Option<&str>); 11] = [
    (Method::Send, "SendMessage", Some("message/send")),
    (Method::SendStreaming, "SendStreamingMessage", Some("message/stream")),
    (Method::Get, "GetTask", Some("tasks/get")),
    (Method::List, "ListTasks", None),
    (Method::Cancel, "CancelTask", Some("tasks/cancel")),
    (Method::Subscribe, "SubscribeToTask", Some("tasks/resubscribe")),
    (Method::SetPush, "CreateTaskPushNotificationConfig", Some("tasks/pushNotificationConfig/set")),
    (Method::GetPush, "GetTaskPushNotificationConfig", Some("tasks/pushNotificationConfig/get")),
    (
        Method::ListPush,
        "ListTaskPushNotificationConfigs",
        Some("tasks/pushNotificationConfig/list"),
    ),
    (
        Method::DeletePush,
        "DeleteTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/delete"),
    ),
    (Method::ExtendedCard, "GetExtendedAgentCard", Some("agent/getAuthenticatedExtendedCard")),
];

impl Method {
    /// By its name in 1.0, which gRPC has too.
    pub fn named(name: &str) -> Option<Self> {
        METHODS.iter().find(|known| known.1 == name).map(|known| known.0)
    }
}

#[derive(Deserialize)]
pub struct Request<'a> {
    #[serde(default)]
    jsonrpc: Value,
    #[serde(default)]
    id: Value,
    #[serde(default)]
    method: Value,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

impl<'a> Request<'a> {
    pub fn parse(body: &'a str) -> Result<Self, A2aError> {
        check_shape(body)?;
        if !body.trim_start().starts_with('{') {
            return Err(invalid(
                "the body must be one JSON-RPC request object, not a batch or a value",
            ));
        }
        let request: Self =
            serde_json::from_str(body).map_err(|error| invalid(&error.to_string()))?;
        match request.id {
            Value::Null | Value::Number(_) | Value::String(_) => Ok(request),
            _ => Err(invalid("id must be a string or a number")),
        }
    }

    pub fn id(&self) -> Value {
        self.id.clone()
    }

    /// For a request that does not state its version. No method has the same name in both.
    pub fn implied_version(&self) -> Version {
        if METHODS.iter().any(|known| self.method == known.1) { Version::V1 } else { Version::V03 }
    }

    pub fn method(&self, version: Version) -> Result<Method, A2aError> {
        if self.jsonrpc != "2.0" && !self.jsonrpc.is_null() {
            return Err(invalid("jsonrpc must be \"2.0\""));
        }
        let name = self.method.as_str().ok_or_else(|| invalid("method must be a string"))?;
        let known = METHODS.iter().find(|(_, v1, v03)| *v1 == name || *v03 == Some(name));
        let problem = match (known, version) {
            (Some((method, v1, _)), _) if (*v1 == name) == (version == Version::V1) => {
                return Ok(*method);
            }
            (Some(_), Version::V03) => "belongs to A2A 1.0; send the header A2A-Version: 1.0",
            (Some(_), Version::V1) => "belongs to A2A 0.3; send the header A2A-Version: 0.3",
            (None, _) => "does not exist",
        };
        Err(A2aError::MethodNotFound(format!("the method {:?} {problem}", excerpt(name, 100))))
    }

    pub fn operation(&self, method: Method, version: Version) -> Result<Operation, A2aError> {
        let text = self.params.map_or("{}", RawValue::get);
        if !text.starts_with('{') {
            return Err(A2aError::params("params", "must be an object"));
        }
        Operation::decode(method, version, &mut serde_json::Deserializer::from_str(text))
    }
}

/// An operation as a request of A2A 1.0.
#[derive(Serialize)]
pub struct OutgoingRequest<'a> {
    jsonrpc: &'static str,
    id: u8,
    method: Option<&'static str>,
    params: &'a Operation,
}

impl<'a> OutgoingRequest<'a> {
    pub fn new(operation: &'a Operation) -> Self {
        let method =
            METHODS.iter().find(|known| known.0 == operation.method()).map(|known| known.1);
        Self { jsonrpc: "2.0", id: 1, method, params: operation }
    }
}

/// The result or the error in a response that came with that HTTP status.
pub fn read_response<T: DeserializeOwned>(
    status: u16,
    json: &str,
) -> serde_json::Result<Result<T, A2aError>> {
    #[derive(Deserialize)]
    struct Response<'a> {
        #[serde(borrow)]
        result: Option<&'a RawValue>,
        error: Option<ReceivedError>,
    }
    match serde_json::from_str(json)? {
        Response { error: Some(error), .. } => Ok(Err(error.into_error(status))),
        Response { result, .. } => {
            serde_json::from_str(result.map_or("null", RawValue::get)).map(Ok)
        }
    }
}

fn invalid(problem: &str) -> A2aError {
    A2aError::InvalidRequest(problem.to_owned())
}
