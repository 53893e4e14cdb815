//! Carries out the A2A operations, whatever the binding. Each HTTP worker has one of these.
//!
//! An operation that has started runs to its end even if the caller hangs up.

mod intake;
mod placement;
mod push;
mod records;
mod send;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use futures_util::future::BoxFuture;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::Services;
use super::outbox::{Listener, Rejection, Sink, Until};
use super::pusher::Pushes;
use super::quota::Quota;
use super::registry::{Registry, Route};
use super::session::{Ask, Command};
use super::stream::{self, Frame};
use crate::a2a::push::{PushConfig, PushConfigList};
use crate::a2a::{A2aError, Operation, Task, TaskList, TaskRequest, TaskState};
use crate::config::Style;
use crate::domain::caller::Caller;
use crate::domain::task::{Origin, StreamHeader, TaskRecord};
use crate::ids::{SessionId, TaskId};
use crate::net::Fetcher;
use crate::stores::Query;
pub use placement::{Claimed, Owner, Place};

const CANCEL_TIMEOUT: Duration = Duration::from_secs(20);
/// A task can end between reading it and asking its session. Reading again settles that.
const ATTEMPTS: usize = 3;

/// What the workers' actors have in common.
#[derive(Clone)]
pub struct Operations {
    pub services: Services,
    pub registry: Addr<Registry>,
    pub fetcher: Fetcher,
    pub pushes: Pushes,
    pub quota: Quota,
    /// One permit for each open stream or blocking call.
    pub streams: Arc<Semaphore>,
}

pub struct A2aRpc(pub Rc<Operations>);

impl Actor for A2aRpc {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("Result<Performed, A2aError>")]
pub struct Perform {
    pub caller: Caller,
    pub operation: Operation,
    pub origin: Origin,
    pub claimed: Claimed,
}

pub enum Performed {
    /// The operation is accepted, and its result may take long.
    Task(BoxFuture<'static, Result<Task, A2aError>>),
    List(TaskList),
    Stream(Box<OpenStream>),
    PushConfig(PushConfig),
    PushConfigs(PushConfigList),
    /// The binding makes it, since its URLs depend on the request.
    ExtendedCard,
    /// A delete, or in the plugin style a get by context that found no task.
    Nothing,
}

pub struct OpenStream {
    pub first: Task,
    pub header: StreamHeader,
    /// `None` when the first event is all there is.
    pub frames: Option<mpsc::Receiver<Frame>>,
    pub slot: Slot,
}

/// A place among the open streams or sockets, given back on drop.
pub struct Slot {
    _permit: OwnedSemaphorePermit,
    gauge: Gauge,
}

impl Slot {
    pub fn take(places: &Arc<Semaphore>, gauge: &Gauge) -> Option<Self> {
        let permit = places.clone().try_acquire_owned().ok()?;
        gauge.inc();
        Some(Self { _permit: permit, gauge: gauge.clone() })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}

/// How a caller wants to hear of a task.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Now,
    Wait(Until),
    Stream(Until),
}

/// The caller's end of a [`Sink`].
enum Outlet {
    None,
    Wait(oneshot::Receiver<Arc<TaskRecord>>, Slot),
    Stream(mpsc::Receiver<Frame>, Slot),
}

impl Handler<Perform> for A2aRpc {
    type Result = ResponseFuture<Result<Performed, A2aError>>;

    fn handle(
        &mut self,
        Perform { caller, operation, origin, claimed }: Perform,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let operations = self.0.clone();
        Box::pin(async move {
            match operation {
                Operation::Send(request) => {
                    operations.send(&caller, request, false, origin, claimed).await
                }
                Operation::SendStreaming(request) => {
                    operations.send(&caller, request, true, origin, claimed).await
                }
                Operation::Get(request) => operations.get(&caller, request).await,
                Operation::List(request) => {
                    operations.list(&caller, request).await.map(Performed::List)
                }
                Operation::Cancel(request) => operations.cancel(&caller, &request.id).await,
                Operation::Subscribe(request) => operations.subscribe(&caller, &request.id).await,
                Operation::SetPush(config) => operations
                    .set_push(&caller, config, origin.version)
                    .await
                    .map(Performed::PushConfig),
                Operation::GetPush(request) => {
                    operations.get_push(&caller, request).await.map(Performed::PushConfig)
                }
                Operation::ListPush(request) => {
                    operations.list_push(&caller, request).await.map(Performed::PushConfigs)
                }
                Operation::DeletePush(request) => {
                    operations.delete_push(&caller, request).await.map(|()| Performed::Nothing)
                }
                Operation::ExtendedCard => Ok(Performed::ExtendedCard),
            }
        })
    }
}

impl Operations {
    fn style(&self) -> Style {
        self.services.config.a2a.style
    }

    async fn get(&self, caller: &Caller, mut request: TaskRequest) -> Result<Performed, A2aError> {
        if self.style() == Style::Plugin && request.id.is_empty() && !request.context_id.is_empty()
        {
            let context_id = Some(request.context_id);
            let query =
                Query { owner: caller.id.clone(), context_id, limit: 1, ..Query::default() };
            match self.search(caller, &query).await?.0.into_iter().next() {
                Some(newest) => request.id = newest.id,
                None => return Ok(Performed::Nothing),
            }
        }
        let (record, outlet) = self.watch(caller, &request.id, Mode::Now).await?;
        self.respond(record, outlet, Mode::Now, request.history_length)
    }

