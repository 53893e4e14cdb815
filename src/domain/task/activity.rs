//! What one agent has going for a task: open tool calls, subagents and background jobs.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::dsh::event::{Body, Event, Message, ToolCall, ToolResult};
use crate::ids::SessionId;
use crate::json::check_shape;

/// A tool event in the form that callers get it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum ToolEvent {
    Call(ToolCall),
    Result {
        call_id: String,
        name: String,
        result: String,
        is_error: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        meta: Option<Value>,
    },
}

#[derive(Clone, Debug)]
pub struct Child {
    pub id: SessionId,
    /// The call that delegated to it.
    pub call_id: String,
    /// What it logged before this time belongs to an earlier task, or to the parent it forked from.
    pub since: i64,
    pub state: ChildState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildState {
    /// Inside its tool call, which returns the result. Workflows use children so.
    Foreground,
    /// Running on after its tool call. dsh will put its report in the parent's queue.
    Background,
    Reported,
}

#[derive(Debug, Default)]
pub struct Activity {
    /// Each with the time at which it was made.
    calls: Vec<(ToolCall, i64)>,
    pub children: Vec<Child>,
    pub jobs: Vec<String>,
}

impl Activity {
    pub fn open_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.calls.iter().map(|(call, _)| call)
    }

    pub fn background_children(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| child.state == ChildState::Background)
    }

    /// Takes in an event of the agent's work for the task.
    pub fn start(&mut self, event: &Event) -> Option<ToolEvent> {
        match &event.body {
            Body::ToolCall(call) => {
                self.calls.push((call.clone(), event.time));
                return Some(ToolEvent::Call(call.clone()));
            }
            Body::ToolResult(result) => return Some(self.close_call(result)),
            Body::ProgramCall(inner) if !inner.is_error => {
                let outer = self.calls.iter().find(|(call, _)| call.call_id == inner.root_call_id);
                let since = outer.map_or(event.time, |(_, time)| *time);
                let (call_id, name) = (inner.root_call_id.clone(), inner.name.clone());
                let result: String = inner.content.iter().map(block_text).collect();
                self.note_background(
                    &ToolCall { call_id, name, arguments: inner.arguments.to_string() },
                    since,
                    &result,
                );
            }
            Body::SubagentCatalog(catalog) => {
                let (call_id, since) =
                    self.delegating_call(&catalog.label).unwrap_or((String::new(), event.time));
                let id = catalog.child_id.clone();
                self.children.push(Child { id, call_id, since, state: ChildState::Foreground });
            }
            Body::JobRegistered(job) => self.jobs.push(job.job_id.clone()),
            Body::TurnEnd(_) => self.calls.clear(),
            _ => {}
        }
        None
    }

    /// Takes in any event of the session, since background work ends whenever it likes.
    pub fn settle(&mut self, event: &Event) {
        match &event.body {
            Body::JobSettled(job) => self.jobs.retain(|id| *id != job.job_id),
            Body::InboxSpliced(splice) => {
                let reports = splice
                    .inserted
                    .iter()
                    .map(Message::sender)
                    .filter(|source| source.kind == "subagent-settled");
                for report in reports {
                    if let Some(child) = self.child(&report.sender_session_id) {
                        child.state = ChildState::Reported;
                    }
                }
            }
            _ => {}
        }
    }

    fn child(&mut self, id: &SessionId) -> Option<&mut Child> {
        self.children.iter_mut().find(|child| child.id == *id)
    }

    fn delegating_call(&self, label: &str) -> Option<(String, i64)> {
        let (call, time) = self.calls.iter().min_by_key(|(call, _)| {
            let has_child = self.children.iter().any(|child| child.call_id == call.call_id);
            call.delegation_rank(label, has_child)
        })?;
        Some((call.call_id.clone(), *time))
    }

    fn close_call(&mut self, result: &ToolResult) -> ToolEvent {
        let call_id = result.call_id.clone();
        let text: String = result.content.iter().map(block_text).collect();
        let is_error = result.has_failed();
        let index = self.calls.iter().position(|(call, _)| call.call_id == call_id);
        let call = index.map(|index| self.calls.remove(index));
        if let Some((call, time)) = call.as_ref().filter(|_| !is_error) {
            self.note_background(call, *time, &text);
        }
        let meta =
            result.meta.as_ref().map(|meta| meta.get()).filter(|meta| check_shape(meta).is_ok());
        ToolEvent::Result {
            call_id,
            name: call.map(|(call, _)| call.name).unwrap_or_default(),
            result: text,
            is_error,
            error: result.error.as_ref().map(|error| {
                ["name", "code"].map(|key| error[key].as_str().unwrap_or_default()).join(": ")
            }),
            meta: meta.and_then(|meta| serde_json::from_str(meta).ok()),
        }
    }

    /// A result that hands the model a child's id means that the child runs on.
    fn note_background(&mut self, call: &ToolCall, since: i64, result: &str) {
        #[derive(Deserialize)]
        struct SendMessage {
            agent_id: SessionId,
        }
        let call_id = &call.call_id;
        for child in &mut self.children {
            if child.state == ChildState::Foreground
                && !matches!(call.name.as_str(), "workflow" | "run_code")
                && result.contains(child.id.as_str())
            {
                (child.state, child.call_id) = (ChildState::Background, call_id.clone());
            }
        }
        // A message wakes a child that had finished, and it reports again.
        if call.name == "send_message"
            && let Ok(SendMessage { agent_id: id }) = serde_json::from_str(&call.arguments)
        {
            let state = ChildState::Background;
            match self.child(&id) {
                Some(child) => child.state = state,
                None => self.children.push(Child { id, call_id: call_id.clone(), since, state }),
            }
        }
    }
}

/// A block that is not text is shown as JSON, without any data that it holds inline.
fn block_text(block: &Value) -> String {
    if block["type"] == "text" {
        return block["text"].as_str().unwrap_or_default().to_owned();
    }
    let shown = |key: &'static str| {
        Some((key, block.get(key).filter(|value| !value.is_null() && *value != "")?.clone()))
    };
    ["type", "text", "attachment"].into_iter().filter_map(shown).collect::<Value>().to_string()
}
