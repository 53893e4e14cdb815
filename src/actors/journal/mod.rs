//! The journal's writer. It commits in groups, and does the journal's upkeep between commits.
//!
//! At most [`MAX_WAITING_BYTES`] wait for a commit. Beyond that, or when the journal is full, a
//! webhook is refused, and followed events are dropped and read from dsh again later.

mod missed;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{oneshot, watch};
use tracing::error;

use super::group::ActorGroup;
use super::mailbox::ask;
use crate::config::LiveSettings;
use crate::domain::journal::{Batch, SetAside, Tracing};
use crate::dsh::event::{Event, RawEvent};
use crate::dsh::frames::Header;
use crate::ids::SessionId;
use crate::metrics::Metrics;
use crate::stores::{JournalError, JournalStore, LoggedSession, SessionQuery};
use crate::time::Timestamp;
use missed::Missed;

const MAX_WAITING_BYTES: usize = 128 << 20;
/// So that the first of a group is not kept waiting for the rest.
const GROUP_BYTES: usize = 4 << 20;
/// So that a turn's followed events can share a commit. Whoever needs them sooner flushes.
const LINGER: Duration = Duration::from_millis(50);
/// How far back the waiting batches are searched for one of the same session.
const MERGE_REACH: usize = 256;
const UPKEEP_EVERY: Duration = Duration::from_secs(1);
/// How long a failed commit counts as an outage, if no other is tried.
const FAILURE_LASTS: Duration = Duration::from_mins(1);
/// Replaces `journal.retain` while the journal is full.
const RETAIN_WHEN_FULL: Duration = Duration::from_mins(10);

#[derive(Clone, Debug, thiserror::Error)]
pub enum AppendError {
    #[error("too many events are waiting to be written")]
    Busy,
    #[error("the journal is full (journal.max_bytes), since {0}")]
    Full(String),
    #[error(transparent)]
    Failed(#[from] JournalError),
}

/// The handle on the journal.
#[derive(Clone)]
pub struct Journal {
    writer: Addr<JournalWriter>,
    store: JournalStore,
    head: watch::Receiver<i64>,
    refusals: Arc<Refusals>,
}

#[derive(Default)]
struct Refusals {
    /// Why it takes no events, while it takes none.
    cause: Mutex<Option<AppendError>>,
    missed: Mutex<Missed>,
    /// Signals when events that were dropped are worth reading again.
    dropped: watch::Sender<()>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Journal {
    pub async fn start(
        group: &ActorGroup,
        store: JournalStore,
        settings: LiveSettings,
        metrics: Arc<Metrics>,
    ) -> Result<Self, JournalError> {
        let (head_sender, head) = watch::channel(store.head().await?);
        let refusals = Arc::<Refusals>::default();
        let writer = JournalWriter {
            store: store.clone(),
            settings,
            metrics,
            head: head_sender,
            refusals: refusals.clone(),
            waiting: Vec::new(),
            waiting_bytes: 0,
            committing: false,
            full: None,
            failure: None,
        };
        // A group can be megabytes, which would hold up deltas on the sessions' thread.
        let writer = group.start_on_new_thread("journal's writer", |_| writer);
        Ok(Self { writer, store, head, refusals })
    }

    /// Returns, once the batches are on disk, how many of their events were new.
    pub async fn append(&self, batches: Vec<Batch>) -> Result<usize, AppendError> {
        let appended = ask(&self.writer, |done| Append::new(batches, Some(done))).await;
        appended.map_err(|stopped| JournalError(stopped.to_string()))?
    }

    /// Returns once the events that were waiting are on disk.
    pub async fn flush(&self) -> Result<(), AppendError> {
        self.append(Vec::new()).await.map(drop)
    }

    /// For events that dsh still has if they are dropped here.
    pub fn offer(&self, batch: Batch) {
        if !batch.events.is_empty() {
            self.writer.do_send(Append::new(vec![batch], None));
        }
    }

    /// Signals when offered events have been dropped.
    pub fn dropped_events(&self) -> watch::Receiver<()> {
        self.refusals.dropped.subscribe()
    }

    /// Why it takes no events, if it takes none.
    pub fn refusal(&self) -> Option<AppendError> {
        lock(&self.refusals.cause).clone()
    }

    /// Whether it has refused some that dsh still has.
    pub fn lacks_events_of(&self, session_id: &SessionId) -> bool {
        lock(&self.refusals.missed).has(session_id)
    }

    /// The newest position, with a signal for each advance.
    pub fn head(&self) -> watch::Receiver<i64> {
        self.head.clone()
    }
}

/// Reads, and the list of what was set aside, do not pass through the writer. [`JournalStore`] describes them.
impl Journal {
    /// Unlike [`Self::head`], this is never behind what a reader can see.
    pub async fn newest_position(&self) -> Result<i64, JournalError> {
        self.store.head().await
    }

