//! `POST /webhooks/dsh`

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderValue, RETRY_AFTER};
use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use serde::{Deserialize, Serialize};

use super::body::{self, BodyError};
use super::forward::Unreached;
use super::{Shared, header, refusal};
use crate::actors::cluster::{ClusterError, Peer, Subject};
use crate::actors::journal::Refusal;
use crate::config::{Reloadable, Role};
use crate::domain::caller::Caller;
use crate::domain::journal::Batch;
use crate::domain::journal::webhook::{self, BadBatch};
use crate::domain::trace::Masker;
use crate::ids::SessionId;
use crate::json::{MAX_VALUES, has_too_many_values};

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
    #[error(transparent)]
    Journal(#[from] Refusal),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Owner(#[from] Unreached),
    #[error("node {0}, which owns a session of this batch, answered {1}")]
    NotTaken(String, u16),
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
            Self::Journal(Refusal::Failed(_))
            | Self::Cluster(_)
            | Self::Owner(_)
            | Self::NotTaken(..) => StatusCode::SERVICE_UNAVAILABLE,
            Self::Crowded | Self::Journal(_) => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::BAD_REQUEST,
        };
        let mut response = refusal(status, &self.to_string());
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(2));
        }
        response
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Receipt {
    received: usize,
    new: usize,
    /// Whether the plugin is to capture model requests.
    wants_requests: bool,
    /// The sessions to send again from their start, since a compaction needs the whole log.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    resend: Vec<SessionId>,
}

pub async fn post(
    request: HttpRequest,
    payload: web::Payload,
    shared: web::Data<Shared>,
) -> actix_web::Result<HttpResponse> {
    let caller = match shared.is_own_dsh(&request) {
        true => None,
        false => Some(shared.admit(&request, Role::Webhook)?),
    };
    let _slot = shared.webhooks.try_acquire().map_err(|_| IntakeError::Crowded)?;
    let gzipped = match header(&request, "content-encoding").map(str::to_ascii_lowercase).as_deref()
    {
        None | Some("identity") => false,
        Some("gzip") => true,
        Some(_) => return Err(IntakeError::Encoding.into()),
    };
    let limit = shared.config().limits.body_bytes;
    let bytes = body::read(&request, payload, limit).await.map_err(IntakeError::from)?;
    // A batch can be megabytes, and this thread also writes other callers' streams.
    let settings = shared.settings.borrow().clone();
    let body = bytes.clone();
    let mut batches = web::block(move || decode(body, gzipped, limit, &settings)).await??;
    let receipt = match caller {
        Some(caller) => distribute(&shared, (&request, bytes), &caller, batches).await?,
        // The launched dsh is followed, so only its requests are wanted.
        None => {
            batches.iter_mut().for_each(|batch| batch.events.clear());
            store(&shared, batches).await?
        }
    };
    Ok(HttpResponse::Ok().json(receipt))
}

/// In a cluster each owner gets the whole body, and keeps its own sessions of it.
async fn distribute(
    shared: &Shared,
    (request, body): (&HttpRequest, Bytes),
    caller: &Caller,
    mut batches: Vec<Batch>,
) -> Result<Receipt, IntakeError> {
    let session = |batch: &Batch| Subject::session(&batch.header.id);
    let owners = match &shared.operations.services.cluster {
        Some(cluster) => cluster.take_all(batches.iter().map(session)).await?,
        None => BTreeMap::new(),
    };
    let posted = count_events(&batches);
    batches.retain(|batch| owners.is_empty() || !owners.contains_key(&session(batch)));
    let mut receipt = store(shared, batches).await?;
    if shared.visit(request).is_some() {
        return Ok(receipt);
    }
    for peer in owners.into_values().collect::<BTreeSet<Peer>>() {
        let response = shared.pass_on(&peer, request, caller, body.clone()).await?;
        let status = response.status();
        let theirs = response.json::<Receipt>().await.ok().filter(|_| status.is_success());
        let theirs = theirs.ok_or(IntakeError::NotTaken(peer.id, status.as_u16()))?;
        receipt.received += theirs.received;
        receipt.new += theirs.new;
        receipt.resend.extend(theirs.resend);
    }
    if receipt.received == posted { Ok(receipt) } else { Err(Unreached::Moved.into()) }
}

async fn store(shared: &Shared, batches: Vec<Batch>) -> Result<Receipt, IntakeError> {
    let received = count_events(&batches);
    let with_events = batches.iter().filter(|batch| !batch.events.is_empty());
    let headers: Vec<_> = with_events.map(|batch| batch.header.clone()).collect();
    let journal = &shared.operations.services.journal;
    let new = journal.append(batches).await?;
    let mut resend = Vec::new();
    for header in headers {
        // The events are on disk, so a failure here is no reason to refuse them.
        if journal.store.was_trimmed(&header).await.unwrap_or(false) {
            resend.push(header.id);
        }
    }
    let wants_requests = shared.settings.borrow().exports_traces();
    Ok(Receipt { received, new, wants_requests, resend })
}

fn count_events(batches: &[Batch]) -> usize {
    batches.iter().map(|batch| batch.events.len()).sum()
}

fn decode(
    mut bytes: Bytes,
    gzipped: bool,
    limit: usize,
    config: &Reloadable,
) -> Result<Vec<Batch>, IntakeError> {
    if gzipped {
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
    let masker = config.exports_traces().then(|| Masker::new(config).ok()).flatten();
    Ok(webhook::parse(&text, masker.as_ref())?)
}
