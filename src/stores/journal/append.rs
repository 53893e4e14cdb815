//! Takes events in any order and any number of times, and gives the sinks each once, in order.

use std::collections::HashMap;

use sqlx::{QueryBuilder, SqliteConnection};

use super::release::release;
use super::traces::store_calls;
use super::{JournalError, JournalStore};
use crate::domain::journal::{Batch, Sink, Tracing};
use crate::dsh::event::RawEvent;
use crate::stores::sessions::was_removed;
use crate::time::Timestamp;

pub(super) const ROWS_PER_INSERT: usize = 500;
/// So that one commit does not keep task writes waiting.
const COMMIT_BYTES: usize = 1 << 20;
/// An event's rows take as long to write as this much of its text.
const ROW_BYTES: usize = 400;

/// An event, and the bits of the sinks that are to get it.
pub(super) type Addressed = (RawEvent, i32);

pub(super) struct Log {
    pub id: i64,
    pub next_seq: u64,
    /// The events in hand are from the relay's own dsh.
    pub followed: bool,
    /// Earlier events are a fork's copy of its parent's.
    pub own_since: i64,
    /// An event at or after the first in hand has come before. Mostly none has, which saves a query.
    pub has_seen: bool,
    /// Events wait behind a gap.
    pub has_waiting: bool,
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
        let begin = || self.db.writer.begin_with("BEGIN IMMEDIATE");
        let (mut db, mut uncommitted, mut appended) = (begin().await?, 0, Appended::default());
        for batch in batches {
            let mut count = 0;
            for (index, events) in split(&batch.events).into_iter().enumerate() {
                if uncommitted >= COMMIT_BYTES {
                    db.commit().await?;
                    (db, uncommitted) = (begin().await?, 0);
                }
                uncommitted += events.iter().map(cost).sum::<usize>();
                let Some(log) = find_log(&mut db, batch, events).await? else { break };
                let fresh = self.note_unseen(&mut db, &log, batch.tracing, events).await?;
                count += fresh.iter().filter(|(_, sinks)| *sinks != 0).count();
                let log_id = log.id;
                if !fresh.is_empty() {
                    appended.tokens += u64::from(release(&mut db, log, fresh, now).await?);
                }
                if index == 0 && !batch.calls.is_empty() {
                    store_calls(&mut db, log_id, &batch.calls, now).await?;
                }
            }
            appended.counts.push(count);
        }
        db.commit().await?;
        Ok(appended)
    }

    /// Marks the events as seen, and returns those that the journal does not hold.
    async fn note_unseen(
        &self,
        db: &mut SqliteConnection,
        log: &Log,
        tracing: Tracing,
        events: &[RawEvent],
    ) -> Result<Vec<Addressed>, JournalError> {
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

        let (mut fresh, mut marks) = (Vec::new(), Vec::new());
        for event in events {
            let identity = (event.seq, event.time, event.kind.as_str());
            let known = seen.get(&identity).copied();
            let traced = match tracing {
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
                marks.push((event, given | wanted));
                fresh.push((event.clone(), wanted & !given));
            }
        }
        for chunk in marks.chunks(ROWS_PER_INSERT) {
            let mut insert = QueryBuilder::new("INSERT OR REPLACE INTO seen ");
            insert.push_values(chunk, |mut row, (event, sinks)| {
                row.push_bind(log.id).push_bind(event.seq.cast_signed()).push_bind(event.time);
                row.push_bind(&event.kind).push_bind(sinks).push("1");
            });
            insert.build().execute(&mut *db).await?;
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

/// A header from dsh takes over the log whose header had to be estimated, which is never earlier. One
/// that names the agent takes over one that does not, as the header of a captured request does not.
/// `None` for the last events of a session that has just been removed.
async fn find_log(
    db: &mut SqliteConnection,
    batch: &Batch,
    events: &[RawEvent],
) -> Result<Option<Log>, JournalError> {
    let header = &batch.header;
    let own_since = if header.is_seeded { header.created_at } else { 0 };
    let query = sqlx::query_as(
        "SELECT id, next_seq, estimated,
             EXISTS (SELECT 1 FROM seen WHERE log_id = logs.id AND seq >= ?3),
             EXISTS (SELECT 1 FROM waiting WHERE log_id = logs.id),
             ?4 IS NOT NULL AND header ->> 'relayAgent' IS NULL
         FROM logs
         WHERE session_id = ?1 AND (created_at = ?2 OR (estimated AND created_at BETWEEN ?2 AND ?2 + 60000))
         ORDER BY created_at",
    );
    let first_seq = events.iter().map(|event| event.seq.cast_signed()).min();
    let query =
        query.bind(&header.id).bind(header.created_at).bind(first_seq).bind(header.agent.name());
    let found: Option<(i64, u64, bool, bool, bool, bool)> = query.fetch_optional(&mut *db).await?;
    let (.., has_seen, has_waiting, lacks_agent) = found.unwrap_or_default();
    if let Some((id, next_seq, estimated, ..)) = found
        && (!estimated || batch.estimated)
        && !lacks_agent
    {
        return Ok(Some(Log {
            id,
            next_seq,
            followed: batch.followed,
            own_since,
            has_seen,
            has_waiting,
        }));
    }
    if found.is_none() && was_removed(&mut *db, &header.id).await? {
        return Ok(None);
    }
    let query = sqlx::query_as(
        "INSERT INTO logs (id, session_id, created_at, estimated, header) VALUES (?, ?, ?, ?, ?)
         ON CONFLICT (id) DO UPDATE SET created_at = excluded.created_at, estimated = 0, header = excluded.header
         RETURNING id, next_seq",
    );
    let query = query.bind(found.map(|(id, ..)| id)).bind(&header.id).bind(header.created_at);
    let (id, next_seq) =
        query.bind(batch.estimated).bind(serde_json::to_string(header)?).fetch_one(db).await?;
    Ok(Some(Log { id, next_seq, followed: batch.followed, own_since, has_seen, has_waiting }))
}
