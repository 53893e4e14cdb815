//! Takes requests and reports, and after each carries out the plan for how things then stand.
//!
//! Workers run in tasks of their own and the state outlives a restart, so a panic here costs one message.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::oneshot;
use tracing::{error, info, warn};
use uuid::Uuid;

use super::PoolError;
use super::home::Home;
use super::housekeeping::Moving;
use super::lease::{Lease, LeaseRequest, Purpose};
use super::lifecycle::{Ending, Failure, Launcher, Origin, Report, Running};
use super::overview::WorkerOverview;
use super::slot::Slot;
use super::state::{HomeState, Waiter};
use crate::actors::worker::Worker;
use crate::domain::pool::{self, Load, Phase, Plan, Reason};
use crate::dsh::DshError;
use crate::ids::{AgentId, CallerId, HomeId, SessionId, WorkerId};

const TICK: Duration = Duration::from_millis(250);
/// A dsh that starts keeps a core busy for up to this long. After that it waits, as for an MCP server.
const LOADING: Duration = Duration::from_secs(15);

pub struct PoolActor {
    launcher: Launcher,
    homes: Vec<HomeState>,
    /// When a worker was last started for each caller, for as long as anyone waits.
    served_at: HashMap<CallerId, Instant>,
    draining: Vec<WorkerId>,
    /// Waits for the first workers.
    opening: Option<oneshot::Sender<Result<(), PoolError>>>,
    /// Those include the callers' own.
    awaits_callers: bool,
    is_closed: bool,
    /// Waits for the last.
    closing: Option<oneshot::Sender<()>>,
}

#[derive(Message)]
#[rtype("()")]
pub enum Command {
    Open {
        homes: Vec<Arc<Home>>,
        adopted: Vec<Running>,
        /// Sessions have come into sandboxes, and are in no list until a worker has seen them.
        has_moved: bool,
        done: oneshot::Sender<Result<(), PoolError>>,
    },
    Close(oneshot::Sender<()>),
    List(oneshot::Sender<Vec<WorkerOverview>>),
    Stop(Uuid, oneshot::Sender<Option<WorkerOverview>>),
    Lease(Arc<Home>, LeaseRequest, oneshot::Sender<Result<Lease, DshError>>),
    Release {
        worker: WorkerId,
        session_id: SessionId,
        purpose: Purpose,
    },
    Ready(Arc<Worker>, Option<Report>),
    Report(WorkerId, Report),
    Ended(WorkerId, Result<Reason, Failure>),
    MayRead(WorkerId, SessionId, oneshot::Sender<bool>),
    Reserve(WorkerId, Vec<SessionId>, oneshot::Sender<Moving>),
    Withdraw {
        home: Arc<Home>,
        roots: Vec<SessionId>,
        by_force: bool,
        reply: oneshot::Sender<Moving>,
    },
    /// Answered with whether its workers are gone.
    Suspend(Arc<Home>, Weak<()>, oneshot::Sender<bool>),
    Moved {
        home: HomeId,
        worker: Option<WorkerId>,
        sessions: Vec<SessionId>,
        kept: Vec<SessionId>,
    },
    #[cfg(test)]
    Panic,
}

impl Actor for PoolActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(TICK, |pool, ctx| pool.guarded(ctx, |pool| pool.measure()));
    }
}

impl Supervised for PoolActor {}

impl Handler<Command> for PoolActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        self.guarded(ctx, |pool| pool.take(command));
    }
}

impl PoolActor {
    pub fn new(launcher: Launcher) -> Self {
        let (homes, served_at, draining) = Default::default();
        let (opening, closing) = (None, None);
        Self {
            launcher,
            homes,
            served_at,
            draining,
            opening,
            awaits_callers: false,
            is_closed: false,
            closing,
        }
    }

    fn guarded(&mut self, ctx: &mut Context<Self>, step: impl FnOnce(&mut Self)) {
        let work = AssertUnwindSafe(|| {
            step(self);
            self.balance();
        });
        if catch_unwind(work).is_err() {
            error!("restarting the pool after a panic; its workers run on");
            ctx.stop();
        }
    }

