//! dsh's remote protocol, and dsh as a process.

pub mod agent_patch;
pub mod bounds;
pub mod checks;
mod client;
pub mod control;
pub mod event;
pub mod frames;
pub mod install;
pub mod launch;
pub mod lean;
pub mod listing;
pub mod log;
mod outcome;
mod output;
pub mod plugin;
pub mod process;
mod profile;
pub mod request;
pub mod sign_in;
pub mod socket;
mod tether;

use serde::{Deserialize, Serialize};

use crate::ids::SessionId;

pub use client::{Client, Model, PromptBlock, PromptMode, PromptRequest, UPLOAD, check_values};
pub use outcome::{Outcome, ServerResponse};

/// dsh breaks its protocol between releases, so the relay supports exactly one.
pub const SUPPORTED_VERSION: &str = "0.2.1-rc.2";
/// What that version uses for an agent that names no model.
pub const DEFAULT_MODEL: &str = "deepseek-flash";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DshError {
    #[error("dsh is starting")]
    NotRunning,
    #[error("every worker is busy, and no other may be started (workers.max)")]
    NoRoom,
    #[error("a parked session cannot be brought back: {0}")]
    Parked(String),
    #[error("{0}")]
    Store(String),
    /// A caller's worker has failed to start, or has gone past a limit.
    #[error("{0}")]
    Sandbox(String),
    #[error("this relay runs without dsh (dsh.enabled is false)")]
    Disabled,
    #[error("cannot reach dsh at {origin}: {cause}")]
    Unreachable { origin: String, cause: String },
    #[error(
        "dsh at {0} refused the sign-in; set dsh.url to the URL that it printed at its last start, \
         token included"
    )]
    SignIn(String),
    #[error("dsh at {0} refused that host name; start it with --trusted-host, or use 127.0.0.1")]
    UntrustedHost(String),
    #[error(
        "the server does not speak the protocol of dsh {SUPPORTED_VERSION}, the supported version: {0}"
    )]
    Protocol(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl DshError {
    /// Whether waiting may mend it.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::NotRunning | Self::NoRoom | Self::Unreachable { .. })
    }

    /// Another dsh on the same home has the session loaded.
    pub fn is_held_elsewhere(&self) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.code == "session/writer-held")
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.code == "session/not-found")
    }
}

/// An error in dsh's own words.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(default)]
#[error("{message} ({code})")]
pub struct Refusal {
    pub code: String,
    pub message: String,
}

impl Refusal {
    /// dsh's clients expect `details`.
    pub fn on_the_wire(&self) -> serde_json::Value {
        serde_json::json!({ "code": self.code, "message": self.message, "details": {} })
    }
}

/// How a session is named in `session/follow` and `session/page`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub enum Address {
    Session { session_id: SessionId },
    Subagent { parent_session_id: SessionId, child_session_id: SessionId, mode: String },
}

impl Address {
    pub fn session_id(&self) -> &SessionId {
        let (Self::Session { session_id } | Self::Subagent { child_session_id: session_id, .. }) =
            self;
        session_id
    }

    pub fn session(id: &SessionId) -> Self {
        Self::Session { session_id: id.clone() }
    }

    pub fn child(parent: &SessionId, child: &SessionId) -> Self {
        Self::Subagent {
            parent_session_id: parent.clone(),
            child_session_id: child.clone(),
            mode: "unknown".to_owned(),
        }
    }
}
