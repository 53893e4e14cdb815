//! The `$events` stream: dsh's requests for an approval or an answer, and its news of sessions.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::frames::Summary;
use crate::ids::SessionId;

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

#[derive(Debug)]
pub enum Activity {
    Loaded(Box<Summary>),
    Changed(SessionId),
    Unloaded(SessionId),
}

impl Activity {
    pub fn new(event: &str, args: &[Value]) -> Option<Self> {
        let id = || Some(args.first()?.as_str()?.into());
        match event {
            "api-session/added" => {
                let session = Box::<Summary>::deserialize(args.first()?).ok()?;
                session.agent_available.then_some(Self::Loaded(session))
            }
            "api-session/status" if args.get(1) == Some(&Value::Bool(true)) => {
                id().map(Self::Changed)
            }
            "api-session/removed" => id().map(Self::Unloaded),
            _ => None,
        }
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
        Some(Self { request_id, ask: serde_json::from_value(request).ok().filter(|_| known)? })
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
