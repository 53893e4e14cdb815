//! What the span fold remembers of a session. Its JSON is a stored format: add fields with defaults.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::capture::SIDE_CALL;
use super::span::Trace;
use crate::dsh::event::{RawEvent, ToolCall};
use crate::dsh::log::LogState;
use crate::ids::{CallerId, SessionId, TaskId};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub(super) turn: Option<Turn>,
    /// The latest turns, since a side call can end after the turn that it began in.
    pub(super) recent: VecDeque<(i64, i64, Place)>,
    /// The task of the latest turn, which a turn that dsh opens by itself continues.
    pub(super) task: Option<TaskInfo>,
    /// The caller who owns the session, for turns that are no task's.
    pub owner: Option<CallerId>,
    /// The model settings of the latest `request/header`, and how many tools it offered.
    pub(super) settings: Value,
    pub(super) tool_count: usize,
    /// A subagent's own description.
    pub(super) descriptor: Value,
    pub(super) queue: LogState,
    /// The time of the latest event.
    pub(super) time: i64,
    /// The seq and the time of the latest start or end of a turn.
    pub(super) boundary: Option<(u64, i64)>,
    /// For events from before that, which a filled gap or a backfill brings.
    older: Option<Box<State>>,
}

impl State {
    pub fn has_open_turn(&self) -> bool {
        self.turn.is_some() || self.older.as_ref().is_some_and(|older| older.has_open_turn())
    }

    /// The state to fold `event` into. A seq that dsh reuses after a crash has a later time.
    pub fn for_event(&mut self, event: &RawEvent) -> &mut Self {
        let is_older = |(seq, time)| event.seq < seq && event.time <= time;
        if event.kind == SIDE_CALL || !self.boundary.is_some_and(is_older) {
            return self;
        }
        self.older.get_or_insert_with(|| {
            let (settings, descriptor) = (self.settings.clone(), self.descriptor.clone());
            Box::new(Self { settings, descriptor, tool_count: self.tool_count, ..Self::default() })
        })
    }

    pub fn take_older(&mut self) -> Option<Box<Self>> {
        self.older.take()
    }
}

/// A span that others can be put under.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    pub trace: Trace,
    pub span_id: String,
}

/// A call that started a subagent, or woke it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delegation {
    pub child_id: SessionId,
    pub parent_id: SessionId,
    pub time: i64,
    pub place: Place,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskInfo {
    pub id: TaskId,
    pub owner: CallerId,
    pub traceparent: Option<String>,
    #[serde(default)]
    pub is_in_langfuse: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Turn {
    pub opened: Opened<Value>,
    /// The trace and the parent of the turn's span, if it is a subagent's.
    pub under: Option<Place>,
    /// Fixed when the first span goes under it. Until then a prompt can still show whose turn it is.
    pub place: Option<Place>,
    pub parent_id: Option<String>,
    /// The task that its prompt names, until that has been looked up.
    pub task_id: Option<TaskId>,
    pub input: Option<String>,
    pub output: Option<String>,
    pub had_errors: bool,
    /// When the model call under way began.
    pub calling_since: Option<i64>,
    pub tools: Vec<Opened<Tool>>,
    pub approvals: Vec<Opened<Value>>,
    pub hooks: Vec<Opened<Value>>,
}

/// A span that has begun, with the data of the event that began it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Opened<T> {
    pub id: String,
    /// The tool call that it belongs to.
    pub parent: Option<String>,
    pub start: i64,
    pub data: T,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Tool {
    pub call: ToolCall,
    pub has_child: bool,
}
