//! Cut links, and real SIGKILLs of the relay and of dsh.

use crate::support::*;

async fn is_ready(relay: &A2a) -> bool {
    relay.fetch("/readyz").await.status() == 200
}

#[tokio::test]
async fn a_link_lost_mid_answer_leaves_no_gap_and_no_repeat() {
    let (proxy, relay) = Setup::attached().start_behind_proxy().await;
    let mut events = relay.stream(message("@stream 300 20")).await;
    let task = events.answering().await;
    // Once while the answer goes on, and once until after its end.
    proxy.cut();
    eventually("the relay notices", async || !is_ready(&relay).await).await;
    let before = answer(&relay.get(&task).await);
    proxy.mend();
    events.until(|events| events.answer().len() > before.len()).await;
    proxy.cut();
    eventually("the turn ends", async || !Dsh::shared().is_busy(text(&task["contextId"])).await)
        .await;
    proxy.mend();

    let events = events.end().await;
    assert_eq!((events.answer(), events.states()), (numbered(300), vec!["WORKING", "COMPLETED"]));
    let chunks = events.seen.iter().filter_map(|event| event.get("artifactUpdate"));
    assert_eq!(chunks.filter(|chunk| chunk["append"] != true).count(), 1);
}

#[tokio::test]
async fn a_gap_longer_than_a_snapshot_is_paged_in() {
    let (proxy, relay) = Setup::attached().start_behind_proxy().await;
    let write = |n| tool("write", json!({"file_path": format!("{n}.txt"), "content": "x"}));
    let mut events = relay.stream(message("@stream 40 50")).await;
    let task = events.answering().await;
    let session = text(&task["contextId"]);
    relay.submit(to(&task, (0..70).map(write).collect::<Vec<_>>().join("\n"))).await;
    eventually("dsh has it", async || {
        Dsh::shared().events(session, "agent/inbox/spliced").await.len() > 2
    })
    .await;
    proxy.cut();
    eventually("the turn ends", async || !Dsh::shared().is_busy(session).await).await;
    proxy.mend();
    let events = events.end().await;
    assert_eq!((events.updates("tool-call").len(), events.updates("tool-result").len()), (70, 70));
}

#[tokio::test]
async fn a_prompt_whose_call_breaks_runs_exactly_once() {
    let (proxy, relay) = Setup::attached().start_behind_proxy().await;
    let context = unique();
    proxy.lose_request("session/prompt");
    assert_eq!(answer(&relay.send(in_context(&context, "@count")).await), "prompts seen: 1");
    assert!(proxy.has_sprung());
    proxy.lose_response("session/prompt");
    assert_eq!(answer(&relay.send(in_context(&context, "@count")).await), "prompts seen: 2");
    assert!(proxy.has_sprung());
    assert_eq!(answer(&relay.send(in_context(&context, "@count")).await), "prompts seen: 3");
}

#[tokio::test]
async fn a_killed_relay_picks_up_running_and_queued_tasks() {
    let mut relay = Setup::attached().start();
    let still_running = relay.stream(message("@stream 300 20")).await.answering().await;
    let ends_meanwhile = relay.stream(message("@stream 20 50")).await.answering().await;
    let queued = [
        relay.submit(after(&still_running, "@count")).await,
        relay.submit(after(&still_running, "@count")).await,
    ];
    relay.kill();
    // In a sandbox the model is reached through the relay, so dsh asks it again once that is back.
    if !runs_sandboxed() {
        let session = text(&ends_meanwhile["contextId"]);
        eventually("one turn ends", async || !Dsh::shared().is_busy(session).await).await;
    }
    relay.start_again();

    assert_eq!(relay.subscribe(&still_running).await.end().await.answer(), numbered(300));
    assert_eq!(answer(&relay.get(&still_running).await), numbered(300));
    assert_eq!(answer(&relay.settled(&ends_meanwhile).await), numbered(20));
    assert_eq!(answer(&relay.settled(&queued[0]).await), "prompts seen: 1");
    assert_eq!(answer(&relay.settled(&queued[1]).await), "prompts seen: 2");
}

#[tokio::test]
async fn a_relay_killed_just_after_accepting_runs_each_task_once() {
    let mut relay = Setup::attached().start();
    let context = unique();
    for (index, delay) in [0, 2, 5, 10, 20, 40, 80].into_iter().enumerate() {
        let task = relay.submit(in_context(&context, "@count")).await;
        tokio::time::sleep(std::time::Duration::from_millis(delay)).await;
        relay.kill();
        relay.start_again();
        assert_eq!(answer(&relay.settled(&task).await), format!("prompts seen: {}", index + 1));
    }
}

#[tokio::test]
async fn a_cancel_during_an_outage_is_carried_out_after_a_restart() {
    let (proxy, mut relay) = Setup::attached().start_behind_proxy().await;
    let task = relay.stream(message("@stream 100000 50")).await.answering().await;
    proxy.cut();
    let writes = relay.metric("task_store_writes_total").await;
    tokio::select! {
        _ = relay.cancel(&task) => panic!("the cancel was confirmed without dsh"),
        () = eventually("it is stored", async || relay.metric("task_store_writes_total").await > writes) => {}
    }
    relay.kill();
    proxy.mend();
    relay.start_again();
    assert_eq!(state(&relay.settled(&task).await), "CANCELED");
    assert!(!Dsh::shared().is_busy(text(&task["contextId"])).await);
}

