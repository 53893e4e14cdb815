//! `POST /webhooks/dsh`

use std::io::Read;

use actix_web::http::StatusCode;
use actix_web::web::Data;
use actix_web::{FromRequest, HttpRequest, HttpResponse, ResponseError, web};
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use tokio::sync::Semaphore;

use super::auth::{Auth, WebhookRoute, is_own_dsh};
use super::body::{self, Bodies, BodyError, Format};
use super::{header, refusal};
use crate::actors::journal::AppendError;
use crate::actors::mailbox::to_completion;
use crate::config::{Limits, LiveSettings, Reloadable};
use crate::domain::journal::Batch;
use crate::domain::journal::webhook::{self, BadBatch};
use crate::domain::trace::Masker;
use crate::json::{MAX_VALUES, has_too_many_values};
use crate::offload::blocking;
use crate::services::access::Access;
use crate::services::webhooks::{OriginalBody, WebhookError, Webhooks};

/// What reading a webhook's body needs.
pub struct Intake {
    /// One permit for each webhook in progress.
    slots: Semaphore,
    settings: LiveSettings,
}

impl Intake {
    pub fn new(limits: &Limits, settings: LiveSettings) -> Self {
        Self { slots: Semaphore::new(limits.open_webhooks), settings }
    }
}

#[derive(Debug, thiserror::Error)]
enum IntakeError {
    #[error(transparent)]
    Body(#[from] BodyError),
    #[error("the body is not gzip: {0}")]
    Gzip(std::io::Error),
    #[error("Content-Encoding must be gzip, or absent")]
    Encoding,
    #[error("the body has more than {MAX_VALUES} keys and values")]
    TooManyValues,
    #[error(transparent)]
    Batch(#[from] BadBatch),
    #[error("too many webhooks are in progress (limits.open_webhooks)")]
    Crowded,
}

pub async fn post(
    (request, payload): (HttpRequest, web::Payload),
    (access, intake, bodies): (Data<Access>, Data<Intake>, Data<Bodies>),
    webhooks: Data<Webhooks>,
) -> actix_web::Result<HttpResponse> {
    // Its token is no caller's, and would be audited as a failed sign-in.
    let requester = match is_own_dsh(&request, &access) {
        true => None,
        false => Some(Auth::<WebhookRoute>::extract(&request).await?.requester),
    };
    let _slot = intake.slots.try_acquire().map_err(|_| IntakeError::Crowded)?;
    let is_gzipped =
        match header(&request, "content-encoding").map(str::to_ascii_lowercase).as_deref() {
            None | Some("identity") => false,
            Some("gzip") => true,
            Some(_) => return Err(IntakeError::Encoding.into()),
        };
    let (limit, settings) = (bodies.limit, intake.settings.borrow().clone());
    let format = if is_gzipped { Format::Gzip } else { Format::Json };
    let (bytes, memory) =
        bodies.read((&request, payload), format, limit).await.map_err(IntakeError::from)?;
    let for_other_nodes = if webhooks.cluster.is_some() { bytes.clone() } else { Bytes::new() };
    let original = OriginalBody { bytes: for_other_nodes, is_gzipped };
    // It keeps its memory also if its sender hangs up.
    let receipt = to_completion(async move {
        let _memory = memory;
        // A batch can be megabytes, and this thread also writes other callers' streams.
        let batches = blocking(move || decode(bytes, is_gzipped, limit, &settings)).await?;
        actix_web::Result::<_>::Ok(match requester {
            Some(requester) => webhooks.take(&requester, batches, &original).await?,
            None => webhooks.take_requests(batches).await?,
        })
    });
    Ok(HttpResponse::Ok().json(receipt.await?))
}

fn decode(
    mut bytes: Bytes,
    is_gzipped: bool,
    limit: usize,
    settings: &Reloadable,
) -> Result<Vec<Batch>, IntakeError> {
    if is_gzipped {
        let mut plain = Vec::new();
        MultiGzDecoder::new(&*bytes)
            .take(limit as u64 + 1)
            .read_to_end(&mut plain)
            .map_err(IntakeError::Gzip)?;
        bytes = plain.into();
    }
    if bytes.len() > limit {
        return Err(BodyError::TooLarge(limit).into());
    }
    let text = body::as_text(&bytes)?;
    if has_too_many_values(&text) {
        return Err(IntakeError::TooManyValues);
    }
    let masker = settings.exports_traces().then(|| Masker::new(settings).ok()).flatten();
    Ok(webhook::parse(&text, masker.as_ref())?)
}

impl ResponseError for IntakeError {
    fn error_response(&self) -> HttpResponse {
        let status = match self {
            Self::Body(BodyError::TooLarge(_)) | Self::TooManyValues => {
                StatusCode::PAYLOAD_TOO_LARGE
            }
            // Not 400, which tells the sender that the events themselves are bad.
            Self::Body(BodyError::Broken(_)) => StatusCode::REQUEST_TIMEOUT,
            Self::Encoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::Crowded | Self::Body(BodyError::NoRoom) => StatusCode::TOO_MANY_REQUESTS,
            Self::Body(BodyError::Disk(_)) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        refusal(status, &self.to_string())
    }
}

impl ResponseError for WebhookError {
    fn error_response(&self) -> HttpResponse {
        let status = match self {
            Self::Journal(AppendError::Busy | AppendError::Full(_)) => {
                StatusCode::TOO_MANY_REQUESTS
            }
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        refusal(status, &self.to_string())
    }
}
