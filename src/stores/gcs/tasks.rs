//! Tasks as gzipped JSON, one object each, with a summary in the object's metadata.

use std::io::{self, Read, Write};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tracing::warn;

use super::bucket::{CustomMetadata, GZIP, Generation, JSON, NewObject, Object};
use super::cache::{Cache, Known};
use super::{Bucket, GcsError, listing};
use crate::ids::TaskId;
use crate::stores::remote::{RemotePage, RemoteTask, RemoteTasks, Scope, Summary};
use crate::stores::{Query, StoreError};

/// GCS takes one write a second to an object.
pub(super) const PACE: Duration = Duration::from_secs(1);
const LARGEST_SUMMARY: usize = 4096;
/// Zipped or not.
const LARGEST_RECORD: u64 = 256 << 20;
/// How often to start over when another writer gets in between two requests.
const ROUNDS: usize = 3;

pub struct GcsTasks {
    pub(super) bucket: Bucket,
    cache: Cache,
    remembered: OnceLock<String>,
    marker_written_at: Mutex<Option<Instant>>,
}

impl GcsTasks {
    pub fn new(bucket: Bucket) -> Self {
        let (cache, remembered, marker_written_at) = Default::default();
        Self { bucket, cache, remembered, marker_written_at }
    }

    /// Writes the object that shows that the bucket has this relay's tasks.
    async fn put_marker(
        &self,
        relay_id: &str,
        replaces: Option<&Generation>,
    ) -> Result<(), GcsError> {
        let name = self.bucket.names.marker(relay_id);
        let marker = NewObject { name: &name, content_type: JSON, metadata: None };
        self.bucket.put(&marker, b"{}", replaces).await?;
        *self.marker_written_at.lock().await = Some(Instant::now());
        Ok(())
    }

    /// Content and mark are of one generation: this one, or a later one if it has been replaced.
    pub(super) async fn read(&self, mut object: Object) -> Result<Option<RemoteTask>, GcsError> {
        for _ in 0..ROUNDS {
            let (Object { name, generation, .. }, mut zipped) = (&object, Vec::new());
            match self.bucket.download(name, Some(generation), LARGEST_RECORD, &mut zipped).await {
                Ok(true) => {
                    return spawn_blocking(move || decode(&object, &zipped)).await?.map(Some);
                }
                Ok(false) => return Ok(None),
                Err(GcsError::Changed) => match self.bucket.object(name).await? {
                    Some(newer) => object = newer,
                    None => return Ok(None),
                },
                Err(error) => return Err(error),
            }
        }
        Err(GcsError::Changed)
    }

    /// As [`Self::read`], but a record that cannot be read is logged and counts as missing.
    pub(super) async fn read_or_skip(
        &self,
        object: Object,
    ) -> Result<Option<RemoteTask>, GcsError> {
        match self.read(object).await {
            Err(error @ GcsError::Unreadable { .. }) => {
                warn!("{error}");
                Ok(None)
            }
            other => other,
        }
    }

    /// Downloads the object only if its metadata has no summary, and then only once.
    pub(super) async fn summary(&self, object: &Object) -> Result<Option<Summary>, GcsError> {
        let Object { name, generation, .. } = object;
        if let Some(summary) = summary_in_metadata(object) {
            return Ok(Some(summary));
        }
        if let Some(known) = self.cache.get(name).filter(|known| known.generation == *generation) {
            return Ok(known.summary);
        }
        let summary = self.read_or_skip(object.clone()).await?.map(|task| task.summary());
        self.cache.insert(name, Known { generation: generation.clone(), summary: summary.clone() });
        Ok(summary)
    }

    /// The generation that a write would replace, or `None` if it comes too late.
    async fn replaceable(&self, name: &str, by: &Summary) -> Result<Option<Generation>, GcsError> {
        let Some(object) = self.bucket.object(name).await? else {
            return Ok(Some(Generation::absent()));
        };
        let stored = self.summary(&object).await?;
        Ok(stored.is_none_or(|stored| by.supersedes(&stored)).then_some(object.generation))
    }

