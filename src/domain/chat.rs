//! A chat as OpenAI's clients send it, whole each time: how it is recognised, and what of it the agent is sent.

use sha2::{Digest, Sha256};

use super::context::Namespace;
use crate::a2a::{Content, FileContent, Part};

const UNKNOWN_CHAT: &str =
    "This conversation began elsewhere, and your workspace has nothing from it. So far:";

/// The hash of a chat's messages up to one of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ChatKey(pub [u8; 32]);

impl ChatKey {
    pub fn with_answer(&self, answer: &str) -> Self {
        let (speaker, text) = (Speaker::Assistant, answer.to_owned());
        ChatMessage { speaker, text, files: Vec::new() }.key_after(self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Speaker {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug)]
pub struct ChatMessage {
    pub speaker: Speaker,
    pub text: String,
    pub files: Vec<Part>,
}

pub struct Chat {
    messages: Vec<ChatMessage>,
    keys: Vec<ChatKey>,
}

/// A point at which the relay may have left a chat.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resumption {
    pub key: ChatKey,
    pub after: After,
    /// The first message that the agent has to be sent.
    pub first_new: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum After {
    Answer,
    /// A turn whose answer the client has not got, and whose messages are sent again.
    Attempt,
    /// Such a turn, followed by what the client has kept of its answer, if any, and by new messages.
    PartialAnswer,
}

/// Clients trim an answer, change its line ends, and add some where reasoning has interrupted it.
pub fn without_spaces(answer: &str) -> String {
    answer.split_whitespace().collect()
}

impl Speaker {
    fn tag(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl ChatMessage {
    fn key_after(&self, before: &ChatKey) -> ChatKey {
        let mut hash = Sha256::new_with_prefix(before.0).chain_update(self.speaker.tag());
        hash.update(Sha256::digest(match self.speaker {
            Speaker::Assistant => without_spaces(&self.text),
            _ => self.text.trim().replace("\r\n", "\n"),
        }));
        for file in &self.files {
            hash.update(match &file.content {
                Content::Raw(FileContent::Inline(bytes)) => Sha256::digest(&bytes.0),
                other => Sha256::digest(serde_json::json!(other).to_string()),
            });
        }
        ChatKey(hash.finalize().into())
    }

    /// With its speaker, and a mark for each file.
    fn quoted(&self) -> String {
        let (tag, marks) = (self.speaker.tag(), "[an attached file]\n".repeat(self.files.len()));
        format!("<{tag}>\n{marks}{}\n</{tag}>", self.text.trim())
    }
}

impl Chat {
    /// `None` unless a message of the user's follows the last answer.
    pub fn new(namespace: &Namespace, messages: Vec<ChatMessage>) -> Option<Self> {
        let keys = messages.iter().scan(ChatKey(namespace.digest("chat")), |key, message| {
            *key = message.key_after(key);
            Some(*key)
        });
        let chat = Self { keys: keys.collect(), messages };
        let unanswered = &chat.messages[chat.first_unanswered()..];
        unanswered.iter().any(|message| message.speaker == Speaker::User).then_some(chat)
    }

    fn first_unanswered(&self) -> usize {
        let answer = self.messages.iter().rposition(|it| it.speaker == Speaker::Assistant);
        answer.map_or(0, |index| index + 1)
    }

    /// Of all its messages. A turn is kept under this until it has its answer.
    pub fn key(&self) -> ChatKey {
        self.keys.last().copied().unwrap_or_default()
    }

    /// The likeliest first. A chat without an answer has none, since it may be any that begins alike.
    pub fn resumptions(&self) -> Vec<Resumption> {
        let (first, last) = (self.first_unanswered(), self.messages.len() - 1);
        if first == 0 {
            return Vec::new();
        }
        let at = |index: Option<usize>, after, first_new| {
            Some(Resumption { key: self.keys[index?], after, first_new })
        };
        let points = [
            at(Some(first - 1), After::Answer, first),
            at(Some(last), After::Attempt, first),
            at(Some(last - 1).filter(|index| *index >= first), After::PartialAnswer, last),
            at(first.checked_sub(2), After::PartialAnswer, first),
        ];
        points.into_iter().flatten().collect()
    }

    /// What the client has kept of the answer before that message.
    pub fn answer_before(&self, first_new: usize) -> &str {
        let before =
            self.messages[..first_new].last().filter(|it| it.speaker == Speaker::Assistant);
        before.map_or("", |message| message.text.trim())
    }

    /// What the user has said from that message on. `None` if there are files too.
    pub fn words_from(&self, first_new: usize) -> Option<String> {
        let said = self.messages[first_new..].iter().filter(|it| it.speaker == Speaker::User);
        let texts = said.map(|message| message.files.is_empty().then_some(message.text.as_str()));
        Some(texts.collect::<Option<Vec<_>>>()?.join("\n"))
    }

    /// For a context that has the messages before that one.
    pub fn parts_from(&self, first_new: usize) -> Vec<Part> {
        let parts = self.messages[first_new..].iter().flat_map(|message| {
            let is_users = message.speaker == Speaker::User;
            let text = if is_users { message.text.clone() } else { message.quoted() };
            message.files.iter().cloned().chain([Part::text(text)])
        });
        parts.collect()
    }

    /// For a new context.
    pub fn all_parts(&self) -> Vec<Part> {
        let first = self.first_unanswered();
        let earlier = &self.messages[..first];
        let lines =
            [UNKNOWN_CHAT.to_owned()].into_iter().chain(earlier.iter().map(ChatMessage::quoted));
        let history = (first > 0).then(|| Part::text(Vec::from_iter(lines).join("\n")));
        let files = earlier.iter().flat_map(|message| message.files.iter().cloned());
        history.into_iter().chain(files).chain(self.parts_from(first)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A text that begins with `>` is the assistant's.
    fn chat(texts: &[&str]) -> Option<Chat> {
        let messages = texts.iter().map(|text| {
            let (speaker, text) = text
                .strip_prefix('>')
                .map_or((Speaker::User, *text), |it| (Speaker::Assistant, it));
            ChatMessage { speaker, text: text.to_owned(), files: Vec::new() }
        });
        Chat::new(&Namespace::default(), messages.collect())
    }

    #[test]
    fn a_chat_is_found_where_its_last_turn_has_left_it() {
        let cut = chat(&["a", ">b", "c"]).unwrap().key();
        let found = |key, next: &[&str]| {
            let point = chat(next).unwrap().resumptions().into_iter().find(|it| it.key == key);
            point.map(|point| (point.after, point.first_new))
        };
        let answered = cut.with_answer("d\ne\n");
        assert_eq!(found(answered, &["a", ">b", "c", "> d\r\n\ne", "f"]), Some((After::Answer, 4)));
        assert_eq!(found(answered, &["a", ">B", "c", ">d\ne", "f"]), None);
        assert_eq!(found(cut, &["a", ">b", "c"]), Some((After::Attempt, 2)));
        assert_eq!(found(cut, &["a", ">b", "c", "f"]), Some((After::PartialAnswer, 3)));
        assert_eq!(found(cut, &["a", ">b", "c", ">d", "f"]), Some((After::PartialAnswer, 4)));
        assert_eq!(found(chat(&["a"]).unwrap().key(), &["a"]), None);
        assert!(chat(&[]).is_none() && chat(&["a", ">b"]).is_none());
    }
}
