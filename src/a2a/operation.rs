//! The eleven operations, whatever the binding.

use serde::de::DeserializeOwned;

use super::push::{PushConfig, PushRequest};
use super::{A2aError, ListRequest, Part, SendRequest, TaskRequest, Version, v03};
use crate::json::{self, ShapeError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Send,
    SendStreaming,
    Get,
    List,
    Cancel,
    Subscribe,
    SetPush,
    GetPush,
    ListPush,
    DeletePush,
    ExtendedCard,
}

/// Its JSON is the `params` of A2A 1.0.
#[derive(Debug, serde::Serialize)]
#[serde(untagged)]
pub enum Operation {
    Send(SendRequest),
    SendStreaming(SendRequest),
    Get(TaskRequest),
    List(ListRequest),
    Cancel(TaskRequest),
    Subscribe(TaskRequest),
    SetPush(PushConfig),
    GetPush(PushRequest),
    ListPush(PushRequest),
    DeletePush(PushRequest),
    ExtendedCard,
}

impl Operation {
    pub fn decode<'de>(
        method: Method,
        version: Version,
        params: impl serde::Deserializer<'de, Error = serde_json::Error>,
    ) -> Result<Self, A2aError> {
        Ok(match method {
            Method::Send => Self::Send(send_request(version, params)?),
            Method::SendStreaming => Self::SendStreaming(send_request(version, params)?),
            Method::Get => Self::Get(task_request(params)?),
            Method::List => Self::List(typed(params)?),
            Method::Cancel => Self::Cancel(task_request(params)?),
            Method::Subscribe => Self::Subscribe(task_request(params)?),
            Method::SetPush => Self::SetPush(either::<_, v03::TaskPushConfig>(version, params)?),
            Method::GetPush => Self::GetPush(either::<_, v03::PushRequest>(version, params)?),
            Method::ListPush => Self::ListPush(either::<_, v03::PushRequest>(version, params)?),
            Method::DeletePush => Self::DeletePush(either::<_, v03::PushRequest>(version, params)?),
            Method::ExtendedCard => Self::ExtendedCard,
        })
    }

    pub fn method(&self) -> Method {
        match self {
            Self::Send(_) => Method::Send,
            Self::SendStreaming(_) => Method::SendStreaming,
            Self::Get(_) => Method::Get,
            Self::List(_) => Method::List,
            Self::Cancel(_) => Method::Cancel,
            Self::Subscribe(_) => Method::Subscribe,
            Self::SetPush(_) => Method::SetPush,
            Self::GetPush(_) => Method::GetPush,
            Self::ListPush(_) => Method::ListPush,
            Self::DeletePush(_) => Method::DeletePush,
            Self::ExtendedCard => Method::ExtendedCard,
        }
    }

    pub fn tenant(&self) -> &str {
        match self {
            Self::Send(request) | Self::SendStreaming(request) => &request.tenant,
            Self::Get(request) | Self::Cancel(request) | Self::Subscribe(request) => {
                &request.tenant
            }
            Self::List(request) => &request.tenant,
            Self::SetPush(config) => &config.tenant,
            Self::GetPush(request) | Self::ListPush(request) | Self::DeletePush(request) => {
                &request.tenant
            }
            Self::ExtendedCard => "",
        }
    }
}

/// Refuses a body that is not JSON, or is over the limits on its shape.
pub(super) fn check_shape(body: &str) -> Result<(), A2aError> {
    json::check_shape(body).map_err(|error| match error {
        ShapeError::Syntax(_) => A2aError::Parse(error.to_string()),
        ShapeError::OverLimit(_) => A2aError::InvalidRequest(error.to_string()),
    })
}

/// Reads a body of another API, with the same limits and errors.
pub fn read_body<T: DeserializeOwned>(body: &str) -> Result<T, A2aError> {
    // Chat clients in JavaScript cut text inside a character.
    let body = json::mend_surrogates(body);
    check_shape(&body)?;
    named_if_wrong("body", &mut serde_json::Deserializer::from_str(&body))
}

/// A caller must not name a stored file, which may be someone else's.
fn send_request<'de>(
    version: Version,
    params: impl serde::Deserializer<'de, Error = serde_json::Error>,
) -> Result<SendRequest, A2aError> {
    let request: SendRequest = either::<_, v03::SendRequest>(version, params)?;
    let is_stored = |part: &Part| part.file().is_some_and(|file| file.as_stored().is_some());
    match request.message.parts.iter().position(is_stored) {
        Some(index) => Err(A2aError::params(
            format!("message.parts[{index}]"),
            "must have its bytes as base64",
        )),
        None => Ok(request),
    }
}

fn task_request<'de>(
    params: impl serde::Deserializer<'de, Error = serde_json::Error>,
) -> Result<TaskRequest, A2aError> {
    let request: TaskRequest = typed(params)?;
    let id = if request.id.is_empty() { &request.task_id } else { &request.id };
    Ok(TaskRequest { id: id.clone(), ..request })
}

fn either<'de, New: DeserializeOwned, Old: DeserializeOwned + Into<New>>(
    version: Version,
    params: impl serde::Deserializer<'de, Error = serde_json::Error>,
) -> Result<New, A2aError> {
    match version {
        Version::V1 => typed(params),
        Version::V03 => typed::<Old>(params).map(Into::into),
    }
}

fn typed<'de, T: DeserializeOwned>(
    params: impl serde::Deserializer<'de, Error = serde_json::Error>,
) -> Result<T, A2aError> {
    named_if_wrong("params", params)
}

/// An error names its field, or else `whole`.
pub fn named_if_wrong<'de, T: DeserializeOwned>(
    whole: &str,
    json: impl serde::Deserializer<'de, Error = serde_json::Error>,
) -> Result<T, A2aError> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let (path, problem) = json::describe(&error);
        A2aError::params(path.as_deref().unwrap_or(whole), problem)
    })
}
