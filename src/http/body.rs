//! Reads a request's body, within its limit and within the memory that all bodies share.
//!
//! One that finds no room, or that comes slowly, goes to a file, and waits for memory only once it is whole. So a
//! slow sender holds none, and is ahead of nobody.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, web};
use bytes::Bytes;
use futures_util::stream::{LocalBoxStream, Stream, StreamExt, TryStreamExt};
use tokio::time::{Instant, timeout_at};

use super::header;
use super::spool::{Spool, Spooled};
use crate::config::Limits;
use crate::json::{MAX_VALUES, ValueCounter};
use crate::metrics::Metrics;
use crate::services::access::Requester;
use crate::services::body_memory::{BodyMemory, Reservation};
use crate::stores::StoreError;
use crate::stores::files::FileStore;

/// A sender that stalls must not keep its place for ever.
const TIMEOUT: Duration = Duration::from_secs(120);
/// How long a body may hold memory while it is on its way.
const SLOW: Duration = Duration::from_secs(1);
/// The bodies on disk may have this many times the memory's size.
const DISK_FACTOR: usize = 10;
/// What a key or a value of JSON takes once it is parsed, however short its text.
const VALUE_BYTES: usize = 100;
/// The most that gzip can expand by.
const GZIP_FACTOR: usize = 1032;
/// A file in a gRPC request is also held as base64, and once more decoded.
const PROTOBUF_FACTOR: usize = 3;

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the request body is larger than {0} bytes (limits.body_bytes)")]
    TooLarge(usize),
    #[error("the body could not be read: {0}")]
    Broken(String),
    #[error("the body is not UTF-8")]
    NotText,
    #[error("too many large requests are in progress (limits.body_memory_bytes)")]
    NoRoom,
    #[error("the body cannot wait on disk: {0}")]
    Disk(String),
}

impl From<io::Error> for BodyError {
    fn from(error: io::Error) -> Self {
        Self::Disk(StoreError::from(error).0)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Json,
    Gzip,
    Binary,
    Protobuf,
}

pub struct Bodies {
    /// `limits.body_bytes`
    pub limit: usize,
    memory: Arc<BodyMemory>,
    spool: Spool,
    metrics: Arc<Metrics>,
}

/// A body on its way in.
struct Incoming {
    chunks: LocalBoxStream<'static, Result<Bytes, BodyError>>,
    format: Format,
    limit: usize,
    declared: usize,
    bytes: usize,
    values: ValueCounter,
}

impl Incoming {
    async fn next(&mut self) -> Result<Option<Bytes>, BodyError> {
        let Some(chunk) = self.chunks.try_next().await? else { return Ok(None) };
        self.bytes += chunk.len();
        if self.format == Format::Json {
            self.values.add(&chunk);
        }
        if self.bytes > self.limit { Err(BodyError::TooLarge(self.limit)) } else { Ok(Some(chunk)) }
    }

    fn cost(&self) -> usize {
        let bytes = self.bytes.max(self.declared);
        match self.format {
            Format::Gzip => bytes + bytes.saturating_mul(GZIP_FACTOR).min(self.limit),
            Format::Protobuf => bytes * PROTOBUF_FACTOR,
            _ => bytes + self.values.count.min(MAX_VALUES) * VALUE_BYTES,
        }
    }
}

impl Bodies {
    pub fn new(
        limits: &Limits,
        memory: Arc<BodyMemory>,
        files: FileStore,
        metrics: Arc<Metrics>,
    ) -> Self {
        let disk = limits.body_memory_bytes.max(limits.body_bytes).saturating_mul(DISK_FACTOR);
        Self { limit: limits.body_bytes, memory, spool: Spool::new(disk, files), metrics }
    }

    /// A node that passes a call on has checked the original's size, and its own JSON can be longer.
    pub fn json_limit(&self, requester: &Requester) -> usize {
        self.limit.saturating_mul(if requester.is_forwarded { 2 } else { 1 })
    }

