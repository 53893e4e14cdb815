//! `dsh-relay send`: one task from a terminal. The answer goes to stdout and all else to stderr.

mod repo;
mod save;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::builder::NonEmptyStringValueParser;
use serde::Deserialize;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use uuid::Uuid;

use super::client;
use super::console::{Console, Output, print_json, print_line, printable};
use super::remote::{AgentLocation, Remote, RemoteError};
use super::watch::{exit_code, user_message, watch};
use crate::a2a::{Content, Message, MessageOptions, Part, RepoOption, Task};
use crate::domain::repo::{DIFF_ID, DiffSummary, REPO_KEY};
use crate::domain::task::reply;
use crate::git::GitError;
use crate::text;
use repo::Repo;

/// What a shell reports for a command that Ctrl-C or SIGTERM ended, and what `timeout` exits with.
const INTERRUPTED: u8 = 130;
const TERMINATED: u8 = 143;
const TIMED_OUT: u8 = 124;
/// With `--diff`.
const UNCHANGED: u8 = 3;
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
    /// Where to save the files that the agent presents [default: ., and with --diff nowhere]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Work in this repository: a folder, sent with its uncommitted changes, or a name or https URL for the relay to fetch
    #[arg(long, value_name = "DIR|NAME|URL", value_parser = NonEmptyStringValueParser::new())]
    repo: Option<String>,
    /// Start from this branch, tag or commit
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
    /// Write the changes to this file, for git apply; exit with 3 if there are none
    #[arg(long, value_name = "FILE", conflicts_with = "detach")]
    diff: Option<PathBuf>,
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
    Git(#[from] GitError),
    #[error("cannot send the repository {}: {source}", folder.display())]
    Repo { folder: PathBuf, source: GitError },
    #[error("the task has no diff; {0}")]
    NoDiff(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl SendError {
    fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::File { path: path.to_owned(), source }
    }
}

pub async fn run(arguments: Arguments, config_file: Option<&Path>) -> Result<ExitCode, SendError> {
    let (message, folder) = compose(&arguments)?;
    let remote = Remote::of_agent(arguments.relay, config_file)?;
    let (mut signals, began) = (Signals::listen()?, Instant::now());
    let time_limit = arguments.timeout.unwrap_or(Duration::MAX);
    // An earlier run's must neither be sent, nor pass for this task's.
    for path in
        arguments.diff.iter().filter(|it| it.symlink_metadata().is_ok_and(|it| it.is_file()))
    {
        std::fs::remove_file(path).map_err(SendError::file(path))?;
    }
    if let Some(folder) = &folder {
        let (source, mut note) = ((&**folder, arguments.reference.as_deref()), |text: &str| {
            eprintln!("{}", printable(text))
        });
        tokio::select! {
            uploaded = timeout(time_limit, repo::upload(&remote, &message.context_id, source, &mut note)) => match uploaded {
                Ok(uploaded) => uploaded?,
                Err(_) => return Ok(TIMED_OUT.into()),
            },
            code = signals.next() => return Ok(code.into()),
        }
    }
    // A path that cannot be written must not cost a task.
    if let Some(path) = &arguments.diff {
        std::fs::write(path, "").map_err(SendError::file(path))?;
    }
    if arguments.detach {
        let task = tokio::select! {
            task = client::submit(&remote, &message) => task?,
            code = signals.next() => return Ok(code.into()),
        };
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
    let mut task = Task::default();
    let talking = async {
        watch(&remote, client::send(&remote, &message).await?, &mut task, &mut console).await
    };
    // The error is the exit code of having been stopped.
    let talked = tokio::select! {
        talked = timeout(time_limit.saturating_sub(began.elapsed()), talking) => talked.map_err(|_| TIMED_OUT),
        code = signals.next() => Err(code),
    };
    let lacks_input = matches!(talked, Ok(Ok(()))) && reply::waiting(&task).is_some();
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
    let (diff, files): (Vec<_>, Vec<_>) =
        task.artifacts.iter().partition(|it| it.artifact_id == DIFF_ID);
    let summary = diff.first().and_then(|it| DiffSummary::deserialize(&it.metadata).ok());
    let has_changes = summary.as_ref().is_some_and(|it| it.files_changed > 0);
    let has_ended_itself = matches!(talked, Ok(Ok(()))) && !lacks_input;
    let saving = async {
        summary.iter().for_each(|summary| console.note(&summary.to_string()));
        if let (Some(path), Some(diff)) = (&arguments.diff, diff.first()) {
            save::replacing(&remote, diff, path).await?;
        }
        // In the repository, they would be in the way of the patch.
        let folder = arguments.out.or(arguments.diff.is_none().then(|| ".".into()));
        let diff = diff.into_iter().filter(|_| has_changes && arguments.diff.is_none());
        for artifact in files.into_iter().chain(diff).filter(|_| has_ended_itself) {
            if let Some(folder) = &folder
                && let Some(path) = save::artifact(&remote, artifact, folder).await?
            {
                console.note(&format!("saved {}", path.display()));
            }
        }
        Ok::<_, SendError>(())
    };
    tokio::select! {
        saved = saving => saved?,
        code = signals.next() => return Ok(code.into()),
    }
    match talked {
        Err(code) => return Ok(code.into()),
        Ok(_) if lacks_input => return Err(SendError::NoInput),
        Ok(talked) => talked?,
    }
    match (exit_code(&task), summary) {
        (code, _) if code != ExitCode::SUCCESS || arguments.diff.is_none() || has_changes => {
            Ok(code)
        }
        (_, Some(_)) => Ok(UNCHANGED.into()),
        _ if task.metadata.contains_key(REPO_KEY) => {
            Err(SendError::NoDiff("the relay could not make it"))
        }
        _ => {
            Err(SendError::NoDiff("its context has no repository, which --repo gives to a new one"))
        }
    }
}

/// With the folder that has to be uploaded first.
fn compose(arguments: &Arguments) -> Result<(Message, Option<PathBuf>), SendError> {
    let mut parts = vec![Part::text(if arguments.text == "-" {
        read_stdin()?
    } else {
        arguments.text.clone()
    })];
    for path in &arguments.file {
        parts.push(attachment(path)?);
    }
    let at_ref = |option| RepoOption {
        reference: arguments.reference.clone().unwrap_or_default(),
        ..option
    };
    let (repo, folder) = match arguments.repo.as_deref().map(Repo::parse) {
        Some(Repo::Folder(folder)) => {
            (Some(RepoOption { bundle: true, ..RepoOption::default() }), Some(folder))
        }
        Some(Repo::Remote(option)) => (Some(at_ref(option)), None),
        None => (arguments.reference.is_some().then(|| at_ref(RepoOption::default())), None),
    };
    let new_id = || folder.is_some().then(|| Uuid::new_v4().to_string());
    let context_id = arguments.context.clone().or_else(new_id).unwrap_or_default().into();
    let options = MessageOptions {
        unattended: arguments.unattended.then_some(true),
        repo,
        ..Default::default()
    };
    Ok((Message { context_id, ..user_message(parts, options) }, folder))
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
