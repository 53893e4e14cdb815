//! Folds a session's events into turns and model calls. `steps` has what happens inside a turn.

use serde_json::{Value, json};

use super::capture::{Captured, Request, SIDE_CALL};
use super::generation::{self, Response};
use super::mask::Masker;
use super::span::{Kind, Level, Span, Trace, derive_id, parse_traceparent};
use super::state::{Delegation, Opened, Place, State, TaskInfo, Turn};
use crate::domain::surface::surviving;
use crate::domain::task::task_of_request;
use crate::dsh::event::{Body, EndReason, Event, Message};
use crate::dsh::frames::Header;
use crate::ids::{CallerId, SessionId, TaskId};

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
    Messages(Vec<Event>),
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
    pub fn need(&self, header: &Header, event: &Event) -> Need {
        match event.body.content() {
            Body::TurnStart(_) if header.delegating_session().is_some() => Need::Delegation,
            Body::AssistantMessage(_) | Body::AssistantAttempt(_) => Need::Request(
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
    pub fn event(&mut self, event: &Event, input: Input) {
        if event.kind == SIDE_CALL {
            return self.side_call(event);
        }
        match event.body.content() {
            Body::TurnStart(data) => self.start_turn(event, data.clone(), input),
            Body::TurnEnd(end) => {
                self.end_turn(event.time, &end.reason.clone().unwrap_or_default())
            }
            Body::StepStart | Body::RetryStarted => {
                self.with_turn(|turn| turn.calling_since = Some(event.time))
            }
            Body::InboxSpliced(_) => self.splice(event),
            Body::UserMessage(user) => self.prompt(&user.message),
            Body::AssistantMessage(reply) => {
                self.model_call(event, Response::of_message(reply), &reply.message.source, input)
            }
            Body::AssistantAttempt(attempt) => {
                self.model_call(event, Response::of_attempt(attempt), &Value::Null, input)
            }
            Body::RequestHeader(header) => {
                (self.state.tool_count, self.state.settings) =
                    (header.tool_count(), header.config.clone());
            }
            Body::SubagentDescriptor(data) => self.state.descriptor = data.clone(),
            _ if self.state.turn.is_some() => self.step(event),
            // A workflow that runs as a job starts its children between turns.
            Body::SubagentCatalog(catalog) => {
                if let Some((.., place)) = self.state.recent.back() {
                    self.delegate(catalog.child_id.clone(), event.time, place.clone());
                }
            }
            _ => {}
        }
        if matches!(event.body, Body::TurnStart(_) | Body::TurnEnd(_)) {
            self.state.boundary = Some((event.seq, event.time));
        }
        self.state.time = event.time;
    }

    /// Ends a turn that will get no `turn/end`.
    pub fn abandon(&mut self) {
        let reason = EndReason { kind: "interrupted".to_owned(), ..EndReason::default() };
        self.end_turn(self.state.time, &reason);
    }

    pub(super) fn with_turn(&mut self, change: impl FnOnce(&mut Turn)) {
        self.state.turn.as_mut().map(change);
    }

    pub(super) fn open<T>(&self, event: &Event, parent: Option<String>, data: T) -> Opened<T> {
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

    pub(super) fn delegate(&mut self, child_id: SessionId, time: i64, place: Place) {
        let parent_id = self.header.id.clone();
        self.delegations.push(Delegation { child_id, parent_id, time, place });
    }

    /// The open turn's span, which from now on stays in its trace.
    pub(super) fn place(&mut self) -> Place {
        let Some(turn) = &mut self.state.turn else {
            return between_turns(self.header, &self.state.owner);
        };
        let place = turn.place.get_or_insert_with(|| {
            let task = self.state.task.as_ref();
            let caller = task.and_then(|task| parse_traceparent(task.traceparent.as_deref()?));
            let own = Trace {
                id: caller
                    .map_or_else(|| derive_id(16, &turn.opened.id), |(trace, _)| trace.to_owned()),
                session_id: self.header.id.clone(),
                agent: self.header.agent.clone(),
                task_id: task.map(|task| task.id.clone()),
                user: task
                    .map(|task| task.owner.clone())
                    .or(self.state.owner.clone())
                    .filter(|owner| *owner != CallerId::Anonymous),
                is_in_langfuse: task.is_some_and(|task| task.is_in_langfuse),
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

    fn start_turn(&mut self, event: &Event, data: Value, input: Input) {
        self.abandon();
        let under =
            if let Input::Delegation(delegation) = input { Some(delegation.place) } else { None };
        self.state.turn =
            Some(Turn { opened: self.open(event, None, data), under, ..Turn::default() });
    }

    /// A turn that is cancelled at once logs no prompt, so its task shows only in what it dequeues.
    fn splice(&mut self, event: &Event) {
        let removed = self.state.queue.advance(event);
        if matches!(&event.body, Body::InboxSpliced(splice) if splice.outcome.is_none()) {
            removed
                .iter()
                .for_each(|item| self.note_source(&item.source.kind, &item.source.rpc_id));
        }
    }

    fn note_source(&mut self, source: &str, request_id: &str) {
        let undecided = self.state.turn.as_mut().filter(|turn| turn.place.is_none());
        if let Some(turn) = undecided.filter(|_| matches!(source, "user" | "schedule")) {
            (turn.task_id, self.state.task) = (task_of_request(request_id), None);
        }
    }

    fn prompt(&mut self, message: &Message) {
        let source = message.sender();
        self.note_source(&source.kind, &source.rpc_id);
        if !source.kind.ends_with("-context") {
            self.with_turn(|turn| _ = turn.input.get_or_insert_with(|| message.texts().join("\n")));
        }
    }

    fn model_call(&mut self, event: &Event, response: Response, source: &Value, input: Input) {
        let texts = response.blocks.iter().flatten().filter(|block| block["type"] == "text");
        let text = texts.filter_map(|block| block["text"].as_str()).collect::<Vec<_>>().join("\n");
        self.with_turn(|turn| {
            turn.output = Some(text).filter(|text| !text.is_empty()).or(turn.output.take())
        });

        let since = self.state.turn.as_mut().and_then(|turn| turn.calling_since.take());
        let (start, request, rebuilt) = match input {
            Input::Captured(captured) => (captured.started_at, captured.request, false),
            Input::Messages(messages) => {
                (since.unwrap_or(event.time), self.rebuild(&messages, source), true)
            }
            _ => return,
        };
        let span = self.span(&Opened { start, ..self.open(event, None, ()) }, event.time);
        for span in generation::spans(span, &request, rebuilt, response, self.masker) {
            self.emit(span);
        }
    }

    /// The log has the messages and the settings. The tools' schemas are left out.
    fn rebuild(&self, messages: &[Event], source: &Value) -> Request {
        let message = |body: &Body| match body {
            Body::UserMessage(user) => {
                Some(json!({ "role": "user", "content": user.message.content }))
            }
            Body::Instruction(message) => {
                Some(json!({ "role": message.role, "content": message.content }))
            }
            Body::AssistantMessage(reply) => {
                Some(json!({ "role": "assistant", "content": reply.message.content }))
            }
            Body::ToolResult(result) => Some(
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

    fn side_call(&mut self, event: &Event) {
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
            _ => between_turns(self.header, &self.state.owner),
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
    fn end_turn(&mut self, end: i64, reason: &EndReason) {
        let kind = if reason.kind.is_empty() { "completed" } else { &reason.kind };
        let error = reason.error.clone().unwrap_or_default();
        let [code, message] =
            [error.code, error.message].map(|text| Some(text).filter(|text| !text.is_empty()));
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
            status: message.and_then(|message| self.masker.content(&message)),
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
            let provider = self.state.settings["provider"].as_str().unwrap_or_default().to_owned();
            (span.name, span.kind) = (self.trace_name.to_owned(), Kind::Root { provider });
            span.output = self.masker.payload(turn.output.into());
            span.note("turn", turn.opened.data["turn"].clone());
            span.note("endReason", kind);
            span.note("errorCode", code);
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
fn between_turns(header: &Header, owner: &Option<CallerId>) -> Place {
    let trace = Trace {
        id: derive_id(16, &(&header.id, "between turns")),
        session_id: header.id.clone(),
        agent: header.agent.clone(),
        user: owner.clone().filter(|owner| *owner != CallerId::Anonymous),
        ..Trace::default()
    };
    Place { trace, span_id: String::new() }
}