    /// Keep the reservation for as long as the body, or what was parsed from it, is in memory.
    pub async fn read(
        &self,
        (request, payload): (&HttpRequest, web::Payload),
        format: Format,
        limit: usize,
    ) -> Result<(Bytes, Reservation), BodyError> {
        let declared = header(request, "content-length").and_then(|length| length.parse().ok());
        self.read_chunks(payload, declared.unwrap_or(0), format, limit).await
    }

    /// Grows the reservation of a gRPC request, once its values have been counted.
    pub fn cover_values(
        &self,
        held: &mut Reservation,
        bytes: usize,
        values: usize,
    ) -> Result<(), BodyError> {
        let cost = bytes * PROTOBUF_FACTOR + values * VALUE_BYTES;
        self.memory.try_cover(held, cost).then_some(()).ok_or(BodyError::NoRoom)
    }

    pub async fn read_chunks<E: ToString>(
        &self,
        chunks: impl Stream<Item = Result<Bytes, E>> + 'static,
        declared: usize,
        format: Format,
        limit: usize,
    ) -> Result<(Bytes, Reservation), BodyError> {
        if declared > limit {
            return Err(BodyError::TooLarge(limit));
        }
        let mut incoming = Incoming {
            chunks: chunks.map_err(|error| BodyError::Broken(error.to_string())).boxed_local(),
            format,
            limit,
            declared,
            bytes: 0,
            values: ValueCounter::default(),
        };
        let (began, mut body, mut held) = (Instant::now(), Vec::new(), Reservation::default());
        while self.memory.try_cover(&mut held, incoming.cost()) {
            body.reserve_exact(declared.saturating_sub(body.len()));
            let deadline = began + if held.is_empty() { TIMEOUT } else { SLOW };
            let Ok(chunk) = timeout_at(deadline, incoming.next()).await else { break };
            match chunk? {
                Some(chunk) => body.extend_from_slice(&chunk),
                None => return Ok((body.into(), held)),
            }
        }
        let read = Box::pin(self.by_way_of_disk(incoming, (body, held), began + TIMEOUT)).await;
        if let Err(BodyError::NoRoom) = read {
            self.metrics.bodies_refused.inc();
        }
        read
    }

    async fn by_way_of_disk(
        &self,
        mut incoming: Incoming,
        start: (Vec<u8>, Reservation),
        deadline: Instant,
    ) -> Result<(Bytes, Reservation), BodyError> {
        let saving = async {
            let saved = self.save(&mut incoming, start).await;
            // A client that is still sending would see a broken connection, and not the answer.
            if let Err(BodyError::NoRoom | BodyError::Disk(_)) = saved {
                while incoming.next().await?.is_some() {}
            }
            saved
        };
        let too_slow = |_| BodyError::Broken(format!("it took more than {TIMEOUT:?}"));
        let spooled = timeout_at(deadline, saving).await.map_err(too_slow)??;
        let held = self.memory.reserve(incoming.cost()).await.ok_or(BodyError::NoRoom)?;
        spooled.read(held).await
    }

    async fn save(
        &self,
        incoming: &mut Incoming,
        (start, held): (Vec<u8>, Reservation),
    ) -> Result<Spooled<'_>, BodyError> {
        let mut spooled = self.spool.begin();
        spooled.write(start.into()).await?;
        drop(held);
        while let Some(chunk) = incoming.next().await? {
            spooled.write(chunk).await?;
        }
        Ok(spooled)
    }
}

/// For a route that needs no token, which must not be able to take the shared memory.
pub async fn read_small(payload: web::Payload, limit: usize) -> Option<Bytes> {
    timeout_at(Instant::now() + TIMEOUT, payload.to_bytes_limited(limit)).await.ok()?.ok()?.ok()
}

pub fn as_text(body: &[u8]) -> Result<Cow<'_, str>, BodyError> {
    crate::text::decode(body).ok_or(BodyError::NotText)
}
