//! The unfinished tasks of one dsh session. They run one at a time, in the order of their arrival.

mod callers;
mod repo;
mod workspace;

use std::collections::VecDeque;
use std::sync::Arc;

use super::effect::{Call, Effect, Start};
use super::entry::{Entry, RESTARTED, RunOutput};
use super::environment::Environment;
use super::fold::Turn;
use super::outcome::Outcome;
use super::record::{Context, OpenRequest, TaskRecord};
use super::reply;
use super::runner::Runner;
use crate::a2a::Artifact;
use crate::domain::agent::AgentProfile;
use crate::domain::rules::DecidedBy;
use crate::dsh::DshError;
use crate::dsh::event::Event;
use crate::dsh::frames::FollowItem;
use crate::dsh::log::{CatchUp, LogState};
use crate::dsh::request::Request;
use crate::ids::{SessionId, TaskId};
use crate::time::Timestamp;
pub use callers::{IncomingMessage, NewTask, Origin};

#[derive(Debug)]
pub struct Conversation {
    env: Environment,
    entries: VecDeque<Entry>,
    /// Drives the first entry.
    runner: Option<Box<Runner>>,
    log: LogState,
    lost_since: Timestamp,
    /// The relay is stopping, so nothing new is started.
    halted: bool,
    /// So each task looks for it.
    may_have_checkout: bool,
    /// A task has found it.
    had_checkout: bool,
    /// How the first task ends once its diff is made.
    ending: Option<Outcome>,
}

impl Conversation {
    /// `unfinished` are the session's tasks from the store.
    pub fn new(agent: Arc<AgentProfile>, unfinished: Vec<TaskRecord>, now: Timestamp) -> Self {
        let env = Environment::new(agent, now);
        let mut entries: Vec<_> = unfinished.into_iter().map(Entry::new).collect();
        entries.sort_by_key(|entry| {
            (entry.run.baseline.is_none(), entry.run.queued_at, entry.id.clone())
        });
        let runner = entries.first().and_then(|first| {
            Some(Box::new(Runner::restored(first, first.run.baseline.clone()?, &env)))
        });
        let entries = entries.into();
        Self {
            env,
            entries,
            runner,
            log: LogState::default(),
            lost_since: now,
            halted: false,
            may_have_checkout: false,
            had_checkout: false,
            ending: None,
        }
    }

