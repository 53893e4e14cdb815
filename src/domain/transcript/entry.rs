//! One thing in a conversation. An entry needs no other event, so any page of a log folds alone.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::markdown;
use crate::domain::mirror::MessageRow;
use crate::dsh::event::{Body, Event, Message, PresentedFile, ToolResult, TurnEnd, Usage};
use crate::ids::SessionId;
use crate::text::{excerpt, file_name};

/// Of a tool's arguments or result.
const SHOWN_CHARS: usize = 20_000;

#[derive(Debug, Serialize)]
pub struct Entry {
    pub seq: u64,
    pub time: i64,
    #[serde(flatten)]
    content: Content,
}

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Content {
    User {
        text: String,
        attachments: Vec<Value>,
        /// By this its sender knows that it has arrived.
        request_id: String,
    },
    Assistant {
        html: String,
        thought: String,
        calls: Vec<Call>,
        usage: Option<Usage>,
        model: Value,
    },
    Result {
        call_id: String,
        text: String,
        is_error: bool,
    },
    Asked {
        id: String,
        call_id: Option<String>,
    },
    Decided {
        id: String,
        outcome: String,
    },
    Subagent {
        child_id: SessionId,
        label: String,
    },
    Files {
        files: Vec<File>,
    },
    Notice {
        text: String,
    },
    Failure {
        text: String,
        code: String,
    },
    /// So many events before this one have never come.
    Gap {
        missing: u64,
    },
}

#[derive(Debug, Serialize)]
struct Call {
    id: String,
    name: String,
    arguments: String,
}

#[derive(Debug, Serialize)]
struct File {
    name: String,
    description: String,
}

impl Entry {
    pub fn of(event: &Event) -> Option<Self> {
        Some(Self { seq: event.seq, time: event.time, content: Content::of(&event.body)? })
    }

    pub fn gap(seq: u64, missing: u64) -> Self {
        Self { seq, time: 0, content: Content::Gap { missing } }
    }

    /// A row holds its calls' results too.
    pub fn of_row(row: &MessageRow) -> Vec<Self> {
        let mut contents = Vec::new();
        if row.kind == "user" {
            let message =
                row.metadata.get("message").and_then(|json| Message::deserialize(json).ok());
            let plain = || {
                Some(Content::User {
                    text: row.content.clone(),
                    attachments: Vec::new(),
                    request_id: String::new(),
                })
            };
            contents.extend(message.as_ref().map_or_else(plain, Content::from_user));
        } else {
            let thoughts = row.thoughts.iter().filter_map(Value::as_array).flatten();
            contents.push(Content::Assistant {
                html: markdown::render(&row.content),
                thought: thoughts.filter_map(|thought| thought["content"].as_str()).collect(),
                calls: row.calls().iter().map(Call::new).collect(),
                usage: row.tokens.as_ref().map(Usage::read),
                model: row.model.clone().into(),
            });
            contents.extend(row.calls().iter().filter_map(|call| {
                let (content, is_error) = (
                    call["result"]["content"].as_array()?.clone(),
                    call["result"]["isError"].as_bool(),
                );
                Some(Content::from_result(&ToolResult {
                    call_id: plain_text(&call["id"]),
                    content,
                    is_error,
                    ..ToolResult::default()
                }))
            }));
        }
        let (seq, time) = (row.seq(), row.created_at.0);
        contents.into_iter().map(|content| Self { seq, time, content }).collect()
    }
}

impl Content {
    fn of(body: &Body) -> Option<Self> {
        Some(match body {
            Body::UserMessage(user) => Self::from_user(&user.message)?,
            Body::AssistantMessage(reply) => Self::Assistant {
                html: markdown::render(&reply.message.joined("text")),
                thought: reply.message.joined("reasoning"),
                calls: reply.message.blocks("tool-call").map(Call::new).collect(),
                usage: reply.token_usage(),
                model: reply.message.source["model"].clone(),
            },
            Body::ToolResult(result) => Self::from_result(result),
            Body::ApprovalAsked(asked) => {
                Self::Asked { id: asked.id.clone(), call_id: asked.call_id.clone() }
            }
            Body::ApprovalDecided(decided) => {
                Self::Decided { id: decided.id.clone(), outcome: decided.outcome.clone()? }
            }
            Body::SubagentCatalog(catalog) => {
                Self::Subagent { child_id: catalog.child_id.clone(), label: catalog.label.clone() }
            }
            Body::Presented(presented) => {
                let file = |file: &PresentedFile| File {
                    name: file_name(&file.path),
                    description: file.description.clone(),
                };
                Self::Files { files: presented.files.iter().map(file).collect() }
            }
            Body::RetryScheduled => Self::notice("The model call failed, and is tried again."),
            Body::Compacted { .. } => {
                Self::notice("The conversation so far was summarised for the model.")
            }
            Body::TurnEnd(end) => Self::from_end(end)?,
            _ => return None,
        })
    }

    /// dsh writes to the model in the user's role too. Of that, only what starts a turn is shown.
    fn from_user(message: &Message) -> Option<Self> {
        let text = message.texts().join("\n\n");
        match message.source["kind"].as_str().unwrap_or("user") {
            "user" => Some(Self::User {
                text,
                attachments: attachments(message),
                request_id: message.sender().rpc_id,
            }),
            "subagent-settled" => Some(Self::notice("A subagent has reported.")),
            "goal" => Some(Self::notice("The next round towards the goal begins.")),
            _ if message.source["form"] == "notice" => {
                Some(Self::notice(message.source["summary"].as_str().unwrap_or(&text)))
            }
            "schedule" | "tool-jobs" => Some(Self::notice(&text)),
            _ => None,
        }
    }

    fn from_result(result: &ToolResult) -> Self {
        let block_text = |block: &Value| {
            block
                .get("text")
                .map_or_else(|| format!("[{}]", plain_text(&block["type"])), plain_text)
        };
        let text: String = result.content.iter().map(block_text).collect();
        let is_error = result.has_failed();
        Self::Result {
            call_id: result.call_id.clone(),
            text: excerpt(&text, SHOWN_CHARS).into(),
            is_error,
        }
    }

    fn from_end(end: &TurnEnd) -> Option<Self> {
        let reason = end.reason.clone()?;
        let failure = |text: &str| Self::Failure { text: text.to_owned(), code: String::new() };
        Some(match (reason.kind.as_str(), reason.error) {
            (_, Some(error)) => Self::Failure { text: error.message, code: error.code },
            ("error", None) => failure("dsh gave no reason."),
            ("interrupted", _) => failure("dsh stopped in the middle of it."),
            ("blocked", _) => failure("A hook or a policy blocked it."),
            ("aborted", _) => Self::notice("Stopped."),
            ("max-tokens", _) => Self::notice("The answer was cut off at the model's limit."),
            _ => return None,
        })
    }

    fn notice(text: &str) -> Self {
        Self::Notice { text: excerpt(text, 300).into() }
    }
}

impl Call {
    fn new(block: &Value) -> Self {
        // Never cut, since a person may be asked to approve them.
        let arguments = plain_text(&block["arguments"]);
        Self { id: plain_text(&block["id"]), name: plain_text(&block["name"]), arguments }
    }
}

pub(super) fn attachments(message: &Message) -> Vec<Value> {
    message.content.iter().filter_map(|block| block.get("attachment")).cloned().collect()
}

fn plain_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
