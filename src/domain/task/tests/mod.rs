//! Tests of the task rules, and the sample values that other tests start from.

mod examples;
mod recordings;

use super::prompt::Piece;
use super::{Context, IncomingMessage, MessageKey, NewTask, Origin};
use crate::a2a::{Message, Part, Role};
use crate::ids::CallerId;
pub use recordings::RECORDINGS;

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

fn saying(message_id: &str, text: &str) -> IncomingMessage {
    let parts = vec![Part::text(text)];
    let message =
        Message { message_id: message_id.into(), role: Role::User, parts, ..Message::default() };
    let pieces = vec![Piece::Text(text.into())];
    IncomingMessage { key: MessageKey::of(&message), message, pieces, origin: Origin::default() }
}
