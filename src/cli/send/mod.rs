//! `dsh-relay send`: one task from a terminal. The answer goes to stdout and all else to stderr.

mod save;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;

use super::client;
use super::console::{Console, Output, print_json, print_line};
use super::remote::{AgentLocation, Remote, RemoteError};
use super::watch::{exit_code, user_message, waiting_request, watch};
use crate::a2a::{Content, Message, Part, Task};
use crate::text;

/// What a shell reports for a command that Ctrl-C or SIGTERM ended, and what `timeout` exits with.
const INTERRUPTED: u8 = 130;
const TERMINATED: u8 = 143;
const TIMED_OUT: u8 = 124;
/// Longer than the relay waits for dsh to confirm a cancel.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// What to tell the agent, or - to read that from stdin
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
    /// Print the final task as JSON, in the place of the answer
    #[arg(long)]
    json: bool,
    /// Cancel the task after this long, such as 90s or 10m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration, conflicts_with = "detach")]
    timeout: Option<Duration>,
    /// Print the task's id and leave it running
    #[arg(long)]
    detach: bool,
    /// Nobody will reply: approvals are rejected, and the agent is told to do without answers
    #[arg(long)]
    unattended: bool,
    #[command(flatten)]
    relay: AgentLocation,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error("{}: {source}", path.display())]
    File { path: PathBuf, source: io::Error },
    #[error(
        "the task needs a reply, but the input has ended, so it was canceled; --unattended lets it go on"
    )]
    NoInput,
    #[error("stdin is not UTF-8 text; attach such a file with --file")]
    NotText,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl SendError {
    fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::File { path: path.to_owned(), source }
    }
}

pub async fn run(arguments: Arguments, config_file: Option<&Path>) -> Result<ExitCode, SendError> {
    let message = compose(&arguments)?;
    let remote = Remote::of_agent(arguments.relay, config_file)?;
    if arguments.detach {
        let task = client::submit(&remote, &message).await?;
        if arguments.json {
            print_json(&task)
        } else {
            print_line(&task.id)
        }
        eprintln!("context: {}", task.context_id);
        return Ok(ExitCode::SUCCESS);
    }
    let mut console = Console::new(match (arguments.json, arguments.no_stream) {
        (true, _) => Output::Json,
        (_, true) => Output::Answer,
        _ => Output::Stream,
    });
    let (mut task, mut signals) = (Task::default(), Signals::listen()?);
    let talking = async {
        watch(&remote, client::send(&remote, &message).await?, &mut task, &mut console).await
    };
    // The error is the exit code of having been stopped.
    let talked = tokio::select! {
        talked = timeout(arguments.timeout.unwrap_or(Duration::MAX), talking) => talked.map_err(|_| TIMED_OUT),
        code = signals.next() => Err(code),
    };
    let lacks_input = matches!(talked, Ok(Ok(()))) && waiting_request(&task).is_some();
    if talked.is_err() || lacks_input {
        let is_late = matches!(talked, Err(TIMED_OUT));
        console.note(if is_late {
            "the time is up (--timeout); canceling…"
        } else {
            "canceling…"
        });
        tokio::select! {
            canceled = timeout(CANCEL_TIMEOUT, cancel(&remote, &message, &mut task)) => match canceled {
                Ok(Ok(())) => {}
                Ok(Err(error)) => console.note(&error.to_string()),
                Err(_) => console.note("the relay has not confirmed the cancel"),
            },
            _ = signals.next() => {}
        }
    } else if arguments.json && matches!(talked, Ok(Ok(()))) {
        // A stream does not carry all of the history and the metadata.
        task = client::get(&remote, &task.id).await?;
    }
    console.finish(&task);
    match talked {
        Err(code) => return Ok(code.into()),
        Ok(_) if lacks_input => return Err(SendError::NoInput),
        Ok(talked) => talked?,
    }
    for artifact in &task.artifacts {
        let saved = tokio::select! {
            saved = save::artifact(&remote, artifact, &arguments.out) => saved?,
            code = signals.next() => return Ok(code.into()),
        };
        if let Some(path) = saved {
            console.note(&format!("saved {}", path.display()));
        }
    }
    Ok(exit_code(&task))
}

fn compose(arguments: &Arguments) -> Result<Message, SendError> {
    let mut parts = vec![Part::text(if arguments.text == "-" {
        read_stdin()?
    } else {
        arguments.text.clone()
    })];
    for path in &arguments.file {
        parts.push(attachment(path)?);
    }
    let context_id = arguments.context.as_deref().unwrap_or_default().into();
    Ok(Message { context_id, ..user_message(parts, arguments.unattended) })
}

fn read_stdin() -> Result<String, SendError> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(text::decode(&bytes).ok_or(SendError::NotText)?.into_owned())
}

async fn cancel(remote: &Remote, message: &Message, task: &mut Task) -> Result<(), RemoteError> {
    // The relay may have the message although its answer has not come. Repeating it finds the task.
    if task.id.is_empty() {
        *task = client::submit(remote, message).await?;
    }
    *task = client::cancel(remote, &task.id).await?;
    Ok(())
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// The exit code for the next one.
    async fn next(&mut self) -> u8 {
        tokio::select! {
            _ = self.interrupt.recv() => INTERRUPTED,
            _ = self.terminate.recv() => TERMINATED,
        }
    }
}

/// The relay tells images by their bytes, so no type is declared.
fn attachment(path: &Path) -> Result<Part, SendError> {
    let bytes = std::fs::read(path).map_err(SendError::file(path))?;
    let filename = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(Part { filename, ..Part::new(Content::Raw(bytes::Bytes::from(bytes).into()), "") })
}
