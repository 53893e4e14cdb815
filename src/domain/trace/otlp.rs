//! Spells a span in OTLP, with Langfuse's attributes.

use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1::{self as wire, span::SpanKind, status::StatusCode};
use serde_json::Value;

use super::mask::Masker;
use super::span::{Generation, Kind, Level, Span};
use crate::a2a::Metadata;
use crate::config::{Price, Reloadable, Traces};
use crate::dsh::event::Usage;
use crate::ids::CallerId;
use crate::text::excerpt;
use crate::time::Timestamp;

/// For everything but inputs and outputs, which have their own cap.
const SHORT_TEXT_CHARS: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Langfuse,
    /// Also gets the `gen_ai.*` attributes. Langfuse would count that usage beside its own.
    Otlp,
}

impl Destination {
    pub const ALL: [Self; 2] = [Self::Langfuse, Self::Otlp];

    /// It is stored with each span that waits.
    pub fn name(self) -> &'static str {
        match self {
            Self::Langfuse => "langfuse",
            Self::Otlp => "otlp",
        }
    }

    pub fn url(self, config: &Reloadable) -> String {
        match self {
            Self::Langfuse => {
                format!(
                    "{}/api/public/otel/v1/traces",
                    config.langfuse.base_url.trim_end_matches('/')
                )
            }
            Self::Otlp => config.otlp.traces_url(),
        }
    }

    /// What may be shown of the URL.
    pub fn origin(self, config: &Reloadable) -> String {
        url::Url::parse(&self.url(config))
            .map(|url| url.origin().ascii_serialization())
            .unwrap_or_default()
    }

    pub fn is_enabled(self, config: &Reloadable) -> bool {
        match self {
            Self::Langfuse => config.langfuse.is_on(),
            Self::Otlp => !config.otlp.endpoint.is_empty(),
        }
    }
}

struct Attributes<'a> {
    list: Vec<KeyValue>,
    masker: &'a Masker,
}

impl Attributes<'_> {
    fn add(&mut self, key: &str, value: any_value::Value) {
        self.list.push(KeyValue {
            key: key.to_owned(),
            value: Some(AnyValue { value: Some(value) }),
            ..KeyValue::default()
        });
    }

    /// For text that is masked already.
    fn payload(&mut self, key: &str, text: &str) {
        self.add(key, any_value::Value::StringValue(text.to_owned()));
    }

    /// Empty text is left out.
    fn text(&mut self, key: &str, text: &str) {
        if !text.is_empty() {
            self.payload(key, &excerpt(&self.masker.text(text), SHORT_TEXT_CHARS));
        }
    }

    fn count(&mut self, key: &str, count: u64) {
        self.add(key, any_value::Value::IntValue(count.try_into().unwrap_or(i64::MAX)));
    }
}

pub fn encode(
    span: &Span,
    destination: Destination,
    settings: &Traces,
    masker: &Masker,
) -> wire::Span {
    let mut attributes = Attributes { list: Vec::new(), masker };
    describe_trace(span, destination, settings, &mut attributes);
    describe_observation(span, &mut attributes);
    if let Kind::Generation(generation) = &span.kind {
        describe_generation(generation, settings, &mut attributes);
    }
    if destination == Destination::Otlp {
        describe_for_gen_ai(span, &mut attributes);
    }
    let nanoseconds = |millis: i64| u64::try_from(millis).unwrap_or(0).saturating_mul(1_000_000);
    let bytes = |id: &str| hex::decode(id).unwrap_or_default();
    let message =
        excerpt(span.status.as_deref().unwrap_or_default(), SHORT_TEXT_CHARS).into_owned();
    wire::Span {
        trace_id: bytes(&span.trace.id),
        span_id: bytes(&span.id),
        parent_span_id: span.parent.as_deref().map(bytes).unwrap_or_default(),
        name: excerpt(&masker.text(&span.name), SHORT_TEXT_CHARS).into_owned(),
        kind: match span.kind {
            Kind::Generation(_) => SpanKind::Client.into(),
            _ => SpanKind::Internal.into(),
        },
        start_time_unix_nano: nanoseconds(span.start),
        end_time_unix_nano: nanoseconds(span.end.max(span.start)),
        attributes: attributes.list,
        status: (span.level == Level::Error)
            .then(|| wire::Status { code: StatusCode::Error.into(), message }),
        ..wire::Span::default()
    }
}

/// Langfuse filters on these only where each span repeats them.
fn describe_trace(
    span: &Span,
    destination: Destination,
    settings: &Traces,
    attributes: &mut Attributes,
) {
    let trace = &span.trace;
    let user = trace.user.as_ref().and_then(CallerId::name).unwrap_or(&settings.user_id);
    if trace.is_in_langfuse && destination == Destination::Langfuse {
        // On the trace, these would overwrite the caller's own.
        attributes.text("langfuse.observation.metadata.sessionId", &trace.session_id);
        attributes.text("langfuse.observation.metadata.userId", user);
    } else {
        attributes.text("session.id", &trace.session_id);
        attributes.text("user.id", user);
    }
    if !trace.is_in_langfuse {
        attributes.text("langfuse.trace.name", &settings.trace_name);
        attributes.text("langfuse.release", &settings.release);
    }
    attributes.text("langfuse.trace.metadata.taskId", trace.task_id.as_deref().unwrap_or_default());
    attributes.text("langfuse.trace.metadata.agent", trace.agent.name().unwrap_or_default());
    attributes.text("langfuse.environment", &settings.environment);
    if !settings.tags.is_empty() {
        let tag =
            |tag: &String| AnyValue { value: Some(any_value::Value::StringValue(tag.clone())) };
        let values = settings.tags.iter().map(tag).collect();
        attributes.add("langfuse.trace.tags", any_value::Value::ArrayValue(ArrayValue { values }));
    }
    if let Kind::Root { .. } = span.kind {
        attributes.add(
            "langfuse.internal.is_app_root",
            any_value::Value::BoolValue(!trace.is_in_langfuse),
        );
    }
}