    /// Call before anything else, whenever time may have passed.
    pub fn set_time(&mut self, now: Timestamp) {
        self.env.now = now;
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.env.effects)
    }

    pub fn is_idle(&self) -> bool {
        self.entries.is_empty() && !self.env.has_calls_in_flight()
    }

    /// Whether dsh is known to have no turn running in the session, ours or not.
    pub fn is_between_turns(&self) -> bool {
        self.env.synced && !self.log.turn_open
    }

    /// The context, once a stored task needs its dsh session.
    fn wanted_context(&self) -> Option<&Context> {
        self.entries
            .front()
            .filter(|entry| entry.is_admitted())
            .map(|entry| &entry.stored().context)
    }

    /// Each run waits for a worker of its own, so that the pool can come between two tasks.
    pub fn awaits_lease(&self) -> bool {
        self.context_to_follow().is_some() && !self.entries[0].is_leased
    }

    pub fn leased(&mut self) {
        if self.awaits_lease() {
            self.entries[0].is_leased = true;
            self.advance();
        }
    }

    /// The worker has ended, and its requests with it.
    pub fn lease_revoked(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.is_leased = false);
        self.requests_unknown();
    }

    /// Whether the context has had tasks before the one that is first.
    pub fn continues(&self) -> bool {
        self.entries.front().is_some_and(|first| first.run.continues)
    }

    pub fn follow_from(&self) -> Start {
        let position = self.runner.as_ref().and_then(|runner| runner.fold.log.position.clone());
        position.map_or(Start::Now, Start::After)
    }

    pub fn caught_up(&mut self, catch_up: &CatchUp) {
        (self.env.synced, self.env.cwd) = (true, catch_up.cwd.clone());
        self.log = catch_up.state.clone();
        if let Some(first) =
            self.entries.front_mut().filter(|e| catch_up.created && e.run.continues)
        {
            first.note(RESTARTED, true);
        }
        match self.entries.front().filter(|_| catch_up.branched && self.runner.is_some()) {
            // dsh flushes its log before it calls a model or a tool. A prompt that it lost did nothing.
            Some(first) if !first.run.began && first.run.stop.is_none() => self.runner = None,
            Some(_) => self.finish(0, &Outcome::dsh_stopped()),
            None => self.drive(|runner, entry, env| runner.catch_up(entry, catch_up, env)),
        }
        self.advance();
    }

    /// Takes the items that were waiting on the follow stream. Deltas in a row make one update.
    pub fn items(&mut self, items: &[FollowItem]) {
        for item in items {
            match item {
                FollowItem::Live(frame) => self.drive(|runner, _, _| runner.fold.live(frame)),
                FollowItem::Event(event) if !self.log.has_seen(event) => {
                    self.log.advance(event);
                    self.drive(|runner, entry, env| runner.event(entry, event, env));
                    self.advance();
                }
                _ => {}
            }
        }
        self.drive(Runner::publish_text);
    }

    /// The follow stream has closed, and another will be opened.
    pub fn lost(&mut self) {
        if std::mem::take(&mut self.env.synced) {
            self.lost_since = self.env.now;
        }
        self.drive(|runner, _, _| runner.doubt_sends());
    }

    /// dsh's refusal to open the session fails a task that has not begun. One that has keeps trying
    /// until `dsh.outage_timeout`, since a dsh that is starting or stopping refuses too.
    pub fn cannot_follow(&mut self, error: &DshError) {
        self.env.outage_cause = error.to_string();
        if !error.is_outage() && self.runner.is_none() {
            self.give_up(&format!("dsh cannot open the session: {error}"));
        }
    }

    /// Fails the first task, for a reason that trying again will not mend.
    pub fn give_up(&mut self, problem: &str) {
        if self.wanted_context().is_some() {
            self.finish(0, &Outcome::failed(problem));
        }
    }

    pub fn request(&mut self, request: Request) {
        self.env.forget_request(&request.request_id);
        self.env.requests.push(OpenRequest { request, since: self.env.now });
        self.advance();
    }

    pub fn request_withdrawn(&mut self, request_id: &str) {
        self.env.forget_request(request_id);
        self.drive(|runner, entry, env| runner.withdrawn(entry, request_id, env));
        self.advance();
    }

    /// The link is down. dsh sends the requests that still stand again on the next one.
    pub fn requests_unknown(&mut self) {
        self.env.requests.clear();
    }

    pub fn baseline_saved(&mut self, task_id: &TaskId, result: Result<(), String>) {
        match (result, self.runner.as_mut()) {
            _ if self.entries.front().is_none_or(|first| first.id != *task_id) => {}
            (Ok(()), Some(runner)) => runner.baseline_saved = true,
            (Ok(()), None) => {}
            (Err(problem), _) => self.finish(0, &Outcome::failed(&problem)),
        }
        self.advance();
    }

    pub fn prompted(&mut self, request_id: &str, result: Result<(), DshError>) {
        let mut outcome = None;
        self.drive(|runner, entry, env| outcome = runner.prompted(entry, request_id, result, env));
        if let Some(outcome) = outcome {
            self.finish(0, &outcome);
        }
        self.advance();
    }

    pub fn called(&mut self, call: &Call, result: &Result<(), DshError>) {
        self.env.call_ended(call);
        match (call, result) {
            (Call::Answer { request_id, .. }, _) => {
                if result.is_ok() {
                    self.env.forget_request(request_id);
                }
                self.drive(|runner, entry, env| runner.answered(entry, request_id, result, env));
            }
            (Call::ConfirmGoal, Err(DshError::Refused(_))) => {
                self.drive(|runner, _, _| runner.fold.goal = None);
            }
            _ => {}
        }
        self.advance();
    }

    pub fn presented(&mut self, task_id: &TaskId, file: Result<Artifact, String>) {
        if self.index_of(task_id) == Some(0) {
            self.drive(|runner, entry, env| runner.presented(entry, file, env));
            self.advance();
        }
    }

    pub fn child_events(&mut self, child_id: &SessionId, events: &[Event]) {
        self.drive(|runner, entry, env| runner.child_events(entry, child_id, events, env));
        self.advance();
    }

    pub fn child_lost(&mut self, child_id: &SessionId, refused: bool) {
        self.drive(|runner, _, _| runner.child_lost(child_id, refused));
    }

    /// Call about once a second. `outage_cause` says why dsh is out of reach, if it is.
    pub fn tick(&mut self, outage_cause: Option<String>) {
        self.env.allow_repeats();
        match outage_cause {
            Some(outage_cause) => self.env.outage_cause = outage_cause,
            // Waiting for room in the pool is no outage.
            None if self.awaits_lease() => self.lost_since = self.env.now,
            None => {}
        }
        let patience = self.env.agent.outage_timeout;
        let is_lost = !self.env.synced && !self.awaits_workspace();
        if is_lost && self.env.now.since(self.lost_since) >= patience {
            let waited = humantime::format_duration(patience);
            let problem = format!("dsh was out of reach for {waited}: {}", self.env.outage_cause);
            while self.wanted_context().is_some() && self.ending.is_none() {
                // "Canceled" would say that the turn has stopped, and nobody knows that.
                self.entries[0].run.stop = None;
                self.finish(0, &Outcome::interrupted(&problem));
            }
            while self.entries.get(1).is_some_and(Entry::is_admitted) && self.ending.is_some() {
                self.finish(1, &Outcome::interrupted(&problem));
            }
        }
        self.advance();
    }

    /// The relay is stopping. Tasks stay as they are for its next start, except one whose turn ends
    /// with the dsh that the relay launched.
    pub fn halt(&mut self, dsh_stops_too: bool) {
        self.halted = true;
        if dsh_stops_too && self.entries.front().is_some_and(|first| first.run.began) {
            self.finish(0, &Outcome::dsh_stopped());
        }
    }

    /// The context has gone to another node. Its tasks are dropped unsaved, and its turn is stopped.
    pub fn abandon(&mut self) {
        self.entries.clear();
        self.ending = None;
        if self.runner.take().is_some() {
            self.env.effects.extend([Effect::StopAbandonedTurn, Effect::UnfollowChildren]);
        }
    }

    fn index_of(&self, task_id: &TaskId) -> Option<usize> {
        self.entries.iter().position(|entry| entry.id == *task_id)
    }

    fn drive(&mut self, step: impl FnOnce(&mut Runner, &mut Entry, &mut Environment)) {
        if let (Some(runner), Some(entry)) = (&mut self.runner, self.entries.front_mut()) {
            step(runner, entry, &mut self.env);
        }
    }

    fn advance(&mut self) {
        while !self.halted && self.ending.is_none() && self.wanted_context().is_some() {
            if self.awaits_workspace() {
                return self.prepare_workspace();
            }
            let entry = &mut self.entries[0];
            let outcome = match &mut self.runner {
                Some(runner) => runner.advance(entry, &mut self.env),
                None if entry.run.inputs.first().is_none_or(|input| input.pieces.is_empty()) => {
                    Some(Outcome::failed("The message has no text, data or file."))
                }
                None if entry.run.stop.is_some() => entry.run.stop.map(Outcome::stopped),
                None if !entry.is_leased => None,
                // A cancel that is still on its way would hit the next task's turn.
                None if !self.env.synced || self.env.has_calls_in_flight() => None,
                None => {
                    entry.run.baseline = Some(self.log.clone());
                    self.runner = Some(Box::new(Runner::new(entry, self.log.clone(), &self.env)));
                    self.env.effects.push(Effect::SaveBaseline(entry.revise()));
                    None
                }
            };
            let Some(outcome) = outcome else { return self.decline_foreign_requests() };
            self.finish(0, &outcome);
        }
    }

    /// Someone else's turn may wait on a request that nobody sees, with our tasks waiting behind it.
    fn decline_foreign_requests(&mut self) {
        let foreign_turn =
            self.runner.as_ref().is_some_and(|runner| runner.fold.turn == Turn::Foreign);
        if !foreign_turn || !self.env.synced {
            return;
        }
        for OpenRequest { request, since } in self.env.requests.clone() {
            if self.env.now.since(since) >= self.env.agent.foreign_request_timeout {
                self.env.answer(
                    self.entries[0].stored(),
                    &request,
                    (reply::decline(&request), DecidedBy::Timeout),
                );
            }
        }
    }

    fn finish(&mut self, index: usize, outcome: &Outcome) {
        if index == 0 {
            if self.ending.is_some() {
                return;
            }
            self.archive_workspace();
            if self.entries[0].has_checkout {
                return self.end_after_diff(outcome);
            }
        }
        self.end(index, outcome);
    }

    fn end(&mut self, index: usize, outcome: &Outcome) {
        self.pass_repo_on(index);
        let entry = &mut self.entries[index];
        // A cancel wins over whatever else ends the task meanwhile.
        let outcome = &entry.run.stop.map_or_else(|| outcome.clone(), Outcome::stopped);
        let goes_on = match self.runner.take_if(|_| index == 0) {
            Some(runner) => runner.finish(entry, outcome, &mut self.env),
            None => entry.finish(outcome, &RunOutput::default(), &mut self.env),
        };
        if !goes_on {
            self.entries.remove(index);
        }
    }
}
