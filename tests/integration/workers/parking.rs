//! Sessions that are moved out of dsh's way, and all that brings one back.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::*;

/// The sessions in the folder that dsh searches, and the folders that hold them.
fn in_place(home: &Path) -> (usize, usize) {
    let depths = walkdir::WalkDir::new(home.join("sessions")).into_iter().flatten();
    let depths: Vec<_> = depths.map(|entry| entry.depth()).collect();
    let count = |depth| depths.iter().filter(|it| **it == depth).count();
    (count(2), count(1))
}

async fn all_parked(relay: &Relay) {
    let home = relay.dsh_home();
    eventually("every session is parked", async || in_place(&home) == (0, 0)).await;
}

#[tokio::test]
async fn a_parked_session_comes_back_for_its_context_a_browser_and_a_reference() {
    let relay = Setup::launching().set("workers.recent_sessions", "0").start();
    let mut browser = relay.socket().await.watch().await;
    let counted = relay.send(message("@count")).await;
    let quoted = relay.send(message("words to quote")).await;
    let delegation = tool("subagent", json!({"description": "d", "prompt": "the child's words"}));
    let parent = text(&relay.send(message(&delegation)).await["contextId"]).to_owned();
    let before = relay.sessions().await;
    all_parked(&relay).await;
    eventually("dsh has let go", async || {
        relay.metric("worker_sessions{agent=\"default\"}").await == 0.0
    })
    .await;
    assert_eq!((relay.sessions().await, before.len()), (before.clone(), 4));
    assert_eq!(relay.metric("sessions_brought_back_total").await, 0.0);

    assert_eq!(answer(&relay.send(after(&counted, "@count")).await), "prompts seen: 2");
    let reference =
        format!("dsh-session:{}", URL_SAFE_NO_PAD.encode(quoted["contextId"].to_string()));
    assert_contains(answer(&relay.send(message(&reference)).await), "words to quote");
    let roots = [text(&counted["contextId"]), text(&quoted["contextId"]), &parent];
    let child = before.iter().find(|id| !roots.contains(&id.as_str())).unwrap();
    let address = json!({"kind": "subagent", "parentSessionId": parent, "childSessionId": child, "mode": "unknown"});
    let snapshot =
        browser.open("child", "session/follow", json!({"request": {"address": address}}));
    assert_contains(snapshot.await, "echo: the child's words");
    assert_eq!(relay.metric("sessions_brought_back_total").await, 3.0);

    // The browser was never told that a session had gone.
    let last = relay.create().await;
    browser.until("events", |item| item["args"][0]["sessionId"] == last).await;
    let removed = browser.skipped.iter().filter(|item| item["event"] == "api-session/removed");
    assert!(removed.map(|item| &item["args"][0]).all(|id| id == child));
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn backfill_finds_parked_sessions_even_without_relay_db() {
    let mut relay = with_agents(&["a"]).set("workers.recent_sessions", "0").start();
    relay.send(message("hello")).await;
    relay.send(message(&tool("subagent", json!({"description": "d", "prompt": "hi"})))).await;
    let backfill = |relay: &Relay| {
        String::from_utf8(relay.command("backfill").output().unwrap().stdout).unwrap()
    };
    all_parked(&relay).await;
    assert_contains(backfill(&relay), "3 sessions, 0 new events, 0 failed");
    all_parked(&relay).await;

    // This one is too recent to be parked, and its worker will not be running.
    relay.agent("a").send(message("hello to a")).await;
    eventually("it is mirrored", async || {
        mirrored(&relay).await.concat().contains("echo: hello to a")
    })
    .await;
    let before = mirrored(&relay).await;
    assert!(relay.terminate().success());
    for file in ["relay.db", "mirror.db"] {
        fs::remove_file(relay.folder().join("data").join(file)).unwrap();
    }
    relay.start_again();
    assert_contains(backfill(&relay), "4 sessions, ");
    assert_eq!(mirrored(&relay).await, before);
}

#[tokio::test]
#[ignore = "waits for a sweep; scripts/test-all runs it"]
async fn a_home_that_the_user_named_is_not_rearranged() {
    let relay =
        Setup::launching().set("workers.recent_sessions", "0").set("dsh.home", "own").start();
    let first = relay.send(message("@count")).await;
    let loaded = async || relay.metric("worker_sessions{agent=\"default\"}").await;
    eventually("it is loaded", async || loaded().await == 1.0).await;
    eventually("it is unloaded", async || loaded().await == 0.0).await;
    let home = relay.folder().join("own");
    assert_eq!((in_place(&home), home.join("parked-sessions").exists()), ((1, 1), false));
    assert_eq!(answer(&relay.send(after(&first, "@count")).await), "prompts seen: 2");
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn kills_while_sessions_are_parked_and_workers_replaced_lose_no_conversation() {
    let setup = Setup::launching().set("workers.recent_sessions", "0");
    let mut relay = setup.set("workers.replace_after_sessions", "6").start();
    let (client, mut contexts) = (A2a::clone(&relay), Vec::new());
    for round in 0..6 {
        let mut fresh = Vec::new();
        for _ in 0..6 {
            fresh.push(insist(&client, message("@count")).await);
        }
        contexts.extend(fresh.into_iter().filter(|task| state(task) == "COMPLETED"));
        // In turn: as a successor starts, and as the first session leaves dsh's folder.
        let (home, started) = (relay.dsh_home(), relay.dsh_pid());
        let before = in_place(&home);
        eventually("it is under way", async || match round % 2 {
            0 => relay.dsh_pid() != started || in_place(&home) < before,
            _ => in_place(&home) < before,
        })
        .await;
        if round % 3 == 0 {
            kill_by_id(relay.dsh_pid());
        }
        relay.kill();
        relay.start_again();
    }
    assert_eq!(contexts.len(), 36);
    for task in &contexts {
        assert_eq!(answer(&relay.send(after(task, "@count")).await), "prompts seen: 2");
    }
    assert_eq!(relay.sessions().await.len(), contexts.len());
}
