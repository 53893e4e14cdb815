//! Turns the parts of a message into what dsh takes.

use std::io::{BufRead, Seek};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use imagesize::ImageType;
use serde::{Deserialize, Serialize};

use crate::a2a::{Content, FileContent, Part};
use crate::ids::SessionId;
use crate::text;

const IMAGE_TYPES: [(ImageType, &str); 4] = [
    (ImageType::Png, "image/png"),
    (ImageType::Jpeg, "image/jpeg"),
    (ImageType::Webp, "image/webp"),
    (ImageType::Gif, "image/gif"),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Piece {
    Text(Arc<str>),
    /// `label` names the part that this came from, for errors.
    Image {
        label: String,
        media_type: String,
        data: FileContent,
    },
    File {
        label: String,
        name: String,
        data: FileContent,
    },
}

/// How errors name the part at `index`.
pub fn label(index: usize, part: &Part) -> String {
    match part.filename.as_str() {
        "" => format!("message.parts[{index}]"),
        name => format!("message.parts[{index}] ({})", text::excerpt(name, 100)),
    }
}

impl Piece {
    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn file(&self) -> Option<&FileContent> {
        if let Self::Image { data, .. } | Self::File { data, .. } = self {
            Some(data)
        } else {
            None
        }
    }

    pub fn file_mut(&mut self) -> Option<&mut FileContent> {
        if let Self::Image { data, .. } | Self::File { data, .. } = self {
            Some(data)
        } else {
            None
        }
    }

    /// `None` for blank text, which dsh refuses, and for files.
    pub fn from_text_or_data(part: &Part) -> Option<Self> {
        match &part.content {
            Content::Text(text) if !text.trim().is_empty() => {
                Some(Self::Text(text.as_str().into()))
            }
            Content::Data(data) => Some(Self::Text(format!("<data>\n{data:#}\n</data>").into())),
            _ => None,
        }
    }

    /// The bytes decide what is an image: senders often mislabel one, and dsh refuses a wrong type.
    pub fn from_file(
        label: String,
        name: &str,
        declared_type: &str,
        (data, mut bytes): (FileContent, impl BufRead + Seek),
    ) -> Result<Self, String> {
        let found = imagesize::reader_type(&mut bytes).ok();
        let found = found.filter(|found| found.reader_size(&mut bytes).is_ok());
        if let Some((_, media_type)) = IMAGE_TYPES.iter().find(|(known, _)| Some(*known) == found) {
            return Ok(Self::Image { label, media_type: (*media_type).to_owned(), data });
        }
        if IMAGE_TYPES.iter().any(|(_, known)| declared_type.eq_ignore_ascii_case(known)) {
            return Err(format!(
                "is declared as {declared_type}, but its bytes are not such an image"
            ));
        }
        Ok(Self::File { label, name: text::file_name(name), data })
    }
}

/// The sessions that dsh would paste into the conversation, unasked, on seeing this text.
pub fn session_references(text: &str) -> Vec<SessionId> {
    let decode = |after_scheme: &str| {
        let mut runs =
            after_scheme.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(runs.next()?).ok()?).ok()
    };
    const SCHEME: &str = "dsh-session:";
    text.match_indices(SCHEME).filter_map(|(at, _)| decode(&text[at + SCHEME.len()..])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_found_bare_and_in_links() {
        let text = "see dsh-session:ImEi, @[x](dsh-session:ImJjIg) and dsh-session:nonsense";
        assert_eq!(session_references(text), ["a", "bc"]);
    }

    #[test]
    fn an_image_is_known_by_its_bytes() {
        let file =
            |bytes: &'static [u8]| (bytes::Bytes::from(bytes).into(), std::io::Cursor::new(bytes));
        let gif = file(b"GIF89a\x01\0\x01\0\0\0\0;");
        let piece = Piece::from_file(String::new(), "a.png", "image/png", gif).unwrap();
        assert!(matches!(piece, Piece::Image { media_type, .. } if media_type == "image/gif"));
        let text = file(b"just some text in a file");
        assert!(Piece::from_file(String::new(), "a.png", "image/png", text.clone()).is_err());
        let piece = Piece::from_file(String::new(), "a.svg", "image/svg+xml", text).unwrap();
        assert!(matches!(piece, Piece::File { .. }));
    }
}
