//! Offers dsh's approvals and questions to the caller, one at a time, and carries the reply back.

use std::time::Duration;

use uuid::Uuid;

use super::Runner;
use crate::a2a::{A2aError, Message, TaskState};
use crate::domain::task::conversation::Scene;
use crate::domain::task::effect::{Admission, Call, Effect};
use crate::domain::task::entry::Entry;
use crate::domain::task::record::{MessageKey, Offer};
use crate::domain::task::reply;
use crate::domain::task::update::Details;
use crate::dsh::DshError;
use crate::dsh::request::Verdict;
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
    pub(super) fn handle_requests(&mut self, entry: &mut Entry, scene: &mut Scene) {
        self.close_settled_offer(entry, scene);
        if let Some(Offer { request, since }) = &entry.run.offer {
            if self.answering.is_none() && scene.now.since(*since) >= scene.agent.request_timeout {
                scene.answer(request, reply::decline(request));
            }
            return;
        }
        let next = scene.requests.iter().find(|pending| self.fold.awaits(&pending.request));
        let Some(request) = next.map(|pending| pending.request.clone()) else { return };
        if let Some(verdict) = scene.agent.automatic_verdict(&request.ask) {
            return scene.answer(&request, verdict);
        }
        let (parts, reason) = reply::present(&request, scene.agent.style);
        let message = entry.say(&Uuid::new_v4().to_string(), parts);
        entry.run.offer = Some(Offer { request, since: scene.now });
        entry.run.last_reply.get_or_insert_default();
        let details = Details::because(Some(reason));
        entry.change_state(TaskState::InputRequired, Some(message), details, scene);
    }

    /// Takes a caller's reply to the offer. [`Effect::Replied`] says later how it fared.
    pub fn reply(
        &mut self,
        offer: &Offer,
        message: Message,
        key: MessageKey,
        scene: &Scene,
    ) -> Result<(), A2aError> {
        if self.answering.is_some() {
            return Err(A2aError::Busy(
                "another reply to this request is being delivered".to_owned(),
            ));
        }
        let verdict = reply::read(&offer.request, &message, scene.agent.style)?;
        let request_id = offer.request.request_id.clone();
        self.answering =
            Some(Answering { request_id, verdict, message, key, since: scene.now, sent: false });
        Ok(())
    }

    /// dsh takes an answer only from a socket to which it has sent the request.
    pub(super) fn deliver_reply(&mut self, scene: &mut Scene) {
        let Some(answering) = self.answering.as_mut().filter(|answering| !answering.sent) else {
            return;
        };
        let request_id = answering.request_id.clone();
        if scene.synced
            && scene.requests.iter().any(|pending| pending.request.request_id == request_id)
        {
            answering.sent =
                scene.call(Call::Answer { request_id, verdict: answering.verdict.clone() });
        } else if scene.now.since(answering.since) >= LINK_PATIENCE {
            self.hand_back(&scene.trouble.clone(), scene);
        }
    }

    pub fn answered(
        &mut self,
        entry: &mut Entry,
        request_id: &str,
        result: &Result<(), DshError>,
        scene: &mut Scene,
    ) {
        match result {
            Ok(()) => self.request_gone(entry, request_id, scene),
            Err(error)
                if self
                    .answering
                    .as_ref()
                    .is_some_and(|a| a.sent && a.request_id == request_id) =>
            {
                self.hand_back(&error.to_string(), scene);
            }
            Err(_) => {}
        }
    }

    /// Someone else answered, or dsh took the request back.
    pub fn withdrawn(&mut self, entry: &mut Entry, request_id: &str, scene: &mut Scene) {
        if self.answering.as_ref().is_some_and(|answering| answering.request_id == request_id) {
            self.fail_reply("the request was withdrawn", scene);
        }
        self.request_gone(entry, request_id, scene);
    }

    /// The log can show that a request is settled before the call that settled it returns.
    pub(super) fn close_settled_offer(&mut self, entry: &mut Entry, scene: &mut Scene) {
        if let Some(offer) =
            entry.run.offer.as_ref().filter(|offer| !self.fold.awaits(&offer.request))
        {
            let request_id = offer.request.request_id.clone();
            scene.forget_request(&request_id);
            self.request_gone(entry, &request_id, scene);
        }
    }

    fn request_gone(&mut self, entry: &mut Entry, request_id: &str, scene: &mut Scene) {
        if entry.run.offer.take_if(|offer| offer.request.request_id == request_id).is_none() {
            return;
        }
        let delivered = self.answering.take_if(|answering| answering.sent);
        self.fail_reply("the request was settled by someone else", scene);
        entry.change_state(TaskState::Working, None, Details::default(), scene);
        if let Some(Answering { message, key, .. }) = delivered {
            entry.run.last_reply = Some(message.text());
            entry.hear(message, Vec::new());
            let admission = Admission { record: entry.revise(), key, turns_ahead: 0 };
            scene.effects.push(Effect::Replied(Ok(admission)));
        }
        while let Some(update) = self.held.pop() {
            entry.publish(update, scene);
        }
    }

    fn hand_back(&mut self, cause: &str, scene: &mut Scene) {
        self.answering = None;
        let problem =
            format!("the reply did not reach dsh, and the request is still waiting: {cause}");
        scene.effects.push(Effect::Replied(Err(A2aError::Unavailable(problem))));
    }

    pub fn fail_reply(&mut self, why: &str, scene: &mut Scene) {
        if self.answering.take().is_some() {
            let error = A2aError::params("message", format!("{why} before this reply arrived"));
            scene.effects.push(Effect::Replied(Err(error)));
        }
    }
}
