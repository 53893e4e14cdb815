//! Archiving: a session's live messages are attached to its rollup, and the next event starts a new one.

use super::tables::{Cells, Rollups};
use super::{MirrorDb, MirrorError};
use crate::domain::mirror::{ARCHIVING, BASELINE, Rollup};
use crate::time::Timestamp;

const LIVE: &str = " AND history_id IS NULL AND deleted_at IS NULL";

impl MirrorDb {
    /// Returns the id of the history row, or `None` when there was nothing to archive.
    pub async fn archive(&mut self, session_id: &str) -> Result<Option<String>, MirrorError> {
        self.begin().await?;
        let archived = self.attach_live_messages(session_id).await;
        self.end(archived).await
    }

    async fn attach_live_messages(
        &mut self,
        session_id: &str,
    ) -> Result<Option<String>, MirrorError> {
        // The plugin archived in several transactions, and may have been stopped between two.
        let Rollups { active, archived, .. } =
            self.rollups(&[session_id]).await?.pop().unwrap_or_default();
        let unfinished =
            archived.into_iter().find(|rollup| rollup.metadata.contains_key(ARCHIVING));
        let count = self
            .sql(&format!("SELECT {} FROM ai_messages WHERE", self.dialect.as_text("COUNT(*)")));
        if self.number(count.of_session(session_id).then(LIVE)).await? == Some(0)
            && unfinished.is_none()
        {
            return Ok(None);
        }
        let mut active = active.into_iter();
        let mut history = match unfinished.or_else(|| active.next()) {
            Some(rollup) => rollup,
            None => {
                let rollup = Rollup { id: Rollup::new_id(), ..Rollup::default() };
                self.insert_rollups(&[(session_id, rollup.clone())]).await?;
                rollup
            }
        };
        let attach = self.sql("UPDATE ai_messages SET history_id = ").key(&history.id);
        let attach = attach.then(", updated_at = ").message_time(Timestamp::now());
        self.execute(attach.then(" WHERE").of_session(session_id).then(LIVE)).await?;

        // SQLite may hold times in several spellings, so the database cannot be asked for the least.
        let times =
            self.sql(&format!("SELECT {} FROM ai_messages", self.dialect.as_text("created_at")));
        let rows = self
            .query(times.then(" WHERE deleted_at IS NULL AND history_id = ").key(&history.id))
            .await?;
        let times: Vec<_> = rows.into_iter().map(|row| Cells::new(row).time()).collect();
        history.message_count = times.len() as i64;
        history.first_message_at = times.iter().flatten().min().copied();
        history.last_message_at = times.iter().flatten().max().copied();
        history.metadata.shift_remove(ARCHIVING);
        history.metadata.insert(BASELINE.to_owned(), history.total_tokens.into());
        self.update_rollup(&history).await?;

        for Rollup { id, title, mut metadata, .. } in active {
            metadata.insert(BASELINE.to_owned(), 0.into());
            self.update_rollup(&Rollup { id, title, metadata, ..Rollup::default() }).await?;
        }
        Ok(Some(history.id))
    }
}
