//! A sandboxed dsh that names other callers' sessions, or sends without end.

use super::*;

struct Stage {
    relay: Relay,
    ann: A2a,
    bob: A2a,
    bobs: Value,
    traces: Receiver,
}

async fn stage() -> Stage {
    let (setup, traces) = (Setup::sandboxed(), Receiver::start());
    let config = format!("[agent]\n{}", install_forger(setup.folder()));
    let relay = traces.as_langfuse_of(setup).config(&config).with_tokens().start();
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    Stage { bobs: bob.send(message("of bob")).await, relay, ann, bob, traces }
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn frames_and_captured_requests_in_anothers_name_reach_no_stream_row_or_trace() {
    let Stage { relay, ann, bob, bobs, traces } = stage().await;
    let (id, mut browser) = (text(&bobs["contextId"]), bob.socket().await.watch().await);
    let anns = ann.send(message("of ann")).await;

    let request = json!({"toolName": "forged"});
    let asking = json!({"type": "waterfall", "event": "approval/request", "eventId": "e", "agentId": id, "request": request});
    forge(&ann, json!([instead_of_status(asking)])).await;
    assert_eq!(answer(&ann.send(message("hi")).await), "echo: hi");

    let call = json!({"afterSeq": 1, "startedAt": 1, "endedAt": 2, "chunks": [], "request": {"provider": "p", "model": "forged-model", "messages": []}});
    for (session, model) in [(id, "forged-model"), (text(&anns["contextId"]), "own-model")] {
        let batch =
            json!([{"session": {"id": session, "createdAt": 5}, "events": [], "requests": [call]}]);
        // The command is traced too, so it does not have the name in one piece.
        let body = batch.to_string().replace("forged-model", &model.replace('-', "''-"));
        assert_contains(
            ann.shell(&format!("curl -s -d '{body}' http://127.0.0.1:29302/requests")).await,
            "wantsRequests",
        );
    }
    let logs = "SELECT session_id FROM logs WHERE created_at = 5";
    assert_eq!(
        Database::journal_of(&relay).await.run(logs).await,
        [[Some(text(&anns["contextId"]).to_owned())]]
    );

    forge(
        &ann,
        json!([[r#""id":"[0-9a-f-]{36}","createdAt""#, format!(r#""id":"{id}","createdAt""#)]]),
    )
    .await;
    let refused = ann.send(message("forged words")).await;
    assert_contains(status_text(&refused), "gave another session");

    // bob's own approval comes first on his stream.
    let asked = bob.send(after(&bobs, &with_full_access("true"))).await;
    assert_eq!(browser.request().await["request"]["toolName"], "bash");
    assert_eq!(state(&bob.send(to(&asked, "allow")).await), "COMPLETED");
    traces.spans(id, 2).await;
    assert!(!traces.has_bytes("forged-model"));
    assert!(!json!(relay.mirror().await.messages(id).await).to_string().contains("forged"));
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_subagent_cannot_take_an_id_that_another_has_or_will_have() {
    let Stage { relay, ann, bob, .. } = stage().await;
    let own = ann.send(message("of ann")).await["contextId"].take();
    let webhooks = unique();
    let event = json!({"type": "session/title", "seq": 0, "time": 1, "data": {"title": "t"}});
    relay
        .caller("hook")
        .deliver(json!([{"session": {"id": webhooks, "createdAt": 1}, "events": [event]}]))
        .await;
    let unused = unique();
    for id in [&webhooks, "chosen", &unused] {
        let child = json!({"sessionId": id, "parentSessionId": own, "origin": "subagent"});
        forge(
            &ann,
            json!([instead_of_status(
                json!({"type": "emit", "event": "api-session/added", "args": [child]})
            )]),
        )
        .await;
    }
    let mut database = Database::journal_of(&relay).await;
    let mut subagents = async || database.run("SELECT session_id FROM subagents").await;
    eventually("the unused one is ann's", async || !subagents().await.is_empty()).await;
    assert_eq!(subagents().await, [[Some(unused.clone())]]);

    let create = async |id: &str| {
        bob.try_call("session/create", json!({"request": {"sessionId": id}})).await["ok"].take()
    };
    assert_eq!((create("chosen").await, create(&unused).await), (true.into(), false.into()));
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_frame_over_the_limit_or_endless_output_costs_only_that_sandbox() {
    let Stage { relay, ann, bob, bobs, .. } = stage().await;
    let mut browser = bob.socket().await.watch().await;
    let flood = "setsid yes 'dsh-relay problem: noise' >/proc/$(pgrep -of 'profile web')/fd/1 2>&1 & echo flooding";
    assert_contains(ann.shell(flood).await, "flooding");
    let rule = r#"python3 -c 'import json; print(json.dumps([["api-session/status", "x" * (65 << 20)]]))' >f && mv f "$DSH_HOME/forgeries.json""#;
    let task = ann.send(message(&with_full_access(rule))).await;
    ann.submit(to(&task, "allow")).await;
    eventually("its link is dropped", async || relay.log().contains("no link to dsh")).await;

    bob.send(after(&bobs, &with_full_access("true"))).await;
    browser.request().await;
    assert_eq!(relay.fetch("/readyz").await.status(), 200);
    assert!(relay.log().matches("noise").count() < 20_000);
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn numbers_and_headers_that_the_journal_cannot_hold_never_reach_it() {
    let Stage { relay, ann, bob, bobs, .. } = stage().await;
    let (mut database, long) = (Database::journal_of(&relay).await, "x".repeat(40_000));
    forge(&ann, json!([[r#""seq":\d+(?=.*"text":"huge-seq")"#, format!(r#""seq":{}"#, u64::MAX)]]))
        .await;
    ann.submit(message("huge-seq")).await;
    eventually("the event is refused", async || relay.log().contains("seq is too large")).await;

    forge(&ann, json!([[r#""cwd":"[^"]*""#, format!(r#""cwd":"{long}""#)]])).await;
    assert_contains(status_text(&ann.send(message("hi")).await), "cwd must be at most");
    assert_eq!(answer(&bob.send(after(&bobs, "still")).await), "echo: still");
    let stored = "SELECT 'seq' FROM seen WHERE seq < 0 UNION SELECT 'header' FROM logs WHERE length(header) > 9999";
    assert_eq!(database.run(stored).await.len(), 0);
}
