//! The spans inside a turn: tool calls, the waits for approval, and hooks.

use serde_json::{Value, json};

use super::fold::Fold;
use super::span::{Kind, Level, bracketed};
use super::state::{Opened, Place, Tool, Turn};
use crate::dsh::event::{Body, Event, SubagentCatalog, ToolCall, ToolResult};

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
    pub(super) fn step(&mut self, event: &Event) {
        match &event.body {
            Body::ToolCall(call) => self.open_tool(event, call.clone()),
            Body::ToolResult(result) => {
                let is_it = |tool: &Tool| tool.call.call_id == result.call_id;
                if let Some(tool) = self.take(|turn| &mut turn.tools, is_it) {
                    self.close_tool(&tool, event.time, Some(result.clone()));
                }
            }
            Body::SubagentCatalog(catalog) => self.catalog(event.time, catalog),
            Body::ApprovalAsked(asked) => {
                self.open_under_tool(event, json!(asked), |turn| &mut turn.approvals)
            }
            Body::ApprovalDecided(decided) => {
                if let Some(asked) =
                    self.take(|turn| &mut turn.approvals, |asked| asked["id"] == decided.id)
                {
                    self.close_approval(&asked, event.time, &json!(decided.outcome));
                }
            }
            Body::HookInvoked(data) => {
                self.open_under_tool(event, data.clone(), |turn| &mut turn.hooks)
            }
            Body::HookResult(data) => {
                let same = |hook: &Value| {
                    ["point", "handlerId", "invocationId"].iter().all(|key| hook[key] == data[key])
                };
                if let Some(hook) = self.take(|turn| &mut turn.hooks, same) {
                    self.close_hook(&hook, event.time, data);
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

    fn open_tool(&mut self, event: &Event, call: ToolCall) {
        let wakes = (call.name == "send_message").then(|| arguments(&call)["agent_id"].clone());
        let opened = self.open(event, None, Tool { call, has_child: false });
        if let Some(child_id) = wakes {
            let place = Place { span_id: opened.id.clone(), ..self.place() };
            self.delegate(child_id.as_str().unwrap_or_default().into(), event.time, place);
        }
        self.with_turn(|turn| turn.tools.push(opened));
    }

    fn catalog(&mut self, time: i64, SubagentCatalog { child_id, label }: &SubagentCatalog) {
        let mut place = self.place();
        let tools = self.state.turn.iter_mut().flat_map(|turn| &mut turn.tools);
        let mut time = time;
        if let Some(tool) =
            tools.min_by_key(|tool| tool.data.call.delegation_rank(label, tool.data.has_child))
        {
            (tool.data.has_child, place.span_id, time) = (true, tool.id.clone(), tool.start);
        }
        self.delegate(child_id.clone(), time, place);
    }

    fn open_under_tool(
        &mut self,
        event: &Event,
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
