//! What callers can do to a conversation: send a message, and cancel a task.

use super::Conversation;
use crate::a2a::{A2aError, Message, Part, Task, TaskState, Version};
use crate::config::Style;
use crate::domain::repo::RepoRequest;
use crate::domain::task::effect::{Admission, Effect};
use crate::domain::task::entry::{Entry, RunOutput};
use crate::domain::task::outcome::Outcome;
use crate::domain::task::prompt::Piece;
use crate::domain::task::record::{Context, MessageKey, StopCause, TaskRecord};
use crate::domain::task::reply;
use crate::domain::task::update::Update;
use crate::ids::TaskId;

/// A caller's message, checked and ready for dsh.
#[derive(Clone, Debug)]
pub struct IncomingMessage {
    pub message: Message,
    pub key: MessageKey,
    pub pieces: Vec<Piece>,
    pub origin: Origin,
}

/// What a new task starts from.
#[derive(Clone, Debug)]
pub struct NewTask {
    pub context: Context,
    pub task_id: TaskId,
    pub tenant: String,
    /// The context has had tasks, here or on another node.
    pub continues: bool,
    pub repo: Option<Box<RepoRequest>>,
}

/// What the request that carried a message says besides.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// Where the caller reaches the A2A routes.
    pub base_url: String,
    pub traceparent: Option<String>,
    pub is_in_langfuse: bool,
    /// Push notifications are written in it.
    pub version: Version,
    /// Nobody will reply to a request.
    pub unattended: bool,
}

impl Conversation {
    pub fn has(&self, task_id: &TaskId) -> bool {
        self.index_of(task_id).is_some()
    }

    /// The task as it is now, and what else a new subscriber needs to be up to date.
    pub fn view(&self, task_id: &TaskId) -> Option<(TaskRecord, Option<Update>)> {
        let index = self.index_of(task_id)?;
        let runner = self.runner.as_ref().filter(|_| index == 0);
        Some((self.entries[index].view(), runner.and_then(|runner| runner.text_so_far(&self.env))))
    }

    pub fn start_task(
        &mut self,
        NewTask { context, task_id, tenant, continues, repo }: NewTask,
        incoming: IncomingMessage,
    ) -> Result<Admission, A2aError> {
        let task = Task { id: task_id, context_id: context.id.clone(), ..Task::default() };
        let record = TaskRecord {
            context,
            task,
            created_at: self.env.now,
            revision: 0,
            traceparent: None,
            is_in_langfuse: false,
            tenant,
            run: None,
        };
        self.enqueue(record, TaskState::Submitted, (continues, repo), incoming)
    }

    /// Plugin style: a message to a task whose last turn has ended.
    pub fn reopen_task(
        &mut self,
        record: TaskRecord,
        incoming: IncomingMessage,
    ) -> Result<Admission, A2aError> {
        refuse_stray_reply(&incoming.message, None)?;
        self.enqueue(record, TaskState::Working, (true, None), incoming)
    }

    fn enqueue(
        &mut self,
        record: TaskRecord,
        state: TaskState,
        (continues, repo): (bool, Option<Box<RepoRequest>>),
        incoming: IncomingMessage,
    ) -> Result<Admission, A2aError> {
        let limit = self.env.agent.queued_tasks;
        if self.entries.len() > limit {
            let problem =
                format!("{limit} tasks are waiting in this context (limits.queued_tasks)");
            return Err(A2aError::Busy(problem));
        }
        if self.entries.is_empty() && !self.env.synced {
            self.lost_since = self.env.now;
        }
        let mut entry = Entry::new(TaskRecord {
            traceparent: incoming.origin.traceparent,
            is_in_langfuse: incoming.origin.is_in_langfuse,
            ..record
        });
        let notice = self.waiting_notice(&entry);
        entry.set_status(state, notice, &self.env);
        (entry.run.unattended, entry.run.repo) = (incoming.origin.unattended, repo);
        (entry.run.queued_at, entry.run.base_url) = (self.env.now, incoming.origin.base_url);
        (entry.run.continues, entry.run.is_fresh) =
            (continues, !continues && incoming.message.context_id.is_empty());
        entry.run.inputs = vec![entry.add_message(incoming.message, incoming.pieces)];
        let admission = Admission { record: entry.revise(), key: incoming.key, turns_ahead: 0 };
        // Most contexts only ever hold one, and the default is room for four.
        self.entries.reserve_exact(1);
        self.entries.push_back(entry);
        Ok(admission)
    }

    /// For a task that queues behind a request, which its sender may have meant to answer.
    fn waiting_notice(&self, entry: &Entry) -> Option<Message> {
        let is_standard = self.env.agent.style == Style::Standard;
        let id = &self
            .entries
            .front()
            .filter(|first| is_standard && first.run.open_request.is_some())?
            .id;
        let text = format!(
            "This task waits for the task {id}, which has asked for a reply. To reply, send a message with that taskId."
        );
        let notice = entry.agent_message(&format!("{}-waiting", entry.id), vec![Part::text(text)]);
        Some(Message { reference_task_ids: vec![id.to_string()], ..notice })
    }

