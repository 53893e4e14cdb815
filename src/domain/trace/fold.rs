//! Folds a session's events into turns and model calls. `steps` has what happens inside a turn.

use serde_json::{Value, json};

use super::capture::{Captured, Request, SIDE_CALL};
use super::generation::{self, Response};
use super::mask::Masker;
use super::span::{Kind, Level, Span, Trace, derive_id, parse_traceparent};
use super::state::{Delegation, Opened, Place, State, TaskInfo, Turn};
use crate::domain::journal::fact::{self, Fact};
use crate::domain::journal::surface::surviving;
use crate::domain::task::task_of_request;
use crate::dsh::event::{Body, Event, RawEvent};
use crate::dsh::frames::Header;
use crate::ids::{CallerId, SessionId, TaskId};
use crate::json::parse_storable;

const RECENT_TURNS: usize = 4;

/// What the fold must be given with an event.
pub enum Need {
    Nothing,
    /// The call that delegated to this subagent.
    Delegation,
    /// The request of the model call that began no earlier than this time.
    Request(i64),
}

pub enum Input {
    Nothing,
    Delegation(Box<Delegation>),
    Captured(Box<Captured>),
    /// The log's message events, to rebuild a request that was not captured.
    Messages(Vec<RawEvent>),
}

pub struct Fold<'a> {
    pub header: &'a Header,
    pub state: &'a mut State,
    pub masker: &'a Masker,
    pub trace_name: &'a str,
    pub spans: &'a mut Vec<Span>,
    pub delegations: &'a mut Vec<Delegation>,
}

impl State {
    pub fn need(&self, header: &Header, event: &RawEvent) -> Need {
        match event.kind.as_str() {
            "turn/start" if header.delegating_session().is_some() => Need::Delegation,
            "assistant/message" | "assistant/attempt" => Need::Request(
                self.turn
                    .as_ref()
                    .map_or(0, |turn| turn.calling_since.unwrap_or(turn.opened.start)),
            ),
            _ => Need::Nothing,
        }
    }

    /// A task that a prompt has named. Look it up and call [`Self::found_task`] before the next event.
    pub fn wanted_task(&mut self) -> Option<TaskId> {
        self.turn.as_mut()?.task_id.take()
    }

    pub fn found_task(&mut self, task: Option<TaskInfo>) {
        self.task = task;
    }
}

