//! `POST /webhooks/dsh`, and the plugin that posts to it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;

use flate2::{Compression, write::GzEncoder};
use reqwest::Method;

use crate::support::*;

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

async fn post(relay: &A2a, encoding: &str, body: impl Into<reqwest::Body>) -> reqwest::Response {
    let request = relay.request(Method::POST, "/webhooks/dsh").header("content-encoding", encoding);
    request.body(body).send().await.unwrap()
}

#[tokio::test]
async fn an_acknowledged_batch_survives_a_kill_and_no_dsh_is_needed() {
    let mut relay = Setup::without_dsh().start();
    let body = Log::new("s").says("a", "kept").batch(..).to_string();
    assert_eq!(post(&relay, "gzip", gzip(body.as_bytes())).await.status(), 200);
    relay.kill();
    relay.start_again();
    assert_eq!(relay.mirror().await.contents("s", "model").await, ["kept"]);
    assert_eq!(relay.fetch("/readyz").await.status(), 200);
    assert_contains(relay.refused(message("hi")).await, "dsh.enabled is false");
}

#[tokio::test]
async fn a_bad_batch_is_named_and_nothing_of_its_request_is_kept() {
    let relay = Setup::without_dsh().set("limits.body_bytes", "100000").start();
    let good = Log::new("s").user("u", "hi").says("a", "ho").batch(..);
    for (pointer, value, says) in [
        ("/session/id", json!(""), "[1].session.id: must be"),
        ("/session/createdAt", json!("today"), "[1].session.createdAt: invalid type"),
        ("/events", json!({}), "[1].events: invalid type"),
        ("/events/1", json!({"type": "x", "time": 1}), "[1].events[1]: missing field `seq`"),
        ("/events/1/seq", json!(-1), "[1].events[1].seq: invalid value"),
        ("/session/createdAt", json!(1e18 as i64), "[1].session.createdAt: must be in epoch"),
        ("/events/1/time", json!(1e18 as i64), "[1].events[1].time: must be in epoch milliseconds"),
        (
            "/events/1/data/message/content",
            json!("ho"),
            "(assistant/message, seq 1): data.message.content: invalid type",
        ),
    ] {
        let mut bad = good.clone();
        *bad.pointer_mut(pointer).unwrap() = value;
        let response = post(&relay, "identity", json!([good, bad]).to_string()).await;
        assert_eq!(response.status(), 400);
        assert_contains(response.text().await.unwrap(), says);
    }
    for (encoding, body, status) in [
        ("identity", b"{oops".to_vec(), 400),
        ("gzip", b"{}".to_vec(), 400),
        ("br", b"{}".to_vec(), 415),
        ("gzip", gzip(&vec![b' '; 100_001]), 413),
    ] {
        assert_eq!(post(&relay, encoding, body).await.status(), status, "{encoding}");
    }
    assert_eq!(relay.deliver(good).await, 2);
}

#[tokio::test]
async fn a_gap_holds_back_only_its_session_until_the_timeout() {
    let relay = Setup::without_dsh().set("journal.gap_timeout", "3s").start();
    let log = Log::new("gappy").says("a", "one").says("b", "two").says("c", "three").clone();
    relay
        .deliver(json!([
            log.batch(..1),
            log.batch(2..),
            Log::new("other").says("a", "fine").batch(..)
        ]))
        .await;
    let mut db = relay.mirror().await;
    assert_eq!(
        (db.contents("gappy", "model").await, db.totals("other").await),
        (vec!["one".to_owned()], (1, 100))
    );

    eventually("the session goes on", async || db.contents("gappy", "model").await.len() == 2)
        .await;
    assert_contains(relay.fetch("/admin/set-aside").await.text().await.unwrap(), "events 1 to 1");
    relay.deliver(log.batch(..)).await;
    assert_eq!(relay.mirror().await.totals("gappy").await, (3, 300));
}

#[tokio::test]
async fn the_tokens_that_a_fork_inherits_are_not_listed_as_its_own() {
    let relay = Setup::without_dsh().start();
    let mut batch = Log::new("fork").says("a", "inherited").says("b", "its own").batch(..);
    let forked_at = batch["events"][0]["time"].as_i64().unwrap() + 1;
    batch["session"]["isSeeded"] = true.into();
    batch["session"]["createdAt"] = forked_at.into();
    batch["events"][1]["time"] = forked_at.into();
    relay.deliver(batch).await;
    let mut journal = Database::journal_of(&relay).await;
    let tokens = journal.run("SELECT CAST(tokens AS TEXT) FROM logs").await;
    assert_eq!(tokens, [[Some("100".to_owned())]]);
}

