//! The workers of the relay: one for each agent, which runs from the relay's start to its stop.

use std::ops::Deref;
use std::sync::Arc;

use futures_util::future::join_all;

use super::Worker;
use crate::ids::AgentId;

/// Never empty.
#[derive(Clone)]
pub struct Pool(Arc<[Lease]>);

/// The use of a worker, for as long as a session or a request needs it.
#[derive(Clone)]
pub struct Lease(Arc<Worker>);

impl Pool {
    pub fn of(first: Worker, others: Vec<Worker>) -> Self {
        Self([first].into_iter().chain(others).map(|worker| Lease(Arc::new(worker))).collect())
    }

    /// A pool with only that agent's worker.
    pub fn only(worker: &Lease) -> Self {
        Self([worker.clone()].into())
    }

    pub fn lease(&self, agent: &AgentId) -> Option<Lease> {
        self.all().find(|worker| worker.agent.id == *agent).cloned()
    }

    /// The worker for what names no agent.
    pub fn first(&self) -> &Lease {
        &self.0[0]
    }

    pub fn all(&self) -> impl Iterator<Item = &Lease> {
        self.0.iter()
    }

    /// Returns once every dsh that the relay launched has ended.
    pub async fn stop_processes(&self) {
        join_all(self.all().flat_map(|worker| &worker.launcher).map(|launcher| launcher.stop()))
            .await;
    }

    /// Returns once no actor of any worker runs.
    pub async fn stop_actors(&self) {
        join_all(self.all().map(|worker| worker.actors.stop())).await;
    }
}

impl Deref for Lease {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.0
    }
}
