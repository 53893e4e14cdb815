//! A chat's answer as one completion, or as a stream of chunks.

use std::convert::Infallible;

use actix_web::HttpResponse;
use bytes::Bytes;
use serde::Serialize;
use uuid::Uuid;

use super::error::ApiError;
use super::request::ChatRequest;
use crate::a2a::{A2aError, push_sse};
use crate::actors::mailbox::Stopped;
use crate::dsh::event::Usage;
use crate::http::sse;
use crate::services::chats::{ChatEvent, ChatEvents, Delta, Ending};
use crate::time::Timestamp;

/// What each piece of the response repeats.
#[derive(Serialize)]
pub struct Completion {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    #[serde(skip)]
    streams_usage: bool,
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    completion: &'a Completion,
    choices: &'a [Choice<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<TokenCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dsh: Option<&'a Ending>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: u8,
    #[serde(flatten)]
    said: Said<'a>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said<'a> {
    Message(Words<'a>),
    Delta(Words<'a>),
}

#[derive(Default, Serialize)]
struct Words<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
}

#[derive(Serialize)]
struct TokenCounts {
    prompt_tokens: u64,
    completion_tokens: u64,
    total_tokens: u64,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: u64,
}

#[derive(Serialize)]
struct CompletionDetails {
    reasoning_tokens: u64,
}

impl From<Usage> for TokenCounts {
    fn from(usage: Usage) -> Self {
        let (cached_tokens, reasoning_tokens) =
            (usage.cache_read_tokens.unwrap_or(0), usage.reasoning_tokens.unwrap_or(0));
        Self {
            prompt_tokens: usage.all_input(),
            completion_tokens: usage.output_tokens,
            total_tokens: usage.total(),
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: CompletionDetails { reasoning_tokens },
        }
    }
}

impl<'a> Choice<'a> {
    fn new(said: Said<'a>, ending: Option<&Ending>) -> Self {
        let finish_reason = ending.map(|ending| if ending.is_cut_off { "length" } else { "stop" });
        Self { index: 0, said, finish_reason }
    }
}

impl Completion {
    pub fn new(request: &ChatRequest) -> Self {
        Self {
            id: format!("chatcmpl-{}", Uuid::new_v4().simple()),
            object: if request.stream { "chat.completion.chunk" } else { "chat.completion" },
            created: Timestamp::now().0 / 1000,
            model: request.model.clone(),
            streams_usage: request.stream_options.include_usage,
        }
    }

    /// Nothing is sent before the end, so that a failure has its status.
    pub async fn whole(self, mut events: ChatEvents) -> Result<HttpResponse, ApiError> {
        let mut all = Delta::default();
        let ending = loop {
            match next(&mut events).await? {
                ChatEvent::Delta(Delta { content, reasoning }) => {
                    all.content.push_str(&content);
                    all.reasoning.push_str(&reasoning);
                }
                ChatEvent::End(ending) => break ending,
            }
        };
        let (role, content) = (Some("assistant"), Some(all.content.as_str()));
        let message = Said::Message(Words { role, content, reasoning_content: &all.reasoning });
        let (usage, dsh) = (Some(ending.usage.into()), Some(&ending));
        let choices = &[Choice::new(message, dsh)];
        Ok(HttpResponse::Ok().json(Body { completion: &self, choices, usage, dsh }))
    }

    /// Begins once the task is accepted.
    pub async fn streamed(self, mut events: ChatEvents) -> Result<HttpResponse, ApiError> {
        let mut event = Ok(next(&mut events).await?);
        Ok(sse::head().streaming(async_stream::stream! {
            let opening = Words { role: Some("assistant"), content: Some(""), ..Words::default() };
            yield Ok::<Bytes, Infallible>(self.chunk(opening, None).into());
            while let Ok(ChatEvent::Delta(Delta { content, reasoning })) = &event {
                let content = Some(content.as_str()).filter(|text| !text.is_empty());
                yield Ok(match (content, reasoning.as_str()) {
                    (None, "") => sse::COMMENT.into(),
                    (_, reasoning_content) => self.chunk(Words { role: None, content, reasoning_content }, None).into(),
                });
                event = next(&mut events).await;
            }
            yield Ok(self.closing(event).into());
        }))
    }

    fn chunk(&self, words: Words, dsh: Option<&Ending>) -> Vec<u8> {
        let choices = &[Choice::new(Said::Delta(words), dsh)];
        sse_event(Body { completion: self, choices, usage: None, dsh })
    }

    fn closing(&self, last: Result<ChatEvent, ApiError>) -> Vec<u8> {
        let mut chunks = Vec::new();
        match last {
            Ok(ChatEvent::End(ending)) => {
                chunks.extend(self.chunk(Words::default(), Some(&ending)));
                if self.streams_usage {
                    let usage = Some(ending.usage.into());
                    chunks.extend(sse_event(Body {
                        completion: self,
                        choices: &[],
                        usage,
                        dsh: None,
                    }));
                }
            }
            Err(error) => chunks.extend(sse_event(error.body())),
            Ok(ChatEvent::Delta(_)) => {}
        }
        push_sse(&mut chunks, b"[DONE]");
        chunks
    }
}

async fn next(events: &mut ChatEvents) -> Result<ChatEvent, ApiError> {
    Ok(events.recv().await.ok_or(A2aError::from(Stopped))??)
}

fn sse_event(value: impl Serialize) -> Vec<u8> {
    let mut event = Vec::new();
    push_sse(&mut event, &serde_json::to_vec(&value).unwrap_or_default());
    event
}
