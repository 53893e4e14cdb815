//! Takes events in any order and any number of times, and gives the sinks each once, in order.

use std::collections::{HashMap, HashSet};

use sqlx::SqliteConnection;

use super::logs::{Log, find_logs};
use super::release::release;
use super::rows::NewRows;
use super::traces::store_calls;
use super::{JournalError, JournalStore};
use crate::domain::journal::{Batch, Sink, Tracing};
use crate::domain::trace::Captured;
use crate::dsh::event::RawEvent;
use crate::time::Timestamp;

/// So that one commit does not keep task writes waiting.
const COMMIT_BYTES: usize = 1 << 20;
/// An event's rows take as long to write as this much of its text.
const ROW_BYTES: usize = 400;

/// An event, and the bits of the sinks that are to get it.
pub(super) type Addressed<'a> = (&'a RawEvent, i32);

/// As much of a batch as goes into one commit.
pub(super) struct Part<'a> {
    pub batch: &'a Batch,
    /// The batch's.
    index: usize,
    pub events: &'a [RawEvent],
    calls: &'a [Captured],
}

#[derive(Debug, Default)]
pub struct Appended {
    /// How many events of each batch were new.
    pub counts: Vec<usize>,
    pub tokens: u64,
}

impl JournalStore {
    /// A failure can leave some of the events stored, which are then known when they come again.
    pub async fn append(
        &self,
        batches: &[&Batch],
        now: Timestamp,
    ) -> Result<Appended, JournalError> {
        let (mut db, mut uncommitted) = (self.db.writer.begin().await?, 0);
        let mut appended = Appended { counts: vec![0; batches.len()], tokens: 0 };
        let parts = Vec::from_iter(batches.iter().enumerate().flat_map(parts));
        let mut rest = &parts[..];
        while !rest.is_empty() {
            if uncommitted >= COMMIT_BYTES {
                self.db.commits.commit(db).await?;
                (db, uncommitted) = (self.db.writer.begin().await?, 0);
            }
            let (mut sessions, mut count) = (HashSet::new(), 0);
            while let Some(part) = rest.get(count)
                && uncommitted < COMMIT_BYTES
                && sessions.insert(&part.batch.header.id)
            {
                uncommitted += part.events.iter().map(cost).sum::<usize>();
                count += 1;
            }
            self.append_parts(&mut db, &rest[..count], now, &mut appended).await?;
            rest = &rest[count..];
        }
        self.db.commits.commit(db).await?;
        Ok(appended)
    }

    /// The parts are of different sessions, so none needs what another has written.
    async fn append_parts(
        &self,
        db: &mut SqliteConnection,
        parts: &[Part<'_>],
        now: Timestamp,
        appended: &mut Appended,
    ) -> Result<(), JournalError> {
        let mut rows = NewRows::default();
        for (log, part) in find_logs(db, parts, &mut rows).await?.into_iter().zip(parts) {
            let Some(log) = log else { continue };
            let fresh = self.note_unseen(db, &mut rows, &log, part).await?;
            appended.counts[part.index] += fresh.iter().filter(|(_, sinks)| *sinks != 0).count();
            if !fresh.is_empty() {
                appended.tokens += u64::from(release(db, &mut rows, &log, fresh, now).await?);
            }
            if !part.calls.is_empty() {
                rows.write(db, now).await?;
                store_calls(db, log.id, part.calls, now).await?;
            }
        }
        rows.write(db, now).await
    }

    /// Marks the events as seen, and returns those that the journal does not hold.
    async fn note_unseen<'a>(
        &self,
        db: &mut SqliteConnection,
        new_rows: &mut NewRows,
        log: &Log,
        &Part { batch, events, .. }: &Part<'a>,
    ) -> Result<Vec<Addressed<'a>>, JournalError> {
        let seqs = || events.iter().map(|event| event.seq.cast_signed());
        let query = sqlx::query_as(
            "SELECT seq, time, type, sinks, kept FROM seen WHERE log_id = ? AND seq BETWEEN ? AND ?",
        );
        let query = query.bind(log.id).bind(seqs().min()).bind(seqs().max());
        let rows: Vec<(u64, i64, String, i32, bool)> =
            if log.has_seen { query.fetch_all(&mut *db).await? } else { Vec::new() };
        let mut seen: HashMap<_, _> = rows
            .iter()
            .map(|(seq, time, kind, sinks, kept)| ((*seq, *time, kind.as_str()), (*sinks, *kept)))
            .collect();

        let mut fresh = Vec::new();
        for event in events {
            let identity = (event.seq, event.time, event.kind.as_str());
            let known = seen.get(&identity).copied();
            let traced = match batch.tracing {
                Tracing::Never => false,
                Tracing::Recent => known.is_none() && event.time >= self.created_at.0,
                Tracing::New => known.is_none(),
                Tracing::All => true,
            };
            let (given, kept) = known.unwrap_or_default();
            let wanted = Sink::Mirror as i32 | if traced { Sink::Traces as i32 } else { 0 };
            // A trimmed event comes back for no sink, since a later compaction needs the whole log.
            if wanted & !given != 0 || !kept {
                seen.insert(identity, (given | wanted, true));
                new_rows.see(log, event, given | wanted)?;
                fresh.push((event, wanted & !given));
            }
        }
        Ok(fresh)
    }
}

fn cost(event: &RawEvent) -> usize {
    event.json.len() + ROW_BYTES
}

/// Into at least one part, each of about a commit's size. Events that are out of order stay together, since
/// [`release`] sorts only those that it gets at once.
fn split(events: &[RawEvent]) -> Vec<&[RawEvent]> {
    if events.is_empty() || !events.is_sorted_by(|a, b| a.seq < b.seq) {
        return vec![events];
    }
    let mut bytes = 0;
    let ends_part = |event: &RawEvent| {
        bytes = cost(event) + if bytes < COMMIT_BYTES { bytes } else { 0 };
        bytes >= COMMIT_BYTES
    };
    events.split_inclusive(ends_part).collect()
}

fn parts<'a>((index, &batch): (usize, &&'a Batch)) -> Vec<Part<'a>> {
    let mut calls = &batch.calls[..];
    let part = |events| Part { batch, index, events, calls: std::mem::take(&mut calls) };
    split(&batch.events).into_iter().map(part).collect()
}
