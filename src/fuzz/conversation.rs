//! Drives the task fold as a session's actor would, and checks what it stores.

use std::sync::Arc;

use crate::a2a::{Binding, Message, Responder, Version};
use crate::config::Style;
use crate::domain::agent::AgentProfile;
use crate::domain::task::prompt::Piece;
use crate::domain::task::samples::{context, new_task};
use crate::domain::task::{Conversation, Effect, IncomingMessage, MessageKey, Origin, TaskRecord};
use crate::time::Timestamp;

pub struct Session {
    pub conversation: Conversation,
    pub first: Arc<TaskRecord>,
}

pub fn incoming(message: Message) -> IncomingMessage {
    let pieces = message.parts.iter().filter_map(Piece::from_text_or_data).collect();
    IncomingMessage { key: MessageKey::of(&message), message, pieces, origin: Origin::default() }
}

impl Session {
    pub fn start(incoming: IncomingMessage, plugin_style: bool) -> Option<Self> {
        let style = if plugin_style { Style::Plugin } else { Style::Standard };
        let agent = AgentProfile { style, ..AgentProfile::default() };
        let mut conversation = Conversation::new(Arc::new(agent), Vec::new(), Timestamp(0));
        let message_id = incoming.message.message_id.clone();
        let first = conversation.start_task(new_task(context("", "c")), incoming).ok()?.record;
        assert_storable(&first);
        conversation.admitted(&first.task.id, &message_id, true);
        Some(Self { conversation, first })
    }

    /// Everything that the rules ask for succeeds.
    pub fn settle(&mut self) {
        for _ in 0..1000 {
            self.conversation.leased();
            let effects = self.conversation.take_effects();
            if effects.is_empty() {
                return;
            }
            effects.into_iter().for_each(|effect| self.carry_out(effect));
        }
        panic!("the rules never come to rest");
    }

    fn carry_out(&mut self, effect: Effect) {
        let conversation = &mut self.conversation;
        match effect {
            Effect::Save(record) => assert_storable(&record),
            Effect::SaveBaseline(record) => conversation.baseline_saved(&record.task.id, Ok(())),
            Effect::Prompt(prompt) => conversation.prompted(&prompt.request_id, Ok(())),
            Effect::Call(call) => conversation.called(&call, &Ok(())),
            Effect::FollowChild { child_id, .. } => conversation.child_events(&child_id, &[]),
            _ => {}
        }
    }
}

fn assert_storable(record: &TaskRecord) {
    let stored: TaskRecord = serde_json::from_str(&serde_json::to_string(record).unwrap()).unwrap();
    assert_eq!(
        (&stored.task.id, stored.task.status.state),
        (&record.task.id, record.task.status.state)
    );
    for version in [Version::V1, Version::V03] {
        let reply = Responder { binding: Binding::Rest, version }.task(stored.task.clone());
        serde_json::from_slice::<serde::de::IgnoredAny>(&reply).unwrap();
    }
}
