//! Folds the journal into spans, and has a sender for each destination deliver them.
//!
//! Spans, the fold's state and the cursor commit together, so a restart goes on with turns still
//! open and makes no span twice. No session waits for another.

mod client;
mod pass;
mod sender;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::{Mutex, watch};

use super::group::ActorGroup;
use super::sink::{self, JournalReader};
use super::tasks::Tasks;
use crate::config::{LiveSettings, Reloadable};
use crate::domain::journal::Sink;
use crate::domain::trace::{Destination, Masker};
use crate::metrics::Metrics;
use crate::stores::{JournalError, JournalStore, SpanBacklog};
use crate::time::Timestamp;
pub use client::check;
use pass::Pass;

/// A request comes from the plugin and its event by following, so the request is given time.
const SETTLE: Duration = Duration::from_secs(1);
/// Spans take more room than their events, so during an outage the rest stays in the journal.
const ENOUGH_SPANS: i64 = 2000;
const MAX_SPAN_BYTES: i64 = 512 << 20;

/// Takes no messages: the journal's head and the settings reach it by their channels.
struct Exporter;

impl Actor for Exporter {
    type Context = Context<Self>;
}

pub fn start(
    group: &ActorGroup,
    journal: JournalStore,
    head: watch::Receiver<i64>,
    tasks: Tasks,
    settings: LiveSettings,
    metrics: Arc<Metrics>,
) {
    group.start_on_new_thread("trace exporter", move |ctx| {
        let (made, _) = watch::channel(());
        for destination in Destination::ALL {
            let (journal, settings, metrics) = (journal.clone(), settings.clone(), metrics.clone());
            let sending = sender::run(destination, journal, settings, metrics, made.subscribe());
            ctx.spawn(fut::wrap_future(sending));
        }
        let config = settings.borrow().clone();
        let maker =
            SpanMaker { journal, tasks, metrics: metrics.clone(), config, masker: None, made };
        ctx.spawn(fut::wrap_future(sink::run(Rc::new(Mutex::new(maker)), head, settings, metrics)));
        Exporter
    });
}

/// Reads the journal, and stores the spans that its events complete.
struct SpanMaker {
    journal: JournalStore,
    tasks: Tasks,
    metrics: Arc<Metrics>,
    config: Arc<Reloadable>,
    masker: Option<Masker>,
    /// Tells the senders of new spans.
    made: watch::Sender<()>,
}

impl JournalReader for SpanMaker {
    const SINK: Sink = Sink::Traces;
    type Error = JournalError;

    fn configure(&mut self, config: Arc<Reloadable>) {
        if !Arc::ptr_eq(&config, &self.config) {
            (self.config, self.masker) = (config, None);
        }
    }

    fn is_enabled(&self) -> bool {
        self.config.exports_traces()
    }

    fn journal(&self) -> &JournalStore {
        &self.journal
    }

    async fn step(&mut self, head: i64) -> Result<i64, JournalError> {
        let (journal, now) = (&self.journal, Timestamp::now());
        let _exporting = journal.exporting.lock().await;
        let cursor = journal.cursor(Sink::Traces).await?;
        let destinations: Vec<_> =
            Destination::ALL.into_iter().filter(|d| d.is_enabled(&self.config)).collect();
        let waiting = self.measure(&destinations).await?;
        if waiting.iter().all(|backlog| backlog.never_refused >= ENOUGH_SPANS)
            || waiting.iter().any(|backlog| backlog.bytes >= MAX_SPAN_BYTES)
        {
            return Ok(cursor);
        }
        let masker = match &mut self.masker {
            Some(masker) => masker,
            none => none.insert(
                Masker::new(&self.config)
                    .map_err(|_| JournalError("traces.redact_fields is too long".into()))?,
            ),
        };
        let mut pass = Pass::new(journal, &self.tasks, &self.config, masker, &destinations, now);
        let batch = journal.read(Sink::Traces, cursor, head, now.minus(SETTLE)).await?;
        let position = pass.take_all(&batch).await?;
        // What seems overdue may only be further on in the journal.
        let due_by = if batch.is_current && position == batch.end { now } else { Timestamp(0) };
        pass.revisit(position, due_by).await?;
        let commit = pass.into_commit(position);
        if position != cursor || !commit.states.is_empty() {
            let has_spans = !commit.spans.is_empty();
            journal.commit_traces(commit).await?;
            if self.made.send_if_modified(|()| has_spans) {
                self.measure(&destinations).await?;
            }
        }
        Ok(position)
    }
}

impl SpanMaker {
    /// What waits for each destination, which also goes into the metrics.
    async fn measure(
        &self,
        destinations: &[Destination],
    ) -> Result<Vec<SpanBacklog>, JournalError> {
        let mut waiting = Vec::new();
        for destination in destinations {
            let backlog = self.journal.span_backlog(*destination).await?;
            let gauge =
                self.metrics.spans_waiting.get_or_create_owned(&[("sink", destination.name())]);
            gauge.set(backlog.spans);
            waiting.push(backlog);
        }
        Ok(waiting)
    }
}
