//! The entries of the audit log. Their JSON is what `/admin/audit` answers.
//!
//! An entry holds names and ids. It never holds a prompt, a command or a token, any of which may be a secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::caller::Caller;
use super::rules::DecidedBy;
use crate::dsh::request::{Ask, Decision, Request, Verdict};
use crate::ids::{AgentId, CallerId, SessionId, TaskId};
use crate::text::excerpt;
use crate::time::Timestamp;

/// Of each text that someone else may have chosen.
const MAX_CHARACTERS: usize = 300;
const PAGE_SIZE: u32 = 100;
const MAX_PAGE_SIZE: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Send,
    Approve,
    Reject,
    /// A question of the agent's.
    Answer,
    Cancel,
    Delete,
    RuleRefusal,
    BudgetRefusal,
    EgressRefusal,
    /// For a role or an agent that the caller lacks.
    AccessRefusal,
    SignInFailure,
    Admin,
}

impl Action {
    /// Whether someone can cause it again and again, at no cost to themselves.
    pub fn is_refusal(self) -> bool {
        use Action::*;
        matches!(self, RuleRefusal | BudgetRefusal | EgressRefusal | AccessRefusal | SignInFailure)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// A UUID of version 7, so that the entries of all nodes sort by time.
    pub id: String,
    pub time: Timestamp,
    pub action: Action,
    /// Who did it, or was refused. `None` for the relay itself, and for someone unknown.
    pub caller: Option<CallerId>,
    pub agent: Option<AgentId>,
    pub session_id: Option<SessionId>,
    pub task_id: Option<TaskId>,
    pub detail: BTreeMap<String, String>,
}

impl Entry {
    pub fn new(action: Action) -> Self {
        let id = Uuid::now_v7();
        let (seconds, nanos) = id.get_timestamp().map(|time| time.to_unix()).unwrap_or_default();
        let time = Timestamp(0).plus(std::time::Duration::new(seconds, nanos));
        let (caller, agent, session_id, task_id, detail) = Default::default();
        Self { id: id.to_string(), time, action, caller, agent, session_id, task_id, detail }
    }

    pub fn admin(operation: &str) -> Self {
        Self::new(Action::Admin).with("operation", operation)
    }

    pub fn of_verdict(request: &Request, verdict: &Verdict) -> Self {
        let entry = Self::new(match verdict {
            Verdict::Approval(Decision::AllowedOnce) => Action::Approve,
            Verdict::Approval(Decision::Rejected) => Action::Reject,
            Verdict::Answers { .. } => Action::Answer,
        });
        let Ask::Approval(approval) = &request.ask else { return entry };
        entry
            .with("tool", &approval.tool_name)
            .with("callId", approval.call_id.as_deref().unwrap_or_default())
            .with("rule", approval.rule.as_ref().map_or("", |finding| &finding.rule))
    }

    /// For an admin who acts in another's name, it names the admin, and the other as the owner.
    pub fn by(self, caller: &Caller) -> Self {
        match caller.acting_admin.as_ref().filter(|admin| **admin != caller.id) {
            Some(admin) => self.of(admin).with("owner", caller.id.as_stored()),
            None => self.of(&caller.id),
        }
    }

    pub fn of(self, caller: &CallerId) -> Self {
        Self { caller: Some(caller.clone()), ..self }
    }

    /// For an answer that the relay gave by itself.
    pub fn decided_by(self, cause: DecidedBy) -> Self {
        self.with("decidedBy", cause.name())
    }

    pub fn agent(self, agent: &AgentId) -> Self {
        Self { agent: Some(agent.clone()), ..self }
    }

    pub fn session(self, id: &SessionId) -> Self {
        Self { session_id: Some((*excerpt(id, MAX_CHARACTERS)).into()), ..self }
    }

    pub fn task(self, id: &TaskId) -> Self {
        Self { task_id: Some((*excerpt(id, MAX_CHARACTERS)).into()), ..self }
    }

    /// An empty value is left out.
    pub fn with(mut self, key: &str, value: &str) -> Self {
        if !value.is_empty() {
            self.detail.insert(key.to_owned(), excerpt(value, MAX_CHARACTERS).into());
        }
        self
    }
}

/// What every id of that millisecond and later is at least.
pub fn first_id_at(time: Timestamp) -> String {
    let millis = time.0.clamp(0, (1 << 48) - 1);
    format!("{:08x}-{:04x}", millis >> 16, millis & 0xffff)
}

/// Which entries to show, newest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Filter {
    pub action: Option<Action>,
    pub caller: Option<CallerId>,
    pub agent: Option<AgentId>,
    pub session_id: Option<SessionId>,
    pub task_id: Option<TaskId>,
    /// Inclusive.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub page_size: Option<u32>,
    /// The id of the last entry of the page before.
    pub page_token: Option<String>,
}

impl Filter {
    pub fn page_size(&self) -> u32 {
        self.page_size.unwrap_or(PAGE_SIZE).clamp(1, MAX_PAGE_SIZE)
    }
}
