//! One piece of a message or an artifact.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::protojson::or_default;
use super::{FileContent, Metadata};
use crate::json;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", try_from = "IncomingPart")]
pub struct Part {
    #[serde(flatten)]
    pub content: Content,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub filename: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub media_type: String,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Content {
    Text(String),
    Raw(FileContent),
    Url(String),
    Data(Value),
}

impl Part {
    pub fn new(content: Content, media_type: impl Into<String>) -> Self {
        let (filename, metadata) = Default::default();
        Self { content, filename, media_type: media_type.into(), metadata }
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Content::Text(text.into()), "text/plain")
    }

    pub fn data(data: impl Serialize) -> Self {
        Self::new(Content::Data(serde_json::to_value(data).unwrap_or_default()), "application/json")
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.content {
            Content::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn file(&self) -> Option<&FileContent> {
        if let Content::Raw(file) = &self.content { Some(file) } else { None }
    }

    pub fn file_mut(&mut self) -> Option<&mut FileContent> {
        if let Content::Raw(file) = &mut self.content { Some(file) } else { None }
    }

    /// A stored file that has a URL of its own becomes that.
    pub fn show_url(&mut self) {
        if let Some(url) = self.file().and_then(|file| file.as_stored()?.url.clone()) {
            self.content = Content::Url(url);
        }
    }

    /// Roughly that of its JSON, with stored files of up to `inline_bytes` in it.
    pub fn size(&self, inline_bytes: u64) -> usize {
        let content = match &self.content {
            Content::Text(text) | Content::Url(text) => text.len(),
            Content::Data(data) => json::size(data),
            Content::Raw(FileContent::Inline(bytes)) => bytes.0.len() / 3 * 4,
            Content::Raw(FileContent::Stored(file)) if file.is_inline_up_to(inline_bytes) => {
                file.base64_bytes() as usize
            }
            Content::Raw(FileContent::Stored(_)) => 0,
        };
        content + self.filename.len() + self.media_type.len() + json::size_of_object(&self.metadata)
    }

    pub fn as_data(&self) -> Option<&Value> {
        match &self.content {
            Content::Data(data) => Some(data),
            _ => None,
        }
    }
}

/// A part of either version, with or without the `kind` of 0.3.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a part object")]
struct IncomingPart {
    kind: Value,
    file: Option<IncomingFile>,
    text: Option<String>,
    raw: Option<FileContent>,
    url: Option<String>,
    #[serde(deserialize_with = "present")]
    data: Option<Value>,
    #[serde(deserialize_with = "or_default")]
    filename: String,
    #[serde(alias = "media_type", deserialize_with = "or_default")]
    media_type: String,
    #[serde(deserialize_with = "or_default")]
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a file object")]
struct IncomingFile {
    #[serde(alias = "fileWithBytes")]
    bytes: Option<FileContent>,
    #[serde(alias = "fileWithUri")]
    uri: Option<String>,
    name: Option<String>,
    #[serde(alias = "mime_type")]
    mime_type: Option<String>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

impl TryFrom<IncomingPart> for Part {
    type Error = &'static str;

    fn try_from(part: IncomingPart) -> Result<Self, Self::Error> {
        let IncomingPart { kind, file, text, raw, url, data, filename, media_type, metadata } =
            part;
        let IncomingFile { bytes, uri, name, mime_type } = file.unwrap_or_default();
        let url = url.or(uri.filter(|_| bytes.is_none()));
        // `"data": null` is a value when it stands alone, and "unset" beside other content.
        let content = match (text, raw.or(bytes), url, data) {
            (Some(text), None, None, None | Some(Value::Null)) => Content::Text(text),
            (None, Some(raw), None, None | Some(Value::Null)) => Content::Raw(raw),
            (None, None, Some(url), None | Some(Value::Null)) => Content::Url(url),
            (None, None, None, Some(data)) => Content::Data(data),
            (Some(text), ..) if kind == "text" => Content::Text(text),
            (_, Some(raw), ..) if kind == "file" => Content::Raw(raw),
            (_, _, Some(url), _) if kind == "file" => Content::Url(url),
            (.., Some(data)) if kind == "data" => Content::Data(data),
            _ => {
                return Err("a part needs exactly one of text, raw, url and data \
                            (in A2A 0.3: text, data, or a file with bytes or a uri)");
            }
        };
        let (filename, media_type) = (name.unwrap_or(filename), mime_type.unwrap_or(media_type));
        Ok(Self { content, filename, media_type, metadata })
    }
}