impl Fold<'_> {
    pub fn event(&mut self, event: &RawEvent, input: Input) {
        if event.kind == SIDE_CALL {
            return self.side_call(event);
        }
        let data =
            || parse_storable(&event.json).get_mut("data").map(Value::take).unwrap_or_default();
        match event.kind.as_str() {
            "turn/start" => self.start_turn(event, data(), input),
            "turn/end" => self.end_turn(event.time, &data()["reason"]),
            "step/start" | "llm/retry-started" => {
                self.with_turn(|turn| turn.calling_since = Some(event.time))
            }
            "agent/inbox/spliced" => self.splice(event),
            "user/message" => self.prompt(event),
            "assistant/message" | "assistant/attempt" => self.model_call(event, &data(), input),
            "request/header" => {
                let header = &data()["header"];
                self.state.tool_count = header["tools"].as_array().map_or(0, Vec::len);
                self.state.settings = header["config"].clone();
            }
            "subagent/descriptor" => self.state.descriptor = data(),
            _ if self.state.turn.is_some() => self.step(event, data),
            // A workflow that runs as a job starts its children between turns.
            "subagent/catalog" => {
                let place = self.state.recent.back().map(|(.., place)| place.clone());
                place
                    .into_iter()
                    .for_each(|place| self.delegate(&data()["childId"], event.time, place));
            }
            _ => {}
        }
        if matches!(event.kind.as_str(), "turn/start" | "turn/end") {
            self.state.boundary = Some((event.seq, event.time));
        }
        self.state.time = event.time;
    }

    /// Ends a turn that will get no `turn/end`.
    pub fn abandon(&mut self) {
        self.end_turn(self.state.time, &json!({ "kind": "interrupted" }));
    }

    pub(super) fn with_turn(&mut self, change: impl FnOnce(&mut Turn)) {
        self.state.turn.as_mut().map(change);
    }

    pub(super) fn open<T>(&self, event: &RawEvent, parent: Option<String>, data: T) -> Opened<T> {
        Opened {
            id: derive_id(8, &(&self.header.id, event.seq, event.time)),
            parent,
            start: event.time,
            data,
        }
    }

    /// A span under `opened`'s tool, or else under the turn.
    pub(super) fn span<T>(&mut self, opened: &Opened<T>, end: i64) -> Span {
        let Place { trace, span_id } = self.place();
        let parent = opened.parent.clone().or(Some(span_id)).filter(|id| !id.is_empty());
        Span { trace, id: opened.id.clone(), parent, start: opened.start, end, ..Span::default() }
    }

    pub(super) fn emit(&mut self, span: Span) {
        self.with_turn(|turn| turn.had_errors |= span.level == Level::Error);
        self.spans.push(span);
    }

    pub(super) fn delegate(&mut self, child_id: &Value, time: i64, place: Place) {
        let (child_id, parent_id) =
            (child_id.as_str().unwrap_or_default().into(), self.header.id.clone());
        self.delegations.push(Delegation { child_id, parent_id, time, place });
    }

    /// The open turn's span, which from now on stays in its trace.
    pub(super) fn place(&mut self) -> Place {
        let session_id = self.header.id.clone();
        let Some(turn) = &mut self.state.turn else {
            return between_turns(session_id, &self.state.owner);
        };
        let place = turn.place.get_or_insert_with(|| {
            let task = self.state.task.as_ref();
            let caller = task.and_then(|task| parse_traceparent(task.traceparent.as_deref()?));
            let own = Trace {
                id: caller
                    .map_or_else(|| derive_id(16, &turn.opened.id), |(trace, _)| trace.to_owned()),
                session_id,
                task_id: task.map(|task| task.id.clone()),
                user: task
                    .map(|task| task.owner.clone())
                    .or(self.state.owner.clone())
                    .filter(|owner| *owner != CallerId::Anonymous),
                joined: caller.is_some(),
            };
            let under = turn.under.as_ref();
            turn.parent_id = under
                .map(|under| under.span_id.clone())
                .or(caller.map(|(_, span)| span.to_owned()));
            Place {
                trace: under.map_or(own, |under| under.trace.clone()),
                span_id: turn.opened.id.clone(),
            }
        });
        place.clone()
    }

    fn start_turn(&mut self, event: &RawEvent, data: Value, input: Input) {
        self.abandon();
        let under =
            if let Input::Delegation(delegation) = input { Some(delegation.place) } else { None };
        self.state.turn =
            Some(Turn { opened: self.open(event, None, data), under, ..Turn::default() });
    }

    /// A turn that is cancelled at once logs no prompt, so its task shows only in what it dequeues.
    fn splice(&mut self, event: &RawEvent) {
        let Ok(event) = serde_json::from_str::<Event>(&event.json) else { return };
        let removed = self.state.queue.advance(&event);
        if matches!(&event.body, Body::InboxSpliced(splice) if splice.outcome.is_none()) {
            removed.iter().for_each(|item| self.heard_from(&item.source.kind, &item.source.rpc_id));
        }
    }

    fn heard_from(&mut self, source: &str, request_id: &str) {
        let undecided = self.state.turn.as_mut().filter(|turn| turn.place.is_none());
        if let Some(turn) = undecided.filter(|_| matches!(source, "user" | "schedule")) {
            (turn.task_id, self.state.task) = (task_of_request(request_id), None);
        }
    }

    fn prompt(&mut self, event: &RawEvent) {
        let Ok(Fact::User(message, _)) = fact::read(event).map(|reading| reading.fact) else {
            return;
        };
        let text = |key: &str| message.source[key].as_str().unwrap_or_default();
        self.heard_from(text("kind"), text("rpcId"));
        if !text("kind").ends_with("-context") {
            self.with_turn(|turn| _ = turn.input.get_or_insert_with(|| message.texts().join("\n")));
        }
    }

    fn model_call(&mut self, event: &RawEvent, data: &Value, input: Input) {
        let mut response =
            Response::from_stream(data["stream"].as_array().map_or(&[], Vec::as_slice));
        let has_finished = response.chunks.iter().any(|chunk| chunk["type"] == "finish");
        response.interrupted =
            data["interrupted"] == true || (event.kind == "assistant/attempt" && !has_finished);
        response.blocks = data["message"]["content"].as_array().cloned();
        response.usage = data.get("usage").cloned().or(response.usage);
        let texts = response.blocks.iter().flatten().filter(|block| block["type"] == "text");
        let text = texts.filter_map(|block| block["text"].as_str()).collect::<Vec<_>>().join("\n");
        self.with_turn(|turn| {
            turn.output = Some(text).filter(|text| !text.is_empty()).or(turn.output.take())
        });

        let since = self.state.turn.as_mut().and_then(|turn| turn.calling_since.take());
        let (start, request, rebuilt) = match input {
            Input::Captured(captured) => (captured.started_at, captured.request, false),
            Input::Messages(messages) => (
                since.unwrap_or(event.time),
                self.rebuild(&messages, &data["message"]["source"]),
                true,
            ),
            _ => return,
        };
        let span = self.span(&Opened { start, ..self.open(event, None, ()) }, event.time);
        for span in generation::spans(span, &request, rebuilt, response, self.masker) {
            self.emit(span);
        }
    }

    /// The log has the messages and the settings. The tools' schemas are left out.
    fn rebuild(&self, messages: &[RawEvent], source: &Value) -> Request {
        let message = |fact| match fact {
            Fact::User(message, _) => Some(json!({ "role": "user", "content": message.content })),
            Fact::Instruction(message) => {
                Some(json!({ "role": message.role, "content": message.content }))
            }
            Fact::Assistant(reply) => {
                Some(json!({ "role": "assistant", "content": reply.message.content }))
            }
            Fact::ToolResult(result) => Some(
                json!({ "role": "tool", "toolCallId": result.call_id, "content": result.content }),
            ),
            _ => None,
        };
        let mut request = self.state.settings.as_object().cloned().unwrap_or_default();
        request.extend(
            ["provider", "model"]
                .into_iter()
                .filter_map(|key| Some((key.to_owned(), source.get(key)?.clone()))),
        );
        request.insert(
            "messages".to_owned(),
            surviving(messages).into_iter().filter_map(message).collect(),
        );
        Request::new(request.into(), Some(self.state.tool_count), self.masker)
    }

    fn side_call(&mut self, event: &RawEvent) {
        let Ok(Captured { started_at: start, request, result: Some((end, chunks)), .. }) =
            serde_json::from_str(&event.json)
        else {
            return;
        };
        let mut response = Response::default();
        for chunk in chunks {
            let time = chunk["time"].as_i64();
            response.push(chunk, time);
        }
        response.interrupted = response.chunks.iter().all(|chunk| chunk["type"] != "finish");
        let ended_turn =
            self.state.recent.iter().rfind(|(from, to, _)| (*from..=*to).contains(&start));
        let Place { trace, span_id } = match (ended_turn, &self.state.turn) {
            (Some((.., place)), _) => place.clone(),
            (None, Some(turn)) if turn.opened.start <= start => self.place(),
            _ => between_turns(self.header.id.clone(), &self.state.owner),
        };
        let id = derive_id(8, &(&self.header.id, SIDE_CALL, event.seq, start));
        let span = Span {
            trace,
            id,
            parent: Some(span_id).filter(|id| !id.is_empty()),
            start,
            end,
            ..Span::default()
        };
        self.spans.extend(generation::spans(span, &request, false, response, self.masker));
    }

    /// A second end of the same turn, as dsh writes after a crash, finds nothing open.
    fn end_turn(&mut self, end: i64, reason: &Value) {
        let kind = reason["kind"].as_str().unwrap_or("completed");
        self.close_steps(end);
        if self
            .state
            .turn
            .take_if(|turn| turn.place.is_none() && turn.input.is_none() && kind == "completed")
            .is_some()
        {
            return;
        }
        let place = self.place();
        let Some(turn) = self.state.turn.take() else { return };
        let mut span = Span {
            trace: place.trace.clone(),
            id: turn.opened.id,
            parent: turn.parent_id,
            start: turn.opened.start,
            end,
            level: match kind {
                "error" => Level::Error,
                "aborted" | "blocked" | "max-tokens" | "interrupted" => Level::Warning,
                _ => Level::Default,
            },
            status: reason["error"]["message"]
                .as_str()
                .and_then(|message| self.masker.content(message)),
            input: self.masker.payload(turn.input.into()),
            ..Span::default()
        };
        if turn.under.is_some() {
            let descriptor = &self.state.descriptor;
            let label = descriptor["label"].as_str().and_then(|label| self.masker.content(label));
            span.name = label.map_or("subagent".to_owned(), |label| {
                format!("subagent: {}", crate::text::excerpt(&label, 200))
            });
            span.output = self
                .masker
                .payload(json!({ "stopReason": kind, "lastAssistantMessage": turn.output }));
            span.note("childSessionId", self.header.id.as_str());
            span.note("delegationDepth", self.header.delegation_depth);
            span.note("provider", descriptor["provider"].clone());
            span.note("mode", descriptor["mode"].clone());
            span.note("local", true);
        } else {
            (span.name, span.kind) = (self.trace_name.to_owned(), Kind::Root);
            span.output = self.masker.payload(turn.output.into());
            span.note("turn", turn.opened.data["turn"].clone());
            span.note("endReason", kind);
            span.note("errorCode", reason["error"]["code"].clone());
            span.note("hadErrors", (turn.had_errors && kind != "error").then_some(true));
        }
        if self.state.recent.len() == RECENT_TURNS {
            self.state.recent.pop_front();
        }
        self.state.recent.push_back((span.start, end, place));
        self.spans.push(span);
    }
}

/// Calls between turns share one trace, which has no span above them.
fn between_turns(session_id: SessionId, owner: &Option<CallerId>) -> Place {
    let trace = Trace {
        id: derive_id(16, &(&session_id, "between turns")),
        session_id,
        user: owner.clone().filter(|owner| *owner != CallerId::Anonymous),
        ..Trace::default()
    };
    Place { trace, span_id: String::new() }
}
