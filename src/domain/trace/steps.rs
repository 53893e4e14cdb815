//! The spans inside a turn: tool calls, the waits for approval, and hooks.

use serde::Deserialize;
use serde_json::{Value, json};

use super::fold::Fold;
use super::span::{Kind, Level, bracketed};
use super::state::{Opened, Place, Tool, Turn};
use crate::domain::journal::fact::{self, Fact, Reading, ToolResult};
use crate::dsh::event::{RawEvent, ToolCall};

/// The arguments that say best what a call is about, best first.
const TELLING_ARGUMENTS: [&str; 9] = [
    "path",
    "file_path",
    "filePath",
    "command",
    "description",
    "query",
    "name",
    "url",
    "instruction",
];
const HOOK_STREAM_CHARS: usize = 4096;

impl Fold<'_> {
    pub(super) fn step(&mut self, event: &RawEvent, data: impl Fn() -> Value) {
        match event.kind.as_str() {
            "tool/call" => self.open_tool(event, &data()),
            "tool/result" => {
                if let Ok(Reading { fact: Fact::ToolResult(result), replaces: None }) =
                    fact::read(event)
                    && let Some(tool) = self
                        .take(|turn| &mut turn.tools, |tool| tool.call.call_id == result.call_id)
                {
                    self.close_tool(&tool, event.time, Some(result));
                }
            }
            "subagent/catalog" => self.catalog(event.time, &data()),
            "approval/asked" => self.open_under_tool(event, data(), |turn| &mut turn.approvals),
            "approval/decided" => {
                let data = data();
                if let Some(asked) =
                    self.take(|turn| &mut turn.approvals, |asked| asked["id"] == data["id"])
                {
                    self.close_approval(&asked, event.time, &data["outcome"]);
                }
            }
            "hook/invoked" => self.open_under_tool(event, data(), |turn| &mut turn.hooks),
            "hook/result" => {
                let data = data();
                let same = |hook: &Value| {
                    ["point", "handlerId", "invocationId"].iter().all(|key| hook[key] == data[key])
                };
                if let Some(hook) = self.take(|turn| &mut turn.hooks, same) {
                    self.close_hook(&hook, event.time, &data);
                }
            }
            _ => {}
        }
    }

    /// What is still open when its turn ends never finished.
    pub(super) fn close_steps(&mut self, end: i64) {
        while let Some(hook) = self.take(|turn| &mut turn.hooks, |_| true) {
            self.close_hook(&hook, end, &Value::Null);
        }
        while let Some(asked) = self.take(|turn| &mut turn.approvals, |_| true) {
            self.close_approval(&asked, end, &Value::Null);
        }
        while let Some(tool) = self.take(|turn| &mut turn.tools, |_| true) {
            self.close_tool(&tool, end, None);
        }
    }

    fn take<T>(
        &mut self,
        list: fn(&mut Turn) -> &mut Vec<Opened<T>>,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<Opened<T>> {
        let list = list(self.state.turn.as_mut()?);
        Some(list.remove(list.iter().position(|opened| wanted(&opened.data))?))
    }

    fn open_tool(&mut self, event: &RawEvent, data: &Value) {
        let Ok(call) = ToolCall::deserialize(data) else { return };
        let wakes = (call.name == "send_message").then(|| arguments(&call)["agent_id"].clone());
        let opened = self.open(event, None, Tool { call, has_child: false });
        if let Some(child_id) = wakes {
            let place = Place { span_id: opened.id.clone(), ..self.place() };
            self.delegate(&child_id, event.time, place);
        }
        self.with_turn(|turn| turn.tools.push(opened));
    }

    fn catalog(&mut self, time: i64, data: &Value) {
        let mut place = self.place();
        let label = data["label"].as_str().unwrap_or_default();
        let tools = self.state.turn.iter_mut().flat_map(|turn| &mut turn.tools);
        let mut time = time;
        if let Some(tool) =
            tools.min_by_key(|tool| tool.data.call.delegation_rank(label, tool.data.has_child))
        {
            (tool.data.has_child, place.span_id, time) = (true, tool.id.clone(), tool.start);
        }
        self.delegate(&data["childId"], time, place);
    }

    fn open_under_tool(
        &mut self,
        event: &RawEvent,
        data: Value,
        list: fn(&mut Turn) -> &mut Vec<Opened<Value>>,
    ) {
        let tools = self.state.turn.as_ref().map_or(&[][..], |turn| &turn.tools);
        let named = tools.iter().find(|tool| data["callId"] == tool.data.call.call_id.as_str());
        // A tool's hook does not always say which call it is for.
        let is_about_a_tool = data["point"].as_str().is_none_or(|point| point.contains("Tool"));
        let tool = named.or(tools.first().filter(|_| tools.len() == 1 && is_about_a_tool));
        let opened = self.open(event, tool.map(|tool| tool.id.clone()), data);
        self.with_turn(|turn| list(turn).push(opened));
    }

    fn close_tool(&mut self, tool: &Opened<Tool>, end: i64, result: Option<ToolResult>) {
        let ToolCall { call_id, name, .. } = &tool.data.call;
        let arguments = self.masker.value(arguments(&tool.data.call));
        let telling = TELLING_ARGUMENTS
            .iter()
            .filter_map(|key| arguments[key].as_str())
            .find(|text| !text.trim().is_empty());
        let mut span = self.span(tool, end);
        span.name =
            format!("tool:{name}{}", bracketed(telling.filter(|_| self.masker.captures_content)));
        span.kind = Kind::Tool { name: name.clone(), call_id: call_id.clone() };
        span.input = self.masker.payload(arguments);
        span.note("callId", call_id.as_str());
        span.note("toolName", name.as_str());
        span.level = Level::Warning;
        if let Some(result) = result {
            let has_failed = result.has_failed();
            let ToolResult { content, error, .. } = result;
            span.level = if has_failed { Level::Error } else { Level::Default };
            span.note("errorCode", error.map(|error| error["code"].clone()));
            span.output = self.masker.payload(content.into());
        }
        self.emit(span);
    }

    fn close_approval(&mut self, asked: &Opened<Value>, end: i64, outcome: &Value) {
        let mut span = self.span(asked, end);
        span.name = format!("approval:{}", asked.data["toolName"].as_str().unwrap_or_default());
        span.level = if outcome == "allowed-once" { Level::Default } else { Level::Warning };
        span.input = self.masker.payload(asked.data["reason"].clone());
        span.note("callId", asked.data["callId"].clone());
        span.note("outcome", outcome.clone());
        self.emit(span);
    }

    fn close_hook(&mut self, hook: &Opened<Value>, end: i64, result: &Value) {
        let mut span = self.span(hook, end);
        let names = [&hook.data["point"], &hook.data["name"]].into_iter().filter_map(Value::as_str);
        span.name = std::iter::once("hook").chain(names).collect::<Vec<_>>().join(":");
        span.level = match (result["outcome"].as_str(), result["exitCode"].as_i64()) {
            _ if result.is_null() => Level::Warning,
            (Some("failed" | "error" | "timeout" | "timed-out"), _) => Level::Error,
            (None, code) if !matches!(code, Some(0 | 2)) => Level::Error,
            (Some("cancelled"), _) => Level::Warning,
            _ if matches!(result["decision"].as_str(), Some("block" | "deny" | "stop")) => {
                Level::Warning
            }
            _ => Level::Default,
        };
        let shown = |key: &'static str| match self.masker.value(result.get(key)?.clone()) {
            Value::String(text) => {
                Some((key, json!(crate::text::excerpt(&text, HOOK_STREAM_CHARS))))
            }
            value => Some((key, value)),
        };
        let keys = [
            "decision",
            "outcome",
            "signal",
            "exitCode",
            "result",
            "stdout",
            "stderr",
            "stderrSummary",
        ];
        span.output = self.masker.payload(keys.into_iter().filter_map(shown).collect());
        span.input = self.masker.payload(hook.data["input"].clone());
        for key in
            ["turn", "point", "dialect", "matcher", "handlerId", "invocationId", "callId", "name"]
        {
            span.note(key, hook.data[key].clone());
        }
        span.note("durationMs", result["durationMs"].clone());
        self.emit(span);
    }
}

/// As the model wrote them, if they are not JSON.
fn arguments(call: &ToolCall) -> Value {
    serde_json::from_str(&call.arguments).unwrap_or_else(|_| call.arguments.as_str().into())
}
