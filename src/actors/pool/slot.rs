//! What the pool knows of one worker: its phase, its last report, and who has it on lease.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::lease::Purpose;
use super::lifecycle::{Ending, Report};
use crate::actors::worker::Worker;
use crate::config::Workers;
use crate::domain::pool::{Load, Phase, Reason, WorkerState};
use crate::dsh::control::Activity;
use crate::ids::{HomeId, SessionId, WorkerId};

/// A session counts as in use for this long after its last lease.
const COOL_DOWN: Duration = Duration::from_secs(3);

pub struct Slot {
    pub id: WorkerId,
    /// Its id for admins. Unlike `id`, no worker of another node or a later relay has the same.
    pub uuid: Uuid,
    pub phase: Phase,
    /// `None` while it starts.
    pub worker: Option<Arc<Worker>>,
    pub report: Option<Report>,
    /// Why it is to be replaced, if it is.
    pub due: Option<Reason>,
    /// Another worker of its home has taken its place.
    pub has_successor: bool,
    /// It was started only to see that it can or to read its logs, and nothing has used it.
    pub is_trial: bool,
    /// When it became ready, and until then when it was started.
    pub since: Instant,
    /// Sessions that have gone out of use since it last swept.
    pub used_since_sweep: usize,
    end: Option<oneshot::Sender<Ending>>,
    sessions: HashMap<SessionId, Usage>,
    released_at: Instant,
    used_at: Instant,
    revoked: CancellationToken,
}

struct Usage {
    /// Of tasks and calls.
    leases: usize,
    watchers: usize,
    released_at: Instant,
    revoked: CancellationToken,
}

impl Slot {
    pub fn new(id: WorkerId, is_trial: bool, end: oneshot::Sender<Ending>) -> Self {
        let now = Instant::now();
        Self {
            id,
            uuid: Uuid::new_v4(),
            phase: Phase::Starting,
            worker: None,
            report: None,
            due: None,
            has_successor: false,
            is_trial,
            since: now,
            used_since_sweep: 0,
            end: Some(end),
            sessions: HashMap::new(),
            released_at: now,
            used_at: now,
            revoked: CancellationToken::new(),
        }
    }

    pub fn stop(&mut self, ending: Ending) {
        self.end.take().map(|end| end.send(ending));
        self.phase = Phase::Stopping;
    }

    /// Returns what revokes the lease.
    pub fn lend(&mut self, session_id: &SessionId, purpose: Purpose) -> CancellationToken {
        self.is_trial = false;
        let usage = self.sessions.entry(session_id.clone()).or_insert_with(|| Usage {
            leases: 0,
            watchers: 0,
            released_at: Instant::now(),
            revoked: self.revoked.child_token(),
        });
        *usage.count(purpose) += 1;
        usage.revoked.clone()
    }

    pub fn release(&mut self, session_id: &SessionId, purpose: Purpose) {
        let Some(usage) = self.sessions.get_mut(session_id) else { return };
        let (count, now) = (usage.count(purpose), Instant::now());
        *count = count.saturating_sub(1);
        (usage.released_at, self.used_at) = (now, now);
        if purpose != Purpose::Watch {
            self.released_at = now;
        }
    }

    /// The session is no longer loaded here.
    pub fn forget(&mut self, session_id: &SessionId) {
        self.sessions.remove(session_id).inspect(|usage| usage.revoked.cancel());
        self.report.as_mut().map(|report| report.status.sessions.remove(session_id));
    }

    pub fn take_report(&mut self, report: Report, settings: &Workers) {
        let known = self.sessions.len();
        self.sessions.retain(|_, usage| {
            usage.leases + usage.watchers > 0 || usage.released_at + COOL_DOWN > report.asked_at
        });
        self.used_since_sweep += known - self.sessions.len();
        // One that has loaded nothing is as small as its successor would be.
        let is_large = report.status.memory_bytes > settings.replace_above_bytes;
        if report.status.loads >= settings.replace_after_sessions {
            self.due.get_or_insert(Reason::Sessions);
        } else if is_large && report.status.loads > 0 {
            self.due.get_or_insert(Reason::Memory);
        }
        self.report = Some(report);
        if self.reported_load() > Load::Idle {
            self.used_at = Instant::now();
        }
    }

    /// Whether it may have the session loaded.
    pub fn holds(&self, session_id: &SessionId) -> bool {
        self.sessions.contains_key(session_id) || self.activity(session_id).is_some()
    }

    pub fn is_leased(&self, session_id: &SessionId) -> bool {
        self.sessions.get(session_id).is_some_and(|usage| usage.leases > 0)
    }

    /// Whether dsh has said so since the session's last lease.
    pub fn is_busy_with(&self, session_id: &SessionId) -> bool {
        let released_at = self.sessions.get(session_id).map(|usage| usage.released_at);
        self.activity(session_id) > Some(Activity::Quiet)
            && self.report.as_ref().map(|report| report.asked_at) >= released_at
    }

    pub fn is_using(&self, session_id: &SessionId) -> bool {
        self.sessions.contains_key(session_id) || self.is_busy_with(session_id)
    }

    pub fn age(&self) -> Duration {
        self.since.elapsed()
    }

    pub fn has_schedules(&self) -> bool {
        self.report.as_ref().is_some_and(|report| !report.status.scheduled.is_empty())
    }

    pub fn load(&self) -> Load {
        // A report from before the last call may not show the turn that the call began.
        let is_current = self.report.as_ref().is_some_and(|it| it.asked_at >= self.released_at);
        let lent = self.sessions.values().map(|usage| match (usage.leases, usage.watchers) {
            (0, 0) => Load::Idle,
            (0, _) => Load::Watched,
            _ => Load::Busy,
        });
        lent.chain((!is_current).then_some(Load::Busy)).fold(self.reported_load(), Load::max)
    }

    /// `idle_timeout` is its home's.
    pub fn state(&self, home: &HomeId, idle_timeout: Option<Duration>) -> WorkerState {
        WorkerState {
            id: self.id,
            home: home.clone(),
            phase: self.phase,
            load: self.load(),
            age: self.age(),
            unused_for: self.used_at.max(self.since).elapsed(),
            idle_timeout: idle_timeout.map(|it| if self.is_trial { Duration::ZERO } else { it }),
            has_schedules: self.has_schedules(),
            due: self.due,
        }
    }

    fn activity(&self, session_id: &SessionId) -> Option<Activity> {
        self.report.as_ref()?.status.sessions.get(session_id).copied()
    }

    fn reported_load(&self) -> Load {
        let Some(report) = &self.report else { return Load::Busy };
        match report.status.sessions.values().max() {
            _ if report.has_requests => Load::OpenEnded,
            Some(Activity::Background) => Load::OpenEnded,
            Some(Activity::Turn) => Load::Busy,
            Some(Activity::Quiet) | None => Load::Idle,
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.revoked.cancel();
    }
}

impl Usage {
    fn count(&mut self, purpose: Purpose) -> &mut usize {
        if purpose == Purpose::Watch { &mut self.watchers } else { &mut self.leases }
    }
}
