//! Downloads a file part's URL, within limits, and never from an address that is not allowed.

use reqwest::header::CONTENT_TYPE;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use url::Url;

use super::FetchError;
use super::guard::Guard;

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

    /// Returns the media type that it was served as.
    pub async fn fetch(
        &self,
        url: &Url,
        max_bytes: usize,
        into: &mut (impl AsyncWrite + Unpin),
    ) -> Result<String, FetchError> {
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
        let mut left = max_bytes;
        while let Some(chunk) = response.chunk().await? {
            left = left.checked_sub(chunk.len()).ok_or(FetchError::TooLarge)?;
            into.write_all(&chunk).await?;
        }
        into.flush().await?;
        Ok(media_type)
    }
}
