//! Uploads one context's archives in order, and ends when none is left.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use tracing::{error, warn};

use super::Shared;
use super::spool::Spooled;
use crate::retry::Backoff;
use crate::stores::gcs::{ContextKey, GcsError, Upload};

const FENCE_POLL: Duration = Duration::from_secs(1);

enum Halt {
    Fenced,
    Forgotten,
    Failed(GcsError),
}

impl From<GcsError> for Halt {
    fn from(error: GcsError) -> Self {
        Self::Failed(error)
    }
}

struct Uploader {
    shared: Arc<Shared>,
    context: ContextKey,
    backoff: Backoff,
}

pub fn start(shared: &Arc<Shared>, context: ContextKey) {
    let uploader = Uploader { shared: shared.clone(), context, backoff: Backoff::default() };
    shared.runtime.spawn(uploader.run());
}

impl Uploader {
    async fn run(mut self) {
        while let Some(spooled) = self.shared.spool.begin(&self.context) {
            if let Err(error) = self.deliver(&spooled).await {
                self.shared.metrics.archive_errors.inc();
                error!(
                    task = spooled.id.task_id.as_str(),
                    "giving up on a workspace's archive: {error}"
                );
                self.shared.spool.finish(&self.context).delete_off_thread().await;
            }
        }
    }

    /// Keeps at it for as long as GCS has a part of it. An error is one that no attempt can mend.
    async fn deliver(&mut self, spooled: &Spooled) -> Result<(), GcsError> {
        let shared = self.shared.clone();
        let mut upload = shared.archives.upload(&spooled.id, &spooled.path)?;
        loop {
            let wait = match self.attempt(spooled, &mut upload).await {
                Ok(()) => {
                    self.backoff.reset();
                    shared.spool.finish(&self.context).delete_off_thread().await;
                    return Ok(());
                }
                Err(Halt::Forgotten) => return Ok(()),
                Err(_) if !shared.spool.is_under_way(&self.context) => return Ok(()),
                Err(Halt::Fenced) => FENCE_POLL,
                Err(Halt::Failed(GcsError::Local(error)))
                    if error.kind() == ErrorKind::NotFound =>
                {
                    return Err(error.into());
                }
                Err(Halt::Failed(error)) => {
                    shared.metrics.archive_errors.inc();
                    let (task, wait) = (spooled.id.task_id.as_str(), self.backoff.next_wait());
                    warn!(task, retry_in = ?wait, "cannot upload a workspace's archive: {error}");
                    wait
                }
            };
            if !upload.has_begun() {
                shared.spool.put_back(&self.context).delete_off_thread().await;
                tokio::time::sleep(wait).await;
                return Ok(());
            }
            tokio::time::sleep(wait).await;
        }
    }

    async fn attempt(&self, spooled: &Spooled, upload: &mut Upload) -> Result<(), Halt> {
        let Shared { archives, requests, .. } = &*self.shared;
        self.pass_fence().await?;
        while !upload.is_done() {
            let _permit = requests.acquire().await;
            archives.advance(upload).await?;
        }
        archives.wait_to_point(&self.context).await;
        let _permit = requests.acquire().await;
        // The context may have moved meanwhile, and the pointer is then its new owner's.
        self.pass_fence().await?;
        Ok(archives.point(&self.context, &spooled.id).await?)
    }

    async fn pass_fence(&self) -> Result<(), Halt> {
        if !(self.shared.fence)().await {
            return Err(Halt::Fenced);
        }
        self.shared.spool.is_under_way(&self.context).then_some(()).ok_or(Halt::Forgotten)
    }
}
