//! Approvals and questions.

use crate::support::*;

fn decision(task: &Value, outcome: &str) -> Value {
    to(task, json!({"requestId": status_data(task)["requestId"], "outcome": outcome}))
}

async fn decided(task: &Value) -> Vec<Value> {
    let events = Dsh::shared().events(text(&task["contextId"]), "approval/decided").await;
    events.iter().map(|event| event["outcome"].clone()).collect()
}

#[tokio::test]
async fn an_approval_ends_the_send_stream_and_the_reply_carries_on() {
    let relay = Setup::attached().start();
    let path = relay.outside("guarded");
    let mut events = relay.stream(message(&guarded_write(&path))).await.end().await;
    assert_eq!(events.states(), ["WORKING", "INPUT_REQUIRED"]);
    assert_eq!(events.closing()["metadata"]["dshAgent"]["reason"], "approval");
    let task = relay.get(&events.task().await).await;
    let request = status_data(&task);
    assert_eq!(
        (&request["toolName"], &request["callId"]),
        (&json!("write"), &status_data(events.updates("tool-call")[0])["callId"])
    );
    assert_contains(status_text(&task), "Reply \"allow\" or \"reject\"");

    let subscriber = relay.subscribe(&task).await;
    let mut replied = relay.stream(decision(&task, "allowed-once")).await.end().await;
    assert_eq!((state(&replied.task().await), state(replied.closing())), ("WORKING", "COMPLETED"));
    assert_eq!(replied.updates("tool-result").len(), 1);
    assert_eq!(subscriber.end().await.states(), ["WORKING", "COMPLETED"]);
    assert!(path.exists());
}

#[tokio::test]
async fn requests_come_one_at_a_time_and_a_bad_reply_changes_nothing() {
    let relay = Setup::attached().start();
    let (yes, no) = (relay.outside("yes"), relay.outside("no"));
    let first =
        relay.send(message(&format!("{}\n{}", guarded_write(&yes), guarded_write(&no)))).await;
    let id = &status_data(&first)["requestId"];
    for wrong in [
        json!("maybe"),
        json!({"requestId": "other", "outcome": "allowed-once"}),
        json!({"requestId": id, "outcome": "allowed-always"}),
        json!({"requestId": id, "outcome": "allowed-once", "callId": "other"}),
        json!({"requestId": id, "answers": []}),
    ] {
        assert_eq!(relay.refused(to(&first, wrong)).await["code"], -32602);
        assert_eq!(relay.get(&first).await, first);
    }
    let allow = to(&first, "Allow");
    let second = relay.send(allow.clone()).await;
    assert_eq!(state(&second), "INPUT_REQUIRED");
    assert_ne!(status_data(&second)["requestId"], *id);
    // Neither the same message again nor the same decision again may answer the next request.
    assert_eq!(relay.send(allow).await, second);
    assert_eq!(relay.refused(decision(&first, "allowed-once")).await["code"], -32602);

    assert_eq!(state(&relay.send(to(&second, "reject")).await), "COMPLETED");
    assert!(yes.exists() && !no.exists());
}

#[tokio::test]
async fn a_reply_that_comes_twice_does_not_steer() {
    let relay = Setup::attached().start();
    let mut events = relay.stream(message("@stream 20 50")).await;
    let task = events.answering().await;
    let subagent = tool("subagent", json!({"description": "d", "prompt": "@stream 100000 50"}));
    let task =
        relay.send(to(&task, format!("{}\n{subagent}", guarded_write(&relay.outside("x"))))).await;
    relay.submit(to(&task, "allow")).await;
    for again in [to(&task, "allow"), decision(&task, "allowed-once")] {
        assert_contains(relay.refused(again).await, "no request is waiting");
    }
    let task = relay.send(to(&task, colour_question())).await;
    relay.submit(to(&task, "blue")).await;
    assert_contains(relay.refused(to(&task, "blue")).await, "no request is waiting");
    relay.cancel(&task).await;
}

#[tokio::test]
async fn an_approved_write_happens_once_and_a_rejected_one_never_across_a_restart() {
    let mut relay = Setup::attached().start();
    let (yes, no) = (relay.outside("yes"), relay.outside("no"));
    let approved = relay.send(message(&guarded_write(&yes))).await;
    let rejected = relay.send(message(&guarded_write(&no))).await;
    relay.kill();
    relay.start_again();
    assert_eq!(relay.get(&approved).await, approved);
    assert!(!yes.exists());

    let reply = decision(&approved, "allowed-once");
    assert_eq!(state(&relay.send(reply.clone()).await), "COMPLETED");
    assert_contains(
        answer(&relay.send(decision(&rejected, "rejected")).await),
        "the user rejected",
    );
    std::fs::remove_file(&yes).unwrap();
    relay.kill();
    relay.start_again();
    assert_eq!(state(&relay.send(reply).await), "COMPLETED");
    assert!(!yes.exists() && !no.exists());
    assert_eq!(
        (decided(&approved).await, decided(&rejected).await),
        (vec![json!("allowed-once")], vec![json!("rejected")])
    );
    assert_eq!(Dsh::shared().events(text(&approved["contextId"]), "tool/result").await.len(), 1);
}