    fn take(&mut self, command: Command) {
        match command {
            Command::Open { homes, adopted, has_moved, done } => {
                self.awaits_callers = has_moved;
                self.open(homes, adopted, done);
            }
            Command::Close(done) => self.close(done),
            Command::List(reply) => drop(reply.send(self.overviews().collect())),
            Command::Stop(uuid, reply) => {
                let found = self.slots().find(|slot| slot.uuid == uuid).map(|slot| slot.id);
                found.inspect(|id| self.stop(*id, Reason::Admin));
                drop(reply.send(self.overviews().find(|worker| worker.id == uuid)));
            }
            #[cfg(test)]
            Command::Panic => panic!("a test asked for it"),
            Command::Lease(home, request, reply) => {
                let waiter = Waiter { request, since: Instant::now(), reply, kept_by: None };
                self.state_of(home).waiting.push(waiter);
            }
            Command::Withdraw { home, roots, by_force, reply } => {
                drop(reply.send(self.state_of(home).withdraw(roots, by_force)));
            }
            Command::Suspend(home, suspension, reply) => {
                let state = self.state_of(home);
                state.suspension = suspension;
                state.slots.iter_mut().for_each(|slot| slot.stop(Ending::Now));
                state.publish();
                let _ = reply.send(state.slots.is_empty());
            }
            Command::Release { worker, session_id, purpose } => {
                if let Some(slot) = self.slot(worker) {
                    slot.release(&session_id, purpose);
                }
            }
            Command::Ready(worker, report) => {
                let Some(state) = self.home_of(worker.link.worker) else { return };
                state.ready(worker, report, false);
                state.publish();
            }
            Command::Report(id, report) => self.take_report(id, report),
            Command::Ended(id, how) => self.ended(id, how),
            Command::MayRead(id, session_id, reply) => {
                let _ = reply.send(self.home_of(id).is_some_and(|it| it.may_read(id, &session_id)));
            }
            Command::Reserve(id, sessions, reply) => {
                self.home_of(id).map(|state| reply.send(state.reserve(id, sessions)));
            }
            Command::Moved { home, worker, sessions, kept } => {
                if let Some(state) = self.home(&home) {
                    state.moved(worker, &sessions, &kept);
                }
            }
        }
    }

    fn open(
        &mut self,
        homes: Vec<Arc<Home>>,
        adopted: Vec<Running>,
        done: oneshot::Sender<Result<(), PoolError>>,
    ) {
        for home in homes {
            let pending_start = match home.is_warm {
                true => Some(Reason::Warm),
                false => (!super::lifecycle::is_settled(&home)).then_some(Reason::Check),
            };
            self.homes.push(HomeState::new(home, pending_start));
        }
        for mut running in adopted.into_iter().rev() {
            let (worker, report, is_outdated) =
                (running.worker.clone(), running.report.take(), running.is_outdated);
            let id = worker.link.worker;
            self.launch(
                &running.home.clone(),
                id,
                Reason::Adopted,
                Origin::Adopted(Box::new(running)),
            );
            if let Some(state) = self.home_of(id) {
                state.ready(worker, report, is_outdated);
            }
        }
        self.homes.iter().for_each(HomeState::publish);
        self.opening = Some(done);
    }

    fn close(&mut self, done: oneshot::Sender<()>) {
        (self.is_closed, self.closing) = (true, Some(done));
        let lingers = super::lingers(&self.launcher.settings);
        for state in &mut self.homes {
            let is_last = state.has_last_worker();
            for slot in &mut state.slots {
                slot.stop(match lingers {
                    true => Ending::Linger,
                    false if is_last => Ending::Sweep { reason: Reason::Shutdown, is_last },
                    false => Ending::Now,
                });
            }
        }
    }

    fn take_report(&mut self, id: WorkerId, report: Report) {
        let settings = self.launcher.settings.clone();
        let Some(slot) = self.slot(id) else { return };
        slot.take_report(report, &settings);
        // A sweep lists every session that is not parked, so it waits until it has several to park.
        if slot.used_since_sweep > settings.recent_sessions / 2 && slot.phase == Phase::Serving {
            slot.used_since_sweep = 0;
            slot.worker.iter().for_each(|worker| worker.sweep_wanted.notify_one());
        }
    }

