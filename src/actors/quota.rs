//! What one token may use. Each node of a cluster counts for itself.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use governor::clock::Clock;
use governor::{DefaultKeyedRateLimiter, RateLimiter};

use super::Services;
use crate::a2a::A2aError;
use crate::config::Limits;
use crate::domain::caller::Caller;
use crate::ids::{CallerId, TaskId};

#[derive(Debug, thiserror::Error)]
#[error("this token has made too many requests (limits.requests_per_minute)")]
pub struct TooFast {
    pub wait: Duration,
}

#[derive(Clone)]
pub struct Quota {
    rate: Arc<DefaultKeyedRateLimiter<CallerId>>,
    /// The tasks and sessions whose work has been let in, and may not be counted elsewhere yet.
    entering: Arc<Mutex<Vec<Work>>>,
}

#[derive(Clone, PartialEq)]
struct Work {
    caller: CallerId,
    id: String,
}

/// Hold it until the task is stored, or the turn is noted.
pub struct Entering(Quota, Work);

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
        let checked = self.rate.check_key(&caller.id);
        checked.map_err(|until| TooFast { wait: until.wait_time_from(self.rate.clock().now()) })
    }

    /// Lets one more task, or a turn of one more session, begin.
    pub async fn enter(
        &self,
        caller: &Caller,
        id: &str,
        services: &Services,
    ) -> Result<Option<Entering>, A2aError> {
        if caller.is_anonymous() {
            return Ok(None);
        }
        let place = Entering(self.clone(), Work { caller: caller.id.clone(), id: id.to_owned() });
        let entering: Vec<_> = {
            let mut all = self.entering();
            all.push(place.1.clone());
            all.iter()
                .filter(|work| work.caller == caller.id)
                .map(|work| TaskId::from(work.id.clone()))
                .collect()
        };
        let tasks = services.tasks.store.count_unfinished(&caller.id, &entering).await?;
        let limit = services.config.limits.running_tasks;
        if entering.len() + tasks + services.directory.turns_of(&caller.id) > limit {
            return Err(A2aError::Busy(format!(
                "this token has {limit} tasks running (limits.running_tasks)"
            )));
        }
        Ok(Some(place))
    }

    fn entering(&self) -> MutexGuard<'_, Vec<Work>> {
        self.entering.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Entering {
    fn drop(&mut self) {
        self.0.entering().retain(|work| *work != self.1);
    }
}
