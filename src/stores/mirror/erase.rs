//! Deletes sessions for good, and finds those of a caller.

use super::{Dialect, MirrorDb, MirrorError};
use crate::a2a::Metadata;
use crate::domain::mirror::CALLER;
use crate::stores::relay_db::QUICK_REWRITE_BYTES;

const ROLLUPS_PER_PAGE: usize = 2000;

pub struct OwnedRollup {
    pub id: String,
    pub session_id: String,
    pub metadata: Metadata,
}

impl MirrorDb {
    pub async fn erase(&mut self, session_ids: &[String]) -> Result<(), MirrorError> {
        self.begin().await?;
        let deleted = self.delete_rows(session_ids).await;
        self.end(deleted).await
    }

    /// Removes what a SQLite file and its log still have of deleted rows.
    pub async fn wipe(&mut self) -> Result<(), MirrorError> {
        if self.dialect != Dialect::Sqlite {
            return Ok(());
        }
        let is_small = self.sql(&format!(
            "SELECT 'yes' FROM pragma_page_count, pragma_page_size
            WHERE page_count * page_size <= {QUICK_REWRITE_BYTES}"
        ));
        if !self.query(is_small).await?.is_empty() {
            self.driver.script("VACUUM").await?;
        }
        self.driver.script("PRAGMA wal_checkpoint(TRUNCATE)").await
    }

    async fn delete_rows(&mut self, session_ids: &[String]) -> Result<(), MirrorError> {
        for session_id in session_ids {
            for table in ["ai_messages", "ai_chat_histories"] {
                self.execute(
                    self.sql(&format!("DELETE FROM {table} WHERE")).of_session(session_id),
                )
                .await?;
            }
        }
        Ok(())
    }

    /// The next rollups that name any caller, in the order of their ids. Each database has its own way to look
    /// into JSON, and its own idea of equal text, so that is left to the caller.
    pub async fn owned_rollups(&mut self, after: &str) -> Result<Vec<OwnedRollup>, MirrorError> {
        let (columns, metadata) =
            (self.dialect.as_text("id, session_id, metadata"), self.dialect.as_text("metadata"));
        let select = format!(
            "SELECT {columns} FROM ai_chat_histories WHERE {metadata} LIKE '%{CALLER}%' AND id > "
        );
        let query = self.sql(&select).key(after).then(" ORDER BY ai_chat_histories.id");
        let rows = self.query(query.then(&self.dialect.first(ROLLUPS_PER_PAGE))).await?;
        let rollup = |row| {
            let mut cells = super::tables::Cells::new(row);
            OwnedRollup {
                id: cells.key(),
                session_id: cells.text().unwrap_or_default(),
                metadata: cells.metadata(),
            }
        };
        Ok(rows.into_iter().map(rollup).collect())
    }

    /// Fails if the database is gone.
    pub async fn ping(&mut self) -> Result<(), MirrorError> {
        self.driver.script("SELECT 1").await
    }
}
