//! Before dsh gets a task, its workspace is restored from an archive and checked out, where those apply.

use super::Conversation;
use crate::domain::task::effect::{Effect, Restored};
use crate::domain::task::entry::{Entry, Readiness};
use crate::domain::task::outcome::Outcome;
use crate::domain::task::record::{Context, TaskRecord};
use crate::ids::TaskId;

impl Conversation {
    /// The context, once its dsh session may be opened. dsh would make a missing workspace, empty.
    pub fn context_to_follow(&self) -> Option<&Context> {
        self.wanted_context().filter(|_| !self.awaits_workspace() && self.ending.is_none())
    }

    pub(super) fn awaits_workspace(&self) -> bool {
        let has_steps =
            |first: &Entry| self.may_have_archive(first) || self.may_need_checkout(first);
        let awaits = |first: &Entry| first.workspace != Readiness::Ready && has_steps(first);
        self.runner.is_none() && self.entries.front().is_some_and(awaits)
    }

    fn may_have_archive(&self, entry: &Entry) -> bool {
        self.env.agent.archives_workspaces && !entry.run.is_fresh
    }

    pub(super) fn prepare_workspace(&mut self) {
        match self.entries[0].workspace {
            Readiness::Unknown if self.may_have_archive(&self.entries[0]) => {
                let first = &mut self.entries[0];
                first.workspace = Readiness::Restoring;
                let (task_id, context) = (first.id.clone(), first.stored().context.clone());
                self.env.effects.push(Effect::Restore { task_id, context });
            }
            // After a restore also where none is known, since the archive may have brought one.
            Readiness::Unknown | Readiness::Restored => self.check_out(),
            Readiness::Restoring | Readiness::CheckingOut | Readiness::Ready => {}
        }
    }

    pub fn restored(&mut self, task_id: &TaskId, restored: Restored) {
        let Some(first) = self.entries.front_mut().filter(|first| first.id == *task_id) else {
            return;
        };
        first.workspace = Readiness::Restored;
        match restored {
            Restored::Nothing => {}
            Restored::FromTask(source) => {
                first.run.continues = true;
                first.note("workspaceRestoredFrom", source.as_str());
            }
            Restored::Gone(why) => first.note("workspaceNotRestored", why),
            Restored::Failed(why) => {
                let problem = format!("The workspace is missing, and cannot be restored: {why}");
                self.finish(0, &Outcome::failed(&problem));
            }
        }
        self.advance();
    }

    pub(super) fn archive_workspace(&mut self) {
        let first = &self.entries[0];
        if self.env.agent.archives_workspaces && first.run.began {
            self.env.effects.push(Effect::Archive(Box::new(TaskRecord::clone(first.stored()))));
        }
    }
}
