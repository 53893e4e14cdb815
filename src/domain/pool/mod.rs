//! Which workers to start and to stop, from how things stand. A plan remembers nothing of the one before.

#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::ids::{HomeId, WorkerId};

/// A busy worker has served at least this long, and someone has waited this long, before it is drained.
const TIME_SLICE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Starting,
    /// It gets its home's new work.
    Serving,
    /// Another has taken its place. It finishes what it has.
    Superseded,
    Stopping,
}

/// In the order in which workers are given up for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Load {
    Idle,
    /// Idle, but a browser has one of its sessions open.
    Watched,
    /// With turns and calls, which end by themselves.
    Busy,
    /// With a pending request, a job or an armed goal, which may last for days.
    OpenEnded,
}

/// Why a worker starts or stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The default agent keeps a worker.
    Warm,
    /// The agent's settings are new, or its last worker was not idle when it stopped.
    Check,
    Task,
    Call,
    /// A browser wants to watch a session.
    Watch,
    Adopted,
    /// The one before it has exited, hung or failed to start.
    Restart,
    /// Its settings, or the schedules on disk, have changed since it started.
    Outdated,
    Sessions,
    Memory,
    Idle,
    Room,
    /// An admin has asked for it.
    Admin,
    Shutdown,
    /// The relay has stopped, and left it running.
    Linger,
    Exited,
    Hung,
    /// Its sandbox has gone past a limit.
    Limit,
    Failed,
}

#[derive(Clone, Debug)]
pub struct WorkerState {
    pub id: WorkerId,
    pub home: HomeId,
    pub phase: Phase,
    pub load: Load,
    pub age: Duration,
    pub unused_for: Duration,
    /// `None` for one that is kept warm.
    pub idle_timeout: Option<Duration>,
    pub has_schedules: bool,
    /// Why it is to be replaced, if it is.
    pub due: Option<Reason>,
}

/// A home that wants a new worker.
#[derive(Clone, Debug)]
pub struct Need {
    pub home: HomeId,
    pub reason: Reason,
    pub waited: Duration,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub start: Vec<(HomeId, Reason)>,
    pub stop: Vec<(WorkerId, Reason)>,
    /// These get no new work, so that they become idle.
    pub drain: Vec<WorkerId>,
}

/// `needs` are in the order in which they are to be served, with at most one for each home.
pub fn plan(workers: &[WorkerState], needs: &[Need], max: usize) -> Plan {
    let stop = workers.iter().filter_map(|it| Some((it.id, it.reason_to_stop()?))).collect();
    let mut plan = Plan { stop, ..Plan::default() };
    let mut free = max.saturating_sub(workers.len());
    let mut soon_free = workers.iter().filter(|worker| plan.ends(worker)).count();
    for need in needs {
        let mut own = workers.iter().filter(|worker| worker.home == need.home);
        let replaced = own.clone().find(|it| it.phase == Phase::Serving && !plan.ends(it));
        // Two processes would both run the schedules.
        if let Some(replaced) = replaced.filter(|worker| worker.has_schedules) {
            plan.retire(replaced, need.reason);
        } else if own.clone().any(|worker| worker.phase == Phase::Starting) {
            continue;
        } else if free > 0 {
            free -= 1;
            if !own.any(|worker| plan.ends(worker)) {
                plan.start.push((need.home.clone(), need.reason));
            }
        } else if soon_free > 0 {
            soon_free -= 1;
        } else {
            plan.make_room(workers, need, replaced);
        }
    }
    plan
}

impl Plan {
    fn ends(&self, worker: &WorkerState) -> bool {
        worker.phase == Phase::Stopping || self.stop.iter().any(|(id, _)| *id == worker.id)
    }

    fn make_room(&mut self, workers: &[WorkerState], need: &Need, replaced: Option<&WorkerState>) {
        let others = workers.iter().filter(|worker| {
            worker.phase == Phase::Serving
                && worker.home != need.home
                && !worker.must_stay()
                && !self.ends(worker)
                && !self.drain.contains(&worker.id)
        });
        // Two browsers would otherwise stop each other's workers for ever.
        let heaviest = if need.reason == Reason::Watch { Load::Idle } else { Load::Watched };
        let idle = others.clone().filter(|worker| worker.load <= heaviest);
        let idle = idle.min_by_key(|worker| (worker.load, std::cmp::Reverse(worker.unused_for)));
        let busy = others.filter(|worker| worker.load == Load::Busy && worker.age >= TIME_SLICE);
        let may_drain = need.reason != Reason::Watch && need.waited >= TIME_SLICE;
        match (idle, replaced, busy.max_by_key(|worker| worker.age)) {
            (Some(idle), ..) => self.retire(idle, Reason::Room),
            (_, Some(replaced), _) => self.retire(replaced, need.reason),
            (.., Some(busy)) if may_drain => self.retire(busy, Reason::Room),
            _ => {}
        }
    }

    /// Open-ended work is not waited for, since the home's new tasks would wait with it.
    fn retire(&mut self, worker: &WorkerState, reason: Reason) {
        match worker.load {
            Load::Idle | Load::Watched => self.stop.push((worker.id, reason)),
            Load::Busy => self.drain.push(worker.id),
            Load::OpenEnded => {}
        }
    }
}

impl WorkerState {
    pub fn must_stay(&self) -> bool {
        self.idle_timeout.is_none() || self.has_schedules
    }

    fn reason_to_stop(&self) -> Option<Reason> {
        match (self.phase, self.load) {
            (Phase::Superseded, Load::Idle | Load::Watched) => self.due.or(Some(Reason::Outdated)),
            (Phase::Serving, Load::Idle) if !self.must_stay() => {
                self.due.or((Some(self.unused_for) >= self.idle_timeout).then_some(Reason::Idle))
            }
            _ => None,
        }
    }
}

impl Phase {
    pub const ALL: [Self; 4] = [Self::Starting, Self::Serving, Self::Superseded, Self::Stopping];

    pub fn label(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Load {
    pub fn label(self) -> &'static str {
        match self {
            Self::Idle | Self::Watched => "idle",
            Self::Busy => "busy",
            Self::OpenEnded => "waiting",
        }
    }
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
