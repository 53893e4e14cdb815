//! Offers dsh's approvals and questions to the caller, one at a time, and carries the reply back.

use std::time::Duration;

use uuid::Uuid;

use super::Runner;
use crate::a2a::{A2aError, Message, TaskState};
use crate::domain::rules::DecidedBy;
use crate::domain::task::effect::{Admission, Call, Effect};
use crate::domain::task::entry::Entry;
use crate::domain::task::environment::Environment;
use crate::domain::task::record::{MessageKey, OpenRequest};
use crate::domain::task::reply;
use crate::domain::task::update::Details;
use crate::dsh::DshError;
use crate::dsh::request::{Approval, Ask, Verdict};
use crate::time::Timestamp;

/// How long a reply waits for the link to come back before it is handed back to the caller.
const LINK_PATIENCE: Duration = Duration::from_secs(10);

/// A reply on its way to dsh.
#[derive(Debug)]
pub struct Answering {
    request_id: String,
    verdict: Verdict,
    message: Message,
    key: MessageKey,
    since: Timestamp,
    sent: bool,
}

impl Runner {
    pub(super) fn handle_requests(&mut self, entry: &mut Entry, env: &mut Environment) {
        self.close_settled_request(entry, env);
        if let Some(OpenRequest { request, since }) = entry.run.open_request.as_deref() {
            if self.answering.is_none() && env.now.since(*since) >= env.agent.request_timeout {
                env.answer(entry.stored(), request, (reply::decline(request), DecidedBy::Timeout));
            }
            return;
        }
        let next = env.requests.iter().find(|pending| self.fold.awaits(&pending.request));
        let Some(mut request) = next.map(|pending| pending.request.clone()) else { return };
        let unattended = entry.run.unattended || env.agent.unattended;
        if let Some(verdict) = env.agent.automatic_verdict(&request, unattended) {
            return env.answer(entry.stored(), &request, verdict);
        }
        // An attached dsh has no plugin to add them.
        if let Ask::Approval(approval @ Approval { arguments: None, .. }) = &mut request.ask
            && let Some(call) = self
                .fold
                .activity
                .open_calls()
                .find(|call| approval.call_id.as_ref() == Some(&call.call_id))
        {
            approval.set_arguments(&call.arguments);
        }
        let (parts, reason) = reply::present(&request, env.agent.style);
        let message = entry.agent_message(&Uuid::new_v4().to_string(), parts);
        entry.run.open_request = Some(Box::new(OpenRequest { request, since: env.now }));
        entry.run.last_reply.get_or_insert_default();
        let details = Details::because(Some(reason));
        entry.change_state(TaskState::InputRequired, Some(message), details, env);
    }

    /// Takes a caller's reply to the offer. [`Effect::Replied`] says later how it fared.
    pub fn reply(
        &mut self,
        open: &OpenRequest,
        message: Message,
        key: MessageKey,
        env: &Environment,
    ) -> Result<(), A2aError> {
        if self.answering.is_some() {
            return Err(A2aError::Busy(
                "another reply to this request is being delivered".to_owned(),
            ));
        }
        let verdict = reply::read(&open.request, &message, env.agent.style)?;
        let request_id = open.request.request_id.clone();
        self.answering = Some(Box::new(Answering {
            request_id,
            verdict,
            message,
            key,
            since: env.now,
            sent: false,
        }));
        Ok(())
    }

    /// dsh takes an answer only from a socket to which it has sent the request.
    pub(super) fn deliver_reply(&mut self, env: &mut Environment) {
        let Some(answering) = self.answering.as_mut().filter(|answering| !answering.sent) else {
            return;
        };
        let request_id = answering.request_id.clone();
        if env.synced && env.requests.iter().any(|pending| pending.request.request_id == request_id)
        {
            answering.sent =
                env.call(Call::Answer { request_id, verdict: answering.verdict.clone() });
        } else if env.now.since(answering.since) >= LINK_PATIENCE {
            self.hand_back(&env.outage_cause.clone(), env);
        }
    }

    pub fn answered(
        &mut self,
        entry: &mut Entry,
        request_id: &str,
        result: &Result<(), DshError>,
        env: &mut Environment,
    ) {
        match result {
            Ok(()) => self.request_gone(entry, request_id, env),
            Err(error)
                if self
                    .answering
                    .as_ref()
                    .is_some_and(|a| a.sent && a.request_id == request_id) =>
            {
                self.hand_back(&error.to_string(), env);
            }
            Err(_) => {}
        }
    }

    /// Someone else answered, or dsh took the request back.
    pub fn withdrawn(&mut self, entry: &mut Entry, request_id: &str, env: &mut Environment) {
        if self.answering.as_ref().is_some_and(|answering| answering.request_id == request_id) {
            self.fail_reply("the request was withdrawn", env);
        }
        self.request_gone(entry, request_id, env);
    }

    /// The log can show that a request is settled before the call that settled it returns.
    pub(super) fn close_settled_request(&mut self, entry: &mut Entry, env: &mut Environment) {
        if let Some(open) =
            entry.run.open_request.as_ref().filter(|open| !self.fold.awaits(&open.request))
        {
            let request_id = open.request.request_id.clone();
            env.forget_request(&request_id);
            self.request_gone(entry, &request_id, env);
        }
    }

    fn request_gone(&mut self, entry: &mut Entry, request_id: &str, env: &mut Environment) {
        if entry.run.open_request.take_if(|open| open.request.request_id == request_id).is_none() {
            return;
        }
        let delivered = self.answering.take_if(|answering| answering.sent);
        self.fail_reply("the request was settled by someone else", env);
        entry.change_state(TaskState::Working, None, Details::default(), env);
        if let Some(Answering { message, key, .. }) = delivered.map(|it| *it) {
            entry.run.last_reply = Some(message.text());
            entry.add_message(message, Vec::new());
            let admission = Admission { record: entry.revise(), key, turns_ahead: 0 };
            env.effects.push(Effect::Replied(Ok(admission)));
        }
        while let Some(update) = self.held.pop() {
            entry.publish(update, env);
        }
    }

    fn hand_back(&mut self, cause: &str, env: &mut Environment) {
        self.answering = None;
        let problem =
            format!("the reply did not reach dsh, and the request is still waiting: {cause}");
        env.effects.push(Effect::Replied(Err(A2aError::Unavailable(problem))));
    }

    pub fn fail_reply(&mut self, why: &str, env: &mut Environment) {
        if self.answering.take().is_some() {
            let error = A2aError::params("message", format!("{why} before this reply arrived"));
            env.effects.push(Effect::Replied(Err(error)));
        }
    }
}
