//! A task as it is stored. Its JSON is a stored format: add fields with defaults, and rename none.

use std::io::Write;

use base64::engine::general_purpose::STANDARD;
use base64::write::EncoderWriter;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::prompt::Piece;
use crate::a2a::{A2aError, FileContent, Message, Part, SendRequest, StoredFile, Task};
pub use crate::domain::context::{Context, is_plain_id};
use crate::domain::repo::RepoRequest;
use crate::dsh::log::LogState;
use crate::dsh::request::Request;
use crate::ids::TaskId;
use crate::time::Timestamp;

/// The id and name of the artifact that holds the answer's text.
pub const ANSWER_ID: &str = "answer";
/// Begins every `requestId` that the relay makes. The task's id follows.
pub const REQUEST_PREFIX: &str = "relay:";

/// The task that a `requestId` of the relay's was made for.
pub fn task_of_request(request_id: &str) -> Option<TaskId> {
    Some(request_id.strip_prefix(REQUEST_PREFIX)?.split_once(':')?.0.into())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    pub context: Context,
    pub task: Task,
    pub created_at: Timestamp,
    /// Rises with each save, so that a store can tell a late write from a new one.
    pub revision: u32,
    /// The caller's W3C trace context, which the task's spans join.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    /// The caller exports that trace to Langfuse itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_in_langfuse: bool,
    /// The A2A `tenant` of its first message. It only picks the scope in Redis or GCS.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tenant: String,
    /// Present while there is work to do or to watch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
}

impl TaskRecord {
    /// Whether it is unfinished, and the first task of its context.
    pub fn begins_context(&self) -> bool {
        self.run.as_ref().is_some_and(|run| !run.continues)
    }

    /// Those of its parts, and those of the prompts that dsh has yet to take.
    pub fn files(&self) -> impl Iterator<Item = &FileContent> {
        self.task.parts().filter_map(Part::file).chain(self.pieces().filter_map(Piece::file))
    }

    pub fn stored_files(&self) -> impl Iterator<Item = &StoredFile> {
        let bundle = self.repo_request().and_then(RepoRequest::file);
        self.files().filter_map(FileContent::as_stored).chain(bundle)
    }

    pub fn files_mut(&mut self) -> impl Iterator<Item = &mut FileContent> {
        let inputs =
            self.run.iter_mut().flat_map(|run| run.inputs.iter_mut().chain(&mut run.later));
        let pieces = inputs.flat_map(|input| &mut input.pieces).filter_map(Piece::file_mut);
        self.task.file_parts_mut().filter_map(Part::file_mut).chain(pieces)
    }

    /// Roughly that of its JSON.
    pub fn size(&self) -> usize {
        self.task.size(0) + self.pieces().filter_map(Piece::as_text).map(str::len).sum::<usize>()
    }

    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        let inputs = self.run.iter().flat_map(|run| run.inputs.iter().chain(&run.later));
        inputs.flat_map(|input| &input.pieces)
    }

    /// While it is unfinished.
    pub fn repo_request(&self) -> Option<&RepoRequest> {
        self.run.as_ref()?.repo.as_deref()
    }

    /// The request that the task waits for a reply to.
    pub fn open_request(&self) -> Option<&Request> {
        Some(&self.run.as_ref()?.open_request.as_ref()?.request)
    }
}

