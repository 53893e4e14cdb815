//! Takes events in any order and any number of times, and gives the sinks each once, in order.

use std::collections::HashMap;

use sqlx::{QueryBuilder, SqliteConnection};

use super::traces::store_calls;
use super::{JournalError, JournalStore, raw_event};
use crate::domain::journal::digest::Digest;
use crate::domain::journal::{Batch, Sink, Tracing};
use crate::dsh::event::{EventType, RawEvent};
use crate::time::Timestamp;

const ROWS_PER_INSERT: usize = 500;

/// An event, and the bits of the sinks that are to get it.
type Addressed = (RawEvent, i32);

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
    /// Stores all of the batches or none.
    pub async fn append(
        &self,
        batches: &[&Batch],
        now: Timestamp,
    ) -> Result<Appended, JournalError> {
        let mut db = self.db.writer.begin_with("BEGIN IMMEDIATE").await?;
        let mut appended = Appended::default();
        for batch in batches {
            let log = find_log(&mut db, batch).await?;
            let fresh = self.note_unseen(&mut db, &log, batch).await?;
            appended.counts.push(fresh.iter().filter(|(_, sinks)| *sinks != 0).count());
            let log_id = log.id;
            if !fresh.is_empty() {
                appended.tokens += u64::from(release(&mut db, log, fresh, now).await?);
            }
            if !batch.calls.is_empty() {
                store_calls(&mut db, log_id, &batch.calls, now).await?;
            }
        }
        db.commit().await?;
        Ok(appended)
    }

    /// Marks the batch's events as seen, and returns those that the journal does not hold.
    async fn note_unseen(
        &self,
        db: &mut SqliteConnection,
        log: &Log,
        batch: &Batch,
    ) -> Result<Vec<Addressed>, JournalError> {
        let seqs = || batch.events.iter().map(|event| event.seq.cast_signed());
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
        for event in &batch.events {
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

/// A header from dsh takes over the log whose header had to be estimated, which is never earlier. One
/// that names the agent takes over one that does not, as the header of a captured request does not.
pub(super) async fn find_log(
    db: &mut SqliteConnection,
    batch: &Batch,
) -> Result<Log, JournalError> {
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
    let first_seq = batch.events.iter().map(|event| event.seq.cast_signed()).min();
    let query =
        query.bind(&header.id).bind(header.created_at).bind(first_seq).bind(header.agent.name());
    let found: Option<(i64, u64, bool, bool, bool, bool)> = query.fetch_optional(&mut *db).await?;
    let (.., has_seen, has_waiting, lacks_agent) = found.unwrap_or_default();
    if let Some((id, next_seq, estimated, ..)) = found
        && (!estimated || batch.estimated)
        && !lacks_agent
    {
        return Ok(Log {
            id,
            next_seq,
            followed: batch.followed,
            own_since,
            has_seen,
            has_waiting,
        });
    }
    let query = sqlx::query_as(
        "INSERT INTO logs (id, session_id, created_at, estimated, header) VALUES (?, ?, ?, ?, ?)
         ON CONFLICT (id) DO UPDATE SET created_at = excluded.created_at, estimated = 0, header = excluded.header
         RETURNING id, next_seq",
    );
    let query = query.bind(found.map(|(id, ..)| id)).bind(&header.id).bind(header.created_at);
    let (id, next_seq) =
        query.bind(batch.estimated).bind(serde_json::to_string(header)?).fetch_one(db).await?;
    Ok(Log { id, next_seq, followed: batch.followed, own_since, has_seen, has_waiting })
}

/// Journals the events that no gap holds back, with those that were waiting for them. Returns the
/// tokens that they spent.
///
/// An event below `next_seq` is one of a log that branched, or of a gap that was given up on. Nothing
/// is missing before it, so it goes straight through.
pub(super) async fn release(
    db: &mut SqliteConnection,
    Log { id, mut next_seq, followed, own_since, has_waiting, .. }: Log,
    mut events: Vec<Addressed>,
    now: Timestamp,
) -> Result<u32, JournalError> {
    let before = next_seq;
    let query = sqlx::query_scalar("SELECT seq FROM waiting WHERE log_id = ?");
    let mut seqs: Vec<u64> =
        if has_waiting { query.bind(id).fetch_all(&mut *db).await? } else { Vec::new() };
    seqs.extend(events.iter().map(|(event, _)| event.seq));
    seqs.sort_unstable();
    for seq in &seqs {
        next_seq += u64::from(*seq == next_seq);
    }
    if has_waiting {
        let query = sqlx::query_as(
            "DELETE FROM waiting WHERE log_id = ? AND seq < ? RETURNING seq, time, type, json, sinks",
        );
        let rows = query.bind(id).bind(next_seq.cast_signed()).fetch_all(&mut *db).await?;
        events.extend(
            rows.into_iter()
                .map(|(seq, time, kind, json, sinks)| (raw_event((seq, time, kind, json)), sinks)),
        );
    }
    events.sort_by_key(|(event, _)| (event.seq, event.time));
    let early = events.split_off(events.partition_point(|(event, _)| event.seq < next_seq));

    let into_journal = "INSERT INTO journal (log_id, seq, time, type, sinks, json, received_at) ";
    let events = in_order_of_life(events);
    insert(db, into_journal, id, &events, Some(now)).await?;
    let mut digest = Digest::default();
    events
        .iter()
        .filter(|(_, sinks)| sinks & Sink::Mirror as i32 != 0)
        .filter(|(event, _)| {
            event.time >= own_since || event.event_type() != Some(EventType::AssistantMessage)
        })
        .for_each(|(event, _)| digest.add(event));
    insert(db, "INSERT INTO waiting ", id, &early, None).await?;
    // Each gap gets the whole timeout, counted from when it became the first.
    let query = sqlx::query(
        "UPDATE logs SET next_seq = ?1, touched_at = ?2,
             gap_since = CASE WHEN NOT ?3 THEN NULL WHEN ?4 THEN ?2 ELSE coalesce(gap_since, ?2) END,
             title = coalesce(?6, title), tokens = tokens + ?7, state = coalesce(?8, state),
             active_at = max(active_at, created_at, ?9), followed = followed OR ?10
         WHERE id = ?5",
    );
    let has_gap = seqs.last().is_some_and(|last| *last >= next_seq);
    let query =
        query.bind(next_seq.cast_signed()).bind(now.0).bind(has_gap).bind(next_seq != before);
    let tokens = digest.tokens.try_into().unwrap_or(u32::MAX);
    let query = query.bind(id).bind(digest.title).bind(tokens).bind(digest.state);
    query.bind(digest.active_at).bind(followed).execute(db).await?;
    Ok(tokens)
}

/// Where a seq occurs twice, dsh crashed: all of its first life goes before any of its second.
fn in_order_of_life(mut events: Vec<Addressed>) -> Vec<Addressed> {
    if events.windows(2).any(|pair| pair[0].0.seq == pair[1].0.seq) {
        events.sort_by_key(|(event, _)| (event.time, event.seq));
    }
    events
}

async fn insert(
    db: &mut SqliteConnection,
    statement: &'static str,
    log_id: i64,
    events: &[Addressed],
    received_at: Option<Timestamp>,
) -> Result<(), JournalError> {
    for chunk in events.chunks(ROWS_PER_INSERT) {
        let mut insert = QueryBuilder::new(statement);
        insert.push_values(chunk, |mut row, (event, sinks)| {
            row.push_bind(log_id).push_bind(event.seq.cast_signed()).push_bind(event.time);
            row.push_bind(&event.kind).push_bind(sinks).push_bind(&*event.json);
            if let Some(received_at) = received_at {
                row.push_bind(received_at.0);
            }
        });
        insert.build().execute(&mut *db).await?;
    }
    Ok(())
}