#[tokio::test]
async fn sigterm_on_an_attached_relay_ends_streams_and_keeps_tasks() {
    let mut relay = Setup::attached().start();
    let mut events = relay.stream(message("@stream 100 20")).await;
    let task = events.answering().await;
    assert!(relay.terminate().success());
    assert_contains(events.end().await.seen.last().unwrap(), "the relay is stopping");
    relay.start_again();
    assert_eq!(answer(&relay.settled(&task).await), numbered(100));
}

#[tokio::test]
async fn sigterm_under_load_logs_no_failure_of_a_store() {
    let mut relay = Setup::attached().start();
    for _ in 0..5 {
        let mut streams = Vec::new();
        for _ in 0..4 {
            streams.push(relay.stream(message("@stream 3 5")).await);
        }
        streams[0].answering().await;
        assert!(relay.terminate().success());
        relay.start_again();
    }
    let log = relay.log();
    assert!(!log.contains("closed pool") && !log.contains("ERROR"), "{log}");
}

/// A finished task, a running one with steering that dsh has parked, and a queued one.
async fn busy_context(relay: &A2a) -> (Events, Value) {
    let first = relay.send(message("@count")).await;
    let mut events = relay.stream(after(&first, "@stream 100000 20")).await;
    let running = events.answering().await;
    relay.submit(to(&running, "@count must not run")).await;
    events.until(|events| events.answer().contains("w30 ")).await;
    (events, relay.submit(after(&first, "@count")).await)
}

async fn assert_recovered(relay: &A2a, running: &Value, queued: &Value) {
    let failed = relay.settled(running).await;
    assert_eq!(
        (state(&failed), &failed["metadata"]["dshAgent"]["reason"]),
        ("FAILED", &json!("interrupted"))
    );
    assert_contains(status_text(&failed), "dsh stopped");
    assert_eq!(answer(&relay.settled(queued).await), "prompts seen: 2");
}

/// The stream of a [`busy_context`] was never told to take its text back, and the task still has it.
async fn assert_text_is_kept(relay: &A2a, events: &Events) {
    let (seen, stored) = (events.answer(), answer(&relay.get(&events.seen[0]["task"]).await));
    assert!(seen.starts_with(&numbered(31)) && stored.starts_with(&seen), "{seen:?} {stored:?}");
}

#[tokio::test]
async fn a_launched_dsh_that_is_killed_comes_back_and_the_context_goes_on() {
    let relay = Setup::launching().start();
    let (mut events, queued) = busy_context(&relay).await;
    kill_by_id(relay.dsh_pid());
    assert_recovered(&relay, &events.task().await, &queued).await;
    let events = events.end().await;
    assert_eq!(events.states(), ["WORKING", "FAILED"]);
    assert_text_is_kept(&relay, &events).await;
    assert_eq!(relay.metric("dsh_restarts_total").await, 1.0);
}

#[tokio::test]
async fn a_dsh_that_stops_with_its_relay_fails_only_the_running_task() {
    let mut relay = Setup::launching().start();
    let (mut events, queued) = busy_context(&relay).await;
    let (running, dsh) = (events.task().await, relay.dsh_pid());
    assert!(relay.terminate().success() && !is_alive(dsh));
    let events = events.end().await;
    assert_eq!(events.states(), ["WORKING", "FAILED"]);
    relay.start_again();
    assert_recovered(&relay, &running, &queued).await;
    assert_text_is_kept(&relay, &events).await;

    let (mut events, queued) = busy_context(&relay).await;
    relay.kill();
    relay.start_again();
    assert_recovered(&relay, &events.task().await, &queued).await;
    // In a sandbox the model's stream breaks with the relay, and dsh discards what it had of it.
    if !runs_sandboxed() {
        assert_text_is_kept(&relay, &events).await;
    }
}

#[tokio::test]
async fn an_attached_dsh_that_restarts_needs_no_new_token() {
    let mut dsh = Dsh::start();
    let mut relay = Setup::attached_to(&dsh.url()).start();
    let asking = relay.send(message(&guarded_write(&relay.outside("never")))).await;
    let delegating = relay
        .submit(message(&tool(
            "subagent",
            json!({"description": "d", "prompt": "@stream 100000 50"}),
        )))
        .await;
    relay.when(&delegating, |task| answer(task).contains("started subagent")).await;
    let (mut events, queued) = busy_context(&relay).await;
    dsh.kill();
    dsh.start_again();
    assert_recovered(&relay, &events.task().await, &queued).await;
    for task in [asking, delegating] {
        assert_contains(
            status_text(&relay.when(&task, |task| state(task) == "FAILED").await),
            "dsh stopped",
        );
    }
    // The token in its settings is the old one by now.
    relay.kill();
    relay.start_again();
    assert_eq!(answer(&relay.send(after(&queued, "@count")).await), "prompts seen: 3");
}

#[tokio::test]
async fn no_task_waits_for_ever_on_a_dsh_that_stays_away() {
    let setup = Setup::attached().set("dsh.outage_timeout", "3s");
    let (proxy, relay) = setup.start_behind_proxy().await;
    let running = relay.stream(message("@stream 100 50")).await.answering().await;
    let queued = relay.submit(after(&running, "later")).await;
    proxy.cut();
    for task in [running, queued] {
        assert_contains(
            status_text(&relay.settled(&task).await),
            "dsh was out of reach for 3s: cannot reach dsh",
        );
    }
    let refused = relay.post("SendMessage", json!({"message": message("now")})).await;
    assert_eq!(refused.status(), 503);
    assert_contains(refused.text().await.unwrap(), "cannot reach dsh at");
    assert_eq!(
        (is_ready(&relay).await, relay.fetch("/healthz").await.status().as_u16()),
        (false, 200)
    );
}
