//! `relay.db`, the relay's own SQLite file.

mod migrations;
mod pool;
mod shared_commits;

use std::path::Path;

use sqlx::sqlite::{SqliteAutoVacuum, SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};

use super::StoreError;
use pool::Pool;
use shared_commits::SharedCommits;

const READERS: u32 = 4;
const LOG_BYTES: &str = "16777216";
/// 4 MiB, so that one step does not keep task writes waiting.
const SHRINK_STEP: &str = "PRAGMA incremental_vacuum(1024)";
/// Writing a file of this size anew holds up the writes for a few seconds.
pub(super) const QUICK_REWRITE_BYTES: i64 = 256 << 20;

/// When the file is written anew, which blocks all writes. One of format version 1 cannot shrink before that.
#[derive(Clone, Copy)]
pub enum RewriteIf {
    /// It needs that to shrink, is quick, and frees half the file.
    WorthIt,
    /// Nothing else removes the copies that SQLite leaves in a page when it moves rows.
    Quick,
    Needed,
}

#[derive(Clone)]
pub struct RelayDb {
    /// One connection, so that writers wait in line instead of failing on a lock.
    pub(super) writer: Pool,
    pub(super) commits: SharedCommits,
    pub(super) readers: Pool,
}

impl RelayDb {
    fn new(writer: Pool, readers: Pool) -> Self {
        Self { commits: SharedCommits::new(writer.clone()), writer, readers }
    }

    /// No write gets through until the result is dropped.
    #[cfg(test)]
    pub async fn hold_writer(&self) -> pool::Connection {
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
        // What is deleted is overwritten where that costs no further write, and free pages can be cut off.
        let for_writing = (options.clone())
            .auto_vacuum(SqliteAutoVacuum::Incremental)
            .pragma("secure_delete", "FAST")
            .pragma("journal_size_limit", LOG_BYTES);
        let writer = Pool::new(for_writing, 1);
        let mut connection = writer.acquire().await.map_err(|error| failed(&error))?;
        migrations::migrator().run(&mut *connection).await.map_err(|error| failed(&error))?;
        Ok(Self::new(writer, Pool::new(options, READERS)))
    }

    /// For `doctor`, beside a relay that may be running. It is not migrated.
    pub async fn open_to_read(path: &Path) -> Result<Self, StoreError> {
        let options = SqliteConnectOptions::new().filename(path).pragma("query_only", "ON");
        let pool = Pool::new(options, 1);
        pool.acquire().await?;
        Ok(Self::new(pool.clone(), pool))
    }

    /// Shrinks the file by its free pages. False if it still has them.
    pub async fn give_back_space(&self, rewrite: RewriteIf) -> Result<bool, StoreError> {
        let query = sqlx::query_as(
            "SELECT auto_vacuum > 0, freelist_count * page_size, (page_count - freelist_count) * page_size
            FROM pragma_auto_vacuum, pragma_freelist_count, pragma_page_count, pragma_page_size",
        );
        let (can_shrink, free, used): (bool, i64, i64) = query.fetch_one(&self.writer).await?;
        let (is_needed, is_quick) = (free > 0 && !can_shrink, used <= QUICK_REWRITE_BYTES);
        let rewrites = match rewrite {
            RewriteIf::WorthIt => is_needed && is_quick && free > used,
            RewriteIf::Quick => is_quick,
            RewriteIf::Needed => is_needed,
        };
        let (step, steps) = match (rewrites, can_shrink && free > 0) {
            (true, _) => ("VACUUM", 1),
            (false, true) => (SHRINK_STEP, (free >> 22) + 1),
            (false, false) => return Ok(free == 0),
        };
        for _ in 0..steps {
            sqlx::raw_sql(step).execute(&self.writer).await?;
        }
        sqlx::raw_sql("PRAGMA wal_checkpoint(PASSIVE)").execute(&self.writer).await?;
        Ok(true)
    }

    /// Empties the write-ahead log, which has earlier versions of pages.
    pub async fn wipe_log(&self) -> Result<(), StoreError> {
        sqlx::raw_sql("PRAGMA wal_checkpoint(TRUNCATE)").execute(&self.writer).await?;
        Ok(())
    }

    /// Folds the write-ahead log into the file, so that a stopped relay leaves no second one.
    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}
