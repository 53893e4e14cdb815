//! Several messages in one context: memory, the queue, cancelling, steering and repeats.

use futures_util::future::join_all;

use crate::support::*;

#[tokio::test]
async fn a_second_task_remembers_the_first_and_another_context_does_not() {
    for store in ["sqlite", "memory"] {
        let relay = Setup::attached().set("tasks.store", store).start();
        let first = relay.send(message("@count")).await;
        let second = relay.send(after(&first, "@count")).await;
        assert_ne!(first["id"], second["id"]);
        assert_eq!(answer(&second), "prompts seen: 2");
        assert_eq!(answer(&relay.send(message("@count")).await), "prompts seen: 1");
    }
}

#[tokio::test]
async fn a_context_id_that_is_no_folder_name_is_kept_and_works() {
    let relay = Setup::attached().start();
    let id = format!("../会话 {}/{}", unique(), "x".repeat(300));
    relay.send(in_context(&id, "@count")).await;
    let task = relay.send(in_context(&id, "@count")).await;
    assert_eq!((text(&task["contextId"]), &*answer(&task)), (&*id, "prompts seen: 2"));
    assert_eq!(std::fs::read_dir(relay.folder().join("data/workspaces")).unwrap().count(), 1);
}

#[tokio::test]
async fn tasks_queue_and_a_cancel_removes_only_its_own() {
    let relay = Setup::attached().start();
    let mut events = relay.stream(message("@stream 100000 20")).await;
    let running = events.answering().await;
    let mut queued = Vec::new();
    for _ in 0..3 {
        queued.push(relay.submit(after(&running, "@count")).await);
    }
    assert_eq!(state(&relay.cancel(&queued[1]).await), "CANCELED");
    assert_eq!(state(&relay.get(&running).await), "WORKING");
    assert_eq!(state(&relay.get(&queued[0]).await), "SUBMITTED");

    assert_eq!(state(&relay.cancel(&running).await), "CANCELED");
    assert_eq!(answer(&relay.settled(&queued[0]).await), "prompts seen: 1");
    assert_eq!(answer(&relay.settled(&queued[2]).await), "prompts seen: 2");
}

#[tokio::test]
async fn a_cancel_is_answered_once_dsh_has_stopped() {
    let relay = Setup::attached().start();
    let mut events = relay.stream(message("@stream 100000 20")).await;
    let task = events.answering().await;
    let canceled = relay.cancel(&task).await;
    let ends = Dsh::shared().events(text(&task["contextId"]), "turn/end").await;
    assert_eq!(ends[0]["reason"]["kind"], "aborted");

    let events = events.end().await;
    assert_eq!(events.states(), ["WORKING", "CANCELED"]);
    assert_eq!(events.answer(), answer(&canceled));
    assert_eq!(relay.cancel(&task).await, canceled);
}

#[tokio::test]
async fn a_cancel_at_any_early_moment_leaves_nothing_behind() {
    let relay = Setup::attached().start();
    let context = unique();
    for delay in [0, 0, 2, 5, 10, 20, 40, 80] {
        let task = relay.submit(in_context(&context, "@stream 100000 20")).await;
        tokio::time::sleep(std::time::Duration::from_millis(delay)).await;
        assert_eq!(state(&relay.cancel(&task).await), "CANCELED");
    }
    assert_eq!(answer(&relay.send(in_context(&context, "@count")).await), "prompts seen: 1");
}

#[tokio::test]
async fn a_message_to_a_working_task_joins_its_turn() {
    let relay = Setup::attached().start();
    let mut events = relay.stream(message("@stream 40 50")).await;
    let task = events.answering().await;
    let steered = relay.send(to(&task, "turn left")).await;
    assert_eq!((&steered["id"], items(&steered["history"]).len()), (&task["id"], 2));
    assert_eq!(answer(&steered), format!("{}\n\necho: turn left", numbered(40)));
    assert_eq!(events.end().await.answer(), answer(&steered));
    assert_eq!(Dsh::shared().events(text(&task["contextId"]), "turn/start").await.len(), 1);
}