    pub fn created_at(&self) -> Timestamp {
        self.store.created_at
    }

    pub async fn length(&self, session_id: &SessionId) -> Result<Option<u64>, JournalError> {
        self.store.length(session_id).await
    }

    pub async fn has_seen(
        &self,
        session_id: &SessionId,
        event: &RawEvent,
    ) -> Result<bool, JournalError> {
        self.store.has_seen(session_id, event).await
    }

    pub async fn log_through(
        &self,
        session_id: &SessionId,
        event: &RawEvent,
    ) -> Result<Option<(Header, bool)>, JournalError> {
        self.store.log_through(session_id, event).await
    }

    pub async fn log_with_gap_in(
        &self,
        session_id: &SessionId,
        events: &[Event],
    ) -> Result<Option<(Header, bool)>, JournalError> {
        self.store.log_with_gap_in(session_id, events).await
    }

    pub async fn was_trimmed(&self, header: &Header) -> Result<bool, JournalError> {
        self.store.was_trimmed(header).await
    }

    pub async fn sessions(
        &self,
        query: &SessionQuery<'_>,
    ) -> Result<Vec<LoggedSession>, JournalError> {
        self.store.sessions(query).await
    }

    pub async fn session(&self, id: &SessionId) -> Result<Option<LoggedSession>, JournalError> {
        self.store.session(id).await
    }

    pub async fn gaps(
        &self,
        id: &SessionId,
        seqs: std::ops::Range<u64>,
    ) -> Result<Vec<(u64, u64)>, JournalError> {
        self.store.gaps(id, seqs).await
    }

    pub async fn events(
        &self,
        session_id: &SessionId,
        seqs: std::ops::Range<u64>,
        limit: u32,
    ) -> Result<Vec<Event>, JournalError> {
        self.store.events(session_id, seqs, limit).await
    }

    pub async fn set_aside(&self, item: &SetAside) -> Result<(), JournalError> {
        self.store.set_aside(item).await
    }

    pub async fn list_set_aside(&self, limit: u32) -> Result<Vec<SetAside>, JournalError> {
        self.store.list_set_aside(limit).await
    }
}

#[cfg(test)]
crate::testing::can_panic!(Journal, writer: JournalWriter);

#[derive(Message)]
#[rtype("()")]
struct Append {
    batches: Vec<Batch>,
    bytes: usize,
    done: Option<oneshot::Sender<Result<usize, AppendError>>>,
}

impl Append {
    fn new(batches: Vec<Batch>, done: Option<oneshot::Sender<Result<usize, AppendError>>>) -> Self {
        Self { bytes: batches.iter().map(Batch::bytes).sum(), batches, done }
    }

    fn followed_batch(&self) -> Option<&Batch> {
        self.batches.first().filter(|_| self.done.is_none())
    }
}

struct JournalWriter {
    store: JournalStore,
    settings: LiveSettings,
    metrics: Arc<Metrics>,
    head: watch::Sender<i64>,
    refusals: Arc<Refusals>,
    waiting: Vec<Append>,
    waiting_bytes: usize,
    committing: bool,
    /// With the cause.
    full: Option<String>,
    /// Of the last commit of events, and when that was.
    failure: Option<(JournalError, Instant)>,
}

impl Actor for JournalWriter {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.upkeep(ctx);
    }
}

impl Handler<Append> for JournalWriter {
    type Result = ();

    fn handle(&mut self, mut append: Append, ctx: &mut Context<Self>) {
        if let Some(cause) = self.full.clone().filter(|_| append.bytes > 0) {
            return self.settle(append, Err(AppendError::Full(cause)));
        }
        if self.waiting_bytes > MAX_WAITING_BYTES {
            return self.settle(append, Err(AppendError::Busy));
        }
        if !self.settings.borrow().exports_traces() {
            append.batches.iter_mut().for_each(|batch| batch.tracing = Tracing::Never);
        }
        let (is_awaited, is_first) = (append.done.is_some(), self.waiting.is_empty());
        self.waiting_bytes += append.bytes;
        self.enqueue(append);
        if is_awaited {
            self.commit(ctx);
        } else if is_first {
            ctx.run_later(LINGER, Self::commit);
        }
    }
}

impl JournalWriter {
    /// A turn comes as many small batches, and each batch costs several statements.
    fn enqueue(&mut self, append: Append) {
        let Some(next) = append.followed_batch() else { return self.waiting.push(append) };
        let mut recent = self.waiting.iter_mut().rev().take(MERGE_REACH);
        let previous = recent
            .find(|earlier| earlier.batches.iter().any(|batch| batch.header.id == next.header.id));
        match previous {
            Some(earlier)
                if earlier.bytes < GROUP_BYTES
                    && earlier
                        .followed_batch()
                        .is_some_and(|batch| batch.is_continued_by(next)) =>
            {
                earlier.bytes += append.bytes;
                earlier.batches[0]
                    .events
                    .extend(append.batches.into_iter().flat_map(|batch| batch.events));
            }
            _ => self.waiting.push(append),
        }
    }

