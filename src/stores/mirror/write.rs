//! Commits a batch: rows, rollups and the cursor in one transaction, which makes it exactly-once.

use tracing::warn;

use super::tables::{ROWS_PER_STATEMENT, Rollups};
use super::{MirrorDb, MirrorError};
use crate::domain::mirror::{Change, Edit, SessionRows};
use crate::ids::{AgentId, CallerId};
use crate::time::Timestamp;

/// A result nearly always belongs to the session's newest model row.
const RECENT_MODEL_ROWS: usize = 4;

pub struct SessionChanges {
    /// As stored.
    pub session_id: String,
    pub parent: Option<String>,
    pub agent: AgentId,
    /// `None` for a session that no caller of the relay has made.
    pub owner: Option<CallerId>,
    pub changes: Vec<Change>,
}

impl MirrorDb {
    /// The journal position that the rows reflect.
    pub async fn cursor(&mut self, journal_id: &str) -> Result<i64, MirrorError> {
        let column = self.dialect.as_text("last_position");
        let query =
            self.sql(&format!("SELECT {column} FROM dsh_relay_cursors WHERE journal_id = "));
        if let Some(position) = self.number(query.text(journal_id)).await? {
            return Ok(position);
        }
        let insert = self.sql("INSERT INTO dsh_relay_cursors (journal_id, last_position) VALUES (");
        self.execute(insert.text(journal_id).then(", 0)")).await.map(|_| 0)
    }

    /// Moves the cursor from the first position of `range` to the second, with what lies between.
    pub async fn commit(
        &mut self,
        journal_id: &str,
        range: (i64, i64),
        sessions: Vec<SessionChanges>,
    ) -> Result<(), MirrorError> {
        self.begin().await?;
        let written = self.write_all(journal_id, range, sessions).await;
        self.end(written).await
    }

    async fn write_all(
        &mut self,
        journal_id: &str,
        (from, to): (i64, i64),
        sessions: Vec<SessionChanges>,
    ) -> Result<(), MirrorError> {
        // First, so that it waits for a commit of ours whose connection was lost, and then sees it.
        let update = self.sql("UPDATE dsh_relay_cursors SET last_position = ").integer(to);
        let update = update
            .then(" WHERE journal_id = ")
            .text(journal_id)
            .then(" AND last_position = ")
            .integer(from);
        if self.execute(update).await? == 0 {
            return Err(MirrorError::Failed(
                "its cursor was moved by another connection".to_owned(),
            ));
        }
        for session in sessions {
            self.write_session(journal_id, session).await?;
        }
        Ok(())
    }

    async fn write_session(
        &mut self,
        journal_id: &str,
        session: SessionChanges,
    ) -> Result<(), MirrorError> {
        let SessionChanges { session_id, parent, agent, owner, changes } = session;
        let rollup = self.rollups(&session_id, Rollups::Active).await?.into_iter().next();
        let mut session_rows = SessionRows::new(journal_id, rollup, parent, Timestamp::now());
        session_rows.set_origin(&agent, owner.as_ref());
        if session_rows.is_first_write() {
            session_rows.load_closed(self.rollups(&session_id, Rollups::Closed).await?);
        }
        self.load_known_rows(&mut session_rows, &session_id, &changes).await?;
        for change in changes {
            if let Edit::ToolResult(result) = &change.edit {
                self.load_call(&mut session_rows, &session_id, &result.call_id).await?;
            }
            let seq = change.seq;
            if !session_rows.apply(change) {
                warn!(
                    session = session_id,
                    seq, "the mirror has no row with the call of this tool result"
                );
            }
        }
        self.insert_messages(&session_id, &session_rows.new_rows()).await?;
        for row in session_rows.changed_rows() {
            self.update_message(row).await?;
        }
        match session_rows.into_rollup() {
            Some((rollup, true)) => self.insert_rollup(&session_id, &rollup).await,
            Some((rollup, false)) => self.update_rollup(&rollup).await,
            None => Ok(()),
        }
    }

    /// Loads the stored rows of the messages that `changes` are about.
    async fn load_known_rows(
        &mut self,
        session_rows: &mut SessionRows,
        session_id: &str,
        changes: &[Change],
    ) -> Result<(), MirrorError> {
        if session_rows.may_have_old_keys() {
            let short = format!(" AND {} < 36", self.dialect.length_of("id"));
            session_rows.load_old_keyed(
                self.messages(|sql| sql.of_session(session_id).then(&short)).await?,
            );
        }
        let rows = changes.iter().filter_map(|change| {
            if let Edit::Message(row) = &change.edit { Some(row) } else { None }
        });
        for chunk in rows.collect::<Vec<_>>().chunks(ROWS_PER_STATEMENT) {
            let known = self.messages(|sql| {
                sql.then(" id IN (").each(chunk, |sql, row| sql.key(&row.id)).then(")")
            });
            session_rows.load(known.await?);
        }
        Ok(())
    }

    /// Loads the row that made a tool call, if the session_rows lacks it.
    async fn load_call(
        &mut self,
        session_rows: &mut SessionRows,
        session_id: &str,
        call_id: &str,
    ) -> Result<(), MirrorError> {
        let with_calls = " AND type = 'model' AND tool_calls IS NOT NULL AND deleted_at IS NULL";
        if !session_rows.holds_call(call_id) {
            let newest = format!(
                " ORDER BY ai_messages.created_at DESC{}",
                self.dialect.first(RECENT_MODEL_ROWS)
            );
            session_rows.load(
                self.messages(|sql| sql.of_session(session_id).then(with_calls).then(&newest))
                    .await?,
            );
        }
        if !session_rows.holds_call(call_id) {
            // Only a first sieve, so whatever JSON or LIKE would escape can be a wildcard.
            let pattern =
                format!("%{}%", call_id.replace(|c: char| !c.is_ascii_alphanumeric(), "%"));
            let like = format!(" AND {} LIKE ", self.dialect.as_text("tool_calls"));
            session_rows.load(
                self.messages(|sql| {
                    sql.of_session(session_id).then(with_calls).then(&like).text(&*pattern)
                })
                .await?,
            );
        }
        Ok(())
    }
}
