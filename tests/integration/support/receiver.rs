//! Stands in for Langfuse, whose server cannot run here. It decodes the protobuf, and refuses what
//! Langfuse's documentation says that it refuses.

use std::collections::{BTreeMap, HashSet};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use actix_web::http::StatusCode;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use base64::Engine;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use prost::Message;

use super::*;

pub const SECRET_KEY: &str = "the-langfuse-key";

#[derive(Clone, Debug)]
pub struct Span {
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub name: String,
    pub kind: i32,
    pub start: u64,
    pub end: u64,
    pub attributes: BTreeMap<String, Value>,
}

impl Span {
    fn session_id(&self) -> Option<&Value> {
        let in_metadata = || self.attributes.get("langfuse.observation.metadata.sessionId");
        self.attributes.get("session.id").or_else(in_metadata)
    }

    /// An attribute, with or without `langfuse.observation.`. Text that holds JSON is parsed.
    pub fn get(&self, key: &str) -> Value {
        let value = self
            .attributes
            .get(key)
            .or(self.attributes.get(&format!("langfuse.observation.{key}")));
        let parsed = value.and_then(|value| serde_json::from_str(value.as_str()?).ok());
        parsed.or(value.cloned()).unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Received {
    pub spans: Vec<Span>,
    /// Every accepted body.
    pub bytes: Vec<u8>,
    /// Without the relay's probes.
    pub attempts: Vec<Instant>,
    /// The status to answer with instead of accepting.
    pub fault: Option<u16>,
}

pub struct Receiver {
    pub url: String,
    state: Arc<Mutex<Received>>,
}

impl Receiver {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let receiver = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let state = web::Data::from(receiver.state.clone());
        let app = move || {
            App::new()
                .app_data(state.clone())
                .app_data(web::PayloadConfig::new(5_000_000))
                .default_service(web::post().to(ingest))
        };
        let serve = async {
            HttpServer::new(app).workers(1).disable_signals().listen(listener).unwrap().run().await
        };
        std::thread::spawn(move || actix::System::new().block_on(serve));
        receiver
    }

    pub fn as_langfuse_of(&self, setup: Setup) -> Setup {
        setup
            .env("LANGFUSE_BASE_URL", &self.url)
            .env("LANGFUSE_PUBLIC_KEY", "pk-lf-1")
            .env("LANGFUSE_SECRET_KEY", SECRET_KEY)
    }

    pub fn state(&self) -> std::sync::MutexGuard<'_, Received> {
        self.state.lock().unwrap()
    }

    pub fn has_bytes(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.state().bytes).contains(text)
    }

    /// The session's spans in the order of their starts, once `turns` of its turns have arrived.
    pub async fn spans(&self, session_id: &str, turns: usize) -> Vec<Span> {
        let of_session = || {
            self.state()
                .spans
                .iter()
                .filter(|span| span.session_id().unwrap() == session_id)
                .cloned()
                .collect::<Vec<_>>()
        };
        let is_turn = |span: &&Span| span.attributes.contains_key("langfuse.internal.is_app_root");
        eventually("the turns have arrived", async || {
            of_session().iter().filter(is_turn).count() >= turns
        })
        .await;
        let mut spans = of_session();
        spans.sort_by_key(|span| span.start);
        assert_eq!(
            spans.iter().map(|span| &span.id).collect::<HashSet<_>>().len(),
            spans.len(),
            "a span was repeated"
        );
        spans
    }

    /// The session's spans as an outline. An orphan would stand at the margin. `llm-request` spans
    /// are left out, after a check that each generation has exactly one.
    pub async fn tree(&self, session_id: &str, turns: usize) -> String {
        let spans = self.spans(session_id, turns).await;
        let is_under =
            |span: &Span, parent: &Span| span.parent == parent.id && span.trace == parent.trace;
        let roots = spans.iter().filter(|span| !spans.iter().any(|parent| is_under(span, parent)));
        let mut pending: Vec<_> = roots.rev().map(|root| (0, root)).collect();
        let mut outline = String::new();
        while let Some((depth, span)) = pending.pop() {
            let level = span.get("level");
            let level =
                if level == "DEFAULT" { String::new() } else { format!(" {}", text(&level)) };
            // Replies that quote an id or a path differ from run to run.
            let name = ["[tool said", "[echo: Background"]
                .iter()
                .find_map(|cut| Some(format!("{}{cut}…]", span.name.split_once(cut)?.0)));
            outline +=
                &format!("{}{}{level}\n", "  ".repeat(depth), name.as_ref().unwrap_or(&span.name));
            let children: Vec<_> = spans.iter().filter(|child| is_under(child, span)).collect();
            if span.get("type") == "generation" {
                assert_eq!(
                    children.iter().map(|child| &*child.name).collect::<Vec<_>>(),
                    ["llm-request"]
                );
            } else {
                pending.extend(children.into_iter().rev().map(|child| (depth + 1, child)));
            }
        }
        outline
    }
}

