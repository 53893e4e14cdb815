//! Finds the log that each batch of events belongs to, or begins one.

use sqlx::SqliteConnection;

use super::JournalError;
use super::append::Part;
use super::rows::NewRows;
use crate::stores::columns::from_row;
use crate::stores::sessions::session_digest;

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

struct Found {
    id: Option<i64>,
    next_seq: u64,
    estimated: bool,
    has_agent: bool,
    has_seen: bool,
    has_waiting: bool,
    was_removed: bool,
    last_id: i64,
}

from_row!(Found {
    id,
    next_seq,
    estimated,
    has_agent,
    has_seen,
    has_waiting,
    was_removed,
    last_id
});

/// A header from dsh takes over the log whose header had to be estimated. The estimate is a little later, or for a
/// fork earlier by any time. One that names the agent takes over one that does not, as the header of a captured
/// request does not.
///
/// The parts are of different sessions. The last events of one that has just been removed get `None`.
pub(super) async fn find_logs(
    db: &mut SqliteConnection,
    parts: &[Part<'_>],
    rows: &mut NewRows,
) -> Result<Vec<Option<Log>>, JournalError> {
    let query = sqlx::query_as(
        "SELECT logs.id, coalesce(next_seq, 0) AS next_seq, estimated IS TRUE AS estimated,
             header ->> 'relayAgent' IS NOT NULL AS has_agent,
             EXISTS (SELECT 1 FROM seen WHERE log_id = logs.id AND seq >= value ->> 2) AS has_seen,
             EXISTS (SELECT 1 FROM waiting WHERE log_id = logs.id) AS has_waiting,
             EXISTS (SELECT 1 FROM removed WHERE digest = value ->> 3) AS was_removed,
             coalesce((SELECT max(id) FROM logs), 0) AS last_id
         FROM json_each(?) LEFT JOIN logs ON logs.id = (
             SELECT id FROM logs WHERE session_id = value ->> 0 AND created_at <= (value ->> 1) + 60000
                 AND (created_at = value ->> 1
                     OR estimated AND (created_at > value ->> 1 OR value ->> 4 AND header ->> 'isSeeded'))
             ORDER BY estimated, created_at
         ) ORDER BY key",
    );
    let wanted = Vec::from_iter(parts.iter().map(|Part { batch, events, .. }| {
        let (header, first_seq) = (&batch.header, events.iter().map(|event| event.seq).min());
        (&header.id, header.created_at, first_seq, session_digest(&header.id), header.is_seeded)
    }));
    let all: Vec<Found> = query.bind(serde_json::to_string(&wanted)?).fetch_all(db).await?;
    let (mut logs, mut added) = (Vec::new(), 0);
    for (found, Part { batch, .. }) in all.into_iter().zip(parts) {
        let Found { next_seq, has_seen, has_waiting, .. } = found;
        if found.id.is_none() && found.was_removed {
            logs.push(None);
            continue;
        }
        added += i64::from(found.id.is_none());
        let (id, header) = (found.id.unwrap_or(found.last_id + added), &batch.header);
        let knows_more = (found.estimated && !batch.estimated)
            || (!found.has_agent && header.agent.name().is_some());
        if found.id.is_none() || knows_more {
            let json = serde_json::to_string(header)?;
            rows.put_log(&(id, &header.id, header.created_at, batch.estimated, json))?;
        }
        let own_since = if header.is_seeded { header.created_at } else { 0 };
        logs.push(Some(Log {
            id,
            next_seq,
            followed: batch.followed,
            own_since,
            has_seen,
            has_waiting,
        }));
    }
    Ok(logs)
}
