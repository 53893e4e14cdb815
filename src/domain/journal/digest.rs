//! What a run of events changes in a session's line of a list.

use serde::{Deserialize, Serialize};

use crate::dsh::event::{RawEvent, TurnEnd, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(rename_all = "lowercase")]
pub enum SessionState {
    Idle,
    Running,
    Failed,
    /// For a person. This is never stored.
    Waiting,
}

#[derive(Debug, Default)]
pub struct Digest {
    pub title: Option<String>,
    /// Of answered model calls.
    pub tokens: u64,
    pub state: Option<SessionState>,
    pub active_at: i64,
}

impl Digest {
    pub fn add(&mut self, event: &RawEvent) {
        #[derive(Deserialize)]
        struct Title {
            title: String,
        }
        #[derive(Deserialize)]
        struct Spent {
            usage: Usage,
        }
        match event.kind.as_str() {
            "session/title" => {
                return self.title =
                    event.data().map(|Title { title }| title).or(self.title.take());
            }
            "assistant/message" => {
                let spent = event.data().map_or(0, |Spent { usage }| usage.total());
                self.tokens = self.tokens.saturating_add(spent);
            }
            "turn/start" => self.state = Some(SessionState::Running),
            "turn/end" => {
                let reason = event.data().and_then(|end: TurnEnd| end.reason);
                let has_failed = reason.is_some_and(|reason| {
                    matches!(&*reason.kind, "error" | "interrupted" | "blocked")
                });
                self.state =
                    Some(if has_failed { SessionState::Failed } else { SessionState::Idle });
            }
            "user/message" => {}
            _ => return,
        }
        self.active_at = self.active_at.max(event.time);
    }
}
