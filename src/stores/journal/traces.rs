//! What the trace exporter keeps beside the journal: captured requests, and its fold's state.

use sqlx::SqliteConnection;

use super::rows::whole_json;
use super::{JournalError, JournalStore, event, save_cursor};
use crate::domain::journal::{Entry, Sink};
use crate::domain::trace::{Captured, Delegation, Destination, SIDE_CALL, State};
use crate::dsh::event::Event;
use crate::dsh::frames::Header;
use crate::ids::SessionId;
use crate::time::Timestamp;

/// Each repeats the whole conversation. Past this many waiting, a session's oldest are rebuilt instead.
const REQUESTS_PER_LOG: u32 = 100;

#[derive(Default)]
pub struct TraceState {
    pub state: State,
    /// A subagent's events wait from this position until its delegating call is known.
    pub parked_from: Option<i64>,
    /// When to stop waiting for that, or for the end of an open turn.
    pub due_at: Option<Timestamp>,
}

/// What one step of the exporter changes.
#[derive(Default)]
pub struct TraceCommit {
    pub position: i64,
    pub states: Vec<(i64, TraceState)>,
    pub delegations: Vec<Delegation>,
    /// For a log, the time up to which its requests have been used.
    pub used_requests: Vec<(i64, i64)>,
    /// The positions of the side calls that have become spans.
    pub used_side_calls: Vec<i64>,
    /// Each with its session's id.
    pub spans: Vec<(Destination, SessionId, Vec<u8>)>,
}

pub(super) async fn store_calls(
    db: &mut SqliteConnection,
    log_id: i64,
    calls: &[Captured],
    now: Timestamp,
) -> Result<(), JournalError> {
    for call in calls {
        let json = serde_json::to_string(call)?;
        if call.result.is_none() {
            let insert = sqlx::query("INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?)");
            insert
                .bind(log_id)
                .bind(call.started_at)
                .bind(call.after_seq)
                .bind(json)
                .execute(&mut *db)
                .await?;
            continue;
        }
        // A side call is no event of dsh's, so it takes no part in the log's order.
        let see = sqlx::query("INSERT OR IGNORE INTO seen VALUES (?, ?, ?, ?, ?, 1)");
        let see = see
            .bind(log_id)
            .bind(call.after_seq)
            .bind(call.started_at)
            .bind(SIDE_CALL)
            .bind(Sink::Traces as i32);
        if see.execute(&mut *db).await?.rows_affected() == 1 {
            let insert = sqlx::query(
                "INSERT INTO journal (log_id, seq, time, type, sinks, received_at, json) VALUES (?, ?, ?, ?, ?, ?, ?)",
            );
            let insert =
                insert.bind(log_id).bind(call.after_seq).bind(call.started_at).bind(SIDE_CALL);
            insert.bind(Sink::Traces as i32).bind(now.0).bind(json).execute(&mut *db).await?;
        }
    }
    let cap = sqlx::query(
        "DELETE FROM requests WHERE rowid IN
         (SELECT rowid FROM requests WHERE log_id = ? ORDER BY started_at DESC LIMIT -1 OFFSET ?)",
    );
    cap.bind(log_id).bind(REQUESTS_PER_LOG).execute(&mut *db).await?;
    sqlx::query("UPDATE logs SET touched_at = ? WHERE id = ?")
        .bind(now.0)
        .bind(log_id)
        .execute(db)
        .await?;
    Ok(())
}

impl JournalStore {
    /// The request of the model call that `entry` ends, which began no earlier than `since`.
    pub async fn request(
        &self,
        entry: &Entry,
        since: i64,
    ) -> Result<Option<Captured>, JournalError> {
        let query = sqlx::query_scalar(
            "SELECT json FROM requests WHERE log_id = ? AND started_at BETWEEN ? AND ? AND after_seq < ?
             ORDER BY started_at DESC LIMIT 1",
        );
        let query = query
            .bind(entry.log_id)
            .bind(since)
            .bind(entry.event.time)
            .bind(entry.event.seq.cast_signed());
        let json: Option<String> = query.fetch_optional(&self.db.readers).await?;
        Ok(json.map(|json| serde_json::from_str(&json)).transpose()?)
    }