    async fn subscribe(&self, caller: &Caller, task_id: &TaskId) -> Result<Performed, A2aError> {
        let until =
            if self.style() == Style::Plugin { Until::Interrupted } else { Until::Terminal };
        let (record, outlet) = self.watch(caller, task_id, Mode::Stream(until)).await?;
        match record.task.status.state {
            state if state.is_terminal() => Err(A2aError::finished(state)),
            _ => self.respond(record, outlet, Mode::Stream(until), None),
        }
    }

    /// The task as it is now. Only its session knows the text of an unfinished one.
    async fn watch(
        &self,
        caller: &Caller,
        task_id: &TaskId,
        mode: Mode,
    ) -> Result<(TaskRecord, Outlet), A2aError> {
        for _ in 0..ATTEMPTS {
            let record = self.load(caller, task_id).await?;
            if record.run.is_none() {
                return Ok((record, Outlet::None));
            }
            match self.ask(record.context.session_id.clone(), Ask::Watch(record), mode).await {
                Err(Rejection::Error(error)) => return Err(error),
                Err(_) => {}
                Ok(opened) => return Ok(opened),
            }
        }
        Err(changing())
    }

    pub async fn cancel(&self, caller: &Caller, task_id: &TaskId) -> Result<Performed, A2aError> {
        let mode = Mode::Wait(Until::Terminal);
        for _ in 0..ATTEMPTS {
            let record = self.load_own(caller, task_id).await?;
            match record.task.status.state {
                TaskState::Canceled => return self.respond(record, Outlet::None, mode, None),
                state if state.is_terminal() => return Err(A2aError::NotCancelable(state)),
                _ => {}
            }
            // No slot: a relay that is full of streams must still take a cancel.
            let (waiter, ended) = oneshot::channel();
            let session_id = record.context.session_id.clone();
            let sink = Some(Sink::Waiter(waiter));
            match self.route(session_id, Ask::Cancel(record), sink, Until::Terminal).await {
                Err(Rejection::Error(error)) => return Err(error),
                Err(_) => {}
                Ok(_) => return Ok(Performed::Task(Box::pin(confirm_cancel(ended)))),
            }
        }
        Err(changing())
    }

    async fn ask(
        &self,
        session_id: SessionId,
        ask: Ask,
        mode: Mode,
    ) -> Result<(TaskRecord, Outlet), Rejection> {
        let slot = || self.slot().map_err(Rejection::Error);
        let (sink, outlet, until) = match mode {
            Mode::Now => (None, Outlet::None, Until::Terminal),
            Mode::Wait(until) => {
                let (waiter, ended) = oneshot::channel();
                (Some(Sink::Waiter(waiter)), Outlet::Wait(ended, slot()?), until)
            }
            Mode::Stream(until) => {
                let slot = slot()?;
                let (inlet, frames) = stream::open(self.services.metrics.clone());
                (Some(Sink::Stream(inlet)), Outlet::Stream(frames, slot), until)
            }
        };
        Ok((Arc::unwrap_or_clone(self.route(session_id, ask, sink, until).await?), outlet))
    }

    async fn route(
        &self,
        session_id: SessionId,
        ask: Ask,
        sink: Option<Sink>,
        until: Until,
    ) -> Result<Arc<TaskRecord>, Rejection> {
        let (opened, answer) = oneshot::channel();
        let command = Command::Ask(Box::new(ask), Listener { opened, sink, until });
        self.registry.do_send(Route { session_id, command });
        let restarted = || A2aError::Unavailable("the session was restarted".to_owned());
        answer.await.map_err(|_| Rejection::Error(restarted()))?
    }

    fn slot(&self) -> Result<Slot, A2aError> {
        Slot::take(&self.streams, &self.services.metrics.open_streams).ok_or_else(|| {
            let limit = self.services.config.limits.open_streams;
            A2aError::Busy(format!(
                "{limit} streams and blocking calls are open (limits.open_streams)"
            ))
        })
    }

    fn respond(
        &self,
        record: TaskRecord,
        outlet: Outlet,
        mode: Mode,
        history: Option<usize>,
    ) -> Result<Performed, A2aError> {
        let first = record.task.with_history(history);
        let (frames, slot) = match (outlet, mode) {
            (Outlet::Stream(frames, slot), _) => (Some(frames), slot),
            (Outlet::None, Mode::Stream(_)) => (None, self.slot()?),
            (Outlet::None, _) => return Ok(Performed::Task(Box::pin(async { Ok(first) }))),
            (Outlet::Wait(ended, slot), _) => {
                return Ok(Performed::Task(Box::pin(async move {
                    let _slot = slot;
                    let record = ended.await.map_err(|_| cut_off(&first.id))?;
                    Ok(Arc::unwrap_or_clone(record).task.with_history(history))
                })));
            }
        };
        let model = self.services.config.agent.model.clone();
        let header =
            StreamHeader { task_id: first.id.clone(), context_id: first.context_id.clone(), model };
        Ok(Performed::Stream(Box::new(OpenStream { first, header, frames, slot })))
    }
}

async fn confirm_cancel(ended: oneshot::Receiver<Arc<TaskRecord>>) -> Result<Task, A2aError> {
    match tokio::time::timeout(CANCEL_TIMEOUT, ended).await {
        Ok(Ok(record)) => Ok(record.task.clone()),
        _ => Err(A2aError::Unavailable(
            "the cancel is stored, but dsh has not yet confirmed that the turn has stopped"
                .to_owned(),
        )),
    }
}

/// For a stream or a blocking call that the relay ends before its task does.
pub fn cut_off(task_id: &TaskId) -> A2aError {
    A2aError::Unavailable(format!(
        "the relay is stopping or handing over, so ask for the task {task_id} again"
    ))
}

fn changing() -> A2aError {
    A2aError::Unavailable("the task kept changing while it was read".to_owned())
}
