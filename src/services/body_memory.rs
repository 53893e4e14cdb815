//! `limits.body_memory_bytes`: the memory that all request bodies in progress share.
//!
//! A quarter is for small ones alone, so that a send or a cancel never waits behind uploads.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// A connection's own buffers take about as much.
const UNCOUNTED_BYTES: usize = 32 << 10;
const SMALL_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct BodyMemory {
    small: Share,
    large: Share,
}

/// One permit is one KiB.
struct Share {
    permits: Arc<Semaphore>,
    size: usize,
}

/// One body's part, which is given back when this is dropped.
#[derive(Default)]
pub struct Reservation(Option<OwnedSemaphorePermit>);

impl BodyMemory {
    pub fn new(bytes: usize) -> Self {
        let share = |bytes: usize| {
            let size = bytes.div_ceil(1024).clamp(1, u32::MAX as usize);
            Share { permits: Arc::new(Semaphore::new(size)), size }
        };
        Self { small: share(bytes / 4), large: share(bytes - bytes / 4) }
    }

    /// Grows the reservation to `bytes`, if that takes no waiting.
    pub fn try_cover(&self, Reservation(held): &mut Reservation, bytes: usize) -> bool {
        let Some((share, wanted)) = self.share_for(bytes) else { return true };
        let own = held.as_ref().filter(|held| Arc::ptr_eq(held.semaphore(), share));
        let had = own.map_or(0, |held| held.num_permits() as u32);
        let Ok(mut more) = share.clone().try_acquire_many_owned(wanted.saturating_sub(had)) else {
            return false;
        };
        if let Some(held) = held.take().filter(|_| had > 0) {
            more.merge(held);
        }
        *held = Some(more);
        true
    }

    /// Waits for its turn. `None` if that has not come soon.
    pub async fn reserve(&self, bytes: usize) -> Option<Reservation> {
        let Some((share, wanted)) = self.share_for(bytes) else { return Some(Reservation(None)) };
        let permit = timeout(PATIENCE, share.clone().acquire_many_owned(wanted)).await;
        Some(Reservation(Some(permit.ok()?.ok()?)))
    }

    pub fn bytes_in_use(&self) -> usize {
        [&self.small, &self.large]
            .iter()
            .map(|it| (it.size - it.permits.available_permits()) << 10)
            .sum()
    }

    /// A body that is larger than its share gets all of that.
    fn share_for(&self, bytes: usize) -> Option<(&Arc<Semaphore>, u32)> {
        let Share { permits, size } = if bytes <= SMALL_BYTES { &self.small } else { &self.large };
        (bytes > UNCOUNTED_BYTES).then(|| (permits, bytes.div_ceil(1024).min(*size) as u32))
    }
}

impl Reservation {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// For a part of the body that has gone to disk.
    pub fn give_back(&mut self, bytes: usize) {
        if let Some(held) = &mut self.0 {
            held.split((bytes >> 10).min(held.num_permits()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bodies_leave_room_for_small_ones() {
        let memory = BodyMemory::new(8 << 20);
        let [mut first, mut second, mut small] = <[Reservation; 3]>::default();
        assert!(memory.try_cover(&mut first, 100 << 10) && memory.try_cover(&mut first, 100 << 20));
        assert_eq!(memory.bytes_in_use(), 6 << 20);
        assert!(!memory.try_cover(&mut second, 2 << 20));
        assert!(memory.try_cover(&mut small, 1 << 20));
        first.give_back(2 << 20);
        assert!(memory.try_cover(&mut second, 2 << 20));
        drop((first, second, small));
        assert_eq!(memory.bytes_in_use(), 0);
    }
}
