//! The JSON-RPC binding: request text to an operation, and results to response text.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::Detail;
use super::{A2aError, ListRequest, SendRequest, StreamEvent, Task, TaskRequest, Version, v03};
use crate::json::{self, ShapeError};
use crate::text::excerpt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Send,
    SendStreaming,
    Get,
    List,
    Cancel,
    Subscribe,
    PushConfig,
    ExtendedCard,
}

/// Each method with its 1.0 name and, where it has one, its 0.3 name.
const METHODS: [(Method, &str, Option<&str>); 11] = [
    (Method::Send, "SendMessage", Some("message/send")),
    (Method::SendStreaming, "SendStreamingMessage", Some("message/stream")),
    (Method::Get, "GetTask", Some("tasks/get")),
    (Method::List, "ListTasks", None),
    (Method::Cancel, "CancelTask", Some("tasks/cancel")),
    (Method::Subscribe, "SubscribeToTask", Some("tasks/resubscribe")),
    (
        Method::PushConfig,
        "CreateTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/set"),
    ),
    (Method::PushConfig, "GetTaskPushNotificationConfig", Some("tasks/pushNotificationConfig/get")),
    (
        Method::PushConfig,
        "ListTaskPushNotificationConfigs",
        Some("tasks/pushNotificationConfig/list"),
    ),
    (
        Method::PushConfig,
        "DeleteTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/delete"),
    ),
    (Method::ExtendedCard, "GetExtendedAgentCard", Some("agent/getAuthenticatedExtendedCard")),
];

#[derive(Debug)]
pub enum Operation {
    Send(SendRequest),
    SendStreaming(SendRequest),
    Get(TaskRequest),
    List(ListRequest),
    Cancel(TaskRequest),
    Subscribe(TaskRequest),
}

impl Operation {
    pub fn tenant(&self) -> &str {
        match self {
            Self::Send(request) | Self::SendStreaming(request) => &request.tenant,
            Self::Get(request) | Self::Cancel(request) | Self::Subscribe(request) => {
                &request.tenant
            }
            Self::List(request) => &request.tenant,
        }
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
        json::check_shape(body).map_err(|error| match error {
            ShapeError::Syntax(_) => A2aError::Parse(error.to_string()),
            ShapeError::OverLimit(_) => A2aError::InvalidRequest(error.to_string()),
        })?;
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

    pub fn method(&self, version: Version) -> Result<Method, A2aError> {
        if self.jsonrpc != "2.0" {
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
        let send = || match version {
            Version::V1 => self.params(),
            Version::V03 => self.params::<v03::SendRequest>().map(Into::into),
        };
        Ok(match method {
            Method::Send => Operation::Send(send()?),
            Method::SendStreaming => Operation::SendStreaming(send()?),
            Method::Get => Operation::Get(self.params()?),
            Method::List => Operation::List(self.params()?),
            Method::Cancel => Operation::Cancel(self.params()?),
            Method::Subscribe => Operation::Subscribe(self.params()?),
            Method::PushConfig => return Err(A2aError::PushNotSupported),
            Method::ExtendedCard => {
                return Err(A2aError::Unsupported("this agent has no extended card".to_owned()));
            }
        })
    }

    fn params<T: DeserializeOwned>(&self) -> Result<T, A2aError> {
        let text = self.params.map_or("{}", RawValue::get);
        if !text.starts_with('{') {
            return Err(A2aError::params("params", "must be an object"));
        }
        let mut parser = serde_json::Deserializer::from_str(text);
        serde_path_to_error::deserialize(&mut parser).map_err(|error| {
            let (path, problem) = json::describe(&error);
            A2aError::params(path.as_deref().unwrap_or("params"), problem)
        })
    }
}

fn invalid(problem: &str) -> A2aError {
    A2aError::InvalidRequest(problem.to_owned())
}

/// Writes the responses to one request.
#[derive(Clone, Debug)]
pub struct Responder {
    pub id: Value,
    pub version: Version,
}

#[derive(Serialize)]
struct Response<'a, T> {
    jsonrpc: &'static str,
    id: &'a Value,
    #[serde(flatten)]
    outcome: Outcome<'a, T>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome<'a, T> {
    Result(T),
    Error { code: i32, message: String, data: Vec<Detail<'a>> },
}

impl Responder {
    pub fn result(&self, result: impl Serialize) -> Vec<u8> {
        self.encode(Outcome::Result(result))
    }

    pub fn error(&self, error: &A2aError) -> Vec<u8> {
        let (code, message, data) = (error.code(), error.to_string(), error.details());
        self.encode::<()>(Outcome::Error { code, message, data })
    }

    /// The result of get and cancel.
    pub fn task(&self, task: Task) -> Vec<u8> {
        match self.version {
            Version::V1 => self.result(task),
            Version::V03 => self.event(StreamEvent::Task(task), false),
        }
    }

    /// One event of a stream. A send's result has the same form.
    pub fn event(&self, event: StreamEvent, ends_stream: bool) -> Vec<u8> {
        match self.version {
            Version::V1 => self.result(event),
            Version::V03 => self.result(v03::Event::new(event, ends_stream)),
        }
    }

    fn encode<T: Serialize>(&self, outcome: Outcome<'_, T>) -> Vec<u8> {
        serde_json::to_vec(&Response { jsonrpc: "2.0", id: &self.id, outcome })
            .expect("wire types have only string keys")
    }
}
