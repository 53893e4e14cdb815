//! Delivers one destination's spans. A span that it will not take holds up no other, and an outage loses none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTracePartialSuccess;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{error, info};

use super::client::{SendError, client, post};
use crate::config::{LiveSettings, Reloadable};
use crate::domain::journal::SetAside;
use crate::domain::trace::Destination;
use crate::metrics::Metrics;
use crate::retry::{Backoff, PROBE_EVERY};
use crate::stores::{JournalError, JournalStore, WaitingSpan};
use crate::time::Timestamp;

const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);
/// So many that a server which fails at random does not get a good span blamed.
const LONE_REFUSALS: u32 = 10;
/// Enough to halve a full batch down to one span. More look like an outage.
const FAILURES_IN_A_ROW: u32 = 12;

struct Sender {
    destination: Destination,
    journal: JournalStore,
    http: Option<reqwest::Client>,
    answered_at: Option<Instant>,
    took_spans_at: Timestamp,
}

pub async fn run(
    destination: Destination,
    journal: JournalStore,
    mut settings: LiveSettings,
    metrics: Arc<Metrics>,
    mut made: watch::Receiver<()>,
) {
    let mut sender =
        Sender { destination, journal, http: None, answered_at: None, took_spans_at: Timestamp(0) };
    let (sink, mut backoff, mut announced) = (destination.name(), Backoff::default(), None);
    loop {
        let config = settings.borrow_and_update().clone();
        made.mark_unchanged();
        let origin = destination.is_enabled(&config).then(|| destination.origin(&config));
        if let Some(origin) = origin.as_ref().filter(|_| origin != announced) {
            info!(sink, "traces go to {origin}");
        }
        announced = origin;
        let (mut spans, before) = (Vec::new(), sender.took_spans_at);
        let sent = match announced {
            Some(_) => Some(sender.step(&config, &mut spans).await),
            None => None,
        };
        metrics.sink_up.get_or_create(&[("sink", sink)]).set(matches!(sent, Some(Ok(()))).into());
        let took_some = sender.took_spans_at != before;
        if took_some || matches!(sent, Some(Ok(()))) {
            backoff.reset();
        }
        let (wait, waits_for_spans) = match sent {
            Some(Ok(())) if !spans.is_empty() => continue,
            None | Some(Ok(())) => (PROBE_EVERY, true),
            Some(Err(error)) => {
                let asked = if let SendError::Status(_, asked) = error { asked } else { None };
                let wait = asked.map_or_else(
                    || backoff.next_wait(),
                    |asked| asked.clamp(Duration::from_secs(1), LONGEST_RETRY_AFTER),
                );
                metrics.sink_errors.get_or_create(&[("sink", sink)]).inc();
                error!(sink, retry_in = ?wait, "the export is paused: {error}");
                metrics.last_errors.record(sink, &error);
                // A failed probe or retry holds up no new span, unless the receiver asked for the wait.
                (wait, spans.iter().all(|span| span.refusals > 0) && asked.is_none())
            }
        };
        tokio::select! {
            Ok(()) = settings.changed() => {
                backoff.reset();
                sender.answered_at = None;
            }
            Ok(()) = made.changed(), if waits_for_spans => {}
            () = tokio::time::sleep(wait) => {}
        }
    }
}

impl Sender {
    /// Sends the next batch, which it leaves in `spans`, or else a probe if one is due.
    async fn step(
        &mut self,
        config: &Reloadable,
        spans: &mut Vec<WaitingSpan>,
    ) -> Result<(), SendError> {
        *spans = self.journal.next_spans(self.destination).await?;
        if spans.is_empty() && self.answered_at.is_some_and(|at| at.elapsed() < PROBE_EVERY) {
            return Ok(());
        }
        let http = match &self.http {
            Some(http) => http.clone(),
            None => self.http.insert(client()?).clone(),
        };
        self.answered_at = None;
        match spans.is_empty() {
            true => self.probe(&http, config).await?,
            false => self.deliver(&http, config, spans).await?,
        }
        self.answered_at = Some(Instant::now());
        Ok(())
    }

    /// One that only objects to a request without spans is there.
    async fn probe(&self, http: &reqwest::Client, config: &Reloadable) -> Result<(), SendError> {
        match timeout(PROBE_EVERY, post(http, self.destination, config, Vec::new())).await {
            Ok(Ok(_) | Err(SendError::Invalid(_))) => Ok(()),
            Ok(Err(error)) => Err(error),
            Err(_) => Err(SendError::Network(format!("no answer within {PROBE_EVERY:?}"))),
        }
    }

    /// A batch that may have a bad span is halved until that stands alone. Fails if any span still waits.
    async fn deliver(
        &mut self,
        http: &reqwest::Client,
        config: &Reloadable,
        spans: &[WaitingSpan],
    ) -> Result<(), SendError> {
        let (destination, mut pending) = (self.destination, vec![spans]);
        let (mut failures, mut outcome) = (0, Ok(()));
        while let Some(batch @ [.., last]) = pending.pop() {
            let posted =
                post(http, destination, config, batch.iter().filter_map(decode).collect()).await;
            let is_unclear = posted.as_ref().is_err_and(SendError::may_be_about_the_spans);
            failures = if is_unclear { failures + 1 } else { 0 };
            match posted {
                Ok(rejected) => {
                    self.took_spans_at = Timestamp::now();
                    // OTLP does not say which, and forbids sending them again.
                    if let Some(ExportTracePartialSuccess { rejected_spans, error_message }) =
                        rejected
                    {
                        let of = format!("{rejected_spans} of the {} spans", batch.len());
                        self.set_aside(
                            last,
                            format!("it dropped {of} up to this one: {error_message}"),
                        )
                        .await?;
                    }
                }
                Err(error) if failures > FAILURES_IN_A_ROW => {
                    let end = spans.last().unwrap_or(last);
                    self.journal.postpone_spans_through(destination, end).await?;
                    return Err(error);
                }
                Err(error) if !is_unclear && !matches!(error, SendError::Invalid(_)) => {
                    return Err(error);
                }
                Err(_) if batch.len() > 1 => {
                    let (first, second) = batch.split_at(batch.len() / 2);
                    pending.extend([second, first]);
                    continue;
                }
                Err(SendError::Invalid(problem)) => {
                    // If it refuses even a request without spans, the fault is not the span's.
                    post(http, destination, config, Vec::new()).await?;
                    self.set_aside(last, problem).await?;
                }
                Err(error) => {
                    let count =
                        last.lone_refusals + u32::from(self.took_spans_at.0 > last.refused_at);
                    if count < LONE_REFUSALS {
                        self.journal.postpone_span(last, count).await?;
                        outcome = Err(error);
                        continue;
                    }
                    self.set_aside(last, format!("while it took other spans, {error}")).await?;
                }
            }
            self.journal.delete_spans_through(destination, last).await?;
        }
        outcome
    }

    async fn set_aside(&self, waiting: &WaitingSpan, problem: String) -> Result<(), JournalError> {
        let span = decode(waiting).unwrap_or_default();
        let item = SetAside {
            source: self.destination.name().to_owned(),
            session_id: waiting.session_id.clone(),
            item: format!("span {}", hex::encode(&span.span_id)),
            problem,
            content: format!("{span:?}"),
        };
        self.journal.set_aside(&item).await
    }
}

fn decode(span: &WaitingSpan) -> Option<Span> {
    Span::decode(&*span.protobuf).ok()
}
