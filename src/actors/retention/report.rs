//! What a round of retention or an erasure has removed, or a dry run would.

use serde::{Deserialize, Serialize};

use crate::domain::task::{Context, TaskRecord};
use crate::ids::{AgentId, CallerId, ContextId, TaskId};
use crate::stores::files::Removed;

/// Of each kind, and of the problems.
const NAMED: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub tasks: u64,
    pub contexts: u64,
    pub files: u64,
    pub audit_entries: u64,
    /// Of files, workspaces and dsh's sessions and uploads. A dry run leaves out dsh's.
    pub bytes: u64,
    pub first_tasks: Vec<Named<TaskId>>,
    pub first_contexts: Vec<Named<ContextId>>,
    /// Something is left that should have gone.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Named<Id> {
    pub id: Id,
    pub caller: CallerId,
    pub agent: AgentId,
}

impl Report {
    pub(super) fn add_task(&mut self, TaskRecord { task, context, .. }: &TaskRecord) {
        self.tasks += 1;
        push(&mut self.first_tasks, Named::of(task.id.clone(), context));
    }

    pub(super) fn add_context(&mut self, context: &Context) {
        let id = context.id.trim_start_matches(Context::DETACHED).into();
        self.contexts += 1;
        push(&mut self.first_contexts, Named::of(id, context));
    }

    pub(super) fn add_files(&mut self, Removed { files, bytes }: Removed) {
        (self.files, self.bytes) = (self.files + files, self.bytes + bytes);
    }

    pub fn add_problem(&mut self, problem: String) {
        if !self.problems.contains(&problem) {
            push(&mut self.problems, problem);
        }
    }

    pub fn add(&mut self, other: Self) {
        self.tasks += other.tasks;
        self.contexts += other.contexts;
        self.audit_entries += other.audit_entries;
        self.add_files(Removed { files: other.files, bytes: other.bytes });
        other.first_tasks.into_iter().for_each(|it| push(&mut self.first_tasks, it));
        other.first_contexts.into_iter().for_each(|it| push(&mut self.first_contexts, it));
        other.problems.into_iter().for_each(|it| self.add_problem(it));
    }
}

impl<Id> Named<Id> {
    fn of(id: Id, context: &Context) -> Self {
        Self { id, caller: context.owner.clone(), agent: context.agent.clone() }
    }
}

fn push<T>(list: &mut Vec<T>, item: T) {
    list.extend((list.len() < NAMED).then_some(item));
}
