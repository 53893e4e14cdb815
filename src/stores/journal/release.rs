//! Puts a log's events into the journal once no gap holds them back. It costs the same however many wait.

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, QueryBuilder, SqliteConnection};

use super::append::{Addressed, Log, ROWS_PER_INSERT};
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
    log: Log,
    events: Vec<Addressed>,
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
    let (next_seq, has_gap) = match log.has_waiting {
        true => by_way_of_waiting(db, &log, events, now, add).await?,
        false => directly(db, &log, events, now, add).await?,
    };
    // Each gap gets the whole timeout, counted from when it became the first.
    let query = sqlx::query(
        "UPDATE logs SET next_seq = ?1, touched_at = ?2,
            gap_since = CASE WHEN NOT ?3 THEN NULL WHEN ?4 THEN ?2 ELSE coalesce(gap_since, ?2) END,
            title = coalesce(?6, title), tokens = tokens + ?7, state = coalesce(?8, state),
            active_at = max(active_at, created_at, ?9), followed = followed OR ?10
        WHERE id = ?5",
    );
    let query =
        query.bind(next_seq.cast_signed()).bind(now.0).bind(has_gap).bind(next_seq != log.next_seq);
    let tokens = digest.tokens.try_into().unwrap_or(u32::MAX);
    let query = query.bind(log.id).bind(digest.title).bind(tokens).bind(digest.state);
    query.bind(digest.active_at).bind(log.followed).execute(db).await?;
    Ok(tokens)
}

/// Both return the next seq, and whether events wait behind it.
async fn directly(
    db: &mut SqliteConnection,
    log: &Log,
    mut events: Vec<Addressed>,
    now: Timestamp,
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
    events.iter().for_each(|(event, sinks)| add(event, *sinks));
    insert(db, INTO_JOURNAL, log.id, &events, Some(now)).await?;
    insert(db, INTO_WAITING, log.id, &early, None).await?;
    Ok((next_seq, !early.is_empty()))
}

/// The same in SQL, since what has piled up may not fit in memory.
async fn by_way_of_waiting(
    db: &mut SqliteConnection,
    log: &Log,
    events: Vec<Addressed>,
    now: Timestamp,
    mut add: impl FnMut(&RawEvent, i32),
) -> Result<(u64, bool), JournalError> {
    insert(db, INTO_WAITING, log.id, &events, None).await?;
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
    let copy = format!("{INTO_JOURNAL} SELECT log_id, seq, time, type, sinks, json, ?3 {released}");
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

const INTO_JOURNAL: &str =
    "INSERT INTO journal (log_id, seq, time, type, sinks, json, received_at) ";
const INTO_WAITING: &str = "INSERT INTO waiting ";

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
