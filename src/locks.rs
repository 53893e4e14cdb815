//! A lock for each key, which exists only while someone holds it or waits for it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

pub type Exclusive = OwnedRwLockWriteGuard<()>;
pub type Shared = OwnedRwLockReadGuard<()>;

#[derive(Clone)]
pub struct KeyedLocks<K> {
    locks: Arc<Mutex<HashMap<K, Weak<RwLock<()>>>>>,
    max_sharers: Option<u32>,
}

impl<K: Clone + Eq + Hash> KeyedLocks<K> {
    pub fn new() -> Self {
        Self { locks: Arc::default(), max_sharers: None }
    }

    /// No more than that many share one at a time.
    pub fn shared_by(count: u32) -> Self {
        Self { max_sharers: Some(count), ..Self::new() }
    }

    /// The guard can go to a blocking thread, which works on when its caller is dropped.
    pub async fn acquire(&self, key: &K) -> Exclusive {
        self.of(key).write_owned().await
    }

    pub fn try_acquire(&self, key: &K) -> Option<Exclusive> {
        self.of(key).try_write_owned().ok()
    }

    pub async fn share(&self, key: &K) -> Shared {
        self.of(key).read_owned().await
    }

    pub fn try_share(&self, key: &K) -> Option<Shared> {
        self.of(key).try_read_owned().ok()
    }

    fn of(&self, key: &K) -> Arc<RwLock<()>> {
        let mut locks = self.locks.lock().unwrap_or_else(PoisonError::into_inner);
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let new =
            || self.max_sharers.map_or(RwLock::new(()), |it| RwLock::with_max_readers((), it));
        let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(new()));
        locks.insert(key.clone(), Arc::downgrade(&lock));
        lock
    }
}
