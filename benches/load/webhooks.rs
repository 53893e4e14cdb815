//! From a webhook to the mirror, beside bare inserts of the rows that this leaves.

use std::time::{Duration, Instant};

use sqlx::AssertSqlSafe;

use crate::client::repeat;
use crate::support::*;
use crate::table::{self, RUNS, ratio, spread};

const SESSIONS: usize = 100;
const TURNS: usize = 100;
const EVENTS_PER_TURN: usize = 10;
const EVENTS_PER_BATCH: usize = 500;
const EVENTS: usize = SESSIONS * TURNS * EVENTS_PER_TURN;
const BATCHES: usize = EVENTS / EVENTS_PER_BATCH;

/// A table's columns, each with its type.
type Columns = Vec<(String, String)>;
type Row = Vec<Option<String>>;

pub async fn run() {
    table::head(["Events a second", "Webhook to mirror", "Bare inserts", "Ratio"]);
    let postgres = std::env::var("RELAY_BENCH_POSTGRES_URL").ok();
    let servers = postgres.iter().flat_map(|url| {
        let cached = format!("{url}?statement-cache-capacity=100");
        [("PostgreSQL", Some(url.clone())), ("PostgreSQL, statements kept", Some(cached))]
    });
    for (name, url) in [("SQLite", None)].into_iter().chain(servers) {
        let (mut ours, mut bare) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            let folder = scratch();
            let file = || format!("sqlite:{}", folder.path().join("mirror.db").display());
            let [relay, inserts] = events_a_second(&url.clone().unwrap_or_else(file)).await;
            ours.push(relay);
            bare.push(inserts);
        }
        table::row(name, [spread(&ours), spread(&bare), ratio(&ours, &bare)]);
    }
}

/// Through the relay, and as bare inserts. It leaves the mirror empty.
async fn events_a_second(url: &str) -> [f64; 2] {
    let mut relay = Setup::without_dsh().set("mirror.url", url).start();
    let ours = deliver_all(&relay).await;
    let mut mirror = Database::connect(url).await;
    assert_eq!(mirror.totals("session-0").await, (3 * TURNS as u64, 200 * TURNS as u64));
    relay.terminate();
    let bare = insert_again(&mut Database::journal_of(&relay).await, &mut mirror).await;
    for table in ["ai_messages", "ai_chat_histories"] {
        take_rows(&mut mirror, table).await;
    }
    [ours, bare].map(|took| EVENTS as f64 / took.as_secs_f64())
}

/// Each turn has a prompt, a tool call with its result, and an answer.
fn conversation(session: usize) -> Log {
    let (mut log, words) =
        (Log::new(&format!("session-{session}")), "Some words of a message. ".repeat(16));
    for turn in 0..TURNS {
        let (step, call) = (json!({"turn": turn, "step": 1}), format!("call-{turn}"));
        log.event("turn/start", json!({"turn": turn}))
            .event("step/start", step.clone())
            .user(&unique(), &words);
        log.model(&unique(), json!([call_block(&call)]));
        log.event("tool/call", json!({"callId": call, "name": "bash", "arguments": "{}"}))
            .result(&call, &words);
        log.event("step/end", step.clone()).event("step/start", step).says(&unique(), &words);
        log.event("turn/end", json!({"turn": turn, "reason": {"kind": "completed"}}));
    }
    log
}

async fn deliver_all(relay: &Relay) -> Duration {
    let logs: Vec<_> = (0..SESSIONS).map(conversation).collect();
    let starts = (0..TURNS * EVENTS_PER_TURN).step_by(EVENTS_PER_BATCH);
    let batch = |start: usize| {
        logs.iter().map(move |log| log.batch(start..start + EVENTS_PER_BATCH).to_string())
    };
    let bodies: Vec<_> = starts.flat_map(batch).collect();
    relay.caught_up("mirror").await;
    let began = Instant::now();
    let new = repeat(4, BATCHES, 600, async |n| relay.deliver(&bodies[n]).await).await;
    relay.caught_up("mirror").await;
    assert_eq!(new.iter().sum::<u64>(), EVENTS as u64);
    began.elapsed()
}

/// Empties the tables and fills them again, with a durable commit in each database for each batch.
async fn insert_again(journal: &mut Database, mirror: &mut Database) -> Duration {
    journal.run("PRAGMA synchronous = FULL").await;
    let events = take_rows(journal, "journal").await;
    let (messages, rollups) =
        (take_rows(mirror, "ai_messages").await, take_rows(mirror, "ai_chat_histories").await);
    assert_eq!((events.1.len(), messages.1.len()), (EVENTS, 3 * TURNS * SESSIONS));
    let began = Instant::now();
    for (of_journal, of_mirror) in
        events.1.chunks(EVENTS / BATCHES).zip(messages.1.chunks(messages.1.len() / BATCHES))
    {
        insert(journal, "journal", &events.0, of_journal).await;
        insert(mirror, "ai_messages", &messages.0, of_mirror).await;
    }
    insert(mirror, "ai_chat_histories", &rollups.0, &rollups.1).await;
    began.elapsed()
}

async fn take_rows(db: &mut Database, table: &str) -> (Columns, Vec<Row>) {
    let (describe, empty) = match db {
        Database::Sqlite(_) => (
            format!("SELECT name, type FROM pragma_table_info('{table}')"),
            format!("DELETE FROM {table}; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"),
        ),
        _ => (
            format!(
                "SELECT column_name::text, udt_name::text FROM information_schema.columns WHERE table_name = '{table}'"
            ),
            format!("TRUNCATE {table} CASCADE"),
        ),
    };
    let columns: Columns = db
        .run(&describe)
        .await
        .into_iter()
        .map(|row| (row[0].clone().unwrap(), row[1].clone().unwrap()))
        .collect();
    let as_text: Vec<_> = columns.iter().map(|(name, _)| format!("CAST({name} AS TEXT)")).collect();
    let rows = db.run(&format!("SELECT {} FROM {table}", as_text.join(", "))).await;
    db.run(&empty).await;
    (columns, rows)
}

/// One prepared statement, which is its own transaction.
async fn insert(db: &mut Database, table: &str, columns: &Columns, rows: &[Row]) {
    let mut numbers = 1..;
    let mut place = |(_, kind): &(String, String)| match db {
        Database::Sqlite(_) => "?".to_owned(),
        _ => format!("${}::{kind}", numbers.next().unwrap()),
    };
    let values: Vec<_> = rows
        .iter()
        .map(|_| format!("({})", columns.iter().map(&mut place).collect::<Vec<_>>().join(",")))
        .collect();
    let names: Vec<_> = columns.iter().map(|(name, _)| name.as_str()).collect();
    let sql = AssertSqlSafe(format!(
        "INSERT INTO {table} ({}) VALUES {}",
        names.join(","),
        values.join(",")
    ));
    let cells = rows.iter().flatten().map(Option::as_deref);
    match db {
        Database::Sqlite(db) => {
            _ = cells
                .fold(sqlx::query(sql), |query, cell| query.bind(cell))
                .execute(db)
                .await
                .unwrap()
        }
        Database::Postgres(db) => {
            _ = cells
                .fold(sqlx::query(sql), |query, cell| query.bind(cell))
                .execute(db)
                .await
                .unwrap()
        }
        _ => unreachable!("only SQLite and PostgreSQL are measured"),
    }
}
