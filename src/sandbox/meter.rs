//! Limits the rate at which the relay reads from one sandbox.

use std::num::NonZeroU32;
use std::sync::Arc;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

/// Each frame, line or reply counts as at least this much.
const UNIT_BYTES: usize = 256;
/// 4 MiB
const UNITS_PER_SECOND: NonZeroU32 = NonZeroU32::new(16 << 10).expect("it is not 0");
/// 256 MiB
const BURST_UNITS: NonZeroU32 = NonZeroU32::new(1 << 20).expect("it is not 0");

#[derive(Clone, Debug)]
pub struct Meter(Arc<DefaultDirectRateLimiter>);

impl Default for Meter {
    fn default() -> Self {
        let quota = Quota::per_second(UNITS_PER_SECOND).allow_burst(BURST_UNITS);
        Self(Arc::new(RateLimiter::direct(quota)))
    }
}

impl Meter {
    /// Waits until the sandbox may have sent that much more. It slows only the sandbox, and loses nothing.
    pub async fn charge(&self, bytes: usize) {
        let units = u32::try_from(bytes.div_ceil(UNIT_BYTES)).unwrap_or(u32::MAX);
        let units = NonZeroU32::new(units).unwrap_or(NonZeroU32::MIN).min(BURST_UNITS);
        let _ = self.0.until_n_ready(units).await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_burst_passes_and_what_follows_it_waits() {
        let meter = Meter::default();
        assert!(meter.charge(200 << 20).now_or_never().is_some());
        assert!(meter.charge(usize::MAX).now_or_never().is_none());
    }
}
