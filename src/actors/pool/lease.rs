//! The use of a worker, for as long as a task, a call or a stream needs it.

use std::ops::Deref;
use std::sync::Arc;

use actix::Addr;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::actor::{Command, PoolActor};
use crate::actors::worker::Worker;
use crate::ids::{CallerId, SessionId};

#[derive(Clone, Debug)]
pub struct LeaseRequest {
    pub purpose: Purpose,
    /// Those who wait for room take turns by this.
    pub caller: CallerId,
    /// A subagent stands for its root. Empty for a call that is about no session.
    pub session_id: SessionId,
    /// The sessions that its prompt refers to. They are not parked again until it has gone quiet.
    pub references: Vec<SessionId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It waits for as long as it takes, also through an outage.
    Task,
    Call,
    /// It keeps its worker from timing out, but not from making room or being replaced.
    Watch,
}

impl LeaseRequest {
    pub fn new(purpose: Purpose, caller: &CallerId, session_id: &SessionId) -> Self {
        let (caller, session_id) = (caller.clone(), session_id.clone());
        Self { purpose, caller, session_id, references: Vec::new() }
    }
}

/// It is given back when its last clone is dropped.
#[derive(Clone)]
pub struct Lease(Arc<Grant>);

struct Grant {
    worker: Arc<Worker>,
    revoked: CancellationToken,
    /// `None` for an attached dsh.
    lender: Option<(Addr<PoolActor>, SessionId, Purpose)>,
}

impl Lease {
    pub(super) fn new(
        worker: Arc<Worker>,
        revoked: CancellationToken,
        lender: Option<(Addr<PoolActor>, SessionId, Purpose)>,
    ) -> Self {
        Self(Arc::new(Grant { worker, revoked, lender }))
    }

    /// Waits until the worker has ended, or a session that was only watched has moved to another.
    pub fn revoked(&self) -> WaitForCancellationFutureOwned {
        self.0.revoked.clone().cancelled_owned()
    }
}

impl Deref for Lease {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.0.worker
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if let Some((pool, session_id, purpose)) = self.lender.take() {
            pool.do_send(Command::Release { worker: self.worker.link.worker, session_id, purpose });
        }
    }
}
