//! An unfinished task in memory, and the changes that callers can see on it.

use std::sync::Arc;

use serde_json::Value;
use uuid::Uuid;

use super::effect::Effect;
use super::environment::Environment;
use super::outcome::Outcome;
use super::prompt::Piece;
use super::record::{ANSWER_ID, Input, REQUEST_PREFIX, Run, TaskRecord};
use super::update::{Details, StateChange, Update, answer_artifact};
use crate::a2a::{Artifact, Content, Message, Part, Role, TaskState, TaskStatus};
use crate::config::Style;
use crate::domain::repo::REPO_KEY;
use crate::dsh::event::Usage;
use crate::ids::TaskId;

const NOT_DELIVERED: &str = "notDelivered";
/// The agent has no memory of the context's earlier tasks.
pub const RESTARTED: &str = "conversationRestarted";

/// What a run produced, for its closing update.
#[derive(Default)]
pub struct RunOutput<'a> {
    pub text: &'a str,
    pub usage: Option<Usage>,
    pub running_jobs: &'a [String],
}

#[derive(Debug)]
pub struct Entry {
    pub id: TaskId,
    /// Its `run` is kept beside it, where it need not be an `Option`.
    record: TaskRecord,
    pub run: Run,
    pub workspace: Readiness,
    /// Its run ends with a diff.
    pub has_checkout: bool,
    /// Its run has been given a worker.
    pub is_leased: bool,
}

/// How far the workspace has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    Unknown,
    Restoring,
    Restored,
    CheckingOut,
    Ready,
}

impl Entry {
    pub fn new(mut record: TaskRecord) -> Self {
        let mut run = record.run.take().unwrap_or_default();
        // The memory store hands back the very record that was on its way to it.
        run.inputs.iter_mut().chain(&mut run.later).for_each(|input| input.unsaved = false);
        Self {
            id: record.task.id.clone(),
            record,
            run,
            workspace: Readiness::Unknown,
            has_checkout: false,
            is_leased: false,
        }
    }

    pub fn stored(&self) -> &TaskRecord {
        &self.record
    }

    /// False until the write that acknowledges the task is done.
    pub fn is_admitted(&self) -> bool {
        self.run.inputs.first().is_none_or(|input| !input.unsaved)
    }

    /// The task as it is now, for a reader.
    pub fn view(&self) -> TaskRecord {
        TaskRecord { run: Some(self.run.clone()), ..self.record.clone() }
    }

    /// The task as it is now, for the store.
    pub fn revise(&mut self) -> Arc<TaskRecord> {
        self.record.revision = self.record.revision.saturating_add(1);
        let run = Some(self.run.clone()).filter(|run| !run.inputs.is_empty());
        Arc::new(TaskRecord { run, ..self.record.clone() })
    }

    /// Puts a caller's message in the history, and returns it as a prompt.
    pub fn add_message(&mut self, mut message: Message, pieces: Vec<Piece>) -> Input {
        let task = &mut self.record.task;
        (message.task_id, message.context_id) = (task.id.clone(), task.context_id.clone());
        message.role = Role::User;
        let request_id = format!("{REQUEST_PREFIX}{}:{}", task.id, Uuid::new_v4().simple());
        let message_id = message.message_id.clone();
        task.history.reserve_exact(1);
        task.history.push(message.into());
        Input { request_id, message_id, pieces, unsaved: true }
    }

    /// Takes back a message that could not be stored.
    pub fn forget(&mut self, message_id: &str) {
        self.record.task.history.retain(|message| message.message_id != message_id);
        self.run.inputs.retain(|input| input.message_id != message_id);
        self.run.later.retain(|input| input.message_id != message_id);
    }

    /// Sets the state without a word to anyone.
    pub fn set_status(&mut self, state: TaskState, message: Option<Message>, env: &Environment) {
        self.record.task.status = TaskStatus { state, message, timestamp: env.now };
    }

    pub fn change_state(
        &mut self,
        state: TaskState,
        message: Option<Message>,
        details: Details,
        env: &mut Environment,
    ) {
        let ends_turn = details.ends_turn;
        let mut metadata = Details { model: &env.agent.model, ..details }.into_metadata();
        self.record.task.metadata.extend(metadata.clone());
        // A stream has no other word of these.
        for key in [NOT_DELIVERED, RESTARTED, REPO_KEY].into_iter().filter(|_| state.is_terminal())
        {
            metadata
                .extend(self.record.task.metadata.get(key).map(|it| (key.to_owned(), it.clone())));
        }
        // Some clients show the last entry of the history, which for a failure would be their own prompt.
        self.record.task.history.extend(message.clone().map(Arc::new));
        self.set_status(state, message, env);
        let record = self.revise();
        env.effects.push(Effect::Save(record.clone()));
        self.publish(Update::State(Arc::new(StateChange { record, metadata, ends_turn })), env);
    }

    pub fn agent_message(&self, message_id: &str, parts: Vec<Part>) -> Message {
        Message::from_agent(&self.record.task.context_id, &self.id, message_id.to_owned(), parts)
    }