async fn ingest(
    request: HttpRequest,
    body: web::Bytes,
    state: web::Data<Mutex<Received>>,
) -> HttpResponse {
    let mut state = state.lock().unwrap();
    let request_spans = ExportTraceServiceRequest::decode(&*body).unwrap().resource_spans;
    let scopes: Vec<_> = request_spans.into_iter().flat_map(|it| it.scope_spans).collect();
    if scopes.iter().any(|scope| !scope.spans.is_empty()) {
        state.attempts.push(Instant::now());
    }
    if let Some(status) = state.fault {
        return HttpResponse::build(StatusCode::from_u16(status).unwrap())
            .insert_header(("retry-after", if status == 429 { "3" } else { "" }))
            .finish();
    }
    let has =
        |name: &str, value: &str| request.headers().get(name).is_some_and(|found| found == value);
    let basic = format!(
        "Basic {}",
        base64::engine::general_purpose::STANDARD.encode(format!("pk-lf-1:{SECRET_KEY}"))
    );
    match request.path() {
        "/api/public/otel/v1/traces" if has("authorization", &basic) => {
            assert!(has("x-langfuse-ingestion-version", "4"))
        }
        "/v1/traces" if has("x-key", "otlp-key") => {}
        _ => return HttpResponse::Unauthorized().finish(),
    }
    assert!(has("content-type", "application/x-protobuf"));
    let spans = scopes.into_iter().flat_map(|scope| scope.spans).map(|span| Span {
        trace: hex::encode(span.trace_id),
        id: hex::encode(span.span_id),
        parent: hex::encode(span.parent_span_id),
        name: span.name,
        kind: span.kind,
        start: span.start_time_unix_nano / 1_000_000,
        end: span.end_time_unix_nano / 1_000_000,
        attributes: span
            .attributes
            .into_iter()
            .map(|pair| (pair.key, plain(pair.value.unwrap())))
            .collect(),
    });
    let spans: Vec<_> = spans.collect();
    if !spans.iter().all(is_valid) {
        return HttpResponse::BadRequest().body("a span is not valid");
    }
    // As the Collector answers when its exporter has a permanent error.
    if spans.iter().any(|span| span.name == "tool:fatal") {
        return HttpResponse::InternalServerError().finish();
    }
    let (dropped, kept): (Vec<_>, Vec<_>) =
        spans.into_iter().partition(|it| it.name == "tool:dropped");
    state.spans.extend(kept);
    state.bytes.extend(body);
    let (rejected_spans, error_message) = (dropped.len() as i64, "too old".to_owned());
    if request.path() != "/v1/traces" {
        let partial =
            json!({"rejectedSpans": rejected_spans.to_string(), "errorMessage": error_message});
        return HttpResponse::Ok().json(json!({"partialSuccess": partial}));
    }
    let partial_success = Some(ExportTracePartialSuccess { rejected_spans, error_message });
    let answer = ExportTraceServiceResponse { partial_success }.encode_to_vec();
    HttpResponse::Ok().content_type("application/x-protobuf").body(answer)
}

fn is_valid(span: &Span) -> bool {
    let usage = span.get("usage_details");
    let parts = usage.as_object().into_iter().flatten().filter(|(key, _)| *key != "total");
    (span.trace.len(), span.id.len()) == (32, 16)
        && (1..=span.end).contains(&span.start)
        && span.session_id().is_some()
        && ["span", "generation", "tool"].contains(&text(&span.get("type")))
        && parts.map(|(_, tokens)| tokens.as_u64().unwrap()).sum::<u64>() == usage["total"].as_u64().unwrap_or(0)
        // How a test makes a span that is refused.
        && span.name != "tool:poison"
}

fn plain(value: AnyValue) -> Value {
    match value.value.unwrap() {
        any_value::Value::StringValue(text) => text.into(),
        any_value::Value::BoolValue(flag) => flag.into(),
        any_value::Value::IntValue(number) => number.into(),
        any_value::Value::ArrayValue(list) => list.values.into_iter().map(plain).collect(),
        other => panic!("{other:?}"),
    }
}
