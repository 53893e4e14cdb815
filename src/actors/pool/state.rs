//! The pool's state for one launched home: its workers, who waits for one, and which gets each session.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::home::Home;
use super::housekeeping::{self, Moving};
use super::lease::{Lease, LeaseRequest, Purpose};
use super::lifecycle::Report;
use super::slot::Slot;
use crate::actors::worker::{Worker, WorkerError};
use crate::domain::pool::{Need, Phase, Reason};
use crate::dsh::DshError;
use crate::ids::{SessionId, WorkerId};
use crate::retry::Backoff;

/// A dsh that ran this long was not in a crash loop.
const STEADY: Duration = Duration::from_secs(30);

pub struct HomeState {
    pub home: Arc<Home>,
    pub slots: Vec<Slot>,
    /// Oldest first.
    pub waiting: Vec<Waiter>,
    /// Why it wants a worker even if nobody waits.
    pub pending_start: Option<(Reason, Instant)>,
    /// The sessions that are being unloaded or parked. Their leases wait.
    pub moving: HashSet<SessionId>,
    /// While this lives, it gets no worker.
    pub suspension: Weak<()>,
    /// Each session with one that its prompt refers to.
    references: HashSet<(SessionId, SessionId)>,
    retry_at: Instant,
    /// Its last worker had served before it ended unasked.
    has_crashed: bool,
    backoff: Backoff,
}

pub struct Waiter {
    pub request: LeaseRequest,
    pub since: Instant,
    pub reply: oneshot::Sender<Result<Lease, DshError>>,
    /// This superseded worker would not unload the session.
    pub kept_by: Option<WorkerId>,
}

enum Route {
    Lend(usize),
    /// Ask that superseded worker to unload it first.
    Unload(usize),
    Wait,
}

impl HomeState {
    pub fn new(home: Arc<Home>, pending_start: Option<Reason>) -> Self {
        Self {
            home,
            slots: Vec::new(),
            waiting: Vec::new(),
            pending_start: pending_start.map(|reason| (reason, Instant::now())),
            moving: HashSet::new(),
            suspension: Weak::new(),
            references: HashSet::new(),
            retry_at: Instant::now(),
            has_crashed: false,
            backoff: Backoff::default(),
        }
    }

    pub fn is_warm(&self) -> bool {
        self.home.is_warm
    }

    /// Whether it is left without a worker when the one that it has stops.
    pub fn has_last_worker(&self) -> bool {
        !self.is_warm() && self.slots.len() == 1
    }

