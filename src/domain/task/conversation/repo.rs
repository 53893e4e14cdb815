//! A context's repository is checked out before its first turn, and each task in it ends with a diff.

use serde_json::json;

use super::Conversation;
use crate::a2a::TaskState;
use crate::domain::repo::{DIFF_ID, REPO_KEY, RepoRequest, Source};
use crate::domain::task::effect::{CheckedOut, CheckoutOrder, DiffOrder, Diffed, Effect};
use crate::domain::task::entry::{Entry, Readiness};
use crate::domain::task::outcome::Outcome;
use crate::domain::task::update::{About, Details, Kind, Update};
use crate::ids::TaskId;

impl Conversation {
    /// Call first, for a context that has one.
    pub fn found_checkout(&mut self) {
        (self.may_have_checkout, self.had_checkout) = (true, true);
        if let Some(running) = self.entries.front_mut().filter(|_| self.runner.is_some()) {
            running.has_checkout = true;
        }
    }

    pub fn is_checking_out(&self) -> bool {
        self.entries.front().is_some_and(|first| first.workspace == Readiness::CheckingOut)
    }

    /// Whether a task waits for its diff.
    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// If a task ends before its checkout, those behind it must not run without the repository.
    pub(super) fn pass_repo_on(&mut self, index: usize) {
        let ended = &mut self.entries[index];
        let unmet = ended.run.repo.take().filter(|_| !self.had_checkout);
        if let Some(next) = self.entries.get_mut(index + 1) {
            next.run.repo = next.run.repo.take().or(unmet);
        }
    }

    pub(super) fn may_need_checkout(&self, entry: &Entry) -> bool {
        self.may_have_checkout || entry.run.repo.is_some() || self.env.agent.default_repo.is_some()
    }

    pub(super) fn check_out(&mut self) {
        // It may be made although its task is canceled.
        self.may_have_checkout = true;
        let first = &mut self.entries[0];
        first.workspace = Readiness::CheckingOut;
        let default = self.env.agent.default_repo.clone();
        self.env.effects.push(Effect::CheckOut(Box::new(CheckoutOrder {
            task_id: first.id.clone(),
            context: first.stored().context.clone(),
            asked: first.run.repo.as_deref().cloned(),
            default: default
                .map(|name| RepoRequest { source: Source::Name(name), reference: None }),
        })));
    }

    pub fn checkout_progress(&mut self, task_id: &TaskId, text: &str) {
        let Some(first) = self.entries.front_mut().filter(|it| it.id == *task_id) else { return };
        // Without the text, which clients of whole answers would take for a part of the answer.
        if first.stored().task.status.state != TaskState::Working {
            let dsh_agent = About { kind: Kind::Checkout, ..About::default() };
            let details = Details { dsh_agent, ..Details::default() };
            first.change_state(TaskState::Working, None, details, &mut self.env);
        }
        first.publish(Update::checkout(text), &mut self.env);
    }

    /// `None` says that the context has no repository.
    pub fn checked_out(&mut self, task_id: &TaskId, result: Result<Option<CheckedOut>, String>) {
        let Some(first) = self.entries.front_mut().filter(|it| it.id == *task_id) else { return };
        (first.workspace, self.lost_since) = (Readiness::Ready, self.env.now);
        match result {
            Ok(None) => {}
            Ok(Some(CheckedOut { checkout, omissions })) => {
                (first.has_checkout, self.had_checkout) = (true, true);
                first.note(REPO_KEY, json!(checkout));
                self.report_omissions(&omissions);
            }
            Err(problem) => self.finish(0, &Outcome::checkout_failed(&problem)),
        }
        self.advance();
    }

    pub(super) fn end_after_diff(&mut self, outcome: &Outcome) {
        let first = &self.entries[0];
        self.ending = Some(outcome.clone());
        self.env.effects.push(Effect::Diff(Box::new(DiffOrder {
            task_id: first.id.clone(),
            context: first.stored().context.clone(),
            base_url: first.run.base_url.clone(),
        })));
    }

    pub fn diffed(&mut self, task_id: &TaskId, result: Result<Diffed, String>) {
        let Some(first) = self.entries.front_mut().filter(|it| it.id == *task_id) else { return };
        let Some(outcome) = self.ending.take() else { return };
        let omissions = match result {
            Ok(Diffed { artifact, omissions }) => {
                first.add_file(artifact, &mut self.env);
                omissions
            }
            Err(problem) => {
                // In the plugin style it may have that of an earlier turn.
                first.remove_artifact(DIFF_ID);
                vec![format!("the diff cannot be made: {problem}")]
            }
        };
        self.report_omissions(&omissions);
        self.end(0, &outcome);
        self.advance();
    }

    fn report_omissions(&mut self, omissions: &[String]) {
        let first = &mut self.entries[0];
        for omission in omissions {
            first.note_undelivered(omission);
            first.publish(Update::not_delivered(omission), &mut self.env);
        }
    }
}
