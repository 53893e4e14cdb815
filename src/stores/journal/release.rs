//! Puts a log's events into the journal once no gap holds them back. It costs the same however many wait.

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, SqliteConnection};

use super::append::Addressed;
use super::logs::Log;
use super::rows::NewRows;
use super::{JournalError, raw_event};
use crate::domain::journal::Sink;
use crate::domain::journal::digest::Digest;
use crate::dsh::event::{EventType, RawEvent};
use crate::time::Timestamp;

/// Journals the events that no gap holds back, with those that were waiting for them. Returns the
/// tokens that they spent.
///
/// An event below `next_seq` is one of a log that branched, or of a gap that was given up on. Nothing
/// is missing before it, so it goes straight through.
pub(super) async fn release(
    db: &mut SqliteConnection,
    rows: &mut NewRows,
    log: &Log,
    events: Vec<Addressed<'_>>,
    now: Timestamp,
) -> Result<u32, JournalError> {
    let mut digest = Digest::default();
    let add = |event: &RawEvent, sinks: i32| {
        let is_own =
            event.time >= log.own_since || event.event_type() != Some(EventType::AssistantMessage);
        if is_own && sinks & Sink::Mirror as i32 != 0 {
            digest.add(event);
        }
    };
    let reached = match log.has_waiting {
        true => {
            events.iter().try_for_each(|(event, sinks)| rows.hold_back(log, event, *sinks))?;
            rows.write(db, now).await?;
            from_waiting(db, log, now, add).await?
        }
        false => directly(rows, log, events, add)?,
    };
    rows.advance(log, reached, digest, now)
}

/// Both return the next seq, and whether events wait behind it.
fn directly(
    rows: &mut NewRows,
    log: &Log,
    mut events: Vec<Addressed>,
    mut add: impl FnMut(&RawEvent, i32),
) -> Result<(u64, bool), JournalError> {
    events.sort_by_key(|(event, _)| (event.seq, event.time));
    let next_seq =
        events.iter().fold(log.next_seq, |next, (event, _)| next + u64::from(event.seq == next));
    let early = events.split_off(events.partition_point(|(event, _)| event.seq < next_seq));
    // Where a seq occurs twice, dsh crashed: all of its first life goes before any of its second.
    if events.windows(2).any(|pair| pair[0].0.seq == pair[1].0.seq) {
        events.sort_by_key(|(event, _)| (event.time, event.seq));
    }
    for (event, sinks) in events {
        add(event, sinks);
        rows.journal(log, event, sinks)?;
    }
    early.iter().try_for_each(|(event, sinks)| rows.hold_back(log, event, *sinks))?;
    Ok((next_seq, !early.is_empty()))
}

/// The same in SQL, since what has piled up may not fit in memory.
async fn from_waiting(
    db: &mut SqliteConnection,
    log: &Log,
    now: Timestamp,
    mut add: impl FnMut(&RawEvent, i32),
) -> Result<(u64, bool), JournalError> {
    let query = sqlx::query_as(
        "WITH RECURSIVE run (next) AS (
            VALUES (?2) UNION ALL
            SELECT next + 1 FROM run WHERE EXISTS (SELECT 1 FROM waiting WHERE log_id = ?1 AND seq = run.next)
        ), found (next) AS (SELECT max(next) FROM run)
        SELECT next, EXISTS (SELECT 1 FROM waiting WHERE log_id = ?1 AND seq >= next),
            (SELECT count(*) > count(DISTINCT seq) FROM waiting WHERE log_id = ?1 AND seq < next)
        FROM found",
    );
    let query = query.bind(log.id).bind(log.next_seq.cast_signed());
    let (next_seq, has_gap, has_crashed): (i64, bool, bool) = query.fetch_one(&mut *db).await?;

    let order = if has_crashed { "time, seq, rowid" } else { "seq" };
    let released = format!("FROM waiting WHERE log_id = ?1 AND seq < ?2 ORDER BY {order}");
    let query =
        sqlx::query_as(AssertSqlSafe(format!("SELECT seq, time, type, json, sinks {released}")));
    let mut rows = query.bind(log.id).bind(next_seq).fetch(&mut *db);
    while let Some((seq, time, kind, json, sinks)) = rows.try_next().await? {
        add(&raw_event((seq, time, kind, json)), sinks);
    }
    drop(rows);
    let copy = format!(
        "INSERT INTO journal (log_id, seq, time, type, sinks, json, received_at)
         SELECT log_id, seq, time, type, sinks, json, ?3 {released}"
    );
    sqlx::query(AssertSqlSafe(copy))
        .bind(log.id)
        .bind(next_seq)
        .bind(now.0)
        .execute(&mut *db)
        .await?;
    let delete = sqlx::query("DELETE FROM waiting WHERE log_id = ? AND seq < ?");
    delete.bind(log.id).bind(next_seq).execute(db).await?;
    Ok((next_seq.cast_unsigned(), has_gap))
}
