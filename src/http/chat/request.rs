//! The body of `POST /v1/chat/completions`.

use bytes::Bytes;
use data_url::DataUrl;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::a2a::protojson::{Base64, or_default};
use crate::a2a::{A2aError, Content, Part, read_body};
use crate::domain::chat::{Chat, ChatMessage, Speaker};
use crate::domain::context::Namespace;

/// Parameters that are not here are ignored.
#[derive(Deserialize)]
#[serde(expecting = "an object with model and messages")]
pub struct ChatRequest {
    pub model: String,
    messages: Vec<IncomingMessage>,
    #[serde(default, deserialize_with = "or_default")]
    pub stream: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub stream_options: StreamOptions,
    tools: Option<Vec<IgnoredAny>>,
    functions: Option<Vec<IgnoredAny>>,
    #[serde(default)]
    tool_choice: Value,
    n: Option<u32>,
    response_format: Option<ResponseFormat>,
    logprobs: Option<bool>,
    modalities: Option<Vec<String>>,
    #[serde(default)]
    stop: Value,
}

#[derive(Default, Deserialize)]
pub struct StreamOptions {
    #[serde(default, deserialize_with = "or_default")]
    pub include_usage: bool,
}

#[derive(Deserialize)]
struct ResponseFormat {
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with role and content")]
struct IncomingMessage {
    role: Role,
    #[serde(default)]
    content: Value,
    /// Of another model, in whose history this chat has begun.
    tool_calls: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentPart {
    Text { text: String },
    Refusal { refusal: String },
    ImageUrl { image_url: ImageUrl },
    File { file: AttachedFile },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "image_url must be an object with a url")]
enum ImageUrl {
    Bare(String),
    Object { url: String },
}

#[derive(Deserialize)]
struct AttachedFile {
    file_data: String,
    #[serde(default, deserialize_with = "or_default")]
    filename: String,
}

impl ChatRequest {
    pub fn parse(body: &str) -> Result<Self, A2aError> {
        let request: Self = read_body(body)?;
        request.refuse_what_cannot_be_honoured().map(|()| request)
    }

    /// Ignoring one of these would give the caller something else than it counts on.
    fn refuse_what_cannot_be_honoured(&self) -> Result<(), A2aError> {
        let has_any = |list: &Option<Vec<_>>| list.as_ref().is_some_and(|list| !list.is_empty());
        let has_format = self.response_format.as_ref().is_some_and(|it| it.kind != "text");
        let has_stop =
            self.stop.as_str().is_some_and(|it| !it.is_empty()) || self.stop.get(0).is_some();
        let own_tools =
            "the agent runs its own tools, and cannot call yours; give it an MCP server instead";
        let unmet = [
            (has_any(&self.tools) && self.tool_choice != "none", "tools", own_tools),
            (has_any(&self.functions), "functions", own_tools),
            (
                self.n.is_some_and(|n| n != 1),
                "n",
                "must be 1, since each answer is a task that changes files",
            ),
            (has_format, "response_format", "the agent's answer cannot be held to a format"),
            (has_stop, "stop", "the agent's answer cannot be stopped at a sequence"),
            (self.logprobs == Some(true), "logprobs", "the agent gives none"),
            (
                self.modalities.iter().flatten().any(|it| it != "text"),
                "modalities",
                "the agent gives only text",
            ),
        ];
        match unmet.into_iter().find(|(is_asked, ..)| *is_asked) {
            Some((_, parameter, why)) => Err(A2aError::params(parameter, why)),
            None => Ok(()),
        }
    }

    pub fn into_chat(self, namespace: &Namespace) -> Result<Chat, A2aError> {
        let messages = self.messages.into_iter().enumerate().map(|(index, message)| {
            let named = |problem| A2aError::params(format!("messages[{index}].content"), problem);
            message.read().map_err(named)
        });
        Chat::new(namespace, messages.collect::<Result<_, _>>()?).ok_or_else(|| {
            A2aError::params("messages", "must have a message of the user after the last answer")
        })
    }
}

impl IncomingMessage {
    fn read(self) -> Result<ChatMessage, String> {
        let parts = match self.content {
            Value::Null => Vec::new(),
            Value::String(text) => vec![ContentPart::Text { text }],
            other => serde_json::from_value(other)
                .map_err(|error| crate::text::excerpt(&error.to_string(), 300).into_owned())?,
        };
        let (mut texts, mut files) = (Vec::new(), Vec::new());
        for part in parts {
            match part {
                ContentPart::Text { text } | ContentPart::Refusal { refusal: text } => {
                    texts.push(text)
                }
                ContentPart::ImageUrl {
                    image_url: ImageUrl::Bare(url) | ImageUrl::Object { url },
                } => {
                    files.push(
                        from_data_url(&url)?.unwrap_or_else(|| Part::new(Content::Url(url), "")),
                    );
                }
                ContentPart::File { file: AttachedFile { file_data, filename } } => {
                    let plain = || Base64::decode(&file_data).map(|it| bytes_part(it.0, ""));
                    let part = from_data_url(&file_data)?.map_or_else(plain, Ok);
                    let part = part.map_err(|error| format!("file_data is not base64: {error}"))?;
                    files.push(Part { filename, ..part });
                }
            }
        }
        texts.extend(
            self.tool_calls.iter().flatten().map(|call| format!("[called {}]", call["function"])),
        );
        let speaker = match self.role {
            Role::System => Speaker::System,
            Role::User => Speaker::User,
            Role::Assistant => Speaker::Assistant,
            Role::Tool => Speaker::Tool,
        };
        Ok(ChatMessage { speaker, text: texts.join("\n"), files })
    }
}

/// `None` for another kind of URL.
fn from_data_url(url: &str) -> Result<Option<Part>, String> {
    let Ok(data) = DataUrl::process(url) else { return Ok(None) };
    let (bytes, _) =
        data.decode_to_vec().map_err(|error| format!("a data URL is not base64: {error}"))?;
    let media_type = format!("{}/{}", data.mime_type().type_, data.mime_type().subtype);
    Ok(Some(bytes_part(bytes.into(), &media_type)))
}

fn bytes_part(bytes: Bytes, media_type: &str) -> Part {
    Part::new(Content::Raw(bytes.into()), media_type)
}
