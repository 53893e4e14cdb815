//! The tool calls and model calls that `plugin/checks.mjs` holds until the relay has answered.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use super::{Client, DshError};
use crate::domain::rules::Finding;
use crate::ids::SessionId;

/// The plugin's own limit, to which a sandbox is held here.
const CHECKS_PER_POLL: usize = 16;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Which calls dsh is to hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Wanted {
    pub tools: bool,
    pub models: bool,
}

pub struct Poll<'a> {
    pub wanted: Wanted,
    pub answers: &'a [Answer],
    /// The ids of the checks that the relay already has.
    pub undecided: &'a BTreeSet<u64>,
    pub wait: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Check {
    pub id: u64,
    /// These three are empty for a call outside any session.
    #[serde(default)]
    pub session_id: SessionId,
    #[serde(default)]
    pub root_id: SessionId,
    /// Of the prompt that began the work.
    #[serde(default)]
    pub request_id: String,
    /// It has one of these two.
    pub tool: Option<ToolCall>,
    pub call: Option<ModelCall>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolCall {
    pub name: String,
    #[serde(default)]
    pub call_id: String,
    /// Absent if they are too large. Kept as text, so that some that cannot be read spoil no other check.
    pub arguments: Option<Box<RawValue>>,
    pub is_subagents: bool,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ModelCall {
    pub model: String,
    /// A float, since dsh passes on whatever a provider reports.
    pub task_tokens: Option<f64>,
    /// The seq of the session's latest reply.
    pub last_reply: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Answer {
    pub id: u64,
    #[serde(flatten)]
    pub outcome: Outcome,
    /// It comes back with any approval of the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<Finding>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "kind", content = "reason", rename_all = "lowercase")]
pub enum Outcome {
    Allow,
    Ask(String),
    Deny(String),
}

impl Client {
    /// Hands over the answers, and returns the checks that still wait, or the first that come within `wait`.
    pub async fn poll_checks(&self, poll: Poll<'_>) -> Result<Vec<Check>, DshError> {
        let Poll { wanted, answers, undecided, wait } = poll;
        let poll = json!({ "wanted": wanted, "answers": answers, "undecided": undecided, "waitMs": wait.as_millis() });
        let request = self.post("dsh-relay/checks").json(&poll).timeout(wait + ANSWER_TIMEOUT);
        let mut checks: Vec<Check> = self.read("dsh-relay/checks", request).await?;
        checks.truncate(CHECKS_PER_POLL);
        Ok(checks)
    }
}
