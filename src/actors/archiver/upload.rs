//! Uploads one archive, and points its context at it.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;
use tracing::{error, warn};

use super::spool::Spooled;
use crate::metrics::Metrics;
use crate::retry::Backoff;
use crate::stores::gcs::{Archives, GcsError, Upload};

/// Each holds one chunk in memory.
const PARALLEL_REQUESTS: usize = 8;
const FENCE_POLL: Duration = Duration::from_secs(1);

/// Whether this node may write now. While it says no, uploads wait.
pub type Fence = Arc<dyn Fn() -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Clone)]
pub struct Uploader {
    archives: Arc<Archives>,
    fence: Fence,
    /// Taken for one request at a time, so that large uploads take turns with small ones.
    requests: Arc<Semaphore>,
    metrics: Arc<Metrics>,
}

pub enum UploadEnd {
    /// It is uploaded, or no attempt can do that.
    Finished,
    /// GCS has nothing of it, so a newer archive may take its place at the next attempt.
    NotBegun { wait: Duration, backoff: Backoff },
}

impl Uploader {
    pub fn new(archives: Arc<Archives>, fence: Fence, metrics: Arc<Metrics>) -> Self {
        Self { archives, fence, requests: Arc::new(Semaphore::new(PARALLEL_REQUESTS)), metrics }
    }

    pub async fn upload(self, spooled: Spooled, backoff: Backoff) -> UploadEnd {
        self.keep_trying(&spooled, backoff).await.unwrap_or_else(|error| {
            self.metrics.archive_errors.inc();
            error!(
                task = spooled.id.task_id.as_str(),
                "giving up on a workspace's archive: {error}"
            );
            UploadEnd::Finished
        })
    }

    /// Keeps at it for as long as GCS has a part of it. An error is one that no attempt can mend.
    async fn keep_trying(
        &self,
        spooled: &Spooled,
        mut backoff: Backoff,
    ) -> Result<UploadEnd, GcsError> {
        let mut upload = self.archives.upload(&spooled.id, &spooled.path)?;
        loop {
            let wait = match self.attempt(spooled, &mut upload).await {
                Ok(true) => return Ok(UploadEnd::Finished),
                Ok(false) => FENCE_POLL,
                Err(GcsError::Local(error)) if error.kind() == ErrorKind::NotFound => {
                    return Err(error.into());
                }
                Err(error) => {
                    self.metrics.archive_errors.inc();
                    let (task, wait) = (spooled.id.task_id.as_str(), backoff.next_wait());
                    warn!(task, retry_in = ?wait, "cannot upload a workspace's archive: {error}");
                    wait
                }
            };
            if !upload.has_begun() {
                return Ok(UploadEnd::NotBegun { wait, backoff });
            }
            tokio::time::sleep(wait).await;
        }
    }

    /// False if the fence has stopped it.
    async fn attempt(&self, spooled: &Spooled, upload: &mut Upload) -> Result<bool, GcsError> {
        if !(self.fence)().await {
            return Ok(false);
        }
        while !upload.is_done() {
            let _permit = self.requests.acquire().await;
            self.archives.advance(upload).await?;
        }
        self.archives.wait_to_point(&spooled.context).await;
        let _permit = self.requests.acquire().await;
        // The context may have moved meanwhile, and the pointer is then its new owner's.
        if !(self.fence)().await {
            return Ok(false);
        }
        self.archives.point(&spooled.context, &spooled.id).await.map(|()| true)
    }
}