#[tokio::test]
async fn a_question_takes_a_label_free_text_or_data() {
    let relay = Setup::attached().start();
    let task = relay.send(message(&colour_question())).await;
    assert_eq!(
        status_data(&task)["questions"][0]["options"],
        json!([{"label": "red"}, {"label": "blue"}])
    );
    assert_contains(status_text(&task), "Which colour?\n- red\n- blue");
    assert_contains(answer(&relay.send(to(&task, "Blue")).await), r#""selected":["blue"]"#);

    let task = relay.send(after(&task, &colour_question())).await;
    assert_contains(answer(&relay.send(to(&task, "no")).await), r#""custom":"no""#);

    let sizes = json!({"id": "b", "question": "B?", "multi_select": true, "options": [{"label": "s"}, {"label": "m"}]});
    let two =
        tool("ask_user_question", json!({"questions": [{"id": "a", "question": "A?"}, sizes]}));
    let task = relay.send(after(&task, &two)).await;
    assert_eq!(relay.refused(to(&task, "which one?")).await["code"], -32602);
    let answers = json!([{"id": "a", "custom": "free"}, {"id": "b", "selected": ["s", "m"]}]);
    let done = relay
        .send(to(&task, json!({"requestId": status_data(&task)["requestId"], "answers": answers})))
        .await;
    assert_contains(answer(&done), r#""selected":["s","m"]"#);
}

#[tokio::test]
async fn a_reply_that_does_not_reach_dsh_leaves_the_request_pending() {
    let (proxy, relay) = Setup::attached().start_behind_proxy().await;
    let path = relay.outside("guarded");
    let task = relay.send(message(&guarded_write(&path))).await;
    let reply = to(&task, "allow");
    proxy.lose_request("$events/result");
    assert_contains(relay.refused(reply.clone()).await, "still waiting");
    assert_eq!((relay.get(&task).await, path.exists()), (task, false));

    // The next link is another client to dsh.
    proxy.cut();
    proxy.mend();
    eventually("the link is new", async || relay.metric("dsh_connects_total").await == 2.0).await;
    assert_eq!((state(&relay.send(reply).await), path.exists()), ("COMPLETED", true));
}

#[tokio::test]
async fn a_request_settled_elsewhere_moves_the_task_on() {
    let (mut relay, dsh) = (Setup::attached().start(), Dsh::shared());
    let write = guarded_write(&relay.outside("guarded"));
    let task = relay.send(message(&write)).await;
    let session = text(&task["contextId"]);
    let subscriber = relay.subscribe(&task).await;
    dsh.answer_in_ui(session, json!("rejected")).await;
    assert_eq!(subscriber.end().await.states(), ["WORKING", "COMPLETED"]);

    let withdrawn = relay.send(after(&task, &colour_question())).await;
    dsh.call("session/cancel", json!({"request": {"sessionId": session}})).await;
    relay.when(&withdrawn, |task| state(task) == "CANCELED").await;

    let canceled = relay.send(after(&task, &write)).await;
    assert_eq!(state(&relay.cancel(&canceled).await), "CANCELED");

    let while_down = relay.send(after(&task, &colour_question())).await;
    relay.kill();
    dsh.answer_in_ui(session, json!({"answers": [{"id": "colour", "selected": ["red"]}]})).await;
    relay.start_again();
    assert_contains(
        answer(&relay.when(&while_down, |task| state(task) == "COMPLETED").await),
        "red",
    );
}

#[tokio::test]
async fn approvals_can_be_decided_unattended_but_only_our_own() {
    for (policy, writes) in [("allow", true), ("reject", false)] {
        let relay = Setup::attached().set("agent.approvals", policy).start();
        let (dsh, foreign) = (Dsh::shared(), json!({"contextId": unique()}));
        let session = text(&foreign["contextId"]);
        dsh.call(
            "session/create",
            json!({"request": {"sessionId": session, "cwd": relay.folder().join("data/workspaces/ui")}}),
        )
        .await;
        dsh.prompt(session, &guarded_write(&relay.outside("foreign"))).await;
        eventually("dsh asks", async || !dsh.events(session, "approval/asked").await.is_empty())
            .await;

        let path = relay.outside("guarded");
        let events = relay.stream(message(&guarded_write(&path))).await.end().await;
        assert_eq!((events.states(), path.exists()), (vec!["WORKING", "COMPLETED"], writes));
        assert!(decided(&foreign).await.is_empty());
        dsh.answer_in_ui(session, json!("rejected")).await;
    }
}

#[tokio::test]
async fn an_unanswered_request_expires() {
    let relay = Setup::attached().set("agent.request_timeout", "1s").start();
    for (prompt, says) in
        [(guarded_write(&relay.outside("x")), "rejected"), (colour_question(), "Nobody answered")]
    {
        let task = relay.send(message(&prompt)).await;
        assert_eq!(state(&task), "INPUT_REQUIRED");
        assert_contains(answer(&relay.when(&task, |task| state(task) == "COMPLETED").await), says);
    }
}

#[tokio::test]
async fn someone_elses_approval_cannot_block_the_queue_for_ever() {
    let relay = Setup::attached()
        .set("agent.foreign_request_timeout", "1s")
        .set("agent.approvals", "allow")
        .start();
    let first = relay.send(message("hello")).await;
    let path = relay.outside("foreign");
    Dsh::shared().prompt(text(&first["contextId"]), &guarded_write(&path)).await;
    let events = relay.stream(after(&first, "mine")).await.end().await;
    assert_eq!((&*events.answer(), events.states()), ("echo: mine", vec!["WORKING", "COMPLETED"]));
    assert_eq!((decided(&first).await, path.exists()), (vec![json!("rejected")], false));
}
