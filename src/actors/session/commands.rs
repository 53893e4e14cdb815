//! What a session is told to do, always by way of the registry.

use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::oneshot;

use super::sequencer::Step;
use super::subscribers::{Listener, Rejection};
use super::{Input, Session};
use crate::a2a::A2aError;
use crate::actors::worker::Observation;
use crate::domain::task::{self, Admission, Conversation, IncomingMessage, NewTask, TaskRecord};

#[derive(Message)]
#[rtype("()")]
pub enum Command {
    Ask(Box<Ask>, Listener),
    Halt(oneshot::Sender<()>),
    /// The context has gone to another node.
    Abandon(oneshot::Sender<()>),
    /// The session is active in dsh, so follow it.
    Observe(Observation),
    Retire,
    #[cfg(test)]
    Panic,
}

/// The records are as the store had them. One without a run is a plugin-style task at rest, or one
/// from a remote store, and the session does not hold it.
pub enum Ask {
    Start(NewTask, IncomingMessage),
    Continue(TaskRecord, Box<IncomingMessage>),
    Watch(TaskRecord),
    Cancel(TaskRecord),
}

impl Ask {
    pub fn context(&self) -> &task::Context {
        match self {
            Self::Start(task, _) => &task.context,
            Self::Continue(record, _) | Self::Watch(record) | Self::Cancel(record) => {
                &record.context
            }
        }
    }
}

impl Command {
    pub fn reject(self, rejection: Rejection) {
        if let Self::Ask(_, listener) = self {
            listener.reject(rejection);
        }
    }
}

impl Session {
    pub(super) fn execute(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Ask(ask, listener) => self.answer(*ask, listener, ctx),
            Command::Halt(done) => {
                let dsh_stops_too = self.home.stops_with_relay;
                self.finish_with(|conversation| conversation.halt(dsh_stops_too), done, ctx)
            }
            Command::Abandon(done) => self.finish_with(Conversation::abandon, done, ctx),
            Command::Observe(observation) => self.observe(observation, ctx),
            Command::Retire => {
                self.retired = true;
                self.volatile.conversation = None;
                ctx.stop();
            }
            #[cfg(test)]
            Command::Panic => panic!("a test asked for it"),
        }
    }

    /// Ends the streams, and says when everything is written.
    fn finish_with(
        &mut self,
        last_step: impl FnOnce(&mut Conversation),
        done: oneshot::Sender<()>,
        ctx: &mut Context<Self>,
    ) {
        self.volatile.conversation.as_mut().map(last_step);
        self.carry_out_effects(ctx);
        self.volatile.finishing.push(done);
    }

    /// A task that has just been failed gets its diff first.
    pub(super) fn finish_if_asked(&mut self) {
        if self.volatile.conversation.as_ref().is_some_and(Conversation::is_ending) {
            return;
        }
        for done in std::mem::take(&mut self.volatile.finishing) {
            self.volatile.replying = None;
            self.sequencer.push(Step::DropSubscribers);
            self.sequencer.push(Step::Flush(done));
        }
    }

    fn answer(&mut self, ask: Ask, listener: Listener, ctx: &mut Context<Self>) {
        let Some(conversation) = &mut self.volatile.conversation else { return };
        match ask {
            Ask::Start(new_task, incoming) => {
                let admission = conversation.start_task(new_task, incoming);
                self.admit(admission, listener, ctx);
            }
            Ask::Continue(record, incoming) if conversation.has(&record.task.id) => {
                match conversation.continue_task(&record.task.id, *incoming).transpose() {
                    Some(admission) => self.admit(admission, listener, ctx),
                    None => self.volatile.replying = Some(listener),
                }
            }
            Ask::Continue(record, incoming) if record.run.is_none() => {
                let admission = conversation.reopen_task(record, *incoming);
                self.admit(admission, listener, ctx);
            }
            Ask::Watch(record)
                if let Some((view, backlog)) = conversation.view(&record.task.id) =>
            {
                self.sequencer.push(Step::Attach(Arc::new(view), backlog, listener));
            }
            Ask::Cancel(record) if let Some((view, _)) = conversation.view(&record.task.id) => {
                self.sequencer.push(Step::Attach(Arc::new(view), None, listener));
                conversation.cancel(&record.task.id);
            }
            Ask::Cancel(record) if record.run.is_none() => {
                self.sequencer.push(Step::Attach(Arc::new(record.clone()), None, listener));
                conversation.cancel_resting(record);
            }
            _ => self.sequencer.push(Step::Reject(listener, Rejection::NotLive)),
        }
    }

    pub(super) fn admit(
        &self,
        admission: Result<Admission, A2aError>,
        listener: Listener,
        ctx: &mut Context<Self>,
    ) {
        let admission = match admission {
            Ok(admission) => admission,
            Err(error) => {
                return self.sequencer.push(Step::Reject(listener, Rejection::Error(error)));
            }
        };
        let (task_id, message_id) =
            (admission.record.task.id.clone(), admission.key.message_id.clone());
        let (done, stored) = oneshot::channel();
        self.sequencer.push(Step::Admit(admission, listener, done));
        let report = async move {
            let stored = stored.await.unwrap_or(false);
            Input::report(move |conversation| conversation.admitted(&task_id, &message_id, stored))
        };
        Self::await_input(report, ctx);
    }
}
