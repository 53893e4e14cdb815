//! `a2a.style = "plugin"`: the wire behaviour that clients of dsh-a2a rely on.

use reqwest::Method;

use crate::support::*;

fn plugin() -> Relay {
    Setup::attached().set("a2a.style", "plugin").start()
}

fn reason(holder: &Value) -> &str {
    text(&holder["metadata"]["dshAgent"]["reason"])
}

#[tokio::test]
async fn a_turn_is_status_messages_and_leaves_a_task_that_can_be_continued() {
    let mut relay = plugin();
    let mut events = relay.stream(message("@think")).await.end().await;
    assert!(events.seen[1..].iter().all(|event| event.get("statusUpdate").is_some()));
    assert_eq!(
        (&*events.words("thought"), &*events.words("text-content")),
        ("pondering deeply", "thought done")
    );
    let closing = events.closing();
    assert_eq!(
        (state(closing), reason(closing), &*status_text(closing)),
        ("INPUT_REQUIRED", "completed", "thought done")
    );
    let message_id = |update: &Value| update["status"]["message"]["messageId"].clone();
    assert_eq!(message_id(closing), message_id(events.updates("text-content")[0]));
    assert_ne!(message_id(closing), message_id(events.updates("thought")[0]));

    let task = events.task().await;
    relay.kill();
    relay.start_again();
    let mut next = relay.stream(to(&task, "@flaky")).await.end().await;
    assert_eq!(
        (state(&next.task().await), &*status_text(next.closing())),
        ("WORKING", "second try")
    );
    let stored = relay.get(&task).await;
    assert_eq!((items(&stored["history"]).len(), stored.get("artifacts")), (4, None));
    assert_eq!(stored["metadata"]["usage"]["outputTokens"], 7);
    assert_eq!(status_text(&relay.cancel(&task).await), "Task canceled by request.");
    assert_eq!(relay.refused(to(&task, "more")).await["code"], -32004);
}

#[tokio::test]
async fn a_new_task_takes_over_and_a_message_waits_for_its_own_turn() {
    let relay = plugin();
    let mut first = relay.stream(message("@stream 100000 50")).await;
    let task = first.until(|events| !events.words("text-content").is_empty()).await.task().await;
    let mut second = relay.stream(after(&task, "@stream 30 50")).await;
    assert_eq!(status_text(first.end().await.closing()), "Task superseded by a new request.");

    let task =
        second.until(|events| events.words("text-content").contains("w2 ")).await.task().await;
    let joined = relay.subscribe(&task).await;
    let third = relay.stream(to(&task, "afterwards")).await.end().await;
    assert_eq!(
        (&*third.words("text-content"), third.states()),
        ("echo: afterwards", vec!["WORKING", "INPUT_REQUIRED"])
    );
    assert_eq!(status_text(second.end().await.closing()), numbered(30));
    assert_eq!(joined.end().await.words("text-content"), numbered(30));

    // A finished turn frees the context, and its task is left alone.
    relay.send(after(&task, "another")).await;
    assert_eq!(state(&relay.get(&task).await), "INPUT_REQUIRED");
}

#[tokio::test]
async fn an_approval_is_one_data_part_both_ways() {
    let relay = plugin();
    let path = relay.folder().join("guarded");
    let task = relay.send(message(&guarded_write(&path))).await;
    assert_eq!((reason(&task), items(&task["status"]["message"]["parts"]).len()), ("approval", 1));
    assert_eq!(relay.refused(to(&task, "allow")).await["code"], -32602);
    let reply = json!({"requestId": status_data(&task)["requestId"], "outcome": "allowed-once"});
    assert_eq!(reason(&relay.send(to(&task, reply.clone())).await), "completed");
    assert!(path.exists());
    assert_eq!(relay.refused(to(&task, reply)).await["code"], -32602);
}

#[tokio::test]
async fn bad_input_and_errors_are_task_states() {
    let relay = plugin();
    let blank = relay.send(message(" ")).await;
    assert_eq!((state(&blank), reason(&blank)), ("FAILED", "failed"));
    let failed = relay.send(message("@fail 400")).await;
    assert_eq!((reason(&failed), text(&failed["metadata"]["error"])), ("error", "scripted 400"));
    let file = json!({"url": "http://user:word@127.0.0.1:9/a.pdf?key=1", "filename": "a.pdf", "mediaType": "application/pdf"});
    let note =
        r#"[attachment "a.pdf" (application/pdf) at http://127.0.0.1:9/a.pdf not delivered: "#;
    assert_contains(status_text(&relay.send(with_parts(json!([file]))).await), note);
}

#[tokio::test]
async fn the_oddities_of_version_0_3_are_kept() {
    let relay = plugin();
    let old = relay.version(None);
    let card: Value = old.fetch("/.well-known/agent.json").await.json().await.unwrap();
    assert_eq!(
        (text(&card["url"]), &card["defaultInputModes"]),
        (&*format!("{}/a2a/", relay.url), &json!(["text"]))
    );
    let events =
        old.open("message/stream", json!({"message": v03_message("hi")})).await.end().await.seen;
    let (task, closing) = (&events[0], events.last().unwrap());
    assert_eq!((state(closing), &closing["final"]), ("input-required", &json!(true)));

    let again = old.open("tasks/resubscribe", json!({"id": task["id"]})).await.end().await.seen;
    assert_eq!(
        (again.len(), &again[1]["final"], &again[1]["status"]),
        (2, &json!(true), &closing["status"])
    );
    let missing = old.post("tasks/resubscribe", json!({"id": "t9"})).await.text().await.unwrap();
    assert!(missing.starts_with("event: error\ndata: "), "{missing}");
    let mut stray = v03_message("hi");
    stray["taskId"] = "t9".into();
    assert_eq!(old.error("message/stream", json!({"message": stray})).await["code"], -32001);

    let by_context = json!({"jsonrpc": "2.0", "id": 1, "method": "tasks/get", "params": {"contextId": task["contextId"]}});
    let newest: Value = old
        .request(Method::POST, "/")
        .json(&by_context)
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    assert_eq!(newest["result"]["id"], task["id"]);
    assert_eq!(old.result("tasks/get", json!({"contextId": "none"})).await, Value::Null);
}

#[tokio::test]
async fn a_message_that_waits_behind_a_turn_that_does_not_finish_is_reported() {
    let relay = plugin();
    let task = relay.submit(message("@stream 100000 50")).await;
    let waiting = to(&task, "afterwards");
    relay.submit(waiting.clone()).await;
    assert_contains(
        &relay.cancel(&task).await["metadata"]["notDelivered"],
        text(&waiting["messageId"]),
    );
}
