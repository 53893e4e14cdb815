//! One export over OTLP/HTTP, and what its answer means.

use std::time::{Duration, SystemTime};

use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use prost::Message;
use reqwest::StatusCode;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use serde::Deserialize;

use crate::a2a::protojson::integer;
use crate::config::Reloadable;
use crate::domain::trace::Destination;
use crate::stores::JournalError;
use crate::text::{excerpt, root_cause};

const TIMEOUT: Duration = Duration::from_secs(60);
const QUOTED_CHARS: usize = 300;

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

impl SendError {
    /// The Collector answers 500 to spans that it will never take, and Langfuse in an outage. A firewall
    /// answers 403 to a prompt that it dislikes.
    pub fn may_be_about_the_spans(&self) -> bool {
        let (Self::Status(status, None) | Self::Credentials(status)) = self else { return false };
        !matches!(status.as_u16(), 300..=399 | 401 | 404 | 429 | 502..=504)
    }
}

impl From<reqwest::Error> for SendError {
    fn from(error: reqwest::Error) -> Self {
        Self::Network(root_cause(&error.without_url()))
    }
}

pub fn client() -> Result<reqwest::Client, SendError> {
    // A redirect would turn the POST into a GET, whose success would lose the spans.
    Ok(reqwest::Client::builder()
        .timeout(TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
        .build()?)
}

/// Sends no spans, which still tries the address and the keys.
pub async fn check(destination: Destination, config: &Reloadable) -> Result<(), SendError> {
    post(&client()?, destination, config, Vec::new()).await.map(drop)
}

/// Returns what it has dropped of them, if any.
pub async fn post(
    http: &reqwest::Client,
    destination: Destination,
    config: &Reloadable,
    spans: Vec<Span>,
) -> Result<Option<ExportTracePartialSuccess>, SendError> {
    let (langfuse, request) = (&config.langfuse, http.post(destination.url(config)));
    let request = match destination {
        // Without the version, Langfuse takes a slower, older path.
        Destination::Langfuse => request
            .basic_auth(langfuse.public_key.expose(), Some(langfuse.secret_key.expose()))
            .header("x-langfuse-ingestion-version", "4"),
        Destination::Otlp => (config.otlp.headers.iter())
            .fold(request, |request, (name, value)| request.header(name, value.expose())),
    };
    let response =
        request.header(CONTENT_TYPE, "application/x-protobuf").body(export(spans)).send().await?;
    match response.status() {
        status if status.is_success() => {
            Ok(partial_success(response).await.filter(|it| it.rejected_spans > 0))
        }
        status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            Err(SendError::Credentials(status))
        }
        status @ (StatusCode::BAD_REQUEST
        | StatusCode::PAYLOAD_TOO_LARGE
        | StatusCode::UNPROCESSABLE_ENTITY) => {
            let said = response.text().await.unwrap_or_default();
            Err(SendError::Invalid(format!(
                "it answered {status}: {}",
                excerpt(&said, QUOTED_CHARS)
            )))
        }
        status => {
            let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
            Err(SendError::Status(status, asked.and_then(retry_after)))
        }
    }
}

/// Some servers answer protobuf with JSON.
async fn partial_success(response: reqwest::Response) -> Option<ExportTracePartialSuccess> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Answer {
        partial_success: Rejected,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Rejected {
        #[serde(deserialize_with = "integer")]
        rejected_spans: Option<i64>,
        #[serde(default)]
        error_message: String,
    }
    let media_type = response.headers().get(CONTENT_TYPE)?;
    let mut found = if media_type.as_bytes().starts_with(b"application/json") {
        let Rejected { rejected_spans, error_message } =
            response.json::<Answer>().await.ok()?.partial_success;
        ExportTracePartialSuccess { rejected_spans: rejected_spans?, error_message }
    } else {
        ExportTraceServiceResponse::decode(response.bytes().await.ok()?).ok()?.partial_success?
    };
    found.error_message = excerpt(&found.error_message, QUOTED_CHARS).into_owned();
    Some(found)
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
