//! The `$events` stream: dsh's requests for an approval or an answer, and its notices about sessions.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::frames::Summary;
use crate::domain::rules::Finding;
use crate::ids::SessionId;
use crate::json::check_shape;

/// Of an approval's arguments together, since a task stores them.
const SHOWN_BYTES: usize = 32 << 10;

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub enum HostItem {
    Ready {
        client_id: String,
    },
    Waterfall {
        event: String,
        event_id: String,
        #[serde(default)]
        agent_id: SessionId,
        #[serde(default)]
        request: Value,
    },
    Cancel {
        event_id: String,
    },
    Emit {
        event: String,
        #[serde(default)]
        args: Vec<Value>,
    },
    #[serde(other)]
    Other,
}

/// What dsh announces about a session.
#[derive(Clone, Debug)]
pub enum SessionNotice {
    Added(Arc<Summary>),
    Status {
        session_id: SessionId,
        is_running: bool,
    },
    /// Its agent has been unloaded.
    Removed(SessionId),
    Other(SessionId),
}

const REMOVED: &str = "api-session/removed";

impl SessionNotice {
    /// `None` for dsh's other events, which are about the machine.
    pub fn new(event: &str, args: &[Value]) -> Option<Self> {
        let id = || Some(args.first()?.as_str()?.into());
        Some(match event {
            "api-session/added" => Self::Added(Summary::deserialize(args.first()?).ok()?.into()),
            "api-session/status" => Self::Status {
                session_id: id()?,
                is_running: args.get(1) == Some(&Value::Bool(true)),
            },
            REMOVED => Self::Removed(id()?),
            _ if event.starts_with("api-session/") => Self::Other(id()?),
            _ => return None,
        })
    }

    pub fn session_id(&self) -> &SessionId {
        match self {
            Self::Added(session) => &session.session_id,
            Self::Status { session_id, .. }
            | Self::Removed(session_id)
            | Self::Other(session_id) => session_id,
        }
    }

    /// `None` if it does not say.
    pub fn is_running(&self) -> Option<bool> {
        match self {
            Self::Status { is_running, .. } => Some(*is_running),
            Self::Removed(_) => Some(false),
            Self::Added(_) | Self::Other(_) => None,
        }
    }

    /// The item with which dsh would announce that a session is gone.
    pub fn removal_item(session_id: &SessionId) -> String {
        json!({ "type": "emit", "event": REMOVED, "args": [session_id] }).to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// dsh's `eventId`. It stays the same when the request is sent again to a new socket.
    pub request_id: String,
    #[serde(flatten)]
    pub ask: Ask,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Ask {
    Approval(Approval),
    Questions { questions: Vec<Question> },
}

impl Request {
    /// `None` for kinds of request that only dsh's own UI can answer.
    pub fn new(event: &str, request_id: String, request: Value) -> Option<Self> {
        let known = matches!(event, "approval/request" | "user-questions/request");
        let mut ask = serde_json::from_value(request).ok().filter(|_| known)?;
        if let Ask::Approval(approval) = &mut ask
            && let Some(arguments) = approval.arguments.take()
        {
            approval.set_arguments(&arguments.to_string());
        }
        Some(Self { request_id, ask })
    }

    /// The item with which dsh would take a request back.
    pub fn cancel_item(request_id: &str) -> String {
        json!({ "type": "cancel", "eventId": request_id }).to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Approval {
    pub tool_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_id: Option<String>,
    /// The relay adds these two: the call's arguments, and the rule that applies to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arguments: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<Finding>,
}

impl Approval {
    /// Long or deeply nested ones become the start of their JSON, with a word on what is missing.
    pub fn set_arguments(&mut self, json: &str) {
        let is_fit = json.len() <= SHOWN_BYTES && check_shape(json).is_ok();
        self.arguments =
            Some(is_fit.then(|| serde_json::from_str(json).ok()).flatten().unwrap_or_else(|| {
                match json.split_at(json.floor_char_boundary(SHOWN_BYTES)) {
                    (all, "") => all.into(),
                    (start, rest) => format!("{start} [and {} more bytes]", rest.len()).into(),
                }
            }));
    }

    /// The command, or else the arguments.
    pub fn subject(&self) -> Option<String> {
        let arguments = self.arguments.as_ref()?;
        let command = arguments.get("command").filter(|_| self.tool_name == "bash");
        Some(
            command
                .unwrap_or(arguments)
                .as_str()
                .map_or_else(|| arguments.to_string(), str::to_owned),
        )
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Question {
    pub id: String,
    pub question: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// What the question is about, such as a plan to approve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<Choice>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub multi_select: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub label: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
}

/// The value that settles a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Verdict {
    Approval(Decision),
    Answers { answers: Vec<Answer> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Decision {
    AllowedOnce,
    Rejected,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub id: String,
    #[serde(default)]
    pub selected: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom: Option<String>,
}