fn describe_observation(span: &Span, attributes: &mut Attributes) {
    let kind = match span.kind {
        Kind::Plain | Kind::Root { .. } => "span",
        Kind::Tool { .. } => "tool",
        Kind::Generation(_) => "generation",
    };
    attributes.text("langfuse.observation.type", kind);
    attributes.text("langfuse.observation.level", &format!("{:?}", span.level).to_uppercase());
    attributes
        .text("langfuse.observation.status_message", span.status.as_deref().unwrap_or_default());
    let mut truncated = span.metadata.iter().any(|(key, _)| *key == "truncated");
    for (side, payload) in [("input", &span.input), ("output", &span.output)] {
        let Some(payload) = payload else { continue };
        truncated |= payload.truncated;
        attributes.payload(&format!("langfuse.observation.{side}"), &payload.text);
        // Older servers show only these on a trace.
        if matches!(span.kind, Kind::Root { .. }) && !span.trace.is_in_langfuse {
            attributes.payload(&format!("langfuse.trace.{side}"), &payload.text);
        }
    }
    let flag = truncated.then_some(("truncated", Value::Bool(true)));
    for (key, value) in span.metadata.iter().filter(|(key, _)| *key != "truncated").chain(&flag) {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        attributes.text(&format!("langfuse.observation.metadata.{key}"), &text);
    }
}

fn describe_generation(generation: &Generation, settings: &Traces, attributes: &mut Attributes) {
    let mut json = |key: &str, members: Metadata| {
        if !members.is_empty() {
            attributes.payload(
                &format!("langfuse.observation.{key}"),
                &Value::Object(members).to_string(),
            );
        }
    };
    json("model.parameters", generation.parameters.clone());
    if let Some(usage) = generation.usage {
        let price = settings.prices.get(&generation.model);
        let buckets = buckets(usage, price.copied().unwrap_or_default());
        let total = ("total", usage.total());
        let counts = buckets.iter().map(|&(key, tokens, _)| (key, tokens)).chain([total]);
        json(
            "usage_details",
            counts.map(|(key, tokens)| (key.to_owned(), tokens.into())).collect(),
        );
        if price.is_some() {
            let costs =
                buckets.iter().map(|&(key, tokens, price)| (key, tokens as f64 * price / 1e6));
            let total = ("total", costs.clone().map(|(_, cost)| cost).sum());
            json(
                "cost_details",
                costs.chain([total]).map(|(key, cost)| (key.to_owned(), cost.into())).collect(),
            );
        }
    }
    attributes.text("langfuse.observation.model.name", &generation.model);
    if let Some(time) = generation.first_token {
        attributes.text("langfuse.observation.completion_start_time", &Timestamp(time).to_string());
    }
}

/// Each with its tokens and its price. They must not overlap, because Langfuse adds them up.
fn buckets(usage: Usage, price: Price) -> Vec<(&'static str, u64, f64)> {
    let reasoning = usage.reasoning_tokens.unwrap_or(0).min(usage.output_tokens);
    let always = [
        ("input", usage.input_tokens, price.input),
        ("output", usage.output_tokens - reasoning, price.output),
    ];
    let optional = [
        ("cache_read_input_tokens", usage.cache_read_tokens.unwrap_or(0), price.of_cache_read()),
        (
            "cache_creation_input_tokens",
            usage.cache_write_tokens.unwrap_or(0),
            price.of_cache_write(),
        ),
        ("output_reasoning_tokens", reasoning, price.output),
    ];
    always.into_iter().chain(optional.into_iter().filter(|(_, tokens, _)| *tokens > 0)).collect()
}

fn describe_for_gen_ai(span: &Span, attributes: &mut Attributes) {
    attributes.text("gen_ai.conversation.id", &span.trace.session_id);
    attributes.text("gen_ai.agent.id", span.trace.agent.name().unwrap_or_default());
    if span.level == Level::Error {
        let code = span.metadata.iter().find(|(key, _)| *key == "errorCode");
        attributes.text("error.type", code.and_then(|(_, code)| code.as_str()).unwrap_or("_OTHER"));
    }
    match &span.kind {
        Kind::Plain => {}
        Kind::Root { provider } => {
            attributes.text("gen_ai.operation.name", "invoke_agent");
            attributes.text("gen_ai.provider.name", provider);
        }
        Kind::Tool { name, call_id } => {
            attributes.text("gen_ai.operation.name", "execute_tool");
            attributes.text("gen_ai.tool.name", name);
            attributes.text("gen_ai.tool.call.id", call_id);
        }
        Kind::Generation(generation) => {
            attributes.text("gen_ai.operation.name", "chat");
            attributes.text("gen_ai.provider.name", &generation.provider);
            attributes.text("gen_ai.request.model", &generation.model);
            let Some(usage) = generation.usage else { return };
            // Here the totals include their parts.
            attributes.count("gen_ai.usage.input_tokens", usage.all_input());
            attributes.count("gen_ai.usage.output_tokens", usage.output_tokens);
            for (key, tokens) in [
                ("cache_read.input_tokens", usage.cache_read_tokens),
                ("cache_creation.input_tokens", usage.cache_write_tokens),
                ("reasoning.output_tokens", usage.reasoning_tokens),
            ] {
                if let Some(tokens) = tokens {
                    attributes.count(&format!("gen_ai.usage.{key}"), tokens);
                }
            }
        }
    }
}
