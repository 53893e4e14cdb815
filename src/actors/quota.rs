//! Admits new work: it holds each caller to their budgets, and to `limits.running_tasks`, which each node of a
//! cluster counts for itself.
//!
//! Stored tasks and running turns are counted where they are. The actor holds the work that has been let in
//! and is not there yet, at most one entry for each open request.

use actix::prelude::*;
use tokio::sync::oneshot;

use super::directory::Directory;
use super::group::ActorGroup;
use super::ledger::EventCounter;
use super::mailbox::ask;
use super::tasks::Tasks;
use crate::a2a::A2aError;
use crate::domain::caller::Caller;
use crate::domain::context::Namespace;
use crate::ids::{CallerId, SessionId, TaskId};

/// The handle on the quota.
#[derive(Clone)]
pub struct Quota {
    actor: Addr<QuotaActor>,
    limit: usize,
    tasks: Tasks,
    directory: Directory,
    events: EventCounter,
}

/// What counts against the limit.
#[derive(Clone, PartialEq)]
pub enum Work {
    Task(TaskId),
    /// A turn that a browser begins.
    Turn(SessionId),
}

/// A place for one piece of work. Hold it until the task is stored, or the directory knows of the turn.
pub struct QuotaPermit {
    actor: Addr<QuotaActor>,
    reservation: Reservation,
}

impl Quota {
    pub fn start(
        group: &ActorGroup,
        limit: usize,
        tasks: Tasks,
        directory: Directory,
        events: EventCounter,
    ) -> Self {
        Self {
            actor: group.start("quota", |_| QuotaActor(Vec::new())),
            limit,
            tasks,
            directory,
            events,
        }
    }

    /// The budget is that of the namespace's owner. The anonymous caller has no limit, and needs no permit.
    pub async fn acquire(
        &self,
        caller: &Caller,
        namespace: &Namespace,
        work: Work,
    ) -> Result<Option<QuotaPermit>, A2aError> {
        if caller.is_anonymous() {
            return Ok(None);
        }
        let limit = caller.limits.running_tasks.map_or(self.limit, |own| own.get() as usize);
        let caller = &caller.id;
        self.events.admit(namespace, Default::default()).await?;
        let reservation = Reservation { caller: caller.clone(), work };
        let permit = QuotaPermit { actor: self.actor.clone(), reservation: reservation.clone() };
        let reserved = ask(&self.actor, |reply| Command::Reserve(reservation, reply)).await?;
        let task_id = |work: &Work| if let Work::Task(id) = work { Some(id.clone()) } else { None };
        let reserved_tasks: Vec<_> = reserved.iter().filter_map(task_id).collect();
        let stored = self.tasks.count_unfinished(caller, &reserved_tasks).await?;
        if reserved.len() + stored + self.directory.turns_of(caller).await? > limit {
            let problem = format!("this token has {limit} tasks running (limits.running_tasks)");
            return Err(A2aError::Busy(problem));
        }
        Ok(Some(permit))
    }
}

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        self.actor.do_send(Command::Release(self.reservation.clone()));
    }
}

#[derive(Clone, PartialEq)]
struct Reservation {
    caller: CallerId,
    work: Work,
}

struct QuotaActor(Vec<Reservation>);

impl Actor for QuotaActor {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("()")]
enum Command {
    /// Answered with all that the caller has reserved, this included.
    Reserve(Reservation, oneshot::Sender<Vec<Work>>),
    Release(Reservation),
}

impl Handler<Command> for QuotaActor {
    type Result = ();

    fn handle(&mut self, command: Command, _: &mut Context<Self>) {
        match command {
            Command::Reserve(reservation, reply) => {
                self.0.push(reservation.clone());
                let own = self.0.iter().filter(|other| other.caller == reservation.caller);
                let _ = reply.send(own.map(|own| own.work.clone()).collect());
            }
            Command::Release(reservation) => self.0.retain(|other| *other != reservation),
        }
    }
}
