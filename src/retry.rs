//! The waits between attempts at something that keeps failing.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Waits of up to 1 s at first, doubling to at most 30 s, without end. Jitter takes up to half off each,
/// so that what failed together does not come back together.
pub const POLICY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(15))
    .with_jitter()
    .without_max_times();

/// How often a service that gets no work is asked whether it is there.
pub const PROBE_EVERY: Duration = Duration::from_secs(15);

/// The waits of [`POLICY`], for an actor that schedules its own attempts.
#[derive(Debug)]
pub struct Backoff(ExponentialBackoff);

impl Backoff {
    pub fn next_wait(&mut self) -> Duration {
        self.0.next().unwrap_or(Duration::MAX)
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self(POLICY.build())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_thirty_seconds_and_differ_between_callers() {
        let waits = || {
            let mut backoff = Backoff::default();
            (0..100).map(|_| backoff.next_wait().as_secs_f64()).collect::<Vec<_>>()
        };
        let longest = [1.0, 2.0, 4.0, 8.0, 16.0].into_iter().chain(std::iter::repeat(30.0));
        for (wait, longest) in waits().into_iter().zip(longest) {
            assert!((longest / 2.0..=longest).contains(&wait), "{wait} for {longest}");
        }
        assert_ne!(waits(), waits());
    }
}
