//! A mirror's database, read and written as its owner would.

use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, Row, SqliteConnection};
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

use super::*;

pub enum Database {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
    MySql(MySqlConnection),
    SqlServer(Box<tiberius::Client<Compat<tokio::net::TcpStream>>>),
}

impl Database {
    pub async fn connect(url: &str) -> Self {
        match url.split(':').next().unwrap() {
            "sqlite" => {
                Self::Sqlite(SqliteConnection::connect(&format!("{url}?mode=rwc")).await.unwrap())
            }
            "postgres" => Self::Postgres(PgConnection::connect(url).await.unwrap()),
            "mysql" | "mariadb" => Self::MySql(MySqlConnection::connect(url).await.unwrap()),
            _ => {
                let config = tiberius::Config::from_jdbc_string(&format!("jdbc:{url}")).unwrap();
                let socket = tokio::net::TcpStream::connect(config.get_addr()).await.unwrap();
                Self::SqlServer(Box::new(
                    tiberius::Client::connect(config, socket.compat_write()).await.unwrap(),
                ))
            }
        }
    }

    /// The relay's own database.
    pub async fn journal_of(relay: &Relay) -> Self {
        Self::connect(&format!("sqlite:{}", relay.folder().join("data/relay.db").display())).await
    }

    pub async fn run(&mut self, sql: &str) -> Vec<Vec<Option<String>>> {
        macro_rules! cells {
            ($connection:expr) => {{
                let rows =
                    sqlx::raw_sql(AssertSqlSafe(sql.to_owned())).fetch_all($connection).await;
                let rows = rows.unwrap_or_else(|error| panic!("{sql}: {error}"));
                rows.iter()
                    .map(|row| (0..row.len()).map(|at| row.get_unchecked(at)).collect())
                    .collect()
            }};
        }
        match self {
            Self::Sqlite(connection) => cells!(connection),
            Self::Postgres(connection) => cells!(connection),
            Self::MySql(connection) => cells!(connection),
            Self::SqlServer(client) => {
                let rows =
                    client.simple_query(sql).await.unwrap().into_first_result().await.unwrap();
                let cell = |row: &tiberius::Row, at| row.get::<&str, _>(at).map(str::to_owned);
                rows.iter().map(|row| (0..row.len()).map(|at| cell(row, at)).collect()).collect()
            }
        }
    }

    /// Objects with the JSON columns parsed, and times cut to whole seconds.
    async fn rows(
        &mut self,
        table: &str,
        plain: &[&str],
        parsed: &[&str],
        session_id: &str,
    ) -> Vec<Value> {
        let as_text = match self {
            Self::MySql(_) => "CHAR",
            Self::SqlServer(_) => "NVARCHAR(MAX)",
            _ => "TEXT",
        };
        let names = || ["session_id"].iter().chain(plain).chain(parsed);
        let columns: Vec<_> = names().map(|name| format!("CAST({name} AS {as_text})")).collect();
        let rows = self.run(&format!("SELECT {} FROM {table}", columns.join(", "))).await;
        let value = |name: &str, cell: String| match name {
            _ if parsed.contains(&name) => serde_json::from_str(&cell).unwrap(),
            _ if name.ends_with("_at") => {
                cell.replace('T', " ").chars().take(19).collect::<String>().into()
            }
            "id" | "history_id" => cell.trim_end().into(),
            _ => Value::from(cell),
        };
        let object = |row: Vec<Option<String>>| -> Value {
            names()
                .zip(row)
                .map(|(name, cell)| (*name, cell.map_or(Value::Null, |cell| value(name, cell))))
                .collect()
        };
        rows.into_iter().map(object).filter(|row| row["session_id"] == session_id).collect()
    }

    /// In the order of their events.
    pub async fn messages(&mut self, session_id: &str) -> Vec<Value> {
        let plain = [
            "id",
            "history_id",
            "type",
            "content",
            "model",
            "agent_id",
            "created_at",
            "deleted_at",
        ];
        let mut rows = self
            .rows(
                "ai_messages",
                &plain,
                &["thoughts", "tokens", "tool_calls", "metadata"],
                session_id,
            )
            .await;
        rows.sort_by_key(|row| (row["metadata"]["seq"].as_u64(), row["created_at"].to_string()));
        rows
    }

    pub async fn contents(&mut self, session_id: &str, kind: &str) -> Vec<String> {
        let rows = self.messages(session_id).await;
        rows.iter()
            .filter(|row| row["type"] == kind)
            .map(|row| text(&row["content"]).to_owned())
            .collect()
    }

    pub async fn rollups(&mut self, session_id: &str) -> Vec<Value> {
        let plain = ["id", "title", "first_message_at", "last_message_at", "deleted_at"];
        self.rows(
            "ai_chat_histories",
            &plain,
            &["message_count", "total_tokens", "metadata"],
            session_id,
        )
        .await
    }

    /// The message count and the token total of the session's one rollup.
    pub async fn totals(&mut self, session_id: &str) -> (u64, u64) {
        let rollups = self.rollups(session_id).await;
        assert_eq!(rollups.len(), 1, "{rollups:?}");
        (
            rollups[0]["message_count"].as_u64().unwrap(),
            rollups[0]["total_tokens"].as_u64().unwrap(),
        )
    }

    /// All that the session's events decide, so without what names the writer.
    pub async fn outcome(&mut self, session_id: &str) -> (Vec<Value>, Vec<Value>) {
        let mut rollups = self.rollups(session_id).await;
        for rollup in &mut rollups {
            (rollup["id"], rollup["metadata"]["dsh-relay:takeover"]) = Default::default();
        }
        (self.messages(session_id).await, rollups)
    }
}