    pub fn publish(&self, update: Update, env: &mut Environment) {
        env.effects.push(Effect::Publish { task_id: self.id.clone(), update });
    }

    pub fn has_artifact(&self, id: &str) -> bool {
        self.record.task.artifacts.iter().any(|artifact| artifact.artifact_id == id)
    }

    pub fn write_answer(&mut self, text: &str, append: bool, env: &mut Environment) {
        let append = match self.answer_text() {
            Some(answer) => {
                if !append {
                    answer.clear();
                }
                answer.push_str(text);
                append
            }
            None if text.is_empty() => return,
            None => {
                self.record.task.artifacts.reserve_exact(1);
                self.record.task.artifacts.insert(0, answer_artifact(text.to_owned()));
                false
            }
        };
        self.publish(Update::Answer { text: text.to_owned(), append, last: false }, env);
    }

    pub fn add_file(&mut self, artifact: Artifact, env: &mut Environment) {
        self.remove_artifact(&artifact.artifact_id);
        self.record.task.artifacts.push(artifact.clone());
        // Or a restart would read the file again, as the agent has left it since.
        env.effects.push(Effect::Save(self.revise()));
        self.publish(Update::File(Arc::new(artifact)), env);
    }

    pub fn remove_artifact(&mut self, id: &str) {
        self.record.task.artifacts.retain(|artifact| artifact.artifact_id != id);
    }

    pub fn note(&mut self, key: &str, value: impl Into<Value>) {
        self.record.task.metadata.insert(key.to_owned(), value.into());
    }

    /// Records something that did not reach the agent or the caller, where a blocking caller finds it.
    pub fn note_undelivered(&mut self, problem: &str) {
        let list =
            self.record.task.metadata.entry(NOT_DELIVERED).or_insert(Value::Array(Vec::new()));
        if let Some(list) = list.as_array_mut().filter(|list| !list.contains(&problem.into())) {
            list.push(problem.into());
        }
    }

    pub fn note_unread(&mut self, input: &Input) {
        self.note_undelivered(&format!("message {}: the task ended first", input.message_id));
    }

    /// Ends the run. Returns true when another follows in this task, as the plugin style allows.
    pub fn finish(&mut self, outcome: &Outcome, output: &RunOutput, env: &mut Environment) -> bool {
        let plugin = env.agent.style == Style::Plugin;
        let rests = plugin && outcome.succeeded();
        let text = match &outcome.text {
            _ if rests => output.text,
            Some(_) if plugin && outcome.reason == "blocked" => "",
            text => text.as_deref().unwrap_or_default(),
        };
        let message_id = if rests { self.text_message_id() } else { Uuid::new_v4().to_string() };
        let message =
            (!text.is_empty()).then(|| self.agent_message(&message_id, vec![Part::text(text)]));
        self.close_answer(env);

        let mut later = std::mem::take(&mut self.run.later);
        for dropped in later.extract_if(.., |_| !rests) {
            self.note_unread(&dropped);
        }
        let inputs: Vec<_> = later.drain(..later.len().min(1)).collect();
        let base_url = std::mem::take(&mut self.run.base_url);
        let (queued_at, unattended) =
            (self.run.queued_at, self.run.unattended && !inputs.is_empty());
        self.run = Run {
            queued_at,
            unattended,
            base_url,
            continues: true,
            inputs,
            later,
            ..Run::default()
        };
        (self.workspace, self.has_checkout, self.is_leased) = (Readiness::Unknown, false, false);

        let details = Details {
            usage: output.usage,
            error: outcome.text.as_deref().filter(|_| outcome.state == TaskState::Failed),
            error_code: outcome.code.as_deref(),
            running_jobs: output.running_jobs,
            ends_turn: true,
            ..Details::because(Some(outcome.reason))
        };
        let state = if rests { TaskState::InputRequired } else { outcome.state };
        self.change_state(state, message, details, env);
        let goes_on = !self.run.inputs.is_empty();
        if goes_on {
            self.set_status(TaskState::Working, None, env);
        }
        goes_on
    }

    /// Plugin style: the id that a turn's text deltas and its closing message share. It comes from the
    /// prompt, so a restart keeps it.
    pub fn text_message_id(&self) -> String {
        let request_id = self.run.inputs.first().map_or("", |input| &input.request_id);
        request_id.rsplit(':').next().unwrap_or_default().to_owned()
    }

    fn close_answer(&mut self, env: &mut Environment) {
        let Some(is_empty) = self.answer_text().map(|text| text.is_empty()) else { return };
        self.publish(Update::Answer { text: String::new(), append: true, last: true }, env);
        if is_empty {
            self.record.task.artifacts.remove(0);
        }
    }

    /// The answer is always the first artifact.
    fn answer_text(&mut self) -> Option<&mut String> {
        let answer =
            self.record.task.artifacts.first_mut().filter(|a| a.artifact_id == ANSWER_ID)?;
        match &mut answer.parts.first_mut()?.content {
            Content::Text(text) => Some(text),
            _ => None,
        }
    }
}
