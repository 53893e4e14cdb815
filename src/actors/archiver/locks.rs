//! A lock for each context, which exists only while someone holds it or waits for it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::stores::gcs::ContextKey;

#[derive(Default)]
pub struct Locks(Mutex<HashMap<ContextKey, Weak<AsyncMutex<()>>>>);

impl Locks {
    /// The guard can go to a blocking thread, which works on when its caller is dropped.
    pub async fn acquire(&self, context: &ContextKey) -> OwnedMutexGuard<()> {
        self.of(context).lock_owned().await
    }

    fn of(&self, context: &ContextKey) -> Arc<AsyncMutex<()>> {
        let mut locks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(context).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(context.clone(), Arc::downgrade(&lock));
        lock
    }
}
