//! The pool of connections. A primary that has been demoted still answers PING, so its first `READONLY`
//! retires them all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bb8_redis::RedisConnectionManager;
use bb8_redis::bb8::{ManageConnection, Pool, PooledConnection};
use futures_util::FutureExt;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{Cmd, ErrorKind, Pipeline, RedisError, RedisFuture, Value};

use crate::stores::StoreError;

const CONNECTIONS: u32 = 16;
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// The client's own half second is too little for a large task.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

pub type Connection<'a> = PooledConnection<'a, Manager>;

#[derive(Clone)]
pub struct Redis(Pool<Manager>);

pub struct Manager {
    inner: RedisConnectionManager,
    demotions: Arc<AtomicU64>,
}

pub struct ToPrimary {
    inner: MultiplexedConnection,
    demotions: Arc<AtomicU64>,
    /// How many there had been when it was made.
    made_after: u64,
}

impl Redis {
    /// Connects when it is first used.
    pub fn new(url: &str) -> Result<Self, StoreError> {
        let manager =
            Manager { inner: RedisConnectionManager::new(url)?, demotions: Arc::default() };
        let pool = Pool::builder().max_size(CONNECTIONS).connection_timeout(CONNECT_TIMEOUT);
        Ok(Self(pool.build_unchecked(manager)))
    }

    pub(super) async fn connection(&self) -> Result<Connection<'_>, StoreError> {
        let Ok(connection) = self.0.get().await else {
            // The pool only says that it timed out. A connection of our own shows why.
            redis::cmd("PING").exec_async(&mut self.0.dedicated_connection().await?).await?;
            return Err(StoreError("Redis: every connection is busy".to_owned()));
        };
        Ok(connection)
    }
}

impl ManageConnection for Manager {
    type Connection = ToPrimary;
    type Error = RedisError;

    async fn connect(&self) -> Result<ToPrimary, RedisError> {
        let (demotions, made_after) =
            (self.demotions.clone(), self.demotions.load(Ordering::Relaxed));
        let mut inner = self.inner.connect().await?;
        inner.set_response_timeout(REPLY_TIMEOUT);
        Ok(ToPrimary { inner, demotions, made_after })
    }

    async fn is_valid(&self, connection: &mut ToPrimary) -> Result<(), RedisError> {
        if self.has_broken(connection) {
            return Err((ErrorKind::Client, "its server is no longer the primary").into());
        }
        self.inner.is_valid(&mut connection.inner).await
    }

    fn has_broken(&self, connection: &mut ToPrimary) -> bool {
        connection.made_after != self.demotions.load(Ordering::Relaxed)
    }
}

impl ToPrimary {
    fn notice(&self, reply: &Value) {
        // Before Redis 7, a script's error only quotes the code.
        if matches!(reply, Value::ServerError(error) if error.code() == "READONLY" || error.details().is_some_and(|it| it.contains("READONLY")))
        {
            self.demotions.fetch_max(self.made_after + 1, Ordering::Relaxed);
        }
    }
}

impl ConnectionLike for ToPrimary {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        async move { self.inner.req_packed_command(command).await.inspect(|it| self.notice(it)) }
            .boxed()
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        let sending = async move {
            let replies = self.inner.req_packed_commands(commands, offset, count).await?;
            replies.iter().for_each(|reply| self.notice(reply));
            Ok(replies)
        };
        sending.boxed()
    }

    fn get_db(&self) -> i64 {
        self.inner.get_db()
    }
}
