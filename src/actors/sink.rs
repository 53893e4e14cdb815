//! The loop that every reader of the journal runs in: work while behind, back off on failure, and take
//! new settings between steps.

use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Mutex, watch};
use tracing::error;

use crate::config::{LiveSettings, Reloadable};
use crate::domain::journal::Sink;
use crate::metrics::Metrics;
use crate::retry::Backoff;
use crate::stores::JournalStore;

/// How often a sink that has nothing new to read gets a step all the same.
const IDLE_STEP: Duration = Duration::from_millis(500);

/// A sink's side of the loop.
pub trait JournalReader {
    const SINK: Sink;
    type Error: std::fmt::Display;

    fn configure(&mut self, config: Arc<Reloadable>);

    fn is_enabled(&self) -> bool;

    fn journal(&self) -> &JournalStore;

    /// Does a bounded amount of work towards `head`, and returns the position reached.
    async fn step(&mut self, head: i64) -> Result<i64, Self::Error>;
}

pub async fn run<R: JournalReader>(
    reader: Rc<Mutex<R>>,
    mut head: watch::Receiver<i64>,
    mut settings: LiveSettings,
    metrics: Arc<Metrics>,
) {
    let sink = R::SINK.name();
    let label = [("sink", sink)];
    let (up, cursor) = (metrics.sink_up.get_or_create_owned(&label), metrics.sink_cursor(R::SINK));
    let errors = metrics.sink_errors.get_or_create_owned(&label);
    let mut backoff = Backoff::default();
    cursor.set(reader.lock().await.journal().cursor(R::SINK).await.unwrap_or(0));
    loop {
        let mut locked = reader.lock().await;
        locked.configure(settings.borrow_and_update().clone());
        let (target, enabled) = (*head.borrow_and_update(), locked.is_enabled());
        let stepped = match enabled {
            true => Some(AssertUnwindSafe(locked.step(target)).catch_unwind().await),
            false => None,
        };
        drop(locked);
        up.set(matches!(stepped, Some(Ok(Ok(_)))).into());
        let problem = match stepped {
            Some(Ok(Err(error))) => error.to_string(),
            Some(Err(_)) => "it panicked".to_owned(),
            Some(Ok(Ok(reached))) => {
                backoff.reset();
                if cursor.set(reached) == reached || reached >= target {
                    tokio::select! {
                        Ok(()) = head.changed(), if reached >= target => {}
                        Ok(()) = settings.changed() => {}
                        () = tokio::time::sleep(IDLE_STEP) => {}
                    }
                }
                continue;
            }
            None if settings.changed().await.is_ok() => continue,
            None => return,
        };
        errors.inc();
        metrics.last_errors.record(sink, &problem);
        let wait = backoff.next_wait();
        error!(sink, retry_in = ?wait, "{problem}");
        tokio::select! {
            Ok(()) = settings.changed() => backoff.reset(),
            () = tokio::time::sleep(wait) => {}
        }
    }
}
