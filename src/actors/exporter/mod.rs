//! Folds the journal into spans, and has a sender for each destination deliver them.
//!
//! Spans, the fold's state and the cursor commit together, so a restart goes on with turns still
//! open and makes no span twice. No session waits for another.

mod pass;
mod sender;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::{Mutex, watch};

use super::Services;
use super::sink::{self, Worker};
use crate::config::Config;
use crate::journal::Sink;
use crate::stores::{JournalError, JournalStore};
use crate::time::Timestamp;
use crate::trace::{Destination, Masker};
use pass::Pass;
pub use sender::check;

/// A request comes from the plugin and its event by following, so the request is given time.
const SETTLE: Duration = Duration::from_secs(1);
/// Spans take more room than their events, so during an outage the rest stays in the journal.
const ENOUGH_SPANS: i64 = 2000;
const MAX_SPAN_BYTES: i64 = 512 << 20;

pub struct Exporter;

impl Actor for Exporter {
    type Context = Context<Self>;
}

impl Exporter {
    pub fn spawn(services: Services, settings: watch::Receiver<Arc<Config>>) {
        Self::start_in_arbiter(&Arbiter::new().handle(), move |ctx| {
            let (made, _) = watch::channel(());
            for destination in Destination::ALL {
                let sending =
                    sender::run(destination, services.clone(), settings.clone(), made.subscribe());
                ctx.spawn(fut::wrap_future(sending));
            }
            let (head, metrics) = (services.journal.head.clone(), services.metrics.clone());
            let folder = Folder { config: services.config.clone(), services, masker: None, made };
            ctx.spawn(fut::wrap_future(sink::run(
                Rc::new(Mutex::new(folder)),
                head,
                settings,
                metrics,
            )));
            Self
        });
    }
}

struct Folder {
    services: Services,
    config: Arc<Config>,
    masker: Option<Masker>,
    /// Tells the senders of new spans.
    made: watch::Sender<()>,
}

impl Worker for Folder {
    const SINK: Sink = Sink::Traces;
    type Error = JournalError;

    fn configure(&mut self, config: Arc<Config>) {
        if !Arc::ptr_eq(&config, &self.config) {
            (self.config, self.masker) = (config, None);
        }
    }

    fn is_enabled(&self) -> bool {
        self.config.exports_traces()
    }

    fn journal(&self) -> &JournalStore {
        &self.services.journal.store
    }

    async fn step(&mut self, head: i64) -> Result<i64, JournalError> {
        let (journal, now) = (&self.services.journal.store, Timestamp::now());
        let cursor = journal.cursor(Sink::Traces).await?;
        let destinations: Vec<_> =
            Destination::ALL.into_iter().filter(|d| d.is_enabled(&self.config)).collect();
        let mut waiting = Vec::new();
        for destination in &destinations {
            let (count, bytes) = journal.spans_waiting(*destination).await?;
            self.services
                .metrics
                .spans_waiting
                .get_or_create(&[("sink", destination.name())])
                .set(count);
            waiting.push((count, bytes));
        }
        if waiting.iter().all(|(count, _)| *count >= ENOUGH_SPANS)
            || waiting.iter().any(|(_, bytes)| *bytes >= MAX_SPAN_BYTES)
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
        let mut pass = Pass::new(&self.services, &self.config, masker, &destinations, now);
        let stretch = journal.read(Sink::Traces, cursor, head, now.minus(SETTLE)).await?;
        let position = pass.take_all(&stretch).await?;
        // What seems overdue may only be further on in the journal.
        let due_by = if stretch.is_current && position == stretch.end { now } else { Timestamp(0) };
        pass.revisit(position, due_by).await?;
        let commit = pass.into_commit(position);
        if position != cursor || !commit.states.is_empty() {
            journal.commit_traces(commit).await?;
            self.made.send_replace(());
        }
        Ok(position)
    }
}
