//! Gives up on gaps, trims old sessions, and measures the journal.

use super::logs::Log;
use super::release::release;
use super::rows::NewRows;
use super::{JournalError, JournalStore, set_aside};
use crate::config::Reloadable;
use crate::domain::journal::{SetAside, Sink};
use crate::ids::SessionId;
use crate::stores::UsageStore;
use crate::time::Timestamp;

/// So that one round does not keep task writes waiting.
const LOGS_PER_ROUND: u32 = 50;

pub struct Measures {
    pub bytes: i64,
    pub sessions_with_gaps: i64,
    pub set_aside: i64,
}

impl JournalStore {
    /// Lets the sessions whose gap is older than `before` go on without the missing events.
    pub async fn skip_gaps(&self, before: Timestamp, now: Timestamp) -> Result<(), JournalError> {
        let mut db = self.db.writer.begin().await?;
        let query = sqlx::query_as(
            "SELECT id, session_id, next_seq, (SELECT min(seq) FROM waiting WHERE log_id = id),
                 CASE WHEN header ->> 'isSeeded' THEN created_at ELSE 0 END
             FROM logs WHERE gap_since <= ? LIMIT ?",
        );
        let gaps: Vec<(i64, SessionId, u64, u64, i64)> =
            query.bind(before.0).bind(LOGS_PER_ROUND).fetch_all(&mut *db).await?;
        let mut rows = NewRows::default();
        for (id, session_id, missing, present, own_since) in gaps {
            let log = Log {
                id,
                next_seq: present,
                followed: false,
                own_since,
                has_seen: true,
                has_waiting: true,
            };
            release(&mut db, &mut rows, &log, Vec::new(), now).await?;
            rows.write(&mut db, now).await?;
            let gap = SetAside {
                source: "journal".to_owned(),
                session_id,
                item: format!("events {missing} to {}", present.saturating_sub(1)),
                problem:
                    "did not arrive within journal.gap_timeout; they are still taken if they come"
                        .to_owned(),
                content: String::new(),
            };
            set_aside(&mut *db, &gap).await?;
        }
        Ok(db.commit().await?)
    }

    /// The position that every enabled sink and the ledger have reached.
    pub(super) async fn passed(&self, config: &Reloadable) -> Result<i64, JournalError> {
        let counted = UsageStore(self.db.clone()).position().await;
        let mut passed = counted.map_err(|error| JournalError(error.0))?;
        for (sink, _) in Sink::all(config).into_iter().filter(|(_, enabled)| *enabled) {
            passed = passed.min(self.cursor(sink).await?);
        }
        Ok(passed)
    }

    /// Why it takes no more events, if it holds `bytes`.
    pub async fn why_full(
        &self,
        bytes: i64,
        config: &Reloadable,
    ) -> Result<Option<String>, JournalError> {
        if bytes.cast_unsigned() < config.journal.max_bytes {
            return Ok(None);
        }
        let (head, mut causes) = (self.head().await?, Vec::new());
        for (sink, _) in Sink::all(config).into_iter().filter(|(_, enabled)| *enabled) {
            let lag = head - self.cursor(sink).await?;
            causes.extend((lag > 0).then(|| format!("[{}] is {lag} events behind", sink.name())));
        }
        if causes.is_empty() {
            causes.push(
                "its sessions have had events too recently to be trimmed, or wait behind gaps"
                    .to_owned(),
            );
        }
        Ok(Some(causes.join(", and ")))
    }

    /// Drops the events of sessions that have had none since `before`, and that every reader has passed. It
    /// spares those that the exporter is to come back to.
    pub async fn trim(&self, before: Timestamp, config: &Reloadable) -> Result<(), JournalError> {
        let (passed, traced) = (self.passed(config).await?, config.exports_traces());
        let mut db = self.db.writer.begin().await?;
        let query = sqlx::query_scalar(
            "SELECT id FROM logs WHERE touched_at <= ? AND gap_since IS NULL
                 AND NOT EXISTS (SELECT 1 FROM journal WHERE log_id = logs.id AND position > ?)
                 AND NOT (? AND EXISTS (SELECT 1 FROM trace_states WHERE log_id = logs.id AND due_at IS NOT NULL))
             ORDER BY touched_at LIMIT ?",
        );
        let query = query.bind(before.0).bind(passed).bind(traced).bind(LOGS_PER_ROUND);
        let logs: Vec<i64> = query.fetch_all(&mut *db).await?;
        for id in logs {
            for statement in [
                "DELETE FROM journal WHERE log_id = ?",
                "DELETE FROM requests WHERE log_id = ?",
                "DELETE FROM trace_states WHERE log_id = ?",
                "DELETE FROM delegations WHERE child_id = (SELECT session_id FROM logs WHERE id = ?)",
                "UPDATE seen SET kept = 0 WHERE log_id = ?",
                "UPDATE logs SET touched_at = NULL WHERE id = ?",
            ] {
                sqlx::query(statement).bind(id).execute(&mut *db).await?;
            }
        }
        Ok(db.commit().await?)
    }

    pub async fn measure(&self) -> Result<Measures, JournalError> {
        let query = sqlx::query_as(
            "SELECT bytes, (SELECT count(*) FROM logs WHERE gap_since IS NOT NULL), (SELECT count(*) FROM set_aside)
            FROM journal_size",
        );
        let (bytes, sessions_with_gaps, set_aside) = query.fetch_one(&self.db.readers).await?;
        Ok(Measures { bytes, sessions_with_gaps, set_aside })
    }
}
