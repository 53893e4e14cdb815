//! The values that tests and fuzzers start from.

use super::prompt::Piece;
use super::{Context, IncomingMessage, MessageKey, NewTask, Origin};
use crate::a2a::{Message, Part, Role, TaskState};
use crate::ids::CallerId;

pub fn context(owner: &str, id: &str) -> Context {
    Context {
        owner: CallerId::from_stored(owner),
        id: id.into(),
        session_id: format!("{owner}.{id}").into(),
        workspace: "/workspaces".into(),
        agent: Default::default(),
    }
}

pub fn new_task(context: Context) -> NewTask {
    let task_id = uuid::Uuid::now_v7().to_string().into();
    NewTask { context, task_id, tenant: String::new(), continues: false, repo: None }
}

pub fn incoming(message_id: &str) -> IncomingMessage {
    saying(message_id, "hi")
}

pub fn saying(message_id: &str, text: &str) -> IncomingMessage {
    let parts = vec![Part::text(text)];
    let message =
        Message { message_id: message_id.into(), role: Role::User, parts, ..Message::default() };
    let pieces = vec![Piece::Text(text.into())];
    IncomingMessage { key: MessageKey::of(&message), message, pieces, origin: Origin::default() }
}

/// Made by `scripts/record_streams.py`. Each comes with how its answer ends.
pub const RECORDINGS: [(&str, TaskState, &str); 7] = [
    (
        include_str!("../../../tests/fixtures/streams/think.jsonl"),
        TaskState::Completed,
        "thought done",
    ),
    (
        include_str!("../../../tests/fixtures/streams/retry.jsonl"),
        TaskState::Completed,
        "second try",
    ),
    (include_str!("../../../tests/fixtures/streams/error.jsonl"), TaskState::Failed, ""),
    (
        include_str!("../../../tests/fixtures/streams/odd-text.jsonl"),
        TaskState::Completed,
        "😀 end",
    ),
    (
        include_str!("../../../tests/fixtures/streams/tools.jsonl"),
        TaskState::Completed,
        "not found",
    ),
    (
        include_str!("../../../tests/fixtures/streams/subagent.jsonl"),
        TaskState::Completed,
        "w3 w4 ",
    ),
    (
        include_str!("../../../tests/fixtures/streams/goal.jsonl"),
        TaskState::Completed,
        "w2 \n\nw0 w1 w2 ",
    ),
];