    async fn write(&self, name: &str, task: RemoteTask) -> Result<(), GcsError> {
        let summary = task.summary();
        let zipped = spawn_blocking(move || gzip(task.encode().as_bytes())).await??;
        let encoded = Some(summary.encode()).filter(|json| json.len() <= LARGEST_SUMMARY);
        let metadata = Some(CustomMetadata { summary: encoded });
        let object = NewObject { name, content_type: GZIP, metadata };
        // The cache may allow a write, which GCS then checks. Only GCS can rule one out, since
        // the object may have been deleted.
        let allows = |known: &Known| known.summary.as_ref().is_some_and(|s| summary.supersedes(s));
        let mut cached = self.cache.get(name).filter(allows).map(|known| known.generation);
        for _ in 0..ROUNDS {
            let expected = match cached.take() {
                None => self.replaceable(name, &summary).await?,
                cached => cached,
            };
            let Some(expected) = expected else { return Ok(()) };
            match self.bucket.put(&object, &zipped, Some(&expected)).await {
                Ok(Object { generation, .. }) => {
                    self.cache.insert(name, Known { generation, summary: Some(summary) });
                    return Ok(());
                }
                Err(GcsError::Changed) => {}
                Err(error) => return Err(error),
            }
        }
        Err(GcsError::Changed)
    }
}

#[async_trait]
impl RemoteTasks for GcsTasks {
    async fn put(&self, scope: &Scope, task: &RemoteTask) -> Result<(), StoreError> {
        let name = self.bucket.names.folder(scope).record(&task.task.id);
        Ok(self.write(&name.ok_or(GcsError::Unnameable)?, task.clone()).await?)
    }

    async fn get(&self, scope: &Scope, task_id: &TaskId) -> Result<Option<RemoteTask>, StoreError> {
        for folder in self.bucket.names.folders(scope) {
            if let Some(name) = folder.record(task_id)
                && let Some(object) = self.bucket.object(&name).await?
            {
                return Ok(self.read(object).await?.filter(|found| found.task.id == *task_id));
            }
        }
        Ok(None)
    }

    async fn remove(&self, scope: &Scope, task_id: &TaskId) -> Result<(), StoreError> {
        for name in self.bucket.names.folders(scope).iter().filter_map(|it| it.record(task_id)) {
            self.bucket.delete(&name).await?;
        }
        Ok(())
    }

    async fn list(&self, scope: &Scope, query: &Query) -> Result<RemotePage, StoreError> {
        Ok(listing::page(self, scope, query).await?)
    }

    /// A bucket never goes back in time, so the rounds do not matter.
    async fn remembers(&self, relay_id: &str, _: u64) -> Result<bool, StoreError> {
        if self.remembered.get().is_some_and(|id| id == relay_id) {
            return Ok(true);
        }
        let is_marked = self.bucket.object(&self.bucket.names.marker(relay_id)).await?.is_some();
        if is_marked {
            self.remembered.get_or_init(|| relay_id.to_owned());
        }
        Ok(is_marked)
    }

    async fn remember(&self, relay_id: &str, rounds: u64) -> Result<(), StoreError> {
        if self.remembers(relay_id, rounds).await? {
            return Ok(());
        }
        match self.put_marker(relay_id, Some(&Generation::absent())).await {
            Ok(()) | Err(GcsError::Changed) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    async fn count_round(&self, _: &str, _: u64) -> Result<(), StoreError> {
        Ok(())
    }

    async fn probe(&self, relay_id: &str) -> Result<(), StoreError> {
        // GCS would refuse another write so soon, which would look like an outage.
        if self.marker_written_at.lock().await.is_some_and(|at| at.elapsed() < PACE) {
            return Ok(());
        }
        Ok(self.put_marker(relay_id, None).await?)
    }

    fn pace(&self) -> Duration {
        PACE
    }
}

fn summary_in_metadata(object: &Object) -> Option<Summary> {
    Summary::decode(object.metadata.summary.as_deref()?)
}

fn gzip(json: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(json)?;
    encoder.finish()
}

pub(super) fn gunzip(zipped: &[u8], limit: u64) -> io::Result<Vec<u8>> {
    let mut json = Vec::new();
    match MultiGzDecoder::new(zipped).take(limit + 1).read_to_end(&mut json)? as u64 {
        length if length > limit => {
            Err(io::Error::other(format!("it unzips to over {limit} bytes")))
        }
        _ => Ok(json),
    }
}

fn decode(object: &Object, zipped: &[u8]) -> Result<RemoteTask, GcsError> {
    let name = &object.name;
    let json = gunzip(zipped, LARGEST_RECORD).map_err(|error| GcsError::unreadable(name, error))?;
    let found = RemoteTask::decode(&json).map_err(|error| GcsError::unreadable(name, error.0))?;
    let mark = summary_in_metadata(object).and_then(|summary| summary.relay);
    Ok(RemoteTask { mark: mark.or(found.mark), task: found.task })
}