#[tokio::test]
async fn a_trimmed_session_doubles_nothing_when_it_is_replayed() {
    let relay = Setup::without_dsh().start();
    let mut log = Log::new("s");
    log.failed_attempt()
        .user("u", "early")
        .event("assistant/chunk", json!({"text": "never stored"}));
    relay.deliver(log.batch(..)).await;
    let mut journal = Database::journal_of(&relay).await;
    assert!(
        journal.run("SELECT json FROM journal WHERE json LIKE '%never stored%'").await.is_empty()
    );
    relay.reload("journal.retain = '0s'").await;
    eventually("it is trimmed", async || journal.run("SELECT json FROM journal").await.is_empty())
        .await;

    assert_eq!(
        relay.deliver(log.event("compaction/end", json!({"compactionId": "k"})).batch(..)).await,
        1
    );
    let mut db = relay.mirror().await;
    assert_eq!(db.totals("s").await, (1, 5));
    assert_contains(&db.contents("s", "utility_compressor").await[0], "early");
}

#[tokio::test]
async fn a_full_journal_says_so_refuses_webhooks_and_still_takes_tasks() {
    let relay = Setup::attached().config("journal.max_bytes = 1000").start();
    relay.deliver(Log::new("first").says("a", &"x".repeat(1000)).batch(..)).await;
    eventually("it is measured", async || relay.metric("journal_bytes").await > 1000.0).await;
    let refused =
        post(&relay, "identity", Log::new("s").says("a", "x").batch(..).to_string()).await;
    assert_eq!(
        (refused.status().as_u16(), refused.headers().contains_key("retry-after")),
        (429, true)
    );
    let task = relay.send(message("hi")).await;
    assert_eq!(answer(&task), "echo: hi");
    eventually("the mirror lags", async || {
        relay.metric(r#"sink_lag_events{sink="mirror"}"#).await > 0.0
    })
    .await;
    assert_eq!(relay.metric("journal_up").await, 0.0);
    let health = relay.health_of("Journal").await;
    assert_eq!(health["isUp"], false);
    assert_contains(&health["lastError"], "the journal is full (journal.max_bytes)");
    assert_contains(
        relay.fetch("/readyz").await.text().await.unwrap(),
        "the journal takes no events",
    );
    let (code, findings) = relay.run(&["doctor"]);
    assert_contains(findings, "takes no events: the journal is full (journal.max_bytes)");
    assert_eq!(code, 1);

    // What could not be journaled is read from dsh again.
    relay.reload("").await;
    relay.send(after(&task, "ho")).await;
    let mut db = relay.mirror().await;
    eventually("both turns are mirrored", async || {
        db.contents(text(&task["contextId"]), "model").await == ["echo: hi", "echo: ho"]
    })
    .await;
}

#[tokio::test]
async fn a_journal_that_is_full_of_events_behind_a_gap_recovers() {
    let config = |timeout| {
        format!("[journal]\nmax_bytes = 1000000\nretain = '0s'\ngap_timeout = '{timeout}'")
    };
    let relay = Setup::without_dsh().config(&config("1h")).start();
    let words = "x".repeat(2_000_000);
    relay.deliver(Log::new("s").says("a", "lost").says("b", &words).batch(1..)).await;
    let probe = Log::new("probe").says("a", "x").batch(..).to_string();
    let status = async || post(&relay, "identity", probe.clone()).await.status();
    eventually("it is full", async || status().await == 429).await;
    relay.reload(&config("1s")).await;
    eventually("it has room", async || status().await == 200).await;
    assert!(relay.mirror().await.contents("s", "model").await == [words]);
}

#[tokio::test]
async fn a_body_that_breaks_off_is_not_called_a_bad_batch() {
    let relay = Setup::without_dsh().start();
    let host = relay.url.trim_start_matches("http://");
    let mut socket = TcpStream::connect(host).unwrap();
    write!(socket, "POST /webhooks/dsh HTTP/1.1\r\nHost: {host}\r\nContent-Length: 9\r\n\r\n[")
        .unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(String::from_utf8_lossy(&status), "HTTP/1.1 408");
}

#[tokio::test]
async fn a_trimmed_session_is_asked_for_again_and_a_snapshot_without_it_says_so() {
    let relay = Setup::without_dsh().config("journal.retain = '0s'").start();
    let dsh = Dsh::start_with(&["--patch", &patch_for(&relay)]);
    let mut log = Log::new("s");
    relay.deliver(log.user("u", "early").batch(..)).await;
    dsh.converse("ui", "zebra").await;
    let (mut db, mut journal) = (relay.mirror().await, Database::journal_of(&relay).await);
    eventually("both are trimmed", async || {
        db.contents("ui", "model").await.len() == 1
            && journal.run("SELECT json FROM journal").await.is_empty()
    })
    .await;
    relay.reload("").await;

    log.event("compaction/end", json!({"compactionId": "k"}));
    let receipt = async |batch: Value| {
        post(&relay, "identity", batch.to_string()).await.json::<Value>().await.unwrap()
    };
    assert_eq!(receipt(log.batch(1..)).await["resend"], json!(["s"]));
    assert_eq!(relay.mirror().await.messages("s").await[1]["metadata"]["incomplete"], true);
    assert!(receipt(log.batch(..)).await["resend"].is_null());

    dsh.converse("ui", "again").await;
    let first_prompt =
        "SELECT json FROM journal WHERE type = 'user/message' AND json LIKE '%zebra%'";
    eventually("the plugin has sent it again", async || {
        !journal.run(first_prompt).await.is_empty() && db.contents("ui", "model").await.len() == 2
    })
    .await;
    assert_eq!(db.totals("ui").await.1, 2 * 127);
}

#[test]
#[ignore = "needs Node.js; scripts/test-all runs it"]
fn the_plugin_copes_with_relays_that_misbehave() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/plugin/webhook.test.mjs");
    let output = Command::new("node").args(["--test", tests]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

pub fn patch_for(relay: &Relay) -> String {
    let mut hook = relay.command("hook");
    let output =
        hook.args(["--url", &relay.url]).env("DSH_RELAY__DATA_DIR", "hook data").output().unwrap();
    String::from_utf8(output.stdout).unwrap().strip_suffix('\n').unwrap().to_owned()
}

#[tokio::test]
async fn a_headless_dsh_leaves_its_conversation_in_the_mirror() {
    let mut relay = Setup::without_dsh().with_tokens().start();
    let (patch, home) = (patch_for(&relay), scratch());
    let headless = || {
        let mut dsh = Command::new(dsh_program());
        scripted(isolate(&mut dsh))
            .env("DSH_HOME", home.path())
            .env("DSH_RELAY_WEBHOOK_TOKEN", "hook-secret");
        let output = dsh
            .args(["--profile", "headless", "--patch", &patch, "hi"])
            .current_dir(&home)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_contains(String::from_utf8_lossy(&output.stdout), "echo: hi");
        String::from_utf8(output.stderr).unwrap()
    };
    headless();
    let rows = relay
        .mirror()
        .await
        .run("SELECT content FROM ai_messages WHERE type = 'model' OR content = 'hi' ORDER BY type")
        .await;
    assert_eq!(rows, [[Some("echo: hi".to_owned())], [Some("hi".to_owned())]]);

    relay.kill();
    assert_contains(headless(), "not delivered");
}

#[tokio::test]
async fn the_plugin_catches_up_after_an_outage_and_following_doubles_nothing() {
    let mut relay = Setup::without_dsh().set("limits.body_bytes", "100000").start();
    let dsh = Dsh::start_with(&["--patch", &patch_for(&relay)]);
    dsh.converse("ui", "@count").await;
    relay.kill();
    // Together these are over the relay's limit, so the plugin has to send less at a time.
    for _ in 0..3 {
        dsh.converse("ui", "@stream 2000").await;
    }
    relay.start_again();
    let mut db = relay.mirror().await;
    eventually("it has caught up", async || db.contents("ui", "model").await.len() == 4).await;

    relay.kill();
    let data = relay.folder().join("data");
    let both = Setup::attached_to(&dsh.url())
        .set("dsh.follow", "true")
        .set("data_dir", data.to_str().unwrap());
    let both = both.set("server.port", relay.url.rsplit(':').next().unwrap()).start();
    both.send(in_context("ui", "@count")).await;
    eventually("it is mirrored", async || db.contents("ui", "model").await.len() == 5).await;
    assert_eq!(db.totals("ui").await.1, 5 * 127);
}

#[tokio::test]
async fn a_batch_that_takes_several_commits_arrives_whole_and_once() {
    let (relay, mut log) = (Setup::without_dsh().start(), Log::new("s"));
    let said = Vec::from_iter((0..40).map(|n| format!("{n} {}", "word ".repeat(20_000))));
    said.iter().for_each(|words| _ = log.says(&unique(), words));
    assert_eq!(relay.deliver(log.batch(15..25)).await, 10);
    assert_eq!(relay.deliver(log.batch(..)).await, 30);
    assert_eq!(relay.deliver(log.batch(..)).await, 0);
    relay.caught_up("mirror").await;
    let rows =
        relay.mirror().await.run("SELECT content FROM ai_messages ORDER BY created_at").await;
    assert!(rows.into_iter().map(|mut row| row.remove(0).unwrap()).eq(said));
}
