//! Mirroring the sessions of a connected dsh.

use crate::support::*;

fn following(url: &str) -> Setup {
    Setup::attached_to(url).set("dsh.follow", "true")
}

async fn answers(db: &mut Database, session_id: &str, count: usize) -> Vec<String> {
    eventually("the answers are mirrored", async || {
        db.contents(session_id, "model").await.len() >= count
    })
    .await;
    db.contents(session_id, "model").await
}

#[tokio::test]
async fn sessions_from_dshs_ui_their_children_and_compactions_are_mirrored() {
    let dsh = Dsh::start();
    let relay = following(&dsh.url()).start();
    let mut db = relay.mirror().await;
    dsh.converse("ui", &format!("@count {}", "word ".repeat(3000))).await;
    dsh.converse(
        "ui",
        &tool("subagent_fork", json!({"description": "Fork", "prompt": "@stream 5 100"})),
    )
    .await;
    answers(&mut db, "ui", 4).await;
    let rows = db.messages("ui").await;
    assert_contains(
        &rows.iter().find(|row| row["tool_calls"].is_array()).unwrap()["tool_calls"][0]["result"],
        "started subagent",
    );
    assert_eq!(db.totals("ui").await, (rows.len() as u64, 4 * 127));

    let child = dsh.events("ui", "subagent/catalog").await[0]["childId"].clone();
    assert_eq!(answers(&mut db, text(&child), 1).await, [numbered(5)]);
    assert_eq!(
        (&db.messages(text(&child)).await[0]["agent_id"], db.totals(text(&child)).await.1),
        (&child, 127)
    );

    eventually("the session is idle", async || !dsh.is_busy("ui").await).await;
    dsh.call(
        "commands/execute",
        json!({"agentId": "ui", "line": "/compact", "submittedAttachments": []}),
    )
    .await;
    eventually("there is a snapshot", async || {
        db.contents("ui", "utility_compressor").await.len() == 1
    })
    .await;
    assert!(!db.contents("ui", "utility_compressor").await[0].contains(&"word ".repeat(100)));
}

#[tokio::test]
async fn what_happens_while_the_link_or_the_relay_is_down_is_filled_in() {
    let mut dsh = Dsh::start();
    let proxy = Proxy::to(dsh.port);
    let mut relay = following(&dsh.url_through(proxy.port)).start();
    let mut db = relay.mirror().await;
    dsh.converse("known", "one").await;
    proxy.cut();
    dsh.converse("known", "two").await;
    dsh.converse("unseen", "one").await;
    proxy.mend();
    assert_eq!(answers(&mut db, "known", 2).await, ["echo: one", "echo: two"]);
    answers(&mut db, "unseen", 1).await;

    relay.kill();
    dsh.converse("known", "three").await;
    dsh.stop();
    dsh.start_again();
    relay.start_again();
    answers(&mut db, "known", 3).await;
    assert_eq!(db.totals("known").await.1, 3 * 127);
}

