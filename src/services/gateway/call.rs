//! Reads a browser's call. dsh gets the arguments as they were read here, never the browser's text.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::GatewayError;
use crate::a2a::RepoOption;
use crate::domain::task::REQUEST_PREFIX;
use crate::dsh::Address;
use crate::dsh::frames::Payload;
use crate::dsh::request::Verdict;
use crate::ids::SessionId;
use crate::json::{check_shape, describe, mend_surrogates};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a client-request object")]
pub struct Envelope {
    pub rpc_id: Value,
    pub method: Option<String>,
    pub payload: Payload<Value>,
}

impl Envelope {
    pub fn parse(body: &str) -> Result<Self, GatewayError> {
        let body = mend_surrogates(body);
        check_shape(&body).map_err(|error| GatewayError::BadRequest(error.to_string()))?;
        serde_json::from_str(&body).map_err(|error| GatewayError::BadRequest(error.to_string()))
    }
}

#[derive(Debug)]
pub enum Call {
    Create(NewSession),
    List,
    Delete(SessionId),
    Prompt(SessionId),
    /// Any other call about this session.
    About(SessionId),
    Answer(Answer),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object")]
pub struct NewSession {
    pub session_id: Option<SessionId>,
    pub cwd: Option<String>,
    pub agent_preset: Option<String>,
    /// Ours.
    #[serde(deserialize_with = "crate::a2a::text_or_object")]
    pub repo: Option<RepoOption>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with eventId and outcome")]
pub struct Answer {
    #[serde(default)]
    pub client_id: String,
    pub event_id: String,
    pub outcome: AnswerOutcome,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum AnswerOutcome {
    Result {
        value: Verdict,
    },
    /// The person has dismissed the request.
    Rejected {},
    /// The browser leaves the request to others.
    Next {},
}

impl Call {
    pub fn read(method: &str, args: &Value) -> Result<Self, GatewayError> {
        let session = || typed(args, "/request/sessionId");
        Ok(match method {
            "session/create" => Self::Create(typed(args, "/request")?),
            "session/list" => Self::List,
            "session/delete" => Self::Delete(session()?),
            "session/prompt" => {
                // Its turn would be taken for that of an A2A task.
                if typed::<String>(args, "/request/requestId")?.starts_with(REQUEST_PREFIX) {
                    let rule =
                        format!("args.request.requestId must not start with {REQUEST_PREFIX}");
                    return Err(GatewayError::BadRequest(rule));
                }
                Self::Prompt(session()?)
            }
            "session/rename"
            | "session/cancel"
            | "session/updateQueue"
            | "session/projections"
            | "session/attachment" => Self::About(session()?),
            "session/page" => Self::About(addressed_session(args)?),
            "fileUploads/upload" | "userQuestions/answer" => Self::About(typed(args, "/agentId")?),
            "$events/result" => Self::Answer(typed(args, "")?),
            _ => return Err(GatewayError::not_offered(method)),
        })
    }

    pub fn session_id(&self) -> Option<&SessionId> {
        match self {
            Self::Create(new) => new.session_id.as_ref(),
            Self::Delete(id) | Self::Prompt(id) | Self::About(id) => Some(id),
            Self::List | Self::Answer(_) => None,
        }
    }
}

/// The session that a page or a follow needs the right to. dsh checks that a child is its parent's.
pub fn addressed_session(args: &Value) -> Result<SessionId, GatewayError> {
    let (Address::Session { session_id } | Address::Subagent { parent_session_id: session_id, .. }) =
        typed(args, "/request/address")?;
    Ok(session_id)
}

/// The part of `args` at a JSON pointer.
pub fn typed<T: DeserializeOwned>(args: &Value, pointer: &str) -> Result<T, GatewayError> {
    let place = || format!("args{}", pointer.replace('/', "."));
    let missing = || GatewayError::BadRequest(format!("{} is required", place()));
    serde_path_to_error::deserialize(args.pointer(pointer).ok_or_else(missing)?).map_err(|error| {
        let (path, problem) = describe(&error);
        let path = path.map(|path| format!(".{path}")).unwrap_or_default();
        GatewayError::BadRequest(format!("{}{path}: {problem}", place()))
    })
}