    fn ended(&mut self, id: WorkerId, how: Result<Reason, Failure>) {
        let (metrics, is_closed) = (self.launcher.factory.metrics.clone(), self.is_closed);
        let Some(state) = self.home_of(id) else { return };
        let reason = how.as_ref().map_or_else(|failure| failure.reason, |reason| *reason);
        let restart_in = state.ended(id, reason, how.as_ref().err().map(|failure| &failure.cause));
        state.publish();
        let (HomeId { agent, caller }, is_fatal) =
            (state.home.id.clone(), reason == Reason::Failed && !state.home.is_a_callers());
        let caller = caller.as_ref().and_then(CallerId::name);
        let labels = [("agent", agent.to_string()), ("reason", reason.to_string())];
        metrics.worker_stops.get_or_create(&labels).inc();
        let Err(Failure { cause, .. }) = how else {
            return info!(%agent, caller, worker = id.0, %reason, "a worker has stopped");
        };
        match self.opening.take_if(|_| is_fatal) {
            Some(opening) => drop(opening.send(Err(PoolError { agent, source: cause }))),
            None if is_closed => {}
            None if reason == Reason::Limit => {
                warn!(%agent, caller, worker = id.0, %reason, %cause, "a worker has stopped");
            }
            None => {
                metrics.dsh_restarts.inc();
                metrics.last_errors.record("dsh", &cause);
                error!(%agent, caller, worker = id.0, %reason, ?restart_in, %cause, "a worker has stopped");
            }
        }
    }

    fn balance(&mut self) {
        if self.is_closed {
            self.homes.iter_mut().for_each(|state| state.waiting.clear());
            let is_empty = self.homes.iter().all(|state| state.slots.is_empty());
            return drop(self.closing.take_if(|_| is_empty));
        }
        self.homes.iter_mut().for_each(|state| state.serve_waiting(&self.draining));
        let Plan { start, stop, drain } = self.plan();
        for (id, reason) in stop {
            self.stop(id, reason);
        }
        let is_loading = |slot: &&Slot| slot.phase == Phase::Starting && slot.age() < LOADING;
        let at_once = self.launcher.cores.saturating_sub(self.slots().filter(is_loading).count());
        for (home, reason) in start.into_iter().take(at_once) {
            self.launch(&home, self.launcher.factory.next_id(), reason, Origin::New(reason));
        }
        self.draining = drain;
        if self.homes.iter().all(|state| state.waiting.is_empty()) {
            self.served_at.clear();
        }
        self.homes.retain(|state| !state.is_dormant());
        let mut slots = self
            .homes
            .iter()
            .filter(|it| self.awaits_callers || !it.home.is_a_callers())
            .flat_map(|it| &it.slots);
        let is_changing = slots.any(|it| matches!(it.phase, Phase::Starting | Phase::Stopping));
        self.opening.take_if(|_| !is_changing).map(|opening| opening.send(Ok(())));
    }

    fn plan(&self) -> Plan {
        let settings = &self.launcher.settings;
        let (mut workers, mut needs, mut max) = (Vec::new(), Vec::new(), settings.max);
        for state in &self.homes {
            let idle_timeout = (!state.is_warm()).then_some(settings.idle_timeout);
            let states = state.slots.iter().map(|it| it.state(&state.home.id, idle_timeout));
            workers.extend(states);
            let Some(need) = state.need().filter(|_| self.may_start(state)) else {
                max = max.saturating_sub(state.keeps_place().into());
                continue;
            };
            // First those that must run. Then the caller who has had no worker started for the longest.
            let turns = state.waiting.iter().map(|it| self.served_at.get(&it.request.caller));
            let is_optional = state.pending_start.is_none() || state.home.is_a_callers();
            let rank = (
                is_optional,
                state.only_looks(),
                turns.min().flatten(),
                std::cmp::Reverse(need.waited),
            );
            needs.push(((!state.is_warm() || is_optional, rank), need));
        }
        needs.sort_by_key(|(rank, _)| *rank);
        pool::plan(&workers, &needs.into_iter().map(|(_, need)| need).collect::<Vec<_>>(), max)
    }

