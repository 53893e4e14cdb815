//! What the tasks of a conversation share: the agent, the time, what is known of dsh, and the effects so far.

use std::sync::Arc;

use crate::domain::agent::AgentProfile;
use crate::domain::audit::Entry;
use crate::domain::rules::DecidedBy;
use crate::domain::task::effect::{Call, Effect};
use crate::domain::task::record::{OpenRequest, TaskRecord};
use crate::dsh::request::{Request, Verdict};
use crate::time::Timestamp;

#[derive(Debug)]
pub struct Environment {
    pub agent: Arc<AgentProfile>,
    pub now: Timestamp,
    pub effects: Vec<Effect>,
    /// The follow stream is open and caught up.
    pub synced: bool,
    /// Why it is not.
    pub outage_cause: String,
    /// The session's working folder, as dsh has it.
    pub cwd: String,
    /// The session's requests that dsh has sent on the current link, oldest first.
    pub requests: Vec<OpenRequest>,
    in_flight: Vec<Call>,
    /// Not repeated before the next tick, to give the log time to show their effect.
    recent: Vec<Call>,
}

impl Environment {
    pub fn new(agent: Arc<AgentProfile>, now: Timestamp) -> Self {
        Self {
            agent,
            now,
            effects: Vec::new(),
            synced: false,
            outage_cause: "the link to dsh is down".to_owned(),
            cwd: String::new(),
            requests: Vec::new(),
            in_flight: Vec::new(),
            recent: Vec::new(),
        }
    }

    /// Asks for `call`, unless it is under way or was just made. Returns whether it did.
    pub fn call(&mut self, call: Call) -> bool {
        let is_new = !self.in_flight.contains(&call) && !self.recent.contains(&call);
        if is_new {
            self.in_flight.push(call.clone());
            self.effects.push(Effect::Call(call));
        }
        is_new
    }

    /// Gives the relay's own answer, for the sake of that task.
    pub fn answer(
        &mut self,
        task: &TaskRecord,
        request: &Request,
        (verdict, cause): (Verdict, DecidedBy),
    ) {
        let entry = Entry::of_verdict(request, &verdict).decided_by(cause);
        if self.call(Call::Answer { request_id: request.request_id.clone(), verdict }) {
            let entry =
                entry.agent(&self.agent.id).session(&task.context.session_id).task(&task.task.id);
            self.effects
                .push(Effect::Audit(Box::new(entry.with("owner", task.context.owner.as_stored()))));
        }
    }

    pub fn call_ended(&mut self, call: &Call) {
        self.in_flight.retain(|other| other != call);
        self.recent.push(call.clone());
    }

    pub fn has_calls_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn allow_repeats(&mut self) {
        self.recent.clear();
    }

    pub fn forget_request(&mut self, request_id: &str) {
        self.requests.retain(|pending| pending.request.request_id != request_id);
    }

    pub fn refollow(&mut self) {
        self.effects.push(Effect::Refollow);
    }
}