#[tokio::test]
async fn backfill_imports_old_sessions_without_waking_them() {
    let mut dsh = Dsh::start();
    dsh.converse("old", "@count").await;
    dsh.converse(
        "old",
        &tool("subagent_fork", json!({"description": "Fork", "prompt": "@stream 5 100"})),
    )
    .await;
    eventually("the child has reported", async || dsh.events("old", "turn/end").await.len() == 3)
        .await;
    dsh.stop();
    dsh.start_again();
    let relay = following(&dsh.url()).start();
    assert!(relay.mirror().await.messages("old").await.is_empty());

    let backfill = || {
        let output = relay.command("backfill").output().unwrap();
        assert!(output.status.success() && output.stderr == b"2/2 sessions\n", "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    assert_contains(backfill(), "2 sessions, ");
    assert_eq!(backfill(), "2 sessions, 0 new events, 0 failed\n");
    let listed = dsh.call("session/list", json!({"_request": {}})).await;
    assert!(
        items(&listed["items"]).iter().all(|session| session["agentAvailable"] == false),
        "{listed}"
    );
    let mut db = relay.mirror().await;
    let child = dsh.events("old", "subagent/catalog").await[0]["childId"].clone();
    assert_eq!((db.totals("old").await.1, db.totals(text(&child)).await.1), (4 * 127, 127));

    // Used again, it is the same log, now with its real header.
    assert_eq!(answer(&relay.send(in_context("old", "@count")).await), "prompts seen: 2");
    answers(&mut db, "old", 5).await;
    assert_eq!(db.totals("old").await.1, 5 * 127);
    let mut journal =
        Database::connect(&format!("sqlite:{}", relay.folder().join("data/relay.db").display()))
            .await;
    assert_eq!(journal.run("SELECT session_id FROM logs WHERE NOT estimated").await.len(), 2);
}

#[tokio::test]
async fn what_dsh_logged_after_its_last_checkpoint_is_found_after_its_crash() {
    let mut dsh = Dsh::start();
    let mut relay = following(&dsh.url()).start();
    relay.send(in_context("a", "first")).await;
    relay.send(in_context("a", "second")).await;
    relay.terminate();
    dsh.prompt("a", "@stream 1000 100").await;
    // Long enough for the log to reach the disk, and too short for a checkpoint.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    dsh.kill();
    dsh.start_again();
    relay.start_again();
    let mut db = relay.mirror().await;
    eventually("the prompt is mirrored", async || {
        db.contents("a", "user").await.iter().any(|content| content.contains("@stream"))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; scripts/test-all runs it"]
async fn a_stopped_database_and_a_killed_relay_end_in_the_rows_of_an_undisturbed_run() {
    let (postgres, dsh) = (Postgres::start(), Dsh::start());
    let url = postgres.url();
    // It sees the same traffic, so even ids and times must be equal.
    let undisturbed = following(&dsh.url()).start();
    let mut relay = following(&dsh.url()).set("mirror.url", &url).start();
    let contexts = ["a", "b", "c"];
    let traffic = async |relay: &A2a| {
        for prompt in [
            tool("write", json!({"file_path": unique(), "content": "x"})),
            "@flaky".into(),
            "@think".into(),
        ] {
            let tasks = futures_util::future::join_all(
                contexts.map(|id| relay.send(in_context(id, &prompt))),
            )
            .await;
            assert!(tasks.iter().all(|task| state(task) == "COMPLETED"));
        }
    };
    traffic(&relay).await;
    let running = relay.stream(in_context("a", "@stream 60 50")).await.answering().await;
    postgres.kill();
    // Answers that waited for the database would never come.
    traffic(&relay).await;
    assert!(relay.metric(r#"sink_lag_events{sink="mirror"}"#).await > 0.0);
    assert!(relay.metric(r#"sink_errors_total{sink="mirror"}"#).await > 0.0);
    relay.stream(after(&running, "@stream 20 50")).await.answering().await;
    relay.kill();
    dsh.prompt("b", "while the relay is down").await;
    eventually("that turn ends", async || !dsh.is_busy("b").await).await;
    relay.start_again();
    traffic(&relay).await;
    postgres.start_again();

    relay.caught_up("mirror").await;
    let (mut db, mut expected) = (Database::connect(&url).await, undisturbed.mirror().await);
    for (id, count) in contexts.into_iter().zip([14, 13, 12]) {
        assert_eq!(
            (
                answers(&mut db, id, count).await.len(),
                answers(&mut expected, id, count).await.len()
            ),
            (count, count)
        );
        // Only the relay that made a session knows whose it is.
        let mut expected = expected.outcome(id).await;
        expected.1[0]["metadata"]["dsh-relay:agent"] = "default".into();
        expected.1[0]["metadata"]["dsh-relay:caller"] = "".into();
        assert_eq!(db.outcome(id).await, expected);
    }
}
