//! Delivers one destination's spans, oldest first, over OTLP/HTTP.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::OptionFuture;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use prost::Message;
use reqwest::StatusCode;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::error;

use crate::config::{LiveSettings, Reloadable};
use crate::domain::journal::SetAside;
use crate::domain::trace::Destination;
use crate::metrics::Metrics;
use crate::retry::{Backoff, PROBE_EVERY};
use crate::stores::{JournalError, JournalStore, WaitingSpan};
use crate::text::{excerpt, root_cause};

const TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "it answered {0}; check its keys or headers, and its quota. Spans are kept until it takes them"
    )]
    Credentials(StatusCode),
    #[error("it answered {0}")]
    Status(StatusCode, Option<Duration>),
    #[error("it cannot be reached: {0}")]
    Network(String),
    #[error(transparent)]
    Journal(#[from] JournalError),
}

impl From<reqwest::Error> for SendError {
    fn from(error: reqwest::Error) -> Self {
        Self::Network(root_cause(&error.without_url()))
    }
}

fn client() -> Result<reqwest::Client, SendError> {
    // A redirect would turn the POST into a GET, whose success would lose the spans.
    Ok(reqwest::Client::builder()
        .timeout(TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
        .build()?)
}

/// Sends no spans, which still tries the address and the keys.
pub async fn check(destination: Destination, config: &Reloadable) -> Result<(), SendError> {
    post(&client()?, destination, config, Vec::new()).await
}

pub async fn run(
    destination: Destination,
    journal: JournalStore,
    mut settings: LiveSettings,
    metrics: Arc<Metrics>,
    mut made: watch::Receiver<()>,
) {
    let (sink, journal) = (destination.name(), &journal);
    let (mut backoff, mut http, mut answered_at) = (Backoff::default(), None, None::<Instant>);
    loop {
        let config = settings.borrow_and_update().clone();
        made.mark_unchanged();
        let mut is_idle = false;
        let sent = destination.is_enabled(&config).then_some(async {
            let spans = journal.next_spans(destination).await?;
            is_idle = spans.is_empty();
            if !is_idle || answered_at.is_none_or(|at| at.elapsed() >= PROBE_EVERY) {
                let http = if let Some(http) = &http { http } else { &*http.insert(client()?) };
                answered_at = None;
                match is_idle {
                    true => probe(http, destination, &config).await?,
                    false => deliver(http, destination, &config, journal, &spans).await?,
                }
                backoff.reset();
                answered_at = Some(Instant::now());
            }
            Ok(spans.len())
        });
        let sent = OptionFuture::from(sent).await;
        metrics.sink_up.get_or_create(&[("sink", sink)]).set(matches!(sent, Some(Ok(_))).into());
        let (wait, waits_for_spans) = match sent {
            None | Some(Ok(0)) => (PROBE_EVERY, true),
            Some(Ok(_)) => continue,
            Some(Err(error)) => {
                let asked = if let SendError::Status(_, asked) = error { asked } else { None };
                let wait = asked.map_or_else(
                    || backoff.next_wait(),
                    |asked| asked.clamp(Duration::from_secs(1), LONGEST_RETRY_AFTER),
                );
                metrics.sink_errors.get_or_create(&[("sink", sink)]).inc();
                error!(sink, retry_in = ?wait, "the export is paused: {error}");
                metrics.last_errors.record(sink, &error);
                // A failed probe holds up no span, unless the receiver asked for the wait.
                (wait, is_idle && asked.is_none())
            }
        };
        tokio::select! {
            Ok(()) = settings.changed() => {
                backoff.reset();
                answered_at = None;
            }
            Ok(()) = made.changed(), if waits_for_spans => {}
            () = tokio::time::sleep(wait) => {}
        }
    }
}

/// One that only objects to a request without spans is there.
async fn probe(
    http: &reqwest::Client,
    destination: Destination,
    config: &Reloadable,
) -> Result<(), SendError> {
    match timeout(PROBE_EVERY, post(http, destination, config, Vec::new())).await {
        Ok(Err(SendError::Invalid(_))) => Ok(()),
        Ok(answer) => answer,
        Err(_) => Err(SendError::Network(format!("no answer within {PROBE_EVERY:?}"))),
    }
}

/// A batch that is refused as invalid is halved until the span to blame stands alone.
async fn deliver(
    http: &reqwest::Client,
    destination: Destination,
    config: &Reloadable,
    journal: &JournalStore,
    spans: &[WaitingSpan],
) -> Result<(), SendError> {
    let mut pending = vec![spans];
    while let Some(batch @ [.., last]) = pending.pop() {
        let decoded: Vec<_> =
            batch.iter().filter_map(|span| Span::decode(&*span.protobuf).ok()).collect();
        match post(http, destination, config, decoded).await {
            Err(SendError::Invalid(_)) if batch.len() > 1 => {
                let (first, second) = batch.split_at(batch.len() / 2);
                pending.extend([second, first]);
                continue;
            }
            Err(SendError::Invalid(problem)) => {
                // If it refuses even a request without spans, the fault is not the span's.
                post(http, destination, config, Vec::new()).await?;
                let span = Span::decode(&*last.protobuf).unwrap_or_default();
                let (source, session_id) = (destination.name().to_owned(), last.session_id.clone());
                let item = format!("span {}", hex::encode(&span.span_id));
                journal
                    .set_aside(&SetAside {
                        source,
                        session_id,
                        item,
                        problem,
                        content: format!("{span:?}"),
                    })
                    .await?;
            }
            posted => posted?,
        }
        journal.delete_spans_through(destination, last.id).await?;
    }
    Ok(())
}

async fn post(
    http: &reqwest::Client,
    destination: Destination,
    config: &Reloadable,
    spans: Vec<Span>,
) -> Result<(), SendError> {
    let (langfuse, otlp) = (&config.langfuse, &config.otlp);
    let request = match destination {
        // Without the version, Langfuse takes a slower, older path.
        Destination::Langfuse => http
            .post(format!("{}/api/public/otel/v1/traces", langfuse.base_url.trim_end_matches('/')))
            .basic_auth(langfuse.public_key.expose(), Some(langfuse.secret_key.expose()))
            .header("x-langfuse-ingestion-version", "4"),
        Destination::Otlp => {
            otlp.headers.iter().fold(http.post(otlp.traces_url()), |request, (name, value)| {
                request.header(name, value.expose())
            })
        }
    };
    let response =
        request.header(CONTENT_TYPE, "application/x-protobuf").body(export(spans)).send().await?;
    match response.status() {
        status if status.is_success() => Ok(()),
        status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            Err(SendError::Credentials(status))
        }
        status @ (StatusCode::BAD_REQUEST
        | StatusCode::PAYLOAD_TOO_LARGE
        | StatusCode::UNPROCESSABLE_ENTITY) => {
            let said = response.text().await.unwrap_or_default();
            Err(SendError::Invalid(format!("it answered {status}: {}", excerpt(&said, 300))))
        }
        status => {
            let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
            Err(SendError::Status(status, asked.and_then(retry_after)))
        }
    }
}

/// In seconds, or as a date.
fn retry_after(value: &str) -> Option<Duration> {
    let date = || {
        SystemTime::from(value.parse::<actix_web::http::header::HttpDate>().ok()?)
            .duration_since(SystemTime::now())
            .ok()
    };
    value.parse().map(Duration::from_secs).ok().or_else(date)
}

fn export(spans: Vec<Span>) -> Vec<u8> {
    let name = env!("CARGO_PKG_NAME");
    let value = Some(AnyValue { value: Some(any_value::Value::StringValue(name.to_owned())) });
    let service = KeyValue { key: "service.name".to_owned(), value, ..KeyValue::default() };
    let scope = InstrumentationScope {
        name: name.into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    };
    let resource_spans = vec![ResourceSpans {
        resource: Some(Resource { attributes: vec![service], ..Resource::default() }),
        scope_spans: vec![ScopeSpans { scope: Some(scope), spans, ..ScopeSpans::default() }],
        ..ResourceSpans::default()
    }];
    ExportTraceServiceRequest { resource_spans }.encode_to_vec()
}
