//! Follows a task to its end, and answers its requests from the terminal.

use std::process::ExitCode;

use futures_util::StreamExt;
use serde_json::json;
use uuid::Uuid;

use super::client::{self, Events};
use super::console::Console;
use super::remote::{Remote, RemoteError};
use crate::a2a::{
    Answers, Message, MessageOptions, Metadata, OPTIONS_KEY, Part, Role, StreamEvent, Task,
    TaskState,
};
use crate::domain::task::reply;

/// Keeps `task` up to date and shows it. It ends early, with the task waiting, if there is no more input.
pub async fn watch(
    remote: &Remote,
    mut events: Events,
    task: &mut Task,
    console: &mut Console,
) -> Result<(), RemoteError> {
    loop {
        if let Err(lost) = follow(events, task, console).await {
            if task.id.is_empty() {
                return Err(lost);
            }
            console.note(&format!("{lost}; reconnecting"));
            events = client::rejoin(remote, &task.id).await?;
            continue;
        }
        let Some(request) = reply::waiting(task) else { return Ok(()) };
        let Some(part) = console.ask(&request).await else { return Ok(()) };
        let message = Message {
            task_id: task.id.clone(),
            ..user_message(vec![part], MessageOptions::default())
        };
        events = match client::send(remote, &message).await {
            Ok(events) => events,
            // The request may have expired, or been answered elsewhere, while we were asking.
            Err(refused) => {
                console.note(&refused.to_string());
                client::rejoin(remote, &task.id).await?
            }
        };
    }
}

/// Reads until the task is no longer at work.
async fn follow(
    mut events: Events,
    task: &mut Task,
    console: &mut Console,
) -> Result<(), RemoteError> {
    while let Some(event) = events.next().await {
        let event = event?;
        console.show(&event);
        match event {
            StreamEvent::Task(snapshot) => *task = snapshot,
            StreamEvent::StatusUpdate(update) => {
                task.status = update.status;
                task.metadata.extend(update.metadata);
            }
            StreamEvent::ArtifactUpdate(update) if !update.append => {
                task.artifacts.retain(|known| known.artifact_id != update.artifact.artifact_id);
                task.artifacts.push(update.artifact);
            }
            StreamEvent::ArtifactUpdate(_) => {}
        }
        if !task.status.state.is_active() {
            return Ok(());
        }
    }
    Err(RemoteError::Refused("the stream ended before the task did".to_owned()))
}

pub fn exit_code(task: &Task) -> ExitCode {
    match task.status.state {
        TaskState::Completed => ExitCode::SUCCESS,
        // In the plugin style a turn that succeeds leaves its task waiting for the next message.
        TaskState::InputRequired if reply::waiting(task).is_none() => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

/// It asks for deltas, with which the tool events come too.
pub fn user_message(parts: Vec<Part>, options: MessageOptions) -> Message {
    let options = MessageOptions { answers: Some(Answers::Deltas), ..options };
    Message {
        message_id: Uuid::new_v4().to_string(),
        role: Role::User,
        parts,
        metadata: Metadata::from_iter([(OPTIONS_KEY.to_owned(), json!(options))]),
        ..Message::default()
    }
}
