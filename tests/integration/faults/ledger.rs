//! What the callers asked for and were told, written down as it happens.

use std::cell::RefCell;
use std::path::PathBuf;

use crate::support::*;

pub type Ledger = RefCell<Promises>;

#[derive(Default)]
pub struct Promises {
    pub tasks: Vec<Promise>,
    pub prompts: Vec<GatewayPrompt>,
    pub missing: Vec<MissingSession>,
    /// Every batch of these was acknowledged.
    pub webhooks: Vec<Log>,
}

impl Promises {
    pub fn has_approved(&self) -> bool {
        self.tasks.iter().any(|it| it.file.is_some() && it.told.as_deref() == Some("COMPLETED"))
    }
}

/// An acknowledged task.
#[derive(Default)]
pub struct Promise {
    pub id: String,
    pub context: String,
    pub sent_at: i64,
    /// One for each accepted message. It is in that prompt and in no other.
    pub marks: Vec<String>,
    /// The marks of messages that were refused.
    pub refused: Vec<String>,
    /// The whole answer, or with a `file` how it begins.
    pub answer: String,
    pub file: Option<PathBuf>,
    pub may_be_canceled: bool,
    /// The final state that the caller heard of.
    pub told: Option<String>,
    /// The path of its push receiver.
    pub push: Option<String>,
}

pub struct GatewayPrompt {
    pub session: String,
    pub mark: String,
    pub sent_at: i64,
    pub acknowledged_at: Option<i64>,
}

/// A gateway session that was created, and then not found.
pub struct MissingSession {
    pub session: String,
    pub asked_at: i64,
    pub missed_at: i64,
}

/// In epoch milliseconds, like dsh's events.
pub fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

pub fn has_ended(holder: &Value) -> bool {
    matches!(state(holder), "COMPLETED" | "FAILED" | "CANCELED" | "REJECTED")
}
