//! What one token may use. Each node of a cluster counts for itself.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use governor::clock::Clock;
use governor::{DefaultKeyedRateLimiter, RateLimiter};

use super::Services;
use crate::a2a::A2aError;
use crate::auth::Caller;
use crate::config::Limits;

#[derive(Debug, thiserror::Error)]
#[error("this token has made too many requests (limits.requests_per_minute)")]
pub struct TooFast {
    pub wait: Duration,
}

#[derive(Clone)]
pub struct Quota {
    rate: Arc<DefaultKeyedRateLimiter<String>>,
    /// For each caller, the work that has been let in and cannot be counted elsewhere yet.
    entering: Arc<Mutex<HashMap<String, usize>>>,
}

/// Hold it until the task is stored, or the turn is noted.
pub struct Entering(Quota, String);

impl Quota {
    pub fn new(limits: &Limits) -> Self {
        let rate = NonZeroU32::new(limits.requests_per_minute).unwrap_or(NonZeroU32::MIN);
        let rate = Arc::new(RateLimiter::keyed(governor::Quota::per_minute(rate)));
        Self { rate, entering: Arc::default() }
    }

    pub fn count_request(&self, caller: &Caller) -> Result<(), TooFast> {
        if caller.is_anonymous() {
            return Ok(());
        }
        let checked = self.rate.check_key(&caller.name);
        checked.map_err(|until| TooFast { wait: until.wait_time_from(self.rate.clock().now()) })
    }

    /// Lets one more task or turn of the caller's begin.
    pub async fn enter(
        &self,
        caller: &Caller,
        services: &Services,
    ) -> Result<Option<Entering>, A2aError> {
        if caller.is_anonymous() {
            return Ok(None);
        }
        let entering = *self
            .entering()
            .entry(caller.name.clone())
            .and_modify(|count| *count += 1)
            .or_insert(1);
        let place = Entering(self.clone(), caller.name.clone());
        let tasks = services.tasks.store.count_unfinished(&caller.name).await?;
        let limit = services.config.limits.running_tasks;
        if entering + tasks + services.directory.turns_of(&caller.name) > limit {
            return Err(A2aError::Busy(format!(
                "this token has {limit} tasks running (limits.running_tasks)"
            )));
        }
        Ok(Some(place))
    }

    fn entering(&self) -> MutexGuard<'_, HashMap<String, usize>> {
        self.entering.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Entering {
    fn drop(&mut self) {
        self.0.entering().entry(std::mem::take(&mut self.1)).and_modify(|count| *count -= 1);
    }
}
