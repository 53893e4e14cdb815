//! `relay.db`, the relay's own SQLite file.

use std::path::Path;

use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use super::StoreError;

const READERS: u32 = 4;

#[derive(Clone)]
pub struct RelayDb {
    /// One connection, so that writers wait in line instead of failing on a lock.
    pub(super) writer: SqlitePool,
    pub(super) readers: SqlitePool,
}

impl RelayDb {
    /// No write gets through until the result is dropped.
    #[cfg(test)]
    pub async fn hold_writer(&self) -> sqlx::pool::PoolConnection<sqlx::Sqlite> {
        self.writer.acquire().await.unwrap()
    }

    pub async fn open(path: &Path) -> Result<Self, StoreError> {
        let failed =
            |error: &dyn std::error::Error| StoreError(format!("{}: {error}", path.display()));
        // FULL, because an acknowledged task must survive a power cut and not only a crash.
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        let pool = |size| SqlitePoolOptions::new().max_connections(size).test_before_acquire(false);
        let writer = pool(1).connect_with(options.clone()).await.map_err(|error| failed(&error))?;
        sqlx::migrate!("migrations/relay").run(&writer).await.map_err(|error| failed(&error))?;
        Ok(Self { writer, readers: pool(READERS).connect_lazy_with(options) })
    }

    /// Folds the write-ahead log into the file, so that a stopped relay leaves one file to back up.
    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}
