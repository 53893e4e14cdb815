//! Gets each prompt into dsh exactly once.
//!
//! dsh does not always recognise a repeated prompt. So one is sent again only when a snapshot, asked
//! for after the earlier call ended, shows no trace of it.

use std::time::Duration;

use super::Runner;
use crate::domain::task::effect::{Call, Effect, Prompt};
use crate::domain::task::entry::Entry;
use crate::domain::task::environment::Environment;
use crate::domain::task::fold::Turn;
use crate::domain::task::outcome::Outcome;
use crate::domain::task::record::REQUEST_PREFIX;
use crate::dsh::{DshError, PromptMode};
use crate::time::Timestamp;

const MAX_FAILED_SENDS: u32 = 5;
/// An accepted prompt is in the log at once. After this long, look again.
const SIGHTING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Send {
    InFlight,
    /// The call is over, and the log has yet to show the prompt.
    Ended(Timestamp),
    /// As `Ended`, and a new snapshot is on its way.
    Doubted,
    /// The log showed it in dsh's queue.
    Seen,
}

impl Runner {
    /// Returns true once turns have taken every prompt.
    pub(super) fn deliver_prompts(&mut self, entry: &mut Entry, env: &mut Environment) -> bool {
        self.release_taken_prompts(entry);
        let mut all_taken = true;
        for (index, input) in entry.run.inputs.iter().enumerate() {
            let id = &input.request_id;
            if self.fold.has_taken(id) {
                continue;
            }
            all_taken = false;
            if let Some(item) = self.fold.queued_prompts().find(|item| item.source.rpc_id == *id) {
                self.sends.insert(id.clone(), Send::Seen);
                // After a cancel, an error or a crash, dsh leaves its queue alone until something is
                // added. Taking the prompt out has it sent again.
                if self.is_quiet(env) {
                    env.call(Call::RemoveQueued { item_id: item.id.clone() });
                }
                continue;
            }
            let steers = index > 0;
            match self.sends.get(id) {
                Some(Send::Ended(at)) if env.now.since(*at) >= SIGHTING_TIMEOUT => env.refollow(),
                Some(Send::InFlight | Send::Ended(_) | Send::Doubted) => {}
                _ if input.unsaved || !self.baseline_saved || (steers && !self.fold.began()) => {}
                _ if !steers && self.remove_leftovers(entry, env) => {}
                None | Some(Send::Seen) => {
                    let joins = steers && self.fold.turn != Turn::Foreign;
                    let mode = if joins { PromptMode::Steer } else { PromptMode::Queue };
                    let (pieces, workspace) =
                        (input.pieces.clone(), entry.stored().context.workspace.clone());
                    let prompt = Prompt { request_id: id.clone(), mode, pieces, workspace };
                    env.effects.push(Effect::Prompt(prompt));
                    self.sends.insert(id.clone(), Send::InFlight);
                }
            }
            break;
        }
        all_taken
    }

    /// Prompts of ended tasks that are still parked in dsh would run ahead of ours.
    fn remove_leftovers(&self, entry: &Entry, env: &mut Environment) -> bool {
        let is_current = |id: &str| entry.run.inputs.iter().any(|input| input.request_id == id);
        let mut any = false;
        for item in self.fold.log.queued() {
            if item.source.rpc_id.starts_with(REQUEST_PREFIX) && !is_current(&item.source.rpc_id) {
                env.call(Call::RemoveQueued { item_id: item.id.clone() });
                any = true;
            }
        }
        any
    }

    /// Attachments can be large, and a taken prompt is never sent again.
    pub(super) fn release_taken_prompts(&mut self, entry: &mut Entry) {
        for input in
            entry.run.inputs.iter_mut().filter(|input| self.fold.has_taken(&input.request_id))
        {
            input.pieces = Vec::new();
            self.sends.remove(&input.request_id);
        }
    }

    /// Returns an outcome when the task cannot go on without this prompt.
    pub fn prompted(
        &mut self,
        entry: &mut Entry,
        request_id: &str,
        result: Result<(), DshError>,
        env: &mut Environment,
    ) -> Option<Outcome> {
        let send = self.sends.get_mut(request_id).filter(|send| **send == Send::InFlight)?;
        *send = Send::Ended(env.now);
        let problem = match result {
            Ok(()) => return None,
            Err(DshError::Refused(refusal)) => format!("dsh refused the message: {refusal}"),
            Err(error) if self.failed_sends >= MAX_FAILED_SENDS => error.to_string(),
            Err(_) => {
                self.failed_sends += 1;
                env.refollow();
                return None;
            }
        };
        self.sends.remove(request_id);
        let index = entry.run.inputs.iter().position(|input| input.request_id == request_id)?;
        if index == 0 {
            return Some(Outcome::failed(&problem));
        }
        let message_id = entry.run.inputs.remove(index).message_id;
        self.report_undelivered(entry, &format!("message {message_id}: {problem}"), env);
        None
    }

    pub fn doubt_sends(&mut self) {
        for send in self.sends.values_mut().filter(|send| matches!(send, Send::Ended(_))) {
            *send = Send::Doubted;
        }
    }

    pub(super) fn resend_what_never_arrived(&mut self) {
        self.sends.retain(|_, send| *send != Send::Doubted);
    }

    /// Whether a prompt may yet turn up in the log.
    pub(super) fn has_unsighted_send(&self) -> bool {
        self.sends.iter().any(|(id, send)| *send != Send::Seen && !self.fold.has_taken(id))
    }
}
