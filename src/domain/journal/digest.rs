//! What a run of events changes in a session's line of a list.

use serde::{Deserialize, Serialize};

use crate::dsh::event::{Body, EventType, RawEvent, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SessionState {
    Idle,
    Running,
    Failed,
    /// For a person. This and the next are never stored.
    Waiting,
    /// Running by the last that another dsh has sent, which was a while ago.
    Silent,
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
    /// Decodes only what it needs, since every event passes here on its way into the journal.
    pub fn add(&mut self, event: &RawEvent) {
        use EventType::{AssistantMessage, Title, TurnEnd, TurnStart, UserMessage};
        match event.event_type() {
            Some(UserMessage) => {}
            Some(AssistantMessage) => {
                self.tokens =
                    self.tokens.saturating_add(event.reply_usage().map_or(0, Usage::total));
            }
            Some(Title | TurnStart | TurnEnd) => match event.clone().decode().body.content() {
                Body::Title(title) => return self.title = Some(title.clone()),
                Body::TurnStart(_) => self.state = Some(SessionState::Running),
                Body::TurnEnd(end) if end.has_failed() => self.state = Some(SessionState::Failed),
                Body::TurnEnd(_) => self.state = Some(SessionState::Idle),
                _ => return,
            },
            _ => return,
        }
        self.active_at = self.active_at.max(event.time);
    }
}
