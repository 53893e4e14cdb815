//! Connections to `relay.db`.
//!
//! Each has a thread, and a trip to it costs more than most statements do. sqlx's own pool makes one more trip
//! after every use, and two for each `BEGIN` and `COMMIT`. This one adds a trip only after a use that was cut short.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use sqlx::sqlite::{
    SqliteConnectOptions, SqliteQueryResult, SqliteRow, SqliteStatement, SqliteTypeInfo,
};
use sqlx::{
    ConnectOptions, Connection as _, Either, Error, Execute, Executor, SqlStr, Sqlite,
    SqliteConnection,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(30);
/// SQLite's code for "no transaction is active".
const PLAIN_ERROR: &str = "1";

#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    options: SqliteConnectOptions,
    size: u32,
    permits: Arc<Semaphore>,
    idle: Mutex<Vec<SqliteConnection>>,
}

impl Pool {
    /// Connections are opened as they are needed.
    pub fn new(options: SqliteConnectOptions, size: u32) -> Self {
        let permits = Arc::new(Semaphore::new(size as usize));
        Self(Arc::new(Shared { options, size, permits, idle: Mutex::default() }))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<SqliteConnection>> {
        self.0.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// In the order of asking.
    pub async fn acquire(&self) -> Result<Connection, Error> {
        let permit = timeout(ACQUIRE_TIMEOUT, self.0.permits.clone().acquire_owned()).await;
        let permit = permit.map_err(|_| Error::PoolTimedOut)?.map_err(|_| Error::PoolClosed)?;
        let idle = self.idle().pop();
        let connection = match idle {
            Some(connection) => connection,
            None => self.0.options.connect().await?,
        };
        Ok(Connection { held: Some((connection, permit)), pool: self.clone(), is_finished: false })
    }

    /// The transaction is rolled back if the result is dropped before [`Connection::commit`].
    pub async fn begin(&self) -> Result<Connection, Error> {
        let mut connection = self.acquire().await?;
        connection.begin().await?;
        Ok(connection)
    }

    /// Waits for the connections that are in use.
    pub async fn close(&self) {
        let _all = self.0.permits.acquire_many(self.0.size).await;
        self.0.permits.close();
        let idle = std::mem::take(&mut *self.idle());
        for connection in idle {
            let _ = connection.close().await;
        }
    }
}

pub struct Connection {
    /// `None` only while it is dropped.
    held: Option<(SqliteConnection, OwnedSemaphorePermit)>,
    pool: Pool,
    /// Otherwise it may be in a transaction, or still running a statement.
    is_finished: bool,
}

impl Connection {
    pub(super) async fn begin(&mut self) -> Result<(), Error> {
        sqlx::query("BEGIN IMMEDIATE").execute(&mut **self).await.map(drop)
    }

    pub async fn commit(mut self) -> Result<(), Error> {
        sqlx::query("COMMIT").execute(&mut *self).await?;
        self.finish();
        Ok(())
    }

    pub(super) fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Deref for Connection {
    type Target = SqliteConnection;

    fn deref(&self) -> &SqliteConnection {
        &self.held.as_ref().expect("it has not been dropped").0
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut SqliteConnection {
        &mut self.held.as_mut().expect("it has not been dropped").0
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some((mut connection, permit)) = self.held.take() else { return };
        if self.is_finished {
            return self.pool.idle().push(connection);
        }
        let pool = self.pool.clone();
        tokio::spawn(async move {
            let is_sound = match sqlx::query("ROLLBACK").execute(&mut connection).await {
                Err(Error::Database(error)) => error.code().as_deref() == Some(PLAIN_ERROR),
                other => other.is_ok(),
            };
            pool.idle().extend(is_sound.then_some(connection));
            drop(permit);
        });
    }
}

impl<'c> Executor<'c> for &Pool {
    type Database = Sqlite;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Sqlite>>(
        self,
        query: E,
    ) -> BoxStream<'e, Result<Either<SqliteQueryResult, SqliteRow>, Error>>
    where
        'c: 'e,
    {
        let pool = self.clone();
        Box::pin(async_stream::try_stream! {
            let mut connection = pool.acquire().await?;
            let mut results = connection.fetch_many(query);
            while let Some(result) = results.try_next().await? {
                yield result;
            }
            drop(results);
            connection.finish();
        })
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Sqlite>>(
        self,
        query: E,
    ) -> BoxFuture<'e, Result<Option<SqliteRow>, Error>>
    where
        'c: 'e,
    {
        let pool = self.clone();
        Box::pin(async move {
            let mut connection = pool.acquire().await?;
            let row = connection.fetch_optional(query).await?;
            connection.finish();
            Ok(row)
        })
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [SqliteTypeInfo],
    ) -> BoxFuture<'e, Result<SqliteStatement, Error>>
    where
        'c: 'e,
    {
        let pool = self.clone();
        Box::pin(async move { pool.acquire().await?.prepare_with(sql, parameters).await })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[actix::test]
    async fn a_use_that_is_cut_short_leaves_nothing_to_the_next() {
        let folder = tempfile::tempdir().unwrap();
        let options = SqliteConnectOptions::new().filename(folder.path().join("db"));
        let pool = Pool::new(options.create_if_missing(true), 1);
        pool.execute("CREATE TABLE t (n INTEGER UNIQUE)").await.unwrap();

        let mut dropped = pool.begin().await.unwrap();
        dropped.execute("INSERT INTO t VALUES (1)").await.unwrap();
        drop(dropped);
        pool.execute("BEGIN; INSERT INTO t VALUES (2); INSERT INTO t VALUES (2)")
            .await
            .unwrap_err();
        let endless =
            "WITH RECURSIVE r (n) AS (VALUES (1) UNION ALL SELECT n FROM r) SELECT n FROM r";
        assert!(pool.fetch(endless).try_next().await.unwrap().is_some());
        let mut committed = pool.begin().await.unwrap();
        committed.execute("INSERT INTO t VALUES (3)").await.unwrap();
        committed.commit().await.unwrap();
        drop(pool.begin().now_or_never());

        let mut last = pool.begin().await.unwrap();
        let rows: Vec<i64> =
            sqlx::query_scalar("SELECT n FROM t").fetch_all(&mut *last).await.unwrap();
        assert_eq!(rows, [3]);
        drop(last);
        pool.close().await;
        assert!(matches!(pool.acquire().await, Err(Error::PoolClosed)));
    }
}
