//! Soft-deletes a session.

use super::{MirrorDb, MirrorError};
use crate::time::Timestamp;

impl MirrorDb {
    /// Archived rows go too. A row that is deleted already keeps its time.
    pub async fn forget(&mut self, session_id: &str) -> Result<(), MirrorError> {
        self.begin().await?;
        let deleted = self.mark_deleted(session_id).await;
        self.end(deleted).await
    }

    async fn mark_deleted(&mut self, session_id: &str) -> Result<(), MirrorError> {
        let now = Timestamp::now();
        let messages = self.sql("UPDATE ai_messages SET deleted_at = ").message_time(now);
        let messages = messages.then(", updated_at = ").message_time(now);
        let rollups = self.sql("UPDATE ai_chat_histories SET deleted_at = ").time(Some(now));
        for update in [messages, rollups] {
            self.execute(update.then(" WHERE deleted_at IS NULL AND").of_session(session_id))
                .await?;
        }
        Ok(())
    }
}
