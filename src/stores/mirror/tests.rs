//! What no route reaches, and SQL Server, whose statements are recorded and given to a T-SQL parser.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::*;
use crate::domain::mirror::{Change, Edit, MessageRow, Rollup};
use crate::time::Timestamp;

/// Answers just enough for every statement to be reached.
struct Recorder(Arc<Mutex<Vec<String>>>);

#[async_trait]
impl Driver for Recorder {
    async fn script(&mut self, sql: &str) -> Result<(), MirrorError> {
        self.0.lock().unwrap().push(sql.to_owned());
        Ok(())
    }

    async fn execute(&mut self, sql: Sql) -> Result<u64, MirrorError> {
        self.script(&sql.text).await.map(|()| 1)
    }

    async fn query(&mut self, sql: Sql) -> Result<Vec<Row>, MirrorError> {
        self.script(&sql.text).await?;
        Ok(Vec::from_iter(sql.text.contains(" id IN (").then(|| vec![Some("known".to_owned())])))
    }
}

#[actix::test]
#[ignore = "needs sqlfluff; scripts/test-all runs it"]
async fn every_statement_for_sql_server_parses_as_t_sql() {
    let statements = Arc::new(Mutex::new(Vec::new()));
    let driver = Box::new(Recorder(statements.clone()));
    let mut db = MirrorDb::new(driver, Dialect::SqlServer);
    let message = |id: &str| {
        Edit::Message(Box::new(MessageRow {
            id: id.into(),
            kind: "user".into(),
            ..MessageRow::default()
        }))
    };
    let result =
        serde_json::from_value(json!({"message": {"content": [], "toolCallId": "c"}})).unwrap();
    let edits = [message("known"), message("new"), message("newer"), Edit::ToolResult(result)];
    let changes = edits.map(|edit| Change { seq: 0, time: Timestamp(0), edit, spent: None }).into();
    db.prepare().await.unwrap();
    db.cursor("journal").await.unwrap();
    db.commit(
        "journal",
        (0, 1),
        vec![SessionChanges {
            owner: None,
            agent: Default::default(),
            session_id: "s".into(),
            parent: None,
            changes,
        }],
    )
    .await
    .unwrap();
    let is_cast = |sql: &String| sql.contains("session_id = CAST(");
    assert!(!statements.lock().unwrap().iter().any(is_cast));
    db.has_varchar = true;
    db.archive("s").await.unwrap();
    assert!(statements.lock().unwrap().iter().any(is_cast));
    db.forget("s").await.unwrap();
    db.end::<()>(Err(MirrorError::Refused(String::new()))).await.unwrap_err();

    let script = statements.lock().unwrap().join("\nGO\n");
    for kind in [
        "CREATE TABLE ai_messages",
        "ALTER COLUMN title NVARCHAR",
        "UPDATE ai_messages SET type",
        "LIKE",
        "FETCH NEXT",
        "UPDATE ai_chat",
        "SET deleted_at",
        "ROLLBACK",
    ] {
        assert!(script.contains(kind), "{kind} was not reached");
    }
    // The parser would take a LIMIT for the name of a procedure.
    assert!(parses(&script) && !script.contains("LIMIT"), "{script}");
    assert!(!parses("INSERT INTO ai_messages VALUES (1) ON CONFLICT DO NOTHING"));
}

fn parses(script: &str) -> bool {
    let tools = std::env::var("RELAY_TEST_TOOLS").expect("run this through scripts/test-all");
    let mut command = Command::new(format!("{tools}/sqlfluff/bin/sqlfluff"));
    command.args(["parse", "--dialect", "tsql", "--templater", "raw", "--format", "none", "-"]);
    let mut parser = command.stdin(Stdio::piped()).spawn().unwrap();
    writeln!(parser.stdin.take().unwrap(), "{script}").unwrap();
    parser.wait().unwrap().success()
}

#[actix::test]
async fn forgetting_on_sqlite() {
    forgetting("").await;
}

#[actix::test]
#[ignore = "needs PostgreSQL and MariaDB; scripts/test-all runs it"]
async fn forgetting_on_servers() {
    for variable in ["RELAY_TEST_POSTGRES_URL", "RELAY_TEST_MARIADB_URL"] {
        forgetting(&std::env::var(variable).expect(variable)).await;
    }
}

async fn forgetting(url: &str) {
    let folder = tempfile::tempdir().unwrap();
    let mut db = MirrorDb::connect(&Target::parse(url, folder.path()).unwrap()).await.unwrap();
    db.prepare().await.unwrap();
    // Some databases compare these two without case.
    let gone = Rollup::new_id();
    let kept = gone.to_uppercase();
    for session_id in [&gone, &kept] {
        add_message(&mut db, session_id).await;
        db.archive(session_id).await.unwrap().unwrap();
        add_message(&mut db, session_id).await;
    }
    db.forget(&gone).await.unwrap();
    let times = deletions(&mut db, &gone).await;
    assert_eq!(times.iter().flatten().count(), 4, "{times:?}");
    assert_eq!(deletions(&mut db, &kept).await, [None, None, None, None]);

    // Some of the times keep only whole seconds.
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
    db.forget(&gone).await.unwrap();
    db.forget("unknown").await.unwrap();
    assert_eq!(deletions(&mut db, &gone).await, times);
}

async fn add_message(db: &mut MirrorDb, session_id: &str) {
    let time = Timestamp::now();
    let row = MessageRow {
        id: Rollup::new_id(),
        kind: "user".into(),
        created_at: time,
        ..MessageRow::default()
    };
    let changes = vec![Change { seq: 0, time, edit: Edit::Message(Box::new(row)), spent: None }];
    let session = SessionChanges {
        owner: None,
        agent: Default::default(),
        session_id: session_id.into(),
        parent: None,
        changes,
    };
    let from = db.cursor("journal").await.unwrap();
    db.commit("journal", (from, from + 1), vec![session]).await.unwrap();
}

/// The `deleted_at` of the session's messages, and then of its rollups.
async fn deletions(db: &mut MirrorDb, session_id: &str) -> Vec<Option<String>> {
    let mut times = Vec::new();
    for table in ["ai_messages", "ai_chat_histories"] {
        let select =
            db.sql(&format!("SELECT {} FROM {table} WHERE", db.dialect.as_text("deleted_at")));
        let select = select.of_session(session_id).then(" ORDER BY id");
        times.extend(db.query(select).await.unwrap().concat());
    }
    times
}
