//! The rules that turn dsh's log into A2A tasks. Nothing here does I/O or knows about actors.
//!
//! A [`Conversation`] queues the tasks of one context. A runner drives the first of them, and reads
//! dsh's log through the fold. All three answer with [`Effect`]s, which the session actor carries out.

mod activity;
mod backlog;
mod conversation;
mod effect;
mod entry;
mod environment;
mod fold;
mod outcome;
pub mod prompt;
mod push_cursor;
mod record;
pub mod reply;
mod runner;
#[cfg(any(test, fuzzing))]
pub mod samples;
#[cfg(test)]
pub mod tests;
mod text_buffer;
mod update;

pub use backlog::Backlog;
pub use conversation::{Conversation, IncomingMessage, NewTask, Origin};
pub use effect::{
    Admission, Call, CheckedOut, CheckoutOrder, DiffOrder, Diffed, Effect, Presentation, Prompt,
    Restored, Start,
};
pub use entry::RESTARTED;
pub use push_cursor::PushCursor;
pub use record::{
    ANSWER_ID, Context, MessageKey, REQUEST_PREFIX, TaskRecord, is_plain_id, task_of_request,
};
pub use update::{StreamHeader, Update};