/// What a restarted relay needs, besides dsh's log, to go on with a task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub queued_at: Timestamp,
    /// Where the caller reached the A2A routes, for the URLs of files.
    pub(super) base_url: String,
    /// The context has had tasks, so its session and its workspace are expected to be there.
    pub(super) continues: bool,
    /// The relay has just made the context's id, so there can be no archive of it.
    pub(super) is_fresh: bool,
    /// What its first message has asked to be checked out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) repo: Option<Box<RepoRequest>>,
    /// The first prompt, then those that steer it.
    pub(super) inputs: Vec<Input>,
    /// Plugin style: prompts that each get a turn of their own afterwards.
    pub(super) later: Vec<Input>,
    /// The log just before the first prompt. Stored before that is sent, and folded from on recovery.
    pub(super) baseline: Option<LogState>,
    /// dsh has started on the prompt, so it must never be sent again.
    pub(super) began: bool,
    /// Its caller has said that nobody will reply to a request.
    pub(super) unattended: bool,
    pub(super) stop: Option<StopCause>,
    #[serde(rename = "offer")]
    pub(super) open_request: Option<Box<OpenRequest>>,
    /// Set once a request has been offered: the text, if any, of the latest reply that dsh took.
    pub(super) last_reply: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub request_id: String,
    pub message_id: String,
    /// Emptied once dsh has taken the prompt.
    pub pieces: Vec<Piece>,
    /// The write that acknowledges this message is still under way.
    #[serde(skip)]
    pub unsaved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StopCause {
    Requested,
    Superseded,
}

/// A request of dsh's that waits for an answer, and since when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenRequest {
    pub request: Request,
    pub since: Timestamp,
}

/// Recognises a message that its sender sends again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MessageKey {
    pub message_id: String,
    pub digest: String,
}

impl MessageKey {
    /// The error for a message whose id has been sent with another digest.
    pub fn reused(&self) -> A2aError {
        A2aError::params("message.messageId", "was already used for another message")
    }

    pub fn of_request(request: &SendRequest) -> Self {
        Self { message_id: request.message.message_id.clone(), digest: request.digest.clone() }
    }

    /// The digest is stored. It covers what the agent would act on, in a form that is the same in
    /// both protocol versions and in any order of keys. The message's files must still be inline.
    pub fn of(message: &Message) -> Self {
        let mut hasher = Sha256::new();
        write_content(message, &mut hasher).expect("a hasher takes any bytes");
        Self { message_id: message.message_id.clone(), digest: hex::encode(hasher.finalize()) }
    }
}

/// The JSON `[contextId, taskId, [[content, filename], …]]`, without a copy of any file.
fn write_content(message: &Message, out: &mut impl Write) -> std::io::Result<()> {
    let json = |text: &str| serde_json::Value::from(text);
    write!(out, "[{},{},[", json(&message.context_id), json(&message.task_id))?;
    for (index, part) in message.parts.iter().enumerate() {
        out.write_all(if index == 0 { b"[" } else { b",[" })?;
        if let Some(bytes) = part.file().and_then(FileContent::as_inline) {
            out.write_all(br#"{"raw":""#)?;
            let mut base64 = EncoderWriter::new(&mut *out, &STANDARD);
            base64.write_all(bytes)?;
            base64.finish()?.write_all(br#""}"#)?;
        } else {
            let mut content = serde_json::to_value(&part.content)?;
            content.sort_all_objects();
            serde_json::to_writer(&mut *out, &content)?;
        }
        write!(out, ",{}]", json(&part.filename))?;
    }
    out.write_all(b"]]")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_that_of_format_version_1() {
        let json = r#"{"messageId":"m","contextId":"c\"","parts":[
            {"raw":"YWJjZA","filename":"a é"},{"data":{"b":1,"a":[2]}},{"text":"t"},{"url":"u"}]}"#;
        let content = r#"["c\"","",[[{"raw":"YWJjZA=="},"a é"],[{"data":{"a":[2],"b":1}},""],[{"text":"t"},""],[{"url":"u"},""]]]"#;
        let key = MessageKey::of(&serde_json::from_str(json).unwrap());
        assert_eq!(key.digest, hex::encode(Sha256::digest(content)));
    }

    /// Without serde_json's `float_roundtrip`, this number changes each time that it is read.
    #[test]
    fn a_message_keeps_its_digest_when_it_is_passed_to_another_node() {
        let json =
            r#"{"messageId":"m","role":"ROLE_USER","parts":[{"data":{"p":6.547490028796392e-8}}]}"#;
        let sent: Message = serde_json::from_str(json).unwrap();
        let passed_on = serde_json::from_str(&serde_json::to_string(&sent).unwrap()).unwrap();
        assert_eq!(MessageKey::of(&sent).digest, MessageKey::of(&passed_on).digest);
    }
}
