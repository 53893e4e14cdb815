//! Lets task writes and audit entries share a commit with each other, and with the journal.
//!
//! A statement waits in a queue, which the next commit through here takes along. Only actors may use this: a request
//! that is dropped halfway would undo the others' statements.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sqlx::{Error, QueryBuilder, Sqlite};
use tokio::sync::oneshot;

use super::pool::{Connection, Pool};

/// `SQLITE_CONSTRAINT_TRIGGER`. It undoes only its statement, where another error may end the transaction.
const RAISED: &str = "1811";

type Statement = QueryBuilder<Sqlite>;
type Waiter = oneshot::Sender<Result<(), Error>>;

#[derive(Clone)]
pub struct SharedCommits {
    writer: Pool,
    queue: Arc<Mutex<Queue>>,
}

#[derive(Default)]
struct Queue {
    /// By the order of their coming.
    waiting: BTreeMap<u64, (Statement, Waiter)>,
    count: u64,
}

impl SharedCommits {
    pub fn new(writer: Pool) -> Self {
        Self { writer, queue: Arc::default() }
    }

    /// Returns once the statement is on disk.
    pub async fn write(&self, statement: Statement) -> Result<(), Error> {
        let (waiter, mut outcome) = oneshot::channel();
        let number = {
            let Queue { waiting, count } = &mut *self.queue();
            *count += 1;
            waiting.insert(*count, (statement, waiter));
            *count
        };
        let outcome = tokio::select! {
            biased;
            outcome = &mut outcome => outcome,
            connection = self.writer.acquire() => {
                match connection {
                    Ok(connection) => self.write_queue(connection).await,
                    Err(error) if self.queue().waiting.remove(&number).is_some() => return Err(error),
                    // A commit that is under way has it.
                    Err(_) => {}
                }
                outcome.await
            }
        };
        outcome.unwrap_or(Err(Error::WorkerCrashed))
    }

    /// Commits the transaction, with the statements that are waiting.
    pub async fn commit(&self, transaction: Connection) -> Result<(), Error> {
        let (statements, waiters) = self.take_queue();
        settle(waiters, finish(transaction, statements).await)
    }

    async fn write_queue(&self, mut connection: Connection) {
        let (mut statements, waiters) = self.take_queue();
        let writing = async {
            if statements.len() > 1 {
                connection.begin().await?;
                return finish(connection, statements).await;
            }
            // Alone, it is its own transaction.
            let mut outcomes = Vec::new();
            if let Some(statement) = statements.pop() {
                outcomes.push(run(&mut connection, statement).await?);
            }
            connection.finish();
            Ok(outcomes)
        };
        let _ = settle(waiters, writing.await);
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_queue(&self) -> (Vec<Statement>, Vec<Waiter>) {
        std::mem::take(&mut self.queue().waiting).into_values().unzip()
    }
}

/// The inner error is one that a trigger has raised.
async fn run(db: &mut Connection, mut statement: Statement) -> Result<Result<(), Error>, Error> {
    match statement.build().execute(&mut **db).await {
        Err(Error::Database(error)) if error.code().as_deref() == Some(RAISED) => {
            Ok(Err(Error::Database(error)))
        }
        other => other.map(|_| Ok(())),
    }
}

async fn finish(
    mut transaction: Connection,
    statements: Vec<Statement>,
) -> Result<Vec<Result<(), Error>>, Error> {
    let mut outcomes = Vec::new();
    for statement in statements {
        outcomes.push(run(&mut transaction, statement).await?);
    }
    transaction.commit().await.map(|()| outcomes)
}

fn settle(
    waiters: Vec<Waiter>,
    outcomes: Result<Vec<Result<(), Error>>, Error>,
) -> Result<(), Error> {
    match outcomes {
        Ok(outcomes) => {
            waiters.into_iter().zip(outcomes).for_each(|(it, outcome)| _ = it.send(outcome));
            Ok(())
        }
        Err(error) => {
            // sqlx's error cannot be cloned. This variant shows its text and nothing more.
            let copy = || Err(Error::InvalidArgument(error.to_string()));
            waiters.into_iter().for_each(|waiter| _ = waiter.send(copy()));
            Err(error)
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::{join, join3};
    use sqlx::Executor;
    use sqlx::sqlite::SqliteConnectOptions;

    use super::*;

    #[actix::test]
    async fn waiting_statements_stand_or_fall_with_the_commit_and_a_refused_one_falls_alone() {
        let pool = Pool::new(SqliteConnectOptions::new().in_memory(true), 1);
        let schema = "CREATE TABLE t (n INTEGER UNIQUE);
            CREATE TRIGGER refuse BEFORE INSERT ON t WHEN new.n < 0 BEGIN SELECT RAISE(ABORT, 'negative'); END";
        pool.execute(schema).await.unwrap();
        let commits = SharedCommits::new(pool.clone());
        let insert =
            |n: i64| commits.write(QueryBuilder::new(format!("INSERT INTO t VALUES ({n})")));
        let rows = async || -> Vec<i64> {
            sqlx::query_scalar("SELECT n FROM t ORDER BY n").fetch_all(&pool).await.unwrap()
        };

        let mut journal = pool.begin().await.unwrap();
        journal.execute("INSERT INTO t VALUES (1)").await.unwrap();
        let (refused, taken, committed) =
            join3(insert(-1), insert(2), commits.commit(journal)).await;
        assert!(refused.unwrap_err().as_database_error().unwrap().message() == "negative");
        assert!(taken.is_ok() && committed.is_ok());
        assert_eq!(rows().await, [1, 2]);

        let mut journal = pool.begin().await.unwrap();
        journal.execute("INSERT INTO t VALUES (3)").await.unwrap();
        let (sound, failing, committed) =
            join3(insert(4), insert(1), commits.commit(journal)).await;
        let causes = [sound, failing, committed].map(|it| it.unwrap_err().to_string());
        assert!(causes.iter().all(|cause| *cause == causes[2] && cause.contains("UNIQUE")));
        assert_eq!(rows().await, [1, 2]);

        let abandoned = pool.begin().await.unwrap();
        let (both, ()) = join(join(insert(5), insert(6)), async { drop(abandoned) }).await;
        assert!(both.0.is_ok() && both.1.is_ok());
        assert_eq!(rows().await, [1, 2, 5, 6]);
    }
}
