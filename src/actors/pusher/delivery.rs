//! Sends one config's notifications in order. Configs share nothing, so a dead receiver delays no other.

use std::sync::Arc;

use backon::Retryable;
use futures_util::TryStreamExt;
use tracing::{debug, warn};

use crate::a2a::push::PushConfig;
use crate::a2a::{Document, MEDIA_TYPE, Version};
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::net::{FetchError, Notifier};
use crate::retry;
use crate::stores::StoreError;
use crate::stores::files::FileStore;
use crate::stores::push::{ConfigKey, Push, PushStore};

#[derive(Debug, thiserror::Error)]
enum PushError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the push receiver of task {0} failed: {1}")]
    Receiver(TaskId, FetchError),
}

#[derive(Clone)]
pub struct Delivery {
    pub store: PushStore,
    pub notifier: Notifier,
    pub files: FileStore,
    pub metrics: Arc<Metrics>,
}

impl Delivery {
    /// Returns once the config has none waiting, which a dead receiver's has when it expires.
    pub async fn send_all(self, key: ConfigKey) {
        loop {
            let mut is_failing = false;
            let sending = (|| self.send_next(key)).retry(retry::POLICY).notify(|error, _| {
                self.metrics.push_errors.inc();
                match std::mem::replace(&mut is_failing, true) {
                    false => warn!("{error}; trying again"),
                    true => debug!("{error}"),
                }
            });
            if !matches!(sending.await, Ok(true)) {
                return;
            }
        }
    }

    /// False if nothing was waiting.
    async fn send_next(&self, key: ConfigKey) -> Result<bool, PushError> {
        let Some(Push { position, config, version, body }) = self.store.next(key).await? else {
            return Ok(false);
        };
        let media_type = if version == Version::V1 { MEDIA_TYPE } else { "application/json" };
        match self.post(&config, media_type, body).await {
            Ok(()) => _ = self.metrics.pushes_sent.inc(),
            // The fault is in this one's body, and it must not hold back the task's end.
            Err(FetchError::Status(status)) if matches!(status.as_u16(), 400 | 413 | 415 | 422) => {
                self.metrics.push_errors.inc();
                warn!(task = config.task_id.as_str(), %status, "skipping a push notification that was refused");
            }
            Err(error) => return Err(PushError::Receiver(config.task_id, error)),
        }
        self.store.remove(position).await?;
        Ok(true)
    }

    async fn post(
        &self,
        config: &PushConfig,
        media_type: &str,
        body: Document,
    ) -> Result<(), FetchError> {
        match self.notifier.post(config, media_type, |it| self.files.send(it, body.clone())).await {
            // A body that is streamed cannot follow a redirect.
            Err(FetchError::Status(status))
                if status.is_redirection() && body.as_bytes().is_none() =>
            {
                let whole = self.files.stream(body).map_ok(Vec::from).try_concat().await?;
                self.notifier.post(config, media_type, |it| it.body(whole)).await
            }
            posted => posted,
        }
    }
}
