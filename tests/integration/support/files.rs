//! Files in messages, and in the data folder.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

/// Bytes that no other call gives.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}

pub fn file_part(bytes: &[u8]) -> Value {
    json!({"raw": STANDARD.encode(bytes), "filename": "a file.bin"})
}

/// Adds a file to a message. The text stays last, where the scripted model looks for it.
pub fn attach(mut message: Value, bytes: &[u8]) -> Value {
    let parts = message["parts"].as_array_mut().unwrap();
    parts.insert(parts.len() - 1, file_part(bytes));
    message
}

/// The bytes of the first file that was sent to the task.
pub fn attachment(task: &Value) -> Vec<u8> {
    STANDARD.decode(text(&task["history"][0]["parts"][0]["raw"])).unwrap()
}

pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path()).collect()
}

pub fn bytes_below(folder: &Path) -> u64 {
    files_below(folder).iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum()
}

impl Relay {
    pub fn stored_files(&self) -> Vec<PathBuf> {
        files_below(&self.folder().join("data/files/_sha256"))
    }
}

impl A2a {
    /// The bytes of a part, whether it has them or a URL of the relay.
    pub async fn content(&self, part: &Value) -> Vec<u8> {
        let Some(url) = part["url"].as_str() else {
            return STANDARD.decode(text(&part["raw"])).unwrap();
        };
        let response = self.fetch(url.strip_prefix(&self.url).unwrap()).await;
        response.error_for_status().unwrap().bytes().await.unwrap().into()
    }
}
