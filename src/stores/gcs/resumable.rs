//! A file's way into the bucket, one request at a time.

use std::io::SeekFrom;
use std::path::{Path, PathBuf};

use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, LOCATION, RANGE};
use reqwest::{Response, StatusCode};
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use super::bucket::{GZIP, NewObject, send_in_time};
use super::{Bucket, GcsError};
use crate::offload::blocking;
use crate::secret::Secret;

/// GCS wants a multiple of 256 KiB.
const CHUNK_BYTES: u64 = 8 << 20;

/// After a failed step it goes on from what GCS has, if GCS still knows the upload.
pub struct Upload {
    bucket: Bucket,
    pub(super) name: String,
    file: PathBuf,
    stage: Stage,
}

enum Stage {
    New,
    /// `stored` is unknown after a failure, since any part of that chunk may have arrived.
    Open {
        session: Secret,
        stored: Option<u64>,
    },
    Done,
}

impl Upload {
    pub(super) fn new(bucket: Bucket, name: String, file: &Path) -> Self {
        Self { bucket, name, file: file.to_owned(), stage: Stage::New }
    }

    pub fn has_begun(&self) -> bool {
        !matches!(self.stage, Stage::New)
    }

    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }

    pub(super) async fn step(&mut self) -> Result<(), GcsError> {
        let size = tokio::fs::metadata(&self.file).await?.len();
        let stepped = match &mut self.stage {
            Stage::Done => return Ok(()),
            Stage::New => self.open(size).await,
            Stage::Open { session, stored } => {
                let (session, stored) = (session.clone(), stored.take());
                self.send_from(session, stored, size).await
            }
        };
        match stepped {
            Ok(stage) => self.stage = stage,
            Err(error) if error.is_passing() => return Err(error),
            Err(error) => {
                self.stage = Stage::New;
                return Err(error);
            }
        }
        Ok(())
    }

    async fn open(&self, size: u64) -> Result<Stage, GcsError> {
        let object = NewObject { name: &self.name, content_type: GZIP, metadata: None };
        let path = self.file.clone();
        let checksum = blocking(move || {
            let mut counting = crc32c::Crc32cWriter::new(std::io::sink());
            std::io::copy(&mut std::fs::File::open(path)?, &mut counting).map(|_| counting.crc32c())
        });
        let request =
            self.bucket.upload_request("resumable").json(&object.checked(checksum.await?));
        let response = self.bucket.send(request.header("x-upload-content-length", size), 0).await?;
        let session = response.headers().get(LOCATION).and_then(|url| url.to_str().ok());
        let session = session.ok_or(GcsError::Unexpected("no URL to upload to"))?;
        Ok(Stage::Open { session: Secret::new(session), stored: Some(0) })
    }

    /// Without an offset, it only asks how far the upload is.
    async fn send_from(
        &self,
        session: Secret,
        offset: Option<u64>,
        size: u64,
    ) -> Result<Stage, GcsError> {
        let (range, chunk) = match offset.filter(|offset| *offset < size) {
            Some(offset) => {
                let length = CHUNK_BYTES.min(size - offset);
                (format!("{offset}-{}", offset + length - 1), self.read(offset, length).await?)
            }
            None => ("*".to_owned(), Vec::new()),
        };
        let length = chunk.len();
        // The session's URL is all the credential that it takes.
        let request = self.bucket.http.put(session.expose()).header(CONTENT_LENGTH, length);
        let request = request.header(CONTENT_RANGE, format!("bytes {range}/{size}")).body(chunk);
        let response = send_in_time(request, length).await?;
        match response.status() {
            status if status.is_success() => Ok(Stage::Done),
            StatusCode::PERMANENT_REDIRECT => match stored_bytes(&response) {
                Some(stored) if stored <= size && Some(stored) > offset => {
                    Ok(Stage::Open { session, stored: Some(stored) })
                }
                _ => Err(GcsError::Unexpected("word that an upload made no progress")),
            },
            StatusCode::NOT_FOUND | StatusCode::GONE => {
                Err(GcsError::Unexpected("word that an upload has expired"))
            }
            // The body is left out, as it may quote the URL.
            status => Err(GcsError::Refused { status, detail: String::new() }),
        }
    }

    async fn read(&self, offset: u64, length: u64) -> std::io::Result<Vec<u8>> {
        let mut file = tokio::fs::File::open(&self.file).await?;
        file.seek(SeekFrom::Start(offset)).await?;
        let mut chunk = vec![0; length as usize];
        file.read_exact(&mut chunk).await?;
        Ok(chunk)
    }
}

fn stored_bytes(response: &Response) -> Option<u64> {
    let Some(range) = response.headers().get(RANGE) else { return Some(0) };
    range.to_str().ok()?.strip_prefix("bytes=0-")?.parse::<u64>().ok()?.checked_add(1)
}