    fn commit(&mut self, ctx: &mut Context<Self>) {
        if self.committing || self.waiting.is_empty() {
            return;
        }
        self.committing = true;
        let mut bytes = 0;
        let has_room = |append: &&Append| {
            let fits = bytes < GROUP_BYTES;
            bytes += append.bytes;
            fits
        };
        let count = self.waiting.iter().take_while(has_room).count();
        let group: Vec<_> = self.waiting.drain(..count).collect();
        let store = self.store.clone();
        let writing = async move {
            let batches: Vec<_> = group.iter().flat_map(|append| &append.batches).collect();
            let appended = store.append(&batches, Timestamp::now()).await;
            (group, appended, store.head().await)
        };
        ctx.spawn(writing.into_actor(self).map(|(group, appended, head), writer, ctx| {
            writer.announce(head);
            if group.iter().any(|append| append.bytes > 0) {
                let failure = appended.as_ref().err().inspect(|error| error!("{error}"));
                writer.failure = failure.map(|error| (error.clone(), Instant::now()));
                writer.report();
            }
            writer
                .metrics
                .journal_tokens
                .inc_by(appended.as_ref().map_or(0, |appended| appended.tokens));
            let mut counts = appended.map(|appended| appended.counts.into_iter());
            for append in group {
                writer.waiting_bytes -= append.bytes;
                let new = counts.as_mut().map(|counts| counts.take(append.batches.len()).sum());
                writer.settle(append, new.map_err(|error| error.clone().into()));
            }
            writer.committing = false;
            writer.commit(ctx);
        }));
    }

    fn settle(&self, append: Append, outcome: Result<usize, AppendError>) {
        let mut missed = lock(&self.refusals.missed);
        match &outcome {
            Ok(new) => {
                self.metrics.journal_events.inc_by(*new as u64);
                append.batches.iter().for_each(|batch| missed.taken(batch));
            }
            Err(error) => {
                self.metrics.journal_refusals.inc();
                self.metrics.last_errors.record("journal", error);
                append.batches.iter().for_each(|batch| missed.refused(batch));
            }
        }
        match append.done {
            Some(done) => drop(done.send(outcome)),
            None if outcome.is_err() => self.refusals.dropped.send_replace(()),
            None => {}
        }
    }

    fn report(&mut self) {
        self.failure.take_if(|(_, at)| at.elapsed() > FAILURE_LASTS);
        let failure = self.failure.as_ref().map(|(error, _)| error.clone().into());
        let cause = self.full.clone().map(AppendError::Full).or(failure);
        self.metrics.journal_up.set(cause.is_none().into());
        let was_refusing =
            std::mem::replace(&mut *lock(&self.refusals.cause), cause.clone()).is_some();
        match cause {
            Some(cause) if !was_refusing => {
                error!("taking no events: {cause}");
                self.metrics.last_errors.record("journal", cause);
            }
            None if was_refusing => self.refusals.dropped.send_replace(()),
            _ => {}
        }
    }

    fn announce(&self, head: Result<i64, JournalError>) {
        if let Ok(head) = head {
            self.head
                .send_if_modified(|known| head > *known && std::mem::replace(known, head) < head);
        }
    }

    fn upkeep(&mut self, ctx: &mut Context<Self>) {
        let (store, config) = (self.store.clone(), self.settings.borrow().clone());
        let retain = config
            .journal
            .retain
            .min(self.full.as_ref().map_or(Duration::MAX, |_| RETAIN_WHEN_FULL));
        let working = async move {
            let now = Timestamp::now();
            // Also when full: what waits behind a gap is never trimmed, and may be what fills it.
            let skipped = store.skip_gaps(now.minus(config.journal.gap_timeout), now).await;
            if let Err(error) = skipped.and(store.trim(now.minus(retain), &config).await) {
                error!("{error}");
            }
            let measures = store.measure().await?;
            Ok::<_, JournalError>((
                store.why_full(measures.bytes, &config).await?,
                measures,
                store.head().await,
            ))
        };
        ctx.spawn(working.into_actor(self).map(|result, writer, ctx| {
            match result {
                Ok((full, measures, head)) => {
                    writer.announce(head);
                    writer.full = full;
                    writer.metrics.journal_bytes.set(measures.bytes);
                    writer.metrics.journal_gaps.set(measures.sessions_with_gaps);
                    writer.metrics.set_aside.set(measures.set_aside);
                }
                Err(error) => error!("{error}"),
            }
            writer.report();
            let missed = lock(&writer.refusals.missed).count(writer.full.is_some());
            writer.metrics.journal_missed_events.set(missed.try_into().unwrap_or(i64::MAX));
            ctx.run_later(UPKEEP_EVERY, Self::upkeep);
        }));
    }
}