    pub fn serving(&mut self) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.phase == Phase::Serving)
    }

    pub fn slot(&mut self, id: WorkerId) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.id == id)
    }

    /// A worker has become ready. Unless it is outdated, it takes over.
    pub fn ready(&mut self, worker: Arc<Worker>, report: Option<Report>, is_outdated: bool) {
        let Some(index) = self.slots.iter().position(|it| it.id == worker.link.worker) else {
            return;
        };
        // No successor may run beside its schedules, so it serves until it can be swapped.
        if is_outdated && report.as_ref().is_some_and(|it| !it.status.scheduled.is_empty()) {
            self.slots[index].due = Some(Reason::Outdated);
        }
        let is_outdated = is_outdated && self.slots[index].due.is_none();
        if !is_outdated {
            for old in self.slots.iter_mut().filter(|slot| slot.phase == Phase::Serving) {
                (old.phase, old.has_successor) = (Phase::Superseded, true);
            }
            (self.pending_start, self.home.roster().down_since) = (None, None);
        }
        let slot = &mut self.slots[index];
        if slot.phase == Phase::Starting {
            slot.phase = if is_outdated { Phase::Superseded } else { Phase::Serving };
        }
        (slot.worker, slot.report, slot.has_successor) = (Some(worker), report, is_outdated);
        slot.since = Instant::now();
    }

    /// Returns how long it waits before it starts another, if the worker ended unasked, for that `cause`.
    pub fn ended(
        &mut self,
        id: WorkerId,
        reason: Reason,
        cause: Option<&WorkerError>,
    ) -> Option<Duration> {
        let slot = self.slots.extract_if(.., |slot| slot.id == id).next()?;
        let (now, is_warm, is_asked) = (Instant::now(), self.is_warm(), cause.is_none());
        let is_a_callers = self.home.is_a_callers();
        let is_no_outage = is_a_callers || reason == Reason::Limit;
        // Its successor had to leave its sessions alone until now.
        if let Some(successor) = self.serving().and_then(|slot| slot.worker.as_ref()) {
            successor.sweep_wanted.notify_one();
        }
        match self.serving() {
            // A schedule that was made on the superseded worker is unknown to this one until it restarts.
            Some(serving) if slot.has_schedules() => {
                _ = serving.due.get_or_insert(Reason::Outdated)
            }
            Some(_) => {}
            // A caller can break their own home for good. It is tried again only when they ask.
            None if is_no_outage && let Some(cause) = cause.filter(|_| slot.worker.is_none()) => {
                self.pending_start = None;
                let error = DshError::Sandbox(cause.to_string());
                self.waiting.drain(..).for_each(|it| drop(it.reply.send(Err(error.clone()))));
            }
            None if reason == Reason::Limit && !is_warm && !slot.has_schedules() => {}
            None if is_a_callers && !is_asked && slot.is_trial => {}
            // The next one reads what this one left in its logs.
            None if is_no_outage && !is_asked => {
                self.pending_start.get_or_insert((Reason::Restart, now));
            }
            None if !is_asked => {
                self.pending_start.get_or_insert((Reason::Restart, now));
                self.home.roster().down_since.get_or_insert(now);
                let calls = self.waiting.extract_if(.., |it| it.request.purpose != Purpose::Task);
                calls.for_each(|call| drop(call.reply.send(Err(DshError::NotRunning))));
            }
            None if is_warm || slot.has_schedules() => {
                self.pending_start.get_or_insert((reason, now));
            }
            None => {}
        }
        if slot.worker.is_some() && (is_asked || slot.age() >= STEADY) {
            self.backoff.reset();
        }
        self.has_crashed = !is_asked && slot.worker.is_some();
        let wait = (!is_asked).then(|| self.backoff.next_wait())?;
        self.retry_at = now + wait;
        Some(wait)
    }

    /// Whether nobody else may have its place while it waits to try again. That would prolong its outage.
    /// One that cannot even start is no reason to keep others waiting.
    pub fn keeps_place(&self) -> bool {
        self.slots.is_empty() && (self.is_warm() || (self.has_crashed && !self.home.is_a_callers()))
    }

    /// It wants a caller's worker that nobody waits for, which takes no other's place.
    pub fn only_looks(&self) -> bool {
        let is_look = matches!(self.pending_start, Some((Reason::Check | Reason::Restart, _)));
        is_look && self.home.is_a_callers() && self.waiting.is_empty()
    }

    /// The pool can forget it until the caller is back.
    pub fn is_dormant(&self) -> bool {
        let is_empty = self.slots.is_empty() && self.waiting.is_empty() && self.moving.is_empty();
        is_empty
            && self.home.is_a_callers()
            && self.pending_start.is_none()
            && self.suspension.strong_count() == 0
            && self.retry_at + STEADY < Instant::now()
    }

    pub fn need(&self) -> Option<Need> {
        let serving = self.slots.iter().find(|slot| slot.phase == Phase::Serving);
        let waiter = self.waiting.iter().min_by_key(|it| it.request.purpose == Purpose::Watch);
        let (reason, since) = match (serving, self.pending_start, waiter) {
            _ if Instant::now() < self.retry_at || self.suspension.strong_count() > 0 => {
                return None;
            }
            // A sandbox that never finishes could otherwise fill the pool with its successors.
            (Some(_), ..)
                if self.home.id.caller.is_some()
                    && self.slots.iter().any(|it| it.phase == Phase::Superseded) =>
            {
                return None;
            }
            (Some(serving), ..) => (serving.due?, Instant::now()),
            (None, Some(pending), _) => pending,
            (None, None, waiter) => waiter.map(|it| (it.reason(), it.since))?,
        };
        Some(Need { home: self.home.id.clone(), reason, waited: since.elapsed() })
    }

    /// Grants what can be granted. The `draining` workers get only the sessions that they are busy with.
    pub fn serve_waiting(&mut self, draining: &[WorkerId]) {
        for waiter in std::mem::take(&mut self.waiting) {
            let session_id = &waiter.request.session_id;
            match self.route(&waiter, draining) {
                _ if waiter.reply.is_closed() => {}
                Route::Lend(index) => self.lend(index, waiter),
                Route::Unload(index) => {
                    if let Some(worker) = &self.slots[index].worker {
                        self.moving.insert(session_id.clone());
                        let link = worker.link.clone();
                        let moving =
                            Moving::new(&self.home, Some(link.worker), vec![session_id.clone()]);
                        actix::spawn(housekeeping::hand_over(link, moving));
                    }
                    self.waiting.push(waiter);
                }
                Route::Wait => self.waiting.push(waiter),
            }
        }
    }

    fn route(&self, Waiter { request, kept_by, .. }: &Waiter, draining: &[WorkerId]) -> Route {
        let id = &request.session_id;
        if request.references.iter().chain([id]).any(|id| self.moving.contains(id)) {
            return Route::Wait;
        }
        let find = |is_it: &dyn Fn(&Slot) -> bool| self.slots.iter().position(is_it);
        let holder = find(&|slot| slot.is_leased(id))
            .or_else(|| find(&|slot| slot.phase != Phase::Serving && slot.holds(id)))
            .or_else(|| find(&|slot| slot.phase == Phase::Serving));
        let Some((index, slot)) = holder.map(|index| (index, &self.slots[index])) else {
            return Route::Wait;
        };
        let is_engaged = slot.is_leased(id) || slot.is_busy_with(id) || *kept_by == Some(slot.id);
        match slot.phase {
            Phase::Serving | Phase::Superseded if is_engaged => Route::Lend(index),
            Phase::Serving if !draining.contains(&slot.id) => Route::Lend(index),
            Phase::Superseded => Route::Unload(index),
            _ => Route::Wait,
        }
    }

    fn lend(&mut self, index: usize, Waiter { request, reply, .. }: Waiter) {
        let LeaseRequest { purpose, session_id, references, .. } = request;
        let slot = &mut self.slots[index];
        let Some(worker) = slot.worker.clone() else { return };
        let revoked = slot.lend(&session_id, purpose);
        self.references.extend(references.into_iter().map(|id| (session_id.clone(), id)));
        let lender = Some((self.home.pool.clone(), session_id, purpose));
        drop(reply.send(Ok(Lease::new(worker, revoked, lender))));
    }

    /// Whether the worker's view of the session can be trusted. dsh shows one that another process has
    /// loaded as if its turn had been interrupted.
    pub fn may_read(&self, worker: WorkerId, session_id: &SessionId) -> bool {
        self.slots.iter().all(|slot| match slot.id == worker {
            true => !slot.has_successor || slot.holds(session_id),
            false => !slot.holds(session_id),
        })
    }

    /// Takes those of the sessions that nothing needs, to be parked by that worker.
    pub fn reserve(&mut self, worker: WorkerId, mut sessions: Vec<SessionId>) -> Moving {
        sessions.retain(|id| self.may_read(worker, id));
        self.set_aside(Some(worker), sessions, false)
    }

    /// Takes sessions to be removed, and none while a worker is not there to say what it is busy with.
    pub fn withdraw(&mut self, mut sessions: Vec<SessionId>, by_force: bool) -> Moving {
        let is_changing =
            self.slots.iter().any(|it| matches!(it.phase, Phase::Starting | Phase::Stopping));
        if is_changing || self.pending_start.is_some() {
            sessions.clear();
        }
        self.set_aside(None, sessions, by_force)
    }

    fn set_aside(
        &mut self,
        worker: Option<WorkerId>,
        mut sessions: Vec<SessionId>,
        by_force: bool,
    ) -> Moving {
        let slots = &self.slots;
        let is_in_use = |id: &SessionId| slots.iter().any(|slot| slot.is_using(id));
        self.references.retain(|(referrer, _)| is_in_use(referrer));
        let is_needed = |id: &SessionId| match by_force {
            true => slots.iter().any(|slot| slot.is_leased(id)),
            false => is_in_use(id) || self.references.iter().any(|(_, referred)| referred == id),
        };
        sessions.retain(|id| !is_needed(id) && !self.moving.contains(id));
        self.moving.extend(sessions.iter().cloned());
        Moving::new(&self.home, worker, sessions)
    }

    /// The sessions may be lent again. That worker, or else each, has let go of all but the `kept`.
    pub fn moved(&mut self, worker: Option<WorkerId>, sessions: &[SessionId], kept: &[SessionId]) {
        for id in sessions {
            self.moving.remove(id);
            let slots =
                self.slots.iter_mut().filter(|slot| worker.is_none_or(|worker| worker == slot.id));
            slots.filter(|_| !kept.contains(id)).for_each(|slot| slot.forget(id));
        }
        for waiter in self.waiting.iter_mut().filter(|it| kept.contains(&it.request.session_id)) {
            waiter.kept_by = worker.or(waiter.kept_by);
        }
    }

    /// Shows its workers to those who have no lease.
    pub fn publish(&self) {
        let workers = |is_serving: bool| {
            let slots =
                self.slots.iter().filter(move |it| (it.phase == Phase::Serving) == is_serving);
            slots.filter_map(|slot| slot.worker.clone())
        };
        let mut roster = self.home.roster();
        (roster.serving, roster.others) = (workers(true).next(), workers(false).collect());
        self.home.notices.signal_change();
    }
}

impl Waiter {
    fn reason(&self) -> Reason {
        match self.request.purpose {
            Purpose::Task => Reason::Task,
            Purpose::Call => Reason::Call,
            Purpose::Watch => Reason::Watch,
        }
    }
}