    fn may_start(&self, state: &HomeState) -> bool {
        let max = self.launcher.settings.max;
        if state.only_looks() {
            return self.slots().count() < max;
        }
        // A sandbox can keep its worker for as long as it likes, so no caller gets more than half the places.
        let own = self.homes.iter().filter(|it| it.home.id.caller == state.home.id.caller);
        let held = own
            .flat_map(|it| &it.slots)
            .filter(|it| it.load() > Load::Watched || it.has_schedules());
        !state.home.is_a_callers() || !state.slots.is_empty() || held.count() < max.div_ceil(2)
    }

    fn launch(&mut self, home: &HomeId, id: WorkerId, reason: Reason, origin: Origin) {
        let (agent, caller) = (&home.agent, home.caller.as_ref().and_then(CallerId::name));
        info!(%agent, caller, worker = id.0, %reason, "starting a worker");
        let labels = [("agent", agent.to_string()), ("reason", reason.to_string())];
        self.launcher.factory.metrics.worker_starts.get_or_create(&labels).inc();
        let Some(state) = self.homes.iter_mut().find(|it| it.home.id == *home) else { return };
        let callers = state.waiting.iter().map(|waiter| waiter.request.caller.clone());
        self.served_at.extend(callers.map(|caller| (caller, Instant::now())));
        let (end, ending) = oneshot::channel();
        let is_trial =
            reason == Reason::Check || (reason == Reason::Restart && state.home.is_a_callers());
        state.slots.push(Slot::new(id, is_trial, end));
        actix::spawn(self.launcher.clone().run(state.home.clone(), id, origin, ending));
    }

    fn stop(&mut self, id: WorkerId, reason: Reason) {
        let Some(state) = self.home_of(id) else { return };
        let is_last = state.has_last_worker();
        if let Some(slot) = state.slot(id) {
            slot.stop(Ending::Sweep { reason, is_last });
        }
        state.publish();
    }

    fn measure(&self) {
        let (metrics, mut by_agent) =
            (&self.launcher.factory.metrics, HashMap::<&AgentId, Vec<_>>::new());
        self.homes
            .iter()
            .for_each(|state| by_agent.entry(&state.home.id.agent).or_default().push(state));
        for (id, states) in by_agent {
            let (agent, slots) =
                (|| ("agent", id.to_string()), || states.iter().flat_map(|it| &it.slots));
            for phase in Phase::ALL {
                let count = slots().filter(|slot| slot.phase == phase).count();
                let labels = [agent(), ("state", phase.label())];
                metrics.workers.get_or_create(&labels).set(count as i64);
            }
            let reports = || slots().flat_map(|slot| &slot.report).map(|it| &it.status);
            let memory =
                reports().map(|status| status.memory_bytes).fold(0, i64::saturating_add_unsigned);
            let sessions: usize = reports().map(|status| status.sessions.len()).sum();
            let waiting: usize = states.iter().map(|state| state.waiting.len()).sum();
            metrics.worker_memory_bytes.get_or_create(&[agent()]).set(memory);
            metrics.worker_sessions.get_or_create(&[agent()]).set(sessions as i64);
            metrics.worker_waiting.get_or_create(&[agent()]).set(waiting as i64);
        }
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.homes.iter().flat_map(|state| &state.slots)
    }

    fn overviews(&self) -> impl Iterator<Item = WorkerOverview> {
        self.homes.iter().flat_map(|state| {
            state.slots.iter().map(|slot| WorkerOverview::new(&state.home.id, slot))
        })
    }

    fn home(&mut self, id: &HomeId) -> Option<&mut HomeState> {
        self.homes.iter_mut().find(|state| state.home.id == *id)
    }

    /// The pool forgets a home that is dormant.
    fn state_of(&mut self, home: Arc<Home>) -> &mut HomeState {
        let known = self.homes.iter().position(|state| state.home.id == home.id);
        let index = known.unwrap_or(self.homes.len());
        self.homes.extend(known.is_none().then(|| HomeState::new(home, None)));
        &mut self.homes[index]
    }

    fn home_of(&mut self, id: WorkerId) -> Option<&mut HomeState> {
        self.homes.iter_mut().find(|state| state.slots.iter().any(|slot| slot.id == id))
    }

    fn slot(&mut self, id: WorkerId) -> Option<&mut Slot> {
        self.home_of(id)?.slot(id)
    }
}
