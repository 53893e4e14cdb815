//! Drives the task that has the context's turn.
//!
//! [`Runner::advance`] compares what the fold shows with what the task wants, and asks for whatever
//! is missing. It keeps no memory of how things came to be so, which is why a lost link or a restart
//! needs no path of its own.

mod children;
mod delivery;
mod requests;
mod stopping;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::backlog::Backlog;
use super::effect::{Call, Effect, Presentation};
use super::entry::{Entry, RunOutput};
use super::environment::Environment;
use super::fold::{Note, TaskFold, Turn};
use super::outcome::Outcome;
use super::text_buffer::Change;
use super::update::{Details, Kind, Update};
use crate::a2a::{Artifact, TaskState};
use crate::config::Style;
use crate::dsh::event::{Event, PresentedFile};
use crate::dsh::log::{CatchUp, LogState};
use crate::ids::SessionId;
use crate::time::Timestamp;

/// dsh acts on its queue at once or not at all. After this long without a turn, it will not.
const QUIET: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Runner {
    pub fold: TaskFold,
    /// Prompts wait for this, or a restart could not tell whether they had been sent.
    pub baseline_saved: bool,
    /// Folding the log again after a restart. Readers get only the result.
    replaying: bool,
    /// Tool events from before a restart are not published again.
    restored_at: Timestamp,
    sends: HashMap<String, delivery::Send>,
    failed_sends: u32,
    children: HashMap<SessionId, children::Subagent>,
    answering: Option<Box<requests::Answering>>,
    files_pending: usize,
    /// The events that presented them.
    unconfirmed: Vec<String>,
    /// Progress that waits while the task is `input-required`, since it would say `working`.
    held: Backlog,
    last_event: Timestamp,
    last_own_turn: Timestamp,
    stopping_since: Option<Timestamp>,
    text_id: Arc<str>,
    thought_id: Arc<str>,
}

impl Runner {
    pub fn new(entry: &Entry, baseline: LogState, env: &Environment) -> Self {
        let separator = if env.agent.style == Style::Plugin { "" } else { "\n\n" };
        Self {
            fold: TaskFold::new(&entry.id, baseline, separator),
            baseline_saved: false,
            replaying: false,
            restored_at: Timestamp::default(),
            sends: HashMap::new(),
            failed_sends: 0,
            children: HashMap::new(),
            answering: None,
            files_pending: 0,
            unconfirmed: Vec::new(),
            held: Backlog::default(),
            last_event: env.now,
            last_own_turn: env.now,
            stopping_since: None,
            text_id: entry.text_message_id().into(),
            thought_id: Uuid::new_v4().to_string().into(),
        }
    }

    pub fn restored(entry: &Entry, baseline: LogState, env: &Environment) -> Self {
        let restored_at = env.now;
        Self {
            baseline_saved: true,
            replaying: true,
            restored_at,
            ..Self::new(entry, baseline, env)
        }
    }

    pub fn catch_up(&mut self, entry: &mut Entry, catch_up: &CatchUp, env: &mut Environment) {
        for event in &catch_up.events {
            self.event(entry, event, env);
        }
        self.fold.resume_attempt(catch_up.attempt.as_ref());
        if std::mem::take(&mut self.replaying) {
            self.fold.thoughts.take_change();
            self.fold.answer.take_change();
            if env.agent.style == Style::Standard {
                entry.write_answer(self.fold.answer.text(), false, env);
            }
        }
        self.publish_text(entry, env);
        self.last_event = env.now;
        self.resend_what_never_arrived();
    }

    pub fn event(&mut self, entry: &mut Entry, event: &Event, env: &mut Environment) {
        self.last_event = env.now;
        if self.fold.turn == Turn::Ours {
            self.last_own_turn = env.now;
        }
        let note = self.fold.event(event);
        if self.fold.began() && !entry.run.began {
            entry.run.began = true;
            self.release_taken_prompts(entry);
            entry.change_state(TaskState::Working, None, Details::default(), env);
        }
        if !self.replaying {
            self.close_settled_request(entry, env);
        }
        self.publish_text(entry, env);
        match note {
            Some(Note::Tool(tool)) if event.time >= self.restored_at.0 => {
                self.publish_progress(entry, Update::tool(&tool, None), env);
            }
            Some(Note::Files(files)) => {
                self.present(entry, (event.seq.to_string(), event.time), files, env)
            }
            Some(Note::Unreadable(problem)) => self.report_undelivered(entry, &problem, env),
            _ => {}
        }
    }

    /// `place` tells the event that presented the files from every other.
    fn present(
        &mut self,
        entry: &Entry,
        (place, time): (String, i64),
        files: Vec<PresentedFile>,
        env: &mut Environment,
    ) {
        for (index, file) in files.into_iter().enumerate() {
            let artifact_id = format!("file-{place}-{index}");
            if !entry.has_artifact(&artifact_id) {
                self.files_pending += 1;
                env.effects.push(Effect::Present(Presentation {
                    task_id: entry.id.clone(),
                    artifact_id,
                    file,
                    workspace: env.cwd.clone(),
                    base_url: entry.run.base_url.clone(),
                    at: Timestamp(time),
                }));
            }
        }
        self.unconfirmed.push(place);
        self.confirm_files(env);
    }

