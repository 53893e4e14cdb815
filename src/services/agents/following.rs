//! A task that is kept up to date from its stream, for the bindings that do not speak A2A.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sync_wrapper::SyncWrapper;

use super::AgentClient;
use crate::a2a::{
    A2aError, Artifact, ArtifactUpdate, Message, Metadata, OPTIONS_KEY, Part, StatusUpdate,
    StoredFile, StreamEvent, Task, TaskState,
};
use crate::domain::task::{ANSWER_ID, reply};
use crate::dsh::event::Usage;
use crate::dsh::request::Request;
use crate::services::a2a::{OpenStream, Performed, cut_off};

pub struct Following {
    /// Its artifacts are only its files.
    pub task: Task,
    pub answer: String,
    /// MCP's SDK needs futures that hold a reference to this to be `Send`.
    rest: Option<SyncWrapper<OpenStream>>,
}

/// What has happened, besides more text of the answer.
pub enum Step {
    Thought(String),
    /// A tool's call or a checkout's progress, in words.
    Activity(String),
    /// The answer may no longer begin as it did.
    Replaced,
}

pub enum Standing {
    Working,
    Waiting(Box<Request>),
    Completed,
    /// It has failed or was canceled, for that reason.
    Stopped(String),
}

/// A presented file, or the diff.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskFile<'a> {
    pub name: &'a str,
    pub media_type: &'a str,
    pub bytes: u64,
    pub url: String,
    #[serde(flatten)]
    metadata: &'a Metadata,
    #[serde(skip)]
    pub stored: &'a StoredFile,
}

impl Following {
    pub(super) async fn of(performed: Performed) -> Result<Self, A2aError> {
        let (mut task, rest) = match performed {
            Performed::Stream(first, rest) => (*first, Some(rest.into())),
            Performed::Task(task) => (task.await?, None),
            _ => return Err(A2aError::Unsupported("that operation gives no task".to_owned())),
        };
        let answer = task.artifacts.extract_if(.., |it| it.artifact_id == ANSWER_ID).next();
        let answer = answer.as_ref().map(text_of).unwrap_or_default();
        let mut following = Self { task, answer, rest };
        following.take_plugin_answer();
        Ok(following)
    }

    /// Returns at least every two seconds. `None` once the task is no longer at work. It may be dropped unfinished.
    pub async fn next(&mut self) -> Result<Option<Vec<Step>>, A2aError> {
        let Some(rest) = self.rest.as_mut().filter(|_| self.task.status.state.is_active()) else {
            return Ok(None);
        };
        let batch = rest.get_mut().next().await?.ok_or_else(|| cut_off(&self.task.id))?;
        let steps = batch.events.into_iter().filter_map(|event| match event {
            StreamEvent::StatusUpdate(update) => self.update_status(update),
            StreamEvent::ArtifactUpdate(update) => self.update_artifact(update),
            StreamEvent::Task(_) => None,
        });
        Ok(Some(steps.collect()))
    }

    fn update_status(
        &mut self,
        StatusUpdate { status, metadata, .. }: StatusUpdate,
    ) -> Option<Step> {
        let kind = metadata.get(OPTIONS_KEY).and_then(|about| about["kind"].as_str());
        match (kind.unwrap_or_default(), &status.message) {
            ("thought", Some(message)) => Some(Step::Thought(message.text())),
            ("checkout", Some(message)) => Some(Step::Activity(message.text())),
            ("tool-call", Some(message)) => {
                let tool = message.parts.first()?.as_data()?["name"].as_str()?;
                Some(Step::Activity(format!("running {tool}")))
            }
            ("state-change" | "checkout", _) => {
                self.task.status = status;
                self.task.metadata.extend(metadata);
                self.take_plugin_answer();
                None
            }
            _ => None,
        }
    }

    fn update_artifact(
        &mut self,
        ArtifactUpdate { artifact, append, .. }: ArtifactUpdate,
    ) -> Option<Step> {
        if artifact.artifact_id != ANSWER_ID {
            self.task.artifacts.retain(|known| known.artifact_id != artifact.artifact_id);
            self.task.artifacts.push(artifact);
            return None;
        }
        if !append {
            self.answer.clear();
        }
        self.answer.push_str(&text_of(&artifact));
        (!append).then_some(Step::Replaced)
    }

    /// In the plugin style a turn that succeeds leaves its task waiting, with the answer as its status.
    fn take_plugin_answer(&mut self) {
        if self.task.status.state == TaskState::InputRequired
            && reply::waiting(&self.task).is_none()
        {
            self.answer = self.status_text();
        }
    }

    pub fn standing(&self) -> Standing {
        match (self.task.status.state, reply::waiting(&self.task)) {
            (state, _) if state.is_active() => Standing::Working,
            (_, Some(request)) => Standing::Waiting(request.into()),
            (TaskState::Completed | TaskState::InputRequired, _) => Standing::Completed,
            (state, _) => Standing::Stopped(match self.status_text() {
                text if text.is_empty() => format!("The task is {}.", state.label()),
                text => text,
            }),
        }
    }

    /// Why it has ended, as `docs/a2a.md` lists the reasons.
    pub fn reason(&self) -> &str {
        let about = self.task.metadata.get(OPTIONS_KEY);
        about.and_then(|about| about["reason"].as_str()).unwrap_or_default()
    }

    /// Known once it has ended.
    pub fn usage(&self) -> Option<Usage> {
        self.task.metadata.get("usage").map(Usage::read)
    }

    pub fn not_delivered(&self) -> Vec<String> {
        let list = self.task.metadata.get("notDelivered").unwrap_or(&Value::Null);
        Vec::deserialize(list).unwrap_or_default()
    }

    pub fn files(&self, client: &AgentClient) -> Vec<TaskFile<'_>> {
        let files =
            self.task.artifacts.iter().filter_map(|Artifact { parts, metadata, .. }| {
                let part @ Part { filename: name, media_type, .. } = parts.first()?;
                let stored = part.file()?.as_stored()?;
                let url = client.url_of(&self.task.id, stored, name);
                Some(TaskFile { name, media_type, bytes: stored.bytes, url, metadata, stored })
            });
        files.collect()
    }

    fn status_text(&self) -> String {
        self.task.status.message.as_ref().map(Message::text).unwrap_or_default()
    }
}

fn text_of(artifact: &Artifact) -> String {
    artifact.parts.iter().filter_map(Part::as_text).collect()
}