    pub async fn trace_state(&self, log_id: i64) -> Result<TraceState, JournalError> {
        let query =
            sqlx::query_as("SELECT parked_from, due_at, json FROM trace_states WHERE log_id = ?");
        let row: Option<(Option<i64>, Option<i64>, String)> =
            query.bind(log_id).fetch_optional(&self.db.readers).await?;
        let Some((parked_from, due_at, json)) = row else { return Ok(TraceState::default()) };
        Ok(TraceState {
            state: serde_json::from_str(&json)?,
            parked_from,
            due_at: due_at.map(Timestamp),
        })
    }

    pub async fn delegations(&self, child_id: &SessionId) -> Result<Vec<Delegation>, JournalError> {
        let query = sqlx::query_scalar("SELECT json FROM delegations WHERE child_id = ?");
        let rows: Vec<String> = query.bind(child_id).fetch_all(&self.db.readers).await?;
        Ok(rows.iter().map(|json| serde_json::from_str(json)).collect::<Result<_, _>>()?)
    }

    /// Some logs that were parked and can go on, and some whose wait ended before `due_by`.
    pub async fn logs_to_revisit(
        &self,
        due_by: Timestamp,
    ) -> Result<Vec<(i64, Header)>, JournalError> {
        let query = sqlx::query_as(
            "SELECT id, header FROM trace_states JOIN logs ON id = log_id WHERE due_at <= ?
             UNION SELECT id, header FROM trace_states JOIN logs ON id = log_id
                 JOIN delegations ON child_id = session_id AND parent_id = header ->> 'parentSession'
                 WHERE parked_from IS NOT NULL
             LIMIT 20",
        );
        let rows: Vec<(i64, String)> = query.bind(due_by.0).fetch_all(&self.db.readers).await?;
        rows.into_iter().map(|(id, header)| Ok((id, serde_json::from_str(&header)?))).collect()
    }

    /// One log's events for the exporter, with their positions, between two positions inclusive.
    pub async fn traced_events(
        &self,
        log_id: i64,
        from: i64,
        to: i64,
    ) -> Result<Vec<(i64, Event)>, JournalError> {
        let query = sqlx::query_as(concat!(
            "SELECT position, seq, time, type, ",
            whole_json!(),
            " FROM journal INDEXED BY journal_by_log
             WHERE log_id = ? AND position BETWEEN ? AND ? AND sinks & ? ORDER BY position"
        ));
        let rows = query
            .bind(log_id)
            .bind(from)
            .bind(to)
            .bind(Sink::Traces as i32)
            .fetch_all(&self.db.readers)
            .await?;
        let split = |(position, seq, time, kind, json)| (position, event((seq, time, kind, json)));
        Ok(rows.into_iter().map(split).collect())
    }

    pub async fn commit_traces(&self, commit: TraceCommit) -> Result<(), JournalError> {
        let mut db = self.db.writer.begin().await?;
        for (log_id, TraceState { state, parked_from, due_at }) in commit.states {
            let save = sqlx::query("INSERT OR REPLACE INTO trace_states VALUES (?, ?, ?, ?)");
            let save = save.bind(log_id).bind(parked_from).bind(due_at.map(|due| due.0));
            save.bind(serde_json::to_string(&state)?).execute(&mut *db).await?;
        }
        for delegation in commit.delegations {
            let save = sqlx::query("INSERT OR REPLACE INTO delegations VALUES (?, ?, ?, ?)");
            let save =
                save.bind(&delegation.child_id).bind(&delegation.parent_id).bind(delegation.time);
            save.bind(serde_json::to_string(&delegation)?).execute(&mut *db).await?;
        }
        for (log_id, time) in commit.used_requests {
            let delete = sqlx::query("DELETE FROM requests WHERE log_id = ? AND started_at <= ?");
            delete.bind(log_id).bind(time).execute(&mut *db).await?;
        }
        for position in commit.used_side_calls {
            let delete = sqlx::query("DELETE FROM journal WHERE position = ?");
            delete.bind(position).execute(&mut *db).await?;
        }
        for (destination, session_id, span) in commit.spans {
            let insert = sqlx::query(
                "INSERT INTO spans (destination, size, session_id, span) VALUES (?, ?, ?, ?)",
            )
            .bind(destination.name());
            insert.bind(span.len() as i64).bind(session_id).bind(span).execute(&mut *db).await?;
        }
        save_cursor(&mut *db, Sink::Traces, commit.position).await?;
        Ok(db.commit().await?)
    }
}
