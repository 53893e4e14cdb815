//! Sends each config's notifications in order. Configs share nothing, so a dead receiver delays no other.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use tracing::{debug, warn};

use crate::a2a::{MEDIA_TYPE, Version};
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::net::{FetchError, Notifier};
use crate::retry::Backoff;
use crate::stores::StoreError;
use crate::stores::push::{ConfigKey, Push, PushStore};

#[derive(Debug, thiserror::Error)]
enum PushError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the push receiver of task {0} failed: {1}")]
    Receiver(TaskId, FetchError),
}

#[derive(Clone)]
pub struct Senders(Rc<Shared>);

struct Shared {
    store: PushStore,
    notifier: Notifier,
    metrics: Arc<Metrics>,
    /// The configs that have a sender, and whether more was queued since it last looked.
    running: RefCell<HashMap<ConfigKey, bool>>,
}

impl Senders {
    pub fn new(store: PushStore, notifier: Notifier, metrics: Arc<Metrics>) -> Self {
        Self(Rc::new(Shared { store, notifier, metrics, running: RefCell::default() }))
    }

    pub fn wake(&self, key: ConfigKey) {
        if self.0.running.borrow_mut().insert(key, true).is_none() {
            actix::spawn(self.0.clone().run(key));
        }
    }
}

impl Shared {
    async fn run(self: Rc<Self>, key: ConfigKey) {
        let (mut backoff, mut is_failing) = (Backoff::default(), false);
        loop {
            self.running.borrow_mut().insert(key, false);
            match self.send_next(key).await {
                Ok(false) if self.running.borrow().get(&key) == Some(&false) => break,
                Ok(_) => (backoff, is_failing) = Default::default(),
                Err(error) => {
                    self.metrics.push_errors.inc();
                    match std::mem::replace(&mut is_failing, true) {
                        false => warn!("{error}; trying again"),
                        true => debug!("{error}"),
                    }
                    tokio::time::sleep(backoff.next_wait()).await;
                }
            }
        }
        self.running.borrow_mut().remove(&key);
    }

    /// False if nothing was waiting.
    async fn send_next(&self, key: ConfigKey) -> Result<bool, PushError> {
        let Some(Push { position, config, version, body }) = self.store.next(key).await? else {
            return Ok(false);
        };
        let media_type = if version == Version::V1 { MEDIA_TYPE } else { "application/json" };
        match self.notifier.post(&config, media_type, body.into_bytes()).await {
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
}
