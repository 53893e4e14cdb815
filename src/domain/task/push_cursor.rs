//! Which notifications a push receiver still needs of a task.

use serde::{Deserialize, Serialize};

use super::record::{ANSWER_ID, TaskRecord};
use super::update::StreamHeader;
use crate::a2a::{Artifact, Placeholders, StreamEvent, TaskState, Version, v03};
use crate::domain::repo::DIFF_ID;
use crate::time::Timestamp;

/// How much of its task a push config has been sent. Its JSON is a stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PushCursor {
    revision: u32,
    status: Option<(TaskState, Timestamp)>,
    artifacts: Vec<String>,
}

impl PushCursor {
    /// The bodies that bring the receiver up to `record`. There are none for a record that it has had.
    pub fn catch_up(
        &mut self,
        record: &TaskRecord,
        version: Version,
    ) -> serde_json::Result<Vec<(String, Placeholders)>> {
        let mut events = self.events(record);
        if version == Version::V03 && !events.is_empty() {
            events = vec![StreamEvent::Task(record.task.clone())];
        }
        let encode = |mut event: StreamEvent| {
            let (mut placeholders, (task_id, parts)) =
                (Placeholders::default(), event.file_parts_mut());
            for part in parts {
                part.show_url();
                part.file_mut().into_iter().for_each(|file| placeholders.replace(&task_id, file));
            }
            let json = match version {
                Version::V1 => serde_json::to_string(&event),
                Version::V03 => serde_json::to_string(&v03::Event::new(event, false)),
            };
            Ok((json?, placeholders))
        };
        events.into_iter().map(encode).collect()
    }

    fn events(&mut self, TaskRecord { task, revision, run, .. }: &TaskRecord) -> Vec<StreamEvent> {
        if *revision <= self.revision {
            return Vec::new();
        }
        self.revision = *revision;
        let (task_id, context_id) = (task.id.clone(), task.context_id.clone());
        let header = StreamHeader { task_id, context_id, ..StreamHeader::default() };
        let is_finished = |artifact: &&Artifact| artifact.artifact_id != ANSWER_ID || run.is_none();
        let mut events = Vec::new();
        for artifact in task.artifacts.iter().filter(is_finished) {
            let key = key_of(artifact);
            if !self.artifacts.contains(&key) {
                self.artifacts.push(key);
                events.push(header.artifact(artifact.clone(), false, true));
            }
        }
        let status = (task.status.state, task.status.timestamp);
        if self.status.replace(status) != Some(status) {
            events.push(header.status(task.status.clone(), task.metadata.clone()));
        }
        events
    }
}

/// In the plugin style each turn replaces the diff.
fn key_of(artifact: &Artifact) -> String {
    let file = artifact.parts.first().and_then(|part| part.file()?.as_stored());
    match file.filter(|_| artifact.artifact_id == DIFF_ID) {
        Some(file) => format!("{DIFF_ID} {}", file.sha256),
        None => artifact.artifact_id.clone(),
    }
}
