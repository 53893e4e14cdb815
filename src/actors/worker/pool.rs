//! The workers of the relay. There is one, which runs from the relay's start to its stop.

use std::ops::Deref;
use std::sync::Arc;

use super::Worker;

#[derive(Clone)]
pub struct Pool(Arc<Worker>);

/// The use of a worker, for as long as a session or a request needs it.
#[derive(Clone)]
pub struct Lease(Arc<Worker>);

impl Pool {
    pub fn of(worker: Worker) -> Self {
        Self(Arc::new(worker))
    }

    pub fn lease(&self) -> Lease {
        Lease(self.0.clone())
    }

    /// Whether dsh ends with the relay, as one that is attached does not.
    pub fn owns_processes(&self) -> bool {
        self.0.launcher.is_some()
    }

    /// Returns once every dsh that the relay launched has ended.
    pub async fn stop_processes(&self) {
        if let Some(launcher) = &self.0.launcher {
            launcher.stop().await;
        }
    }

    /// Returns once no actor of any worker runs.
    pub async fn stop_actors(&self) {
        self.0.actors.stop().await;
    }
}

impl Deref for Lease {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.0
    }
}
