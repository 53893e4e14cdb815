//! `dsh-relay tasks`: the caller's tasks at one agent.

use std::path::Path;
use std::process::ExitCode;

use super::client;
use super::console::{Console, Output, print_json, print_line, printable};
use super::remote::{AgentLocation, Remote, RemoteError};
use super::watch::{exit_code, watch};
use crate::a2a::{ListRequest, StreamEvent, Task, TaskState};
use crate::domain::task::reply;
use crate::ids::TaskId;
use crate::text::excerpt;

const PROMPT_CHARS: usize = 60;

#[derive(clap::Args)]
pub struct Arguments {
    /// With none, it lists
    #[command(subcommand)]
    action: Option<Action>,
    /// Print the task as JSON, or for a list an array of them
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    relay: AgentLocation,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List tasks, the most recently changed first
    List(Filter),
    /// Print a task's answer so far, and its state on stderr
    Get { id: String },
    /// Cancel a task
    Cancel { id: String },
    /// Follow a task to its end, and answer its requests. Ctrl-C leaves it running
    Watch { id: String },
}

#[derive(clap::Args)]
struct Filter {
    /// Only those of this conversation
    #[arg(long, value_name = "ID")]
    context: Option<String>,
    /// Only those in this state: submitted, working, input-required, completed, failed or canceled
    #[arg(long, value_parser = state)]
    state: Option<TaskState>,
    /// At most this many
    #[arg(long, value_name = "N", default_value_t = Filter::default().limit)]
    limit: usize,
}

impl Default for Filter {
    fn default() -> Self {
        Self { context: None, state: None, limit: 50 }
    }
}

fn state(label: &str) -> Result<TaskState, &'static str> {
    TaskState::from_label(label).ok_or("there is no such state; --help lists them")
}

pub async fn run(
    arguments: Arguments,
    config_file: Option<&Path>,
) -> Result<ExitCode, RemoteError> {
    let remote = Remote::of_agent(arguments.relay, config_file)?;
    let mut console = Console::new(if arguments.json { Output::Json } else { Output::Stream });
    match arguments.action.unwrap_or_else(|| Action::List(Filter::default())) {
        Action::List(filter) => match list(&remote, filter).await? {
            tasks if arguments.json => print_json(&tasks),
            tasks => tasks.iter().for_each(|task| print_line(&line(task))),
        },
        Action::Get { id } => show(client::get(&remote, &id.into()).await?, &mut console),
        Action::Cancel { id } => console.finish(&client::cancel(&remote, &id.into()).await?),
        Action::Watch { id } => {
            let (id, mut task) = (TaskId::from(id), Task::default());
            watch(&remote, client::subscribe(&remote, &id).await?, &mut task, &mut console).await?;
            if arguments.json {
                task = client::get(&remote, &id).await?;
            }
            console.finish(&task);
            if reply::waiting(&task).is_some() {
                console.note("the input has ended, and the task still waits for a reply");
            }
            return Ok(exit_code(&task));
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn list(remote: &Remote, filter: Filter) -> Result<Vec<Task>, RemoteError> {
    let mut request = ListRequest {
        context_id: filter.context.unwrap_or_default().into(),
        status: filter.state.unwrap_or_default(),
        ..ListRequest::default()
    };
    let mut tasks = Vec::new();
    while tasks.len() < filter.limit {
        let wanted = i64::try_from(filter.limit - tasks.len()).unwrap_or(i64::MAX);
        request.page_size = Some(wanted.min(ListRequest::MAX_PAGE_SIZE));
        let page = client::list(remote, &request).await?;
        tasks.extend(page.tasks);
        if page.next_page_token.is_empty() {
            break;
        }
        request.page_token = page.next_page_token;
    }
    Ok(tasks)
}

/// Its id, state, time, context and prompt, with tabs between them.
fn line(task: &Task) -> String {
    let prompt = task.history.first().map(|first| first.text()).unwrap_or_default();
    let prompt = excerpt(&prompt, PROMPT_CHARS).replace(char::is_whitespace, " ");
    let (state, time) = (task.status.state.label(), task.status.timestamp);
    printable(&format!("{}\t{state}\t{time}\t{}\t{prompt}", task.id, task.context_id)).into_owned()
}

fn show(task: Task, console: &mut Console) {
    console.show(&StreamEvent::Task(task.clone()));
    console.finish(&task);
    // The console has shown a failure, a cancel, and what a submitted task waits for.
    let state = task.status.state;
    if !state.is_terminal() || state == TaskState::Completed {
        console.note_state(
            state,
            task.status.message.as_ref().filter(|_| state != TaskState::Submitted),
        );
    }
}
