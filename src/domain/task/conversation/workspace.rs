//! With archives, a task's workspace is restored before dsh gets the task, and archived at its end.

use super::Conversation;
use crate::domain::task::effect::{Effect, Restored};
use crate::domain::task::entry::Readiness;
use crate::domain::task::outcome::Outcome;
use crate::domain::task::record::{Context, TaskRecord};
use crate::ids::TaskId;

impl Conversation {
    /// The context, once its dsh session may be opened. dsh would make a missing workspace, empty.
    pub fn context_to_follow(&self) -> Option<&Context> {
        self.wanted_context().filter(|_| !self.awaits_workspace())
    }

    pub(super) fn awaits_workspace(&self) -> bool {
        self.env.agent.archives_workspaces
            && self.runner.is_none()
            && self
                .entries
                .front()
                .is_some_and(|first| !first.run.is_fresh && first.workspace != Readiness::Ready)
    }

    pub(super) fn restore_workspace(&mut self) {
        let first = &mut self.entries[0];
        if std::mem::replace(&mut first.workspace, Readiness::Restoring) == Readiness::Unknown {
            let (task_id, context) = (first.id.clone(), first.stored().context.clone());
            self.env.effects.push(Effect::Restore { task_id, context });
        }
    }

    pub fn restored(&mut self, task_id: &TaskId, restored: Restored) {
        let Some(first) = self.entries.front_mut().filter(|first| first.id == *task_id) else {
            return;
        };
        (first.workspace, self.lost_since) = (Readiness::Ready, self.env.now);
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
