//! Commits a batch: rows, rollups and the cursor in one transaction, which makes it exactly-once.

use std::collections::HashMap;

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
        self.write_sessions(journal_id, sessions).await
    }

    /// The sessions share their statements, since most have only a few rows.
    async fn write_sessions(
        &mut self,
        journal_id: &str,
        mut sessions: Vec<SessionChanges>,
    ) -> Result<(), MirrorError> {
        let mut all = self.load_sessions(journal_id, &sessions).await?;
        self.load_known_rows(&mut all, &sessions).await?;
        for (session_rows, SessionChanges { session_id, changes, .. }) in
            all.iter_mut().zip(&mut sessions)
        {
            for change in changes.drain(..) {
                if let Edit::ToolResult(result) = &change.edit {
                    self.load_call(session_rows, session_id, &result.call_id).await?;
                }
                let seq = change.seq;
                if !session_rows.apply(change) {
                    warn!(
                        session = session_id,
                        seq, "the mirror has no row with the call of this tool result"
                    );
                }
            }
        }
        let ids = || sessions.iter().map(|session| session.session_id.as_str());
        let new_rows = ids()
            .zip(&all)
            .flat_map(|(id, rows)| rows.new_rows().into_iter().map(move |row| (id, row)));
        self.insert_messages(&Vec::from_iter(new_rows)).await?;
        for row in Vec::from_iter(all.iter().flat_map(SessionRows::changed_rows)) {
            self.update_message(row).await?;
        }
        let mut new_rollups = Vec::new();
        for (id, session_rows) in Vec::from_iter(ids().zip(all)) {
            match session_rows.into_rollup() {
                Some((rollup, true)) => new_rollups.push((id, rollup)),
                Some((rollup, false)) => self.update_rollup(&rollup).await?,
                None => {}
            }
        }
        self.insert_rollups(&new_rollups).await
    }

    /// Each with its rollups, and its rows that have old keys.
    async fn load_sessions(
        &mut self,
        journal_id: &str,
        sessions: &[SessionChanges],
    ) -> Result<Vec<SessionRows>, MirrorError> {
        let ids = Vec::from_iter(sessions.iter().map(|session| session.session_id.as_str()));
        let load = |(session, Rollups { active, archived, deleted }): (&SessionChanges, _)| {
            let (rollup, parent) = (active.into_iter().next(), session.parent.clone());
            let mut session_rows = SessionRows::new(journal_id, rollup, parent, Timestamp::now());
            session_rows.set_origin(&session.agent, session.owner.as_ref());
            if session_rows.is_first_write() {
                session_rows.load_closed([archived, deleted].concat());
            }
            session_rows
        };
        let mut all = Vec::from_iter(sessions.iter().zip(self.rollups(&ids).await?).map(load));
        let (ids, unsure): (Vec<_>, Vec<_>) =
            ids.into_iter().zip(&mut all).filter(|(_, rows)| rows.may_have_old_keys()).unzip();
        for (session_rows, found) in unsure.into_iter().zip(self.old_keyed_messages(&ids).await?) {
            session_rows.load_old_keyed(found);
        }
        Ok(all)
    }

    /// Loads the stored rows of the messages that the changes are about.
    async fn load_known_rows(
        &mut self,
        all: &mut [SessionRows],
        sessions: &[SessionChanges],
    ) -> Result<(), MirrorError> {
        let mut session_of = HashMap::new();
        for (index, session) in sessions.iter().enumerate() {
            for change in &session.changes {
                if let Edit::Message(row) = &change.edit {
                    session_of.insert(row.id.as_str(), index);
                }
            }
        }
        for ids in Vec::from_iter(session_of.keys().copied()).chunks(ROWS_PER_STATEMENT) {
            for row in
                self.messages(|sql| sql.then(" id").among(ids, |sql, id| sql.key(id))).await?
            {
                if let Some(&index) = session_of.get(row.id.as_str()) {
                    all[index].load(vec![row]);
                }
            }
        }
        Ok(())
    }

    /// Loads the row that made a tool call, if `session_rows` lacks it.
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
