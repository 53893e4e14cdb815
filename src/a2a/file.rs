//! A file's content in a part: its bytes on the wire, and a reference to the file store everywhere else.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::protojson::Base64;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum FileContent {
    /// Also in a record of format version 1 that has yet to be migrated.
    Inline(Base64),
    Stored(StoredFile),
}

impl From<Bytes> for FileContent {
    fn from(bytes: Bytes) -> Self {
        Self::Inline(Base64(bytes))
    }
}

impl FileContent {
    pub fn as_inline(&self) -> Option<&Bytes> {
        if let Self::Inline(Base64(bytes)) = self { Some(bytes) } else { None }
    }

    pub fn as_stored(&self) -> Option<&StoredFile> {
        if let Self::Stored(file) = self { Some(file) } else { None }
    }
}

/// Its JSON is a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredFile {
    pub sha256: FileHash,
    pub bytes: u64,
    /// Of a presented file that was too large to go inline. It is shown as this wherever it is asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// Keeps a file that was just stored from being removed before a stored task refers to it.
    #[serde(skip)]
    #[allow(dead_code, reason = "it is only held")]
    pub pin: Option<Arc<dyn Any + Send + Sync>>,
}

impl StoredFile {
    pub fn base64_bytes(&self) -> u64 {
        self.bytes.div_ceil(3).saturating_mul(4)
    }

    pub fn is_inline_up_to(&self, bytes: u64) -> bool {
        self.url.is_none() && self.bytes <= bytes
    }
}

impl PartialEq for StoredFile {
    fn eq(&self, other: &Self) -> bool {
        (self.sha256, &self.url) == (other.sha256, &other.url)
    }
}

/// A SHA-256. As text it is in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileHash(pub [u8; 32]);

impl fmt::Display for FileHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for FileHash {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl Serialize for FileHash {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for FileHash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// By hand, since a derived one would copy the text first.
impl<'de> Deserialize<'de> for FileContent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = FileContent;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string of base64")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<FileContent, E> {
        let decoded = Base64::decode(text).map(FileContent::Inline);
        decoded.map_err(|error| E::custom(format!("not base64: {error}")))
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<FileContent, A::Error> {
        let stored = StoredFile::deserialize(MapAccessDeserializer::new(members));
        stored
            .map(FileContent::Stored)
            .map_err(|_| de::Error::invalid_type(de::Unexpected::Map, &self))
    }
}
