//! The tools: their arguments, and how they are described to a model.

use std::time::Duration;

use rmcp::model::{self, JsonObject, ToolAnnotations};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::a2a::{A2aError, RepoOption, named_if_wrong};
use crate::domain::agent::AgentProfile;
use crate::ids::{ContextId, TaskId};

/// Most clients give up after a minute, and cancel as they do.
const DEFAULT_WAIT_SECONDS: u64 = 45;
const MAX_WAIT_SECONDS: u64 = 3600;

pub enum Tool {
    Ask(Ask),
    Reply(Reply),
    Wait(Wait),
    Cancel(Cancel),
}

/// An unknown key is refused, or a misspelt `contextId` would begin a new conversation.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Ask {
    pub prompt: String,
    pub agent: Option<String>,
    pub context_id: Option<ContextId>,
    repo: Option<String>,
    #[serde(rename = "ref")]
    reference: Option<String>,
    wait_seconds: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Reply {
    pub task_id: TaskId,
    pub answer: String,
    pub request_id: Option<String>,
    wait_seconds: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Wait {
    pub task_id: TaskId,
    wait_seconds: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Cancel {
    pub task_id: TaskId,
}

impl Tool {
    /// `None` for an unknown name.
    pub fn read(name: &str, arguments: JsonObject) -> Option<Result<Self, A2aError>> {
        let arguments = Value::Object(arguments);
        Some(match name {
            "ask" => named_if_wrong("arguments", arguments).map(Self::Ask),
            "reply" => named_if_wrong("arguments", arguments).map(Self::Reply),
            "wait" => named_if_wrong("arguments", arguments).map(Self::Wait),
            "cancel" => named_if_wrong("arguments", arguments).map(Self::Cancel),
            _ => return None,
        })
    }

    pub fn wait(&self) -> Duration {
        let seconds = match self {
            Self::Ask(Ask { wait_seconds, .. })
            | Self::Reply(Reply { wait_seconds, .. })
            | Self::Wait(Wait { wait_seconds, .. }) => *wait_seconds,
            Self::Cancel(_) => None,
        };
        Duration::from_secs(seconds.unwrap_or(DEFAULT_WAIT_SECONDS).min(MAX_WAIT_SECONDS))
    }
}

impl Ask {
    /// Models fill in what they do not need with empty text.
    pub fn repo(&self) -> Option<RepoOption> {
        let [repo, reference] =
            [&self.repo, &self.reference].map(|it| it.clone().unwrap_or_default());
        let is_named = !repo.is_empty() || !reference.is_empty();
        is_named.then(|| RepoOption { reference, ..RepoOption::of_name_or_url(repo) })
    }
}

/// For a caller who may use those agents.
pub fn describe(agents: &[&AgentProfile]) -> Vec<model::Tool> {
    let text = |description: &str| json!({ "type": "string", "description": description });
    let task_id = text("The taskId of an earlier result.");
    let wait_seconds = json!({
        "type": "integer", "minimum": 0, "maximum": MAX_WAIT_SECONDS,
        "description": format!("How long to wait before returning with the task still working. By default {DEFAULT_WAIT_SECONDS}."),
    });
    let ask = tool(
        "ask",
        "Gives a task to a coding agent, which can read and edit files and run commands in a workspace of its own, \
         and returns its answer. It cannot see your files or this conversation, so put all that it needs in the prompt, \
         or name a git repository; the result then has the diff of its changes. To follow up, pass the result's \
         contextId and agent: it remembers that conversation and keeps its files.",
        json!({
            "prompt": text("What the agent should do or answer."),
            "agent": text(&format!("Who is asked. By default the first of these:{}", list(agents))),
            "contextId": text("The contextId of an earlier result. Leave it out to begin with an empty workspace."),
            "repo": text("For a new context: a public https URL of a git repository, or the name of one of the agent's."),
            "ref": text("The branch, tag or commit of repo."),
            "waitSeconds": wait_seconds,
        }),
        &["prompt"],
    );
    let reply = tool(
        "reply",
        "Answers the approval or the question that a task is waiting on, and returns what the task does next. \
         An approval is the user's to give: show it to them, and pass on what they decide.",
        json!({
            "taskId": task_id,
            "answer": text("For an approval, allow or reject. For questions, an option's label or free text, on one line for each."),
            "requestId": text("That of the waiting request, so that a late answer cannot go to a later one."),
            "waitSeconds": wait_seconds,
        }),
        &["taskId", "answer"],
    );
    let wait = tool(
        "wait",
        "Waits for a task that is still working, or reads one that has ended, and returns its result.",
        json!({ "taskId": task_id, "waitSeconds": wait_seconds }),
        &["taskId"],
    );
    let cancel = tool(
        "cancel",
        "Stops a task that is working or waiting. What it has done so far stays in its context.",
        json!({ "taskId": task_id }),
        &["taskId"],
    );
    let wait = wait.with_annotations(ToolAnnotations::new().read_only(true));
    vec![ask, reply, wait, cancel]
}

fn list(agents: &[&AgentProfile]) -> String {
    let line = |AgentProfile { id, description, repos, .. }: &AgentProfile| match repos.join(", ") {
        repos if repos.is_empty() => format!("\n- {id}: {description}"),
        repos => format!("\n- {id}: {description} (repositories: {repos})"),
    };
    agents.iter().map(|agent| line(agent)).collect()
}

fn tool(
    name: &'static str,
    description: &'static str,
    properties: Value,
    required: &[&str],
) -> model::Tool {
    let schema = json!({ "type": "object", "properties": properties, "required": required });
    model::Tool::new(name, description, model::object(schema))
}