#[tokio::test]
async fn steering_that_reaches_dsh_after_the_turns_end_still_counts() {
    let proxy = Proxy::to(Dsh::shared().port);
    let relay = Setup::attached_to(&Dsh::shared().url_through(proxy.port)).start();
    let task = relay.stream(message("@stream 20 50")).await.answering().await;
    let session = text(&task["contextId"]);
    proxy.cut();
    relay.submit(to(&task, "too late?")).await;
    eventually("the turn ends", async || !Dsh::shared().is_busy(session).await).await;
    proxy.mend();
    assert_eq!(answer(&relay.settled(&task).await), format!("{}\n\necho: too late?", numbered(20)));
}

#[tokio::test]
async fn steering_near_the_end_is_either_answered_or_refused() {
    let relay = Setup::attached().start();
    let context = unique();
    for delay in (0..60).step_by(5) {
        let task = relay.stream(in_context(&context, "@stream 3 10")).await.answering().await;
        tokio::time::sleep(std::time::Duration::from_millis(delay)).await;
        let response = relay.post("SendMessage", json!({"message": to(&task, "more")})).await;
        let response: Value = response.json().await.unwrap();
        let heard = answer(&relay.settled(&task).await).ends_with("echo: more");
        assert_eq!(response["error"]["code"].as_i64(), (!heard).then_some(-32004), "{response}");
    }
}

#[tokio::test]
async fn a_repeated_message_runs_once_even_in_a_race_and_after_a_restart() {
    let mut relay = Setup::attached().start();
    let original = message("@count");
    let tasks = join_all((0..8).map(|_| relay.send(original.clone()))).await;
    assert!(tasks.iter().all(|task| *task == tasks[0] && state(task) == "COMPLETED"));

    relay.kill();
    relay.start_again();
    assert_eq!(relay.send(original.clone()).await, tasks[0]);
    assert_eq!(relay.stream(original.clone()).await.end().await.seen, [json!({"task": tasks[0]})]);
    assert_eq!(relay.result("ListTasks", json!({})).await["totalSize"], 1);
    assert_eq!(answer(&relay.send(after(&tasks[0], "@count")).await), "prompts seen: 2");

    let mut other = message("something else");
    other["messageId"] = original["messageId"].clone();
    assert_eq!(relay.refused(other).await["code"], -32602);
}

#[tokio::test]
async fn someone_elses_turn_is_never_taken_for_ours() {
    let (relay, dsh) = (Setup::attached().start(), Dsh::shared());
    let first = relay.send(message("hello")).await;
    let session = text(&first["contextId"]);
    dsh.prompt(session, "@stream 30 50").await;
    let events = relay.stream(after(&first, "mine")).await.end().await;
    assert_eq!((&*events.answer(), events.states()), ("echo: mine", vec!["WORKING", "COMPLETED"]));

    // Cancelling a task that waits behind such a turn leaves that turn alone.
    dsh.prompt(session, "@stream 100000 50").await;
    let waiting = relay.submit(after(&first, "never")).await;
    let queued = async |text: &str| {
        format!("{:?}", dsh.events(session, "agent/inbox/spliced").await).contains(text)
    };
    eventually("dsh has the prompt", async || queued("never").await).await;
    assert_eq!(state(&relay.cancel(&waiting).await), "CANCELED");
    assert!(dsh.is_busy(session).await);

    // When that turn is stopped, dsh leaves our prompt parked in its queue.
    let parked = relay.submit(after(&first, "parked")).await;
    eventually("dsh has the prompt", async || queued("parked").await).await;
    dsh.call("session/cancel", json!({"request": {"sessionId": session}})).await;
    assert_eq!(answer(&relay.settled(&parked).await), "echo: parked");
}
