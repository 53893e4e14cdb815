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
use super::conversation::Scene;
use super::effect::{Call, Effect, Presentation};
use super::entry::{Entry, Yield};
use super::fold::{Note, TaskFold, Turn};
use super::outcome::Outcome;
use super::transcript::Change;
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
    /// Folding the log again after a restart. Readers hear only the result.
    replaying: bool,
    /// Tool events from before a restart are not published again.
    restored_at: Timestamp,
    sends: HashMap<String, delivery::Send>,
    failed_sends: u32,
    children: HashMap<SessionId, children::Subagent>,
    answering: Option<requests::Answering>,
    files_pending: usize,
    /// Progress that waits while the task is `input-required`, since it would say `working`.
    held: Backlog,
    last_event: Timestamp,
    last_own_turn: Timestamp,
    stopping_since: Option<Timestamp>,
    text_id: Arc<str>,
    thought_id: Arc<str>,
}

impl Runner {
    pub fn new(entry: &Entry, baseline: LogState, scene: &Scene) -> Self {
        let separator = if scene.agent.style == Style::Plugin { "" } else { "\n\n" };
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
            held: Backlog::default(),
            last_event: scene.now,
            last_own_turn: scene.now,
            stopping_since: None,
            text_id: entry.text_message_id().into(),
            thought_id: Uuid::new_v4().to_string().into(),
        }
    }

    pub fn restored(entry: &Entry, baseline: LogState, scene: &Scene) -> Self {
        let restored_at = scene.now;
        Self {
            baseline_saved: true,
            replaying: true,
            restored_at,
            ..Self::new(entry, baseline, scene)
        }
    }

    pub fn catch_up(&mut self, entry: &mut Entry, catch_up: &CatchUp, scene: &mut Scene) {
        for event in &catch_up.events {
            self.event(entry, event, scene);
        }
        self.fold.resume_attempt(catch_up.attempt.as_ref());
        if std::mem::take(&mut self.replaying) {
            self.fold.thoughts.take_change();
            self.fold.answer.take_change();
            if scene.agent.style == Style::Standard {
                entry.write_answer(self.fold.answer.text(), false, scene);
            }
        }
        self.publish_text(entry, scene);
        self.last_event = scene.now;
        self.resend_what_never_arrived();
    }

    pub fn event(&mut self, entry: &mut Entry, event: &Event, scene: &mut Scene) {
        self.last_event = scene.now;
        if self.fold.turn == Turn::Ours {
            self.last_own_turn = scene.now;
        }
        let note = self.fold.event(event);
        if self.fold.began() && !entry.run.began {
            entry.run.began = true;
            self.release_taken_prompts(entry);
            entry.change_state(TaskState::Working, None, Details::default(), scene);
        }
        if !self.replaying {
            self.close_settled_offer(entry, scene);
        }
        self.publish_text(entry, scene);
        match note {
            Some(Note::Tool(tool)) if event.time >= self.restored_at.0 => {
                self.publish_progress(entry, Update::tool(&tool, None), scene);
            }
            Some(Note::Files(files)) => self.present(entry, &event.seq.to_string(), files, scene),
            _ => {}
        }
    }

    /// `place` tells the event that presented the files from every other.
    fn present(
        &mut self,
        entry: &Entry,
        place: &str,
        files: Vec<PresentedFile>,
        scene: &mut Scene,
    ) {
        for (index, file) in files.into_iter().enumerate() {
            let artifact_id = format!("file-{place}-{index}");
            if !entry.has_artifact(&artifact_id) {
                self.files_pending += 1;
                scene.effects.push(Effect::Present(Presentation {
                    task_id: entry.id.clone(),
                    artifact_id,
                    file,
                    workspace: scene.cwd.clone(),
                    base_url: entry.run.base_url.clone(),
                }));
            }
        }
    }

    pub fn presented(
        &mut self,
        entry: &mut Entry,
        file: Result<Artifact, String>,
        scene: &mut Scene,
    ) {
        self.files_pending = self.files_pending.saturating_sub(1);
        match file {
            Ok(artifact) => entry.add_file(artifact, scene),
            Err(problem) => self.report_undelivered(entry, &problem, scene),
        }
    }

    /// Asks for whatever the task needs next. Returns how it ended, once it has.
    pub fn advance(&mut self, entry: &mut Entry, scene: &mut Scene) -> Option<Outcome> {
        self.deliver_reply(scene);
        if let Some(cause) = entry.run.stop {
            return self.stop_everything(entry, scene).then(|| Outcome::stopped(cause));
        }
        if !scene.synced {
            return None;
        }
        if entry.run.began && !self.fold.began() {
            // The log has lost a turn that we saw begin, so dsh crashed while the relay was away.
            return Some(Outcome::dsh_stopped());
        }
        if let Some(failure) = self.fold.failure().cloned() {
            // Nobody could cancel what it left running, and its reports would reach the next task.
            return (self.stop_everything(entry, scene) && self.files_pending == 0)
                .then_some(failure);
        }
        self.follow_children(entry, scene);
        self.handle_requests(entry, scene);
        if self.is_quiet(scene) {
            self.fold.give_up_on_reports();
            self.publish_text(entry, scene);
            if self.fold.goal.is_some() {
                scene.call(Call::ConfirmGoal);
            }
        }
        let all_taken = self.deliver_prompts(entry, scene);
        let waited_for_jobs = scene.now.since(self.last_own_turn) >= scene.agent.job_timeout;
        let done = all_taken
            && !self.fold.expects_a_turn()
            && (self.fold.activity.jobs.is_empty() || waited_for_jobs)
            && self.files_pending == 0
            && (self.children_are_drained() || self.is_quiet(scene));
        self.fold.outcome.clone().filter(|_| done)
    }

    /// Returns true when another run follows in the same task.
    pub fn finish(mut self, entry: &mut Entry, outcome: &Outcome, scene: &mut Scene) -> bool {
        self.fail_reply("the task ended", scene);
        if !self.children.is_empty() {
            scene.effects.push(Effect::UnfollowChildren);
        }
        for input in entry.run.inputs.clone().iter().skip(1).filter(|_| self.fold.began()) {
            if !self.fold.has_taken(&input.request_id) {
                entry.note_unheard(input);
            }
        }
        // What dsh never logged is not part of the conversation.
        self.fold.withdraw_attempt();
        self.publish_text(entry, scene);
        let running_jobs = if outcome.succeeded() { &self.fold.activity.jobs[..] } else { &[] };
        let produced =
            Yield { text: self.fold.answer.text(), usage: self.fold.usage, running_jobs };
        entry.finish(outcome, &produced, scene)
    }

    /// Plugin style: the running turn's text, which the task itself does not hold.
    pub fn text_so_far(&self, scene: &Scene) -> Option<Update> {
        let text = self.fold.answer.text();
        (scene.agent.style == Style::Plugin && !text.is_empty()).then(|| self.text_words(text))
    }

    fn is_quiet(&self, scene: &Scene) -> bool {
        !self.fold.log.turn_open && scene.now.since(self.last_event) >= QUIET
    }

    pub fn publish_text(&mut self, entry: &mut Entry, scene: &mut Scene) {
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
            entry.publish(Update::Words { kind: Kind::Thought, message_id, text }, scene);
        }
        match (self.fold.answer.take_change(), scene.agent.style) {
            (None, _) => {}
            (Some(Change::Append(text)), Style::Standard) => entry.write_answer(text, true, scene),
            (Some(Change::Replace { whole, .. }), Style::Standard) => {
                entry.write_answer(whole, false, scene)
            }
            (change, Style::Plugin) => {
                let text = fresh(change);
                if !text.is_empty() {
                    entry.publish(self.text_words(&text), scene);
                }
            }
        }
    }

    fn text_words(&self, text: &str) -> Update {
        Update::Words {
            kind: Kind::TextContent,
            message_id: self.text_id.clone(),
            text: text.to_owned(),
        }
    }

    fn publish_progress(&mut self, entry: &Entry, update: Update, scene: &mut Scene) {
        if entry.run.offer.is_some() {
            self.held.push(update);
        } else {
            entry.publish(update, scene);
        }
    }

    fn report_undelivered(&mut self, entry: &mut Entry, problem: &str, scene: &mut Scene) {
        entry.note_undelivered(problem);
        self.publish_progress(entry, Update::not_delivered(problem), scene);
    }
}