    fn confirm_files(&mut self, env: &mut Environment) {
        if self.files_pending == 0 {
            env.effects.push(Effect::ConfirmFiles(std::mem::take(&mut self.unconfirmed)));
        }
    }

    pub fn presented(
        &mut self,
        entry: &mut Entry,
        file: Result<Artifact, String>,
        env: &mut Environment,
    ) {
        self.files_pending = self.files_pending.saturating_sub(1);
        match file {
            Ok(artifact) => entry.add_file(artifact, env),
            Err(problem) => self.report_undelivered(entry, &problem, env),
        }
        self.confirm_files(env);
    }

    /// Asks for whatever the task needs next. Returns how it ended, once it has.
    pub fn advance(&mut self, entry: &mut Entry, env: &mut Environment) -> Option<Outcome> {
        self.deliver_reply(env);
        if let Some(cause) = entry.run.stop {
            return self.stop_everything(entry, env).then(|| Outcome::stopped(cause));
        }
        if !env.synced {
            return None;
        }
        if entry.run.began && !self.fold.began() {
            // The log has lost a turn that we saw begin, so dsh crashed while the relay was away.
            return Some(Outcome::dsh_stopped());
        }
        if let Some(failure) = self.fold.failure().cloned() {
            // Nobody could cancel what it left running, and its reports would reach the next task.
            return (self.stop_everything(entry, env) && self.files_pending == 0)
                .then_some(failure);
        }
        self.follow_children(entry, env);
        self.handle_requests(entry, env);
        if self.is_quiet(env) {
            self.fold.give_up_on_reports();
            self.publish_text(entry, env);
            if self.fold.goal.is_some() {
                env.call(Call::ConfirmGoal);
            }
        }
        let all_taken = self.deliver_prompts(entry, env);
        let waited_for_jobs = env.now.since(self.last_own_turn) >= env.agent.job_timeout;
        let done = all_taken
            && !self.fold.expects_a_turn()
            && (self.fold.activity.jobs.is_empty() || waited_for_jobs)
            && self.files_pending == 0
            && (self.children_are_drained() || self.is_quiet(env));
        self.fold.outcome.clone().filter(|_| done)
    }

    /// Returns true when another run follows in the same task.
    pub fn finish(mut self, entry: &mut Entry, outcome: &Outcome, env: &mut Environment) -> bool {
        self.fail_reply("the task ended", env);
        if !self.children.is_empty() {
            env.effects.push(Effect::UnfollowChildren);
        }
        for input in entry.run.inputs.clone().iter().skip(1).filter(|_| self.fold.began()) {
            if !self.fold.has_taken(&input.request_id) {
                entry.note_unread(input);
            }
        }
        self.fold.close_attempt(outcome);
        self.publish_text(entry, env);
        let running_jobs = if outcome.succeeded() { &self.fold.activity.jobs[..] } else { &[] };
        let output =
            RunOutput { text: self.fold.answer.text(), usage: self.fold.usage, running_jobs };
        entry.finish(outcome, &output, env)
    }

    /// Plugin style: the running turn's text, which the task itself does not hold.
    pub fn text_so_far(&self, env: &Environment) -> Option<Update> {
        let text = self.fold.answer.text();
        (env.agent.style == Style::Plugin && !text.is_empty()).then(|| self.status_text(text))
    }

    fn is_quiet(&self, env: &Environment) -> bool {
        !self.fold.log.turn_open && env.now.since(self.last_event) >= QUIET
    }

    pub fn publish_text(&mut self, entry: &mut Entry, env: &mut Environment) {
        if self.replaying {
            return;
        }
        // A status message cannot be taken back, so after a withdrawal it goes on with the new text.
        let fresh = |change| match change {
            Some(Change::Append(text) | Change::Replace { fresh: text, .. }) => String::from(text),
            None => String::new(),
        };
        let text = fresh(self.fold.thoughts.take_change());
        if !text.is_empty() {
            let message_id = self.thought_id.clone();
            entry.publish(Update::StatusText { kind: Kind::Thought, message_id, text }, env);
        }
        match (self.fold.answer.take_change(), env.agent.style) {
            (None, _) => {}
            (Some(Change::Append(text)), Style::Standard) => entry.write_answer(text, true, env),
            (Some(Change::Replace { whole, .. }), Style::Standard) => {
                entry.write_answer(whole, false, env)
            }
            (change, Style::Plugin) => {
                let text = fresh(change);
                if !text.is_empty() {
                    entry.publish(self.status_text(&text), env);
                }
            }
        }
    }

    fn status_text(&self, text: &str) -> Update {
        Update::StatusText {
            kind: Kind::TextContent,
            message_id: self.text_id.clone(),
            text: text.to_owned(),
        }
    }

    fn publish_progress(&mut self, entry: &Entry, update: Update, env: &mut Environment) {
        if entry.run.open_request.is_some() {
            self.held.push(update);
        } else {
            entry.publish(update, env);
        }
    }

    fn report_undelivered(&mut self, entry: &mut Entry, problem: &str, env: &mut Environment) {
        entry.note_undelivered(problem);
        self.publish_progress(entry, Update::not_delivered(problem), env);
    }
}
