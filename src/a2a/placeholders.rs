//! JSON with stored files in it, written without holding them in memory.
//!
//! Each file is replaced by a few random bytes, the value is encoded as usual, and the file is streamed where the
//! base64 of those bytes stands. No text of a caller's can pass for one, since they are made anew each time.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::Stream;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};
use uuid::Uuid;

use super::{FileContent, StoredFile};
use crate::ids::TaskId;

/// These three are multiples of 3, so that their base64 can be joined.
const RANDOM_BYTES: usize = 15;
const INDEX_BYTES: usize = 6;
const CHUNK_BYTES: u64 = 192 << 10;

/// Its JSON is a stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Placeholders {
    random: [u8; RANDOM_BYTES],
    /// Each with the task that it is of.
    files: Vec<(TaskId, StoredFile)>,
}

/// Encoded JSON, cut where its files go.
#[derive(Clone)]
pub struct Document(Vec<Segment>);

#[derive(Clone)]
enum Segment {
    Json(Bytes),
    File(TaskId, StoredFile),
}

impl Placeholders {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Of the files so far.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, file)| file.bytes).sum()
    }

    pub fn replace(&mut self, task_id: &TaskId, content: &mut FileContent) {
        let FileContent::Stored(file) = content else { return };
        if self.is_empty() {
            self.random.copy_from_slice(&Uuid::new_v4().as_bytes()[..RANDOM_BYTES]);
        }
        let index = (self.files.len() as u64).to_le_bytes();
        self.files.push((task_id.clone(), file.clone()));
        *content = Bytes::from([&self.random[..], &index[..INDEX_BYTES]].concat()).into();
    }

    /// `json` is the encoding of what [`Self::replace`] has changed.
    pub fn document(&self, json: Vec<u8>) -> Document {
        let (json, mut segments, mut done) = (Bytes::from(json), Vec::new(), 0);
        if !self.is_empty() {
            for start in memchr::memmem::find_iter(&json, &STANDARD.encode(self.random)) {
                let end = start + (RANDOM_BYTES + INDEX_BYTES) / 3 * 4;
                if let Some((task_id, file)) = json.get(start..end).and_then(|it| self.find(it)) {
                    segments.push(Segment::Json(json.slice(done..start)));
                    segments.push(Segment::File(task_id.clone(), file.clone()));
                    done = end;
                }
            }
        }
        segments.push(Segment::Json(json.slice(done..)));
        Document(segments)
    }

    fn find(&self, placeholder: &[u8]) -> Option<&(TaskId, StoredFile)> {
        let mut index = [0; 8];
        index[..INDEX_BYTES]
            .copy_from_slice(STANDARD.decode(placeholder).ok()?.get(RANDOM_BYTES..)?);
        self.files.get(usize::try_from(u64::from_le_bytes(index)).ok()?)
    }
}

impl Document {
    /// All of it, if it has no files.
    pub fn as_bytes(&self) -> Option<Bytes> {
        if let [Segment::Json(json)] = &self.0[..] { Some(json.clone()) } else { None }
    }

    pub fn length(&self) -> u64 {
        let length = |segment: &Segment| match segment {
            Segment::Json(json) => json.len() as u64,
            Segment::File(_, file) => file.base64_bytes(),
        };
        self.0.iter().map(length).sum()
    }

    /// Each file is opened when its turn comes.
    pub fn stream<Opening, Content>(
        self,
        open: impl Fn(TaskId, StoredFile) -> Opening,
    ) -> impl Stream<Item = io::Result<Bytes>>
    where
        Opening: Future<Output = io::Result<Content>>,
        Content: AsyncRead + Unpin,
    {
        async_stream::try_stream! {
            for segment in self.0 {
                match segment {
                    Segment::Json(json) => yield json,
                    Segment::File(task_id, file) => {
                        let (mut left, mut content) = (file.bytes, open(task_id, file).await?);
                        while left > 0 {
                            let mut chunk = vec![0; left.min(CHUNK_BYTES) as usize];
                            left -= content.read_exact(&mut chunk).await? as u64;
                            yield STANDARD.encode(chunk).into();
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::TryStreamExt;

    use super::*;
    use crate::a2a::FileHash;

    #[actix::test]
    async fn the_result_is_what_inline_bytes_would_have_given() {
        let content = |bytes: u64| Vec::from_iter((0..bytes).map(|n| (n % 251) as u8));
        let sizes = [0, 1, 2, CHUNK_BYTES, 2 * CHUNK_BYTES + 1];
        let mut files = sizes.map(|bytes| {
            FileContent::Stored(StoredFile {
                sha256: FileHash([0; 32]),
                bytes,
                url: None,
                pin: None,
            })
        });
        let mut placeholders = Placeholders::default();
        files.iter_mut().rev().for_each(|file| placeholders.replace(&"t".into(), file));
        let document = placeholders.document(serde_json::to_vec(&files).unwrap());
        let expected = sizes.map(|bytes| FileContent::from(Bytes::from(content(bytes))));
        let expected = serde_json::to_vec(&expected).unwrap();
        assert_eq!(document.length(), expected.len() as u64);
        let chunks = document.stream(async |_, file| Ok(io::Cursor::new(content(file.bytes))));
        assert!(chunks.try_collect::<Vec<_>>().await.unwrap().concat() == expected);
    }
}