    /// A message to an unfinished task. `None` means that it is a reply on its way to dsh, and
    /// [`Effect::Replied`] follows.
    pub fn continue_task(
        &mut self,
        task_id: &TaskId,
        incoming: IncomingMessage,
    ) -> Result<Option<Admission>, A2aError> {
        let index =
            self.index_of(task_id).ok_or_else(|| A2aError::TaskNotFound(task_id.clone()))?;
        let entry = &mut self.entries[index];
        let IncomingMessage { message, key, pieces, origin } = incoming;
        if entry.run.stop.is_some() {
            return Err(A2aError::Unsupported("the task is being canceled".to_owned()));
        }
        // In the plugin style the task goes on after a turn that has succeeded.
        let is_final = |it: &&Outcome| self.env.agent.style == Style::Standard || !it.succeeded();
        if let Some(outcome) = self.ending.as_ref().filter(|_| index == 0).filter(is_final) {
            return Err(A2aError::finished(outcome.state));
        }
        if entry.stored().task.history.iter().any(|known| known.message_id == message.message_id) {
            return Err(A2aError::Busy("a message with this messageId is being stored".to_owned()));
        }
        if let (Some(open), Some(runner)) = (&entry.run.open_request, &mut self.runner) {
            runner.reply(open, message, key, &self.env)?;
            entry.run.unattended |= origin.unattended;
            self.advance();
            return Ok(None);
        }
        let standard = self.env.agent.style == Style::Standard;
        refuse_stray_reply(&message, entry.run.last_reply.as_deref().filter(|_| standard))?;
        let limit = self.env.agent.queued_tasks;
        let waiting = entry.run.inputs.iter().skip(1).chain(&entry.run.later);
        if waiting.filter(|input| !input.pieces.is_empty()).count() >= limit {
            let problem =
                format!("{limit} messages are waiting in this task (limits.queued_tasks)");
            return Err(A2aError::Busy(problem));
        }
        entry.run.unattended |= origin.unattended;
        let input = entry.add_message(message, pieces);
        if standard { &mut entry.run.inputs } else { &mut entry.run.later }.push(input);
        Ok(Some(Admission { record: entry.revise(), key, turns_ahead: entry.run.later.len() }))
    }

    /// Says whether an [`Admission`] was stored.
    pub fn admitted(&mut self, task_id: &TaskId, message_id: &str, stored: bool) {
        let Some(index) = self.index_of(task_id) else { return };
        let entry = &mut self.entries[index];
        let opens_run = !entry.is_admitted() && entry.run.inputs[0].message_id == message_id;
        let mut inputs = entry.run.inputs.iter_mut().chain(&mut entry.run.later);
        let Some(input) = inputs.find(|input| input.message_id == message_id) else { return };
        input.unsaved = false;
        if !stored && opens_run {
            self.entries.remove(index);
        } else if !stored {
            entry.forget(message_id);
        } else if opens_run && self.env.agent.style == Style::Plugin {
            (0..index).rev().for_each(|earlier| self.stop(earlier, StopCause::Superseded));
        }
        self.advance();
    }

    pub fn cancel(&mut self, task_id: &TaskId) {
        if let Some(index) = self.index_of(task_id) {
            self.stop(index, StopCause::Requested);
            self.advance();
        }
    }

    /// Plugin style: cancels a task whose last turn has ended.
    pub fn cancel_resting(&mut self, record: TaskRecord) {
        let outcome = Outcome::stopped(StopCause::Requested);
        Entry::new(record).finish(&outcome, &RunOutput::default(), &mut self.env);
    }

    fn stop(&mut self, index: usize, cause: StopCause) {
        let entry = &mut self.entries[index];
        match self.runner.as_mut().filter(|_| index == 0) {
            _ if entry.run.stop.is_some() => {}
            None => {
                // It ends only after its diff, and a restart meanwhile must not run it.
                if entry.has_checkout {
                    entry.run.stop = Some(cause);
                    self.env.effects.push(Effect::Save(entry.revise()));
                }
                self.finish(index, &Outcome::stopped(cause));
            }
            Some(runner) => {
                runner.fail_reply("the task was canceled", &mut self.env);
                entry.run.stop = Some(cause);
                self.env.effects.push(Effect::Save(entry.revise()));
            }
        }
    }
}

/// A reply that comes twice, or too late, must not reach the agent as an instruction.
fn refuse_stray_reply(message: &Message, last_reply: Option<&str>) -> Result<(), A2aError> {
    let text = message.text();
    let repeats =
        |last: &str| reply::decision_in(&text).is_some() || (!last.is_empty() && last == text);
    if reply::has_reply_data(message) || last_reply.is_some_and(repeats) {
        return Err(reply::nothing_waits());
    }
    Ok(())
}
