//! Reads a request's body, up to a limit.

use std::borrow::Cow;
use std::time::Duration;

use actix_web::{HttpRequest, web};
use bytes::Bytes;

use super::header;
use crate::config::Frozen;
use crate::services::access::Requester;

/// A sender that stalls must not keep its place for ever.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the request body is larger than {0} bytes (limits.body_bytes)")]
    TooLarge(usize),
    #[error("the body could not be read: {0}")]
    Broken(String),
    #[error("the body is not UTF-8")]
    NotText,
}

/// A node that passes a call on has checked the original's size, and its own JSON can be longer.
pub fn json_limit(config: &Frozen, requester: &Requester) -> usize {
    config.limits.body_bytes.saturating_mul(if requester.is_forwarded { 2 } else { 1 })
}

pub async fn read(
    request: &HttpRequest,
    body: web::Payload,
    limit: usize,
) -> Result<Bytes, BodyError> {
    let declared =
        header(request, "content-length").and_then(|length| length.parse::<usize>().ok());
    if declared.is_some_and(|length| length > limit) {
        return Err(BodyError::TooLarge(limit));
    }
    let read = tokio::time::timeout(TIMEOUT, body.to_bytes_limited(limit)).await;
    let read = read.map_err(|_| BodyError::Broken(format!("it took more than {TIMEOUT:?}")))?;
    read.map_err(|_| BodyError::TooLarge(limit))?
        .map_err(|error| BodyError::Broken(error.to_string()))
}

pub fn as_text(body: &[u8]) -> Result<Cow<'_, str>, BodyError> {
    crate::text::decode(body).ok_or(BodyError::NotText)
}
