//! A limit on how many of something are open at once.

use std::sync::Arc;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone)]
pub struct Slots {
    pub limit: usize,
    free: Arc<Semaphore>,
    /// Shows how many are taken.
    gauge: Gauge,
}

/// One of the places, given back on drop.
pub struct Slot {
    _permit: OwnedSemaphorePermit,
    gauge: Gauge,
}

impl Slots {
    pub fn new(limit: usize, gauge: Gauge) -> Self {
        Self { limit, free: Arc::new(Semaphore::new(limit)), gauge }
    }

    pub fn take(&self) -> Option<Slot> {
        let permit = self.free.clone().try_acquire_owned().ok()?;
        self.gauge.inc();
        Some(Slot { _permit: permit, gauge: self.gauge.clone() })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}
