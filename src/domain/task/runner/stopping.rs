//! Cancels a task: its turn, what it has in dsh's queue, its goal, its jobs and its subagents.
//!
//! Stopping a job or a subagent makes dsh wake the agent with a report. The fold knows that turn for
//! ours, so the next round here stops it too.

use std::time::Duration;

use super::Runner;
use super::delivery::Send;
use crate::domain::task::effect::Call;
use crate::domain::task::entry::Entry;
use crate::domain::task::environment::Environment;
use crate::domain::task::fold::Turn;
use crate::ids::SessionId;

/// How long stragglers may hold up a cancel once the turn itself has stopped.
const PATIENCE: Duration = Duration::from_secs(10);

impl Runner {
    /// Returns true once nothing is left to stop.
    pub(super) fn stop_everything(&mut self, entry: &mut Entry, env: &mut Environment) -> bool {
        if !env.synced {
            return !self.replaying && self.sends.is_empty() && !self.fold.began();
        }
        self.follow_children(entry, env);
        if self.is_quiet(env) {
            self.fold.job_report_due = false;
        }
        for item in self.fold.queued_prompts() {
            self.sends.insert(item.source.rpc_id.clone(), Send::Seen);
        }
        let calls = self.calls_that_stop(&entry.stored().context.session_id);
        let stopped = calls.is_empty() && !self.fold.expects_a_turn() && !self.has_unsighted_send();
        for call in calls {
            env.call(call);
        }
        let out_of_patience =
            env.now.since(*self.stopping_since.get_or_insert(env.now)) >= PATIENCE;
        let sending = self.sends.values().any(|send| *send == Send::InFlight);
        stopped || (out_of_patience && self.fold.turn != Turn::Ours && !sending)
    }

    fn calls_that_stop(&self, session_id: &SessionId) -> Vec<Call> {
        let queued = self.fold.queued_prompts().chain(self.fold.queued_reports());
        let mut calls: Vec<_> =
            queued.map(|item| Call::RemoveQueued { item_id: item.id.clone() }).collect();
        if self.fold.turn == Turn::Ours {
            calls.push(Call::CancelTurn);
        } else if let Some(goal) = &self.fold.goal {
            calls.push(Call::PauseGoal { id: goal.id.clone(), revision: goal.revision });
        }
        for (agent_id, activity) in self.activities(session_id) {
            calls.extend(activity.jobs.iter().map(|job_id| Call::KillJob {
                session_id: agent_id.clone(),
                job_id: job_id.clone(),
            }));
            let is_parent = |id: &SessionId| self.parent_of(agent_id) == Some(id);
            calls.extend(activity.background_children().filter(|child| !is_parent(&child.id)).map(
                |child| Call::InterruptChild {
                    parent_id: agent_id.clone(),
                    child_id: child.id.clone(),
                },
            ));
        }
        calls
    }
}
