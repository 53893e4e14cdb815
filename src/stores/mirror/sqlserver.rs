//! SQL Server.

use async_trait::async_trait;
use tiberius::{Client, Config, Query};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

use super::{Driver, MirrorError, Param, Row, Sql};

/// A bad date or number, NULL, a constraint, a duplicate, text that is too long, and a trigger's error.
const REFUSALS: [u32; 11] = [241, 242, 8115, 515, 547, 2601, 2627, 2628, 8152, 3609, 50000];

type Connection = Client<Compat<TcpStream>>;

impl From<tiberius::error::Error> for MirrorError {
    fn from(error: tiberius::error::Error) -> Self {
        match error.code() {
            Some(code) if REFUSALS.contains(&code) => Self::Refused(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

pub async fn connect(config: &Config) -> Result<Connection, MirrorError> {
    let failed =
        |error: &dyn std::error::Error| MirrorError::Failed(format!("cannot connect: {error}"));
    let socket = TcpStream::connect(config.get_addr()).await.map_err(|error| failed(&error))?;
    socket.set_nodelay(true).map_err(|error| failed(&error))?;
    Client::connect(config.clone(), socket.compat_write()).await.map_err(|error| failed(&error))
}

fn bind(sql: Sql) -> Query<'static> {
    let mut query = Query::new(sql.text);
    for param in sql.params {
        match param {
            Param::Text(text) => query.bind(text),
            Param::Integer(number) => query.bind(number),
        }
    }
    query
}

#[async_trait]
impl Driver for Connection {
    /// As a plain batch, because a transaction cannot begin or end inside a parameterised one.
    async fn script(&mut self, sql: &str) -> Result<(), MirrorError> {
        self.simple_query(sql).await?.into_results().await?;
        Ok(())
    }

    async fn execute(&mut self, sql: Sql) -> Result<u64, MirrorError> {
        Ok(bind(sql).execute(self).await?.total())
    }

    async fn query(&mut self, sql: Sql) -> Result<Vec<Row>, MirrorError> {
        let rows = bind(sql).query(self).await?.into_first_result().await?;
        let cell = |row: &tiberius::Row, at| Ok(row.try_get::<&str, _>(at)?.map(str::to_owned));
        rows.iter().map(|row| (0..row.len()).map(|at| cell(row, at)).collect()).collect()
    }
}
