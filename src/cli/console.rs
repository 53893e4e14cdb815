//! What the commands show of a task, and what they ask.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::a2a::{
    Artifact, Message, OPTIONS_KEY, Part, StatusUpdate, StreamEvent, Task, TaskState,
};
use crate::domain::task::reply::{answer_from_text, decision_in, describe};
use crate::domain::task::{ANSWER_ID, RESTARTED};
use crate::dsh::request::{Ask, Request};
use crate::text::excerpt;

const TOOL_EXCERPT: usize = 160;

/// What goes to stdout.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    /// The answer, as it is written.
    Stream,
    /// The answer, at the end.
    Answer,
    /// The task, at the end.
    Json,
}

pub struct Console {
    output: Output,
    /// The answer so far.
    answer: String,
    /// The cursor is not at the start of a line.
    mid_line: bool,
}

impl Console {
    pub fn new(output: Output) -> Self {
        Self { output, answer: String::new(), mid_line: false }
    }

    pub fn show(&mut self, event: &StreamEvent) {
        match event {
            StreamEvent::Task(task) => {
                task.artifacts.iter().for_each(|a| self.show_artifact(a, false));
                // It names the task that this one queues behind.
                if let (TaskState::Submitted, Some(notice)) =
                    (task.status.state, &task.status.message)
                {
                    self.note(&notice.text());
                }
            }
            StreamEvent::ArtifactUpdate(update) => {
                self.show_artifact(&update.artifact, update.append)
            }
            StreamEvent::StatusUpdate(update) => self.show_status(update),
        }
    }

    fn show_artifact(&mut self, artifact: &Artifact, append: bool) {
        let text = artifact.parts.first().and_then(Part::as_text);
        match text.filter(|_| artifact.artifact_id == ANSWER_ID) {
            Some(text) if append => self.append(text),
            Some(text) => self.replace(text),
            None => {}
        }
    }

    fn show_status(&mut self, update: &StatusUpdate) {
        if update.metadata.contains_key(RESTARTED) {
            self.note(
                "(this context's earlier conversation is gone, so the agent has started afresh)",
            );
        }
        let Some(message) = &update.status.message else { return };
        let about = update.metadata.get(OPTIONS_KEY).unwrap_or(&Value::Null);
        let data = message.parts.first().and_then(Part::as_data).unwrap_or(&Value::Null);
        let field = |name| {
            excerpt(data[name].as_str().unwrap_or_default(), TOOL_EXCERPT).replace('\n', " ")
        };
        match (about["kind"].as_str(), about["reason"].as_str()) {
            (Some("tool-call"), _) => {
                self.note(&format!("→ {} {}", field("name"), field("arguments")))
            }
            (Some("tool-result"), _) => self.note(&format!("← {}", field("result"))),
            (Some("not-delivered" | "checkout"), _) => self.note(&message.text()),
            // The plugin style carries the answer in status messages.
            (Some("text-content"), _) => self.append(&message.text()),
            (_, Some("completed" | "max-tokens")) => self.replace(&message.text()),
            _ => {}
        }
    }

    fn append(&mut self, text: &str) {
        self.answer.push_str(text);
        if self.output == Output::Stream {
            self.print(text);
        }
    }

    fn replace(&mut self, whole: &str) {
        if let Some(rest) = whole.strip_prefix(&self.answer) {
            return self.append(rest);
        }
        if self.output == Output::Stream {
            self.end_line();
            self.note("(that text was withdrawn; the answer starts again)");
        }
        self.answer.clear();
        self.append(whole);
    }

    fn print(&mut self, text: &str) {
        let mut stdout = io::stdout();
        let shown = if stdout.is_terminal() { printable(text) } else { text.into() };
        // A reader that has gone, such as `head`, is no reason to abandon the task.
        let _ = stdout.write_all(shown.as_bytes()).and_then(|()| stdout.flush());
        self.mid_line = if text.is_empty() { self.mid_line } else { !text.ends_with('\n') };
    }

    fn end_line(&mut self) {
        if self.mid_line {
            self.print("\n");
        }
    }

    pub fn note(&mut self, text: &str) {
        if io::stdout().is_terminal() {
            self.end_line();
        }
        let _ = writeln!(io::stderr(), "{}", printable(text));
    }

    pub fn note_state(&mut self, state: TaskState, message: Option<&Message>) {
        let why = message.map(Message::text).unwrap_or_default();
        self.note(format!("task {}: {why}", state.label()).trim_end_matches([':', ' ']));
    }

    pub fn finish(&mut self, task: &Task) {
        match self.output {
            Output::Answer => self.print(&self.answer.clone()),
            Output::Json if !task.id.is_empty() => print_json(task),
            Output::Json | Output::Stream => {}
        }
        self.end_line();
        let state = task.status.state;
        if state.is_terminal() && state != TaskState::Completed {
            self.note_state(state, task.status.message.as_ref());
        }
        if task.metadata.get(OPTIONS_KEY).is_some_and(|about| about["reason"] == "max-tokens") {
            self.note("the answer was cut off at the model's token limit");
        }
        if !task.context_id.is_empty() {
            self.note(&format!("context: {}", task.context_id));
        }
    }

    /// The reply to `request`, or `None` at the end of the input.
    pub async fn ask(&mut self, request: &Request) -> Option<Part> {
        let id = &request.request_id;
        match &request.ask {
            Ask::Approval(approval) => {
                let reason = approval.reason.as_deref().unwrap_or("no reason given");
                self.note(&format!("The agent asks to run {}: {reason}", approval.tool_name));
                loop {
                    if let Some(outcome) = decision_in(&read_line("Allow? [y/n] ").await?) {
                        return Some(Part::data(json!({ "requestId": id, "outcome": outcome })));
                    }
                }
            }
            Ask::Questions { questions } => {
                let mut answers = Vec::new();
                for question in questions {
                    self.note(&describe(question));
                    answers.push(answer_from_text(question, &read_line("> ").await?));
                }
                Some(Part::data(json!({ "requestId": id, "answers": answers })))
            }
        }
    }
}

pub fn print_json(value: &impl serde::Serialize) {
    print_line(&format!("{:#}", json!(value)));
}

/// Unlike `println!`, this does not panic when the reader has gone.
pub fn print_line(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// The agent's text must not be able to drive the terminal, or to paint over a request.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_command = |c: char| c.is_control() && c != '\n' && c != '\t';
    if text.contains(is_command) { text.replace(is_command, "").into() } else { text.into() }
}

/// The next line that is not blank. The runtime would wait at exit for a read of its own, so after
/// Ctrl-C the command would hang until Enter; a plain thread is simply left behind.
async fn read_line(prompt: &'static str) -> Option<String> {
    let (done, line) = oneshot::channel();
    std::thread::spawn(move || {
        let _ = write!(io::stderr(), "{prompt}");
        let mut lines = io::stdin().lines().map_while(Result::ok);
        done.send(lines.find(|line| !line.trim().is_empty()))
    });
    Some(line.await.ok()??.trim().to_owned())
}
