//! Downloads a file part's URL, within limits, and never from an address that is not allowed.

use bytes::{Bytes, BytesMut};
use reqwest::header::CONTENT_TYPE;
use url::Url;

use super::FetchError;
use super::guard::Guard;

#[derive(Debug)]
pub struct Download {
    pub bytes: Bytes,
    pub media_type: String,
}

#[derive(Clone)]
pub struct Fetcher {
    http: reqwest::Client,
    guard: Guard,
}

impl Fetcher {
    pub fn new(allow_private: bool) -> reqwest::Result<Self> {
        Self::guarded(Guard::new(allow_private))
    }

    pub(super) fn guarded(guard: Guard) -> reqwest::Result<Self> {
        Ok(Self { http: guard.client(|_| true)?, guard })
    }

    pub async fn fetch(&self, url: &Url, max_bytes: usize) -> Result<Download, FetchError> {
        self.guard.check(url)?;
        let mut response = self.http.get(url.clone()).send().await?;
        if !response.status().is_success() {
            return Err(FetchError::Status(response.status()));
        }
        if response.content_length().is_some_and(|length| length > max_bytes as u64) {
            return Err(FetchError::TooLarge);
        }
        let declared = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let media_type =
            declared.and_then(|value| value.split(';').next()).unwrap_or("").to_owned();
        let mut bytes = BytesMut::new();
        while let Some(chunk) = response.chunk().await? {
            if bytes.len() + chunk.len() > max_bytes {
                return Err(FetchError::TooLarge);
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(Download { bytes: bytes.freeze(), media_type })
    }
}
