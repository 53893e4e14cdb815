//! `dsh-relay send`: one task from a terminal. The answer goes to stdout and all else to stderr.

mod client;
mod console;
mod save;

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use futures_util::StreamExt;
use uuid::Uuid;

use super::remote::{self, Remote, RemoteError};
use crate::a2a::protojson::Base64;
use crate::a2a::{Content, Message, Part, Role, StreamEvent, Task, TaskState};
use crate::config::Config;
use crate::dsh::request::Request;
use client::Events;
use console::Console;

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to tell the agent
    text: String,
    /// Go on with this conversation
    #[arg(long, value_name = "ID")]
    context: Option<String>,
    /// Attach a file; may be repeated
    #[arg(long, value_name = "PATH")]
    file: Vec<PathBuf>,
    /// Where to save the files that the agent presents
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Print the answer once, at the end, without text that a retried model call withdrew
    #[arg(long)]
    no_stream: bool,
    #[command(flatten)]
    relay: remote::Location,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error("{}: {source}", path.display())]
    File { path: PathBuf, source: io::Error },
    #[error("the task needs a reply, but the input has ended, so it was canceled")]
    NoInput,
}

impl SendError {
    fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::File { path: path.to_owned(), source }
    }
}

pub async fn run(arguments: Arguments, config: &Config) -> Result<ExitCode, SendError> {
    let remote = Remote::new(arguments.relay, config)?;
    let mut parts = vec![Part::text(arguments.text)];
    for path in &arguments.file {
        parts.push(attachment(path)?);
    }
    let message =
        Message { context_id: arguments.context.unwrap_or_default().into(), ..user_message(parts) };
    let mut console = Console::new(!arguments.no_stream);
    let mut task = Task::default();
    let talked = tokio::select! {
        talked = talk(&remote, message, &mut task, &mut console) => Some(talked),
        _ = tokio::signal::ctrl_c() => None,
    };
    if matches!(talked, None | Some(Err(SendError::NoInput))) && !task.id.is_empty() {
        console.note("canceling…");
        tokio::select! {
            canceled = client::cancel(&remote, &task.id) => match canceled {
                Ok(canceled) => task = canceled,
                Err(error) => console.note(&error.to_string()),
            },
            _ = tokio::signal::ctrl_c() => {}
        }
    }
    console.finish(&task);
    let Some(talked) = talked else { return Ok(ExitCode::from(INTERRUPTED)) };
    talked?;
    for artifact in &task.artifacts {
        let saved = tokio::select! {
            saved = save::artifact(&remote, artifact, &arguments.out) => saved?,
            _ = tokio::signal::ctrl_c() => return Ok(ExitCode::from(INTERRUPTED)),
        };
        if let Some(path) = saved {
            console.note(&format!("saved {}", path.display()));
        }
    }
    // In the plugin style a turn that succeeds leaves its task waiting for the next message.
    let succeeded = matches!(task.status.state, TaskState::Completed | TaskState::InputRequired);
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Streams the task into `task` and onto the console, and answers its requests, until it ends.
async fn talk(
    remote: &Remote,
    message: Message,
    task: &mut Task,
    console: &mut Console,
) -> Result<(), SendError> {
    let mut events = client::send(remote, &message).await?;
    loop {
        if let Err(lost) = follow(events, task, console).await {
            if task.id.is_empty() {
                return Err(lost.into());
            }
            console.note(&format!("{lost}; reconnecting"));
            events = client::rejoin(remote, &task.id).await?;
            continue;
        }
        let Some(request) = waiting_request(task) else { return Ok(()) };
        let reply = console.ask(&request).await.ok_or(SendError::NoInput)?;
        let message = Message { task_id: task.id.clone(), ..user_message(vec![reply]) };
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

fn waiting_request(task: &Task) -> Option<Request> {
    let message =
        task.status.message.as_ref().filter(|_| task.status.state == TaskState::InputRequired)?;
    message.parts.iter().find_map(|part| serde_json::from_value(part.as_data()?.clone()).ok())
}

fn user_message(parts: Vec<Part>) -> Message {
    Message {
        message_id: Uuid::new_v4().to_string(),
        role: Role::User,
        parts,
        ..Message::default()
    }
}

/// The relay tells images by their bytes, so no type is declared.
fn attachment(path: &Path) -> Result<Part, SendError> {
    let bytes = std::fs::read(path).map_err(SendError::file(path))?;
    let filename = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(Part { filename, ..Part::new(Content::Raw(Base64(bytes.into())), "") })
}
