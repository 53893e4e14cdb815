//! A sandbox that goes past a limit is stopped, and nobody else notices.

use super::*;

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn each_limit_fails_that_callers_tasks_by_its_name_and_no_other() {
    let limits =
        "[agent.sandbox]\nmemory_bytes = 900_000_000\nprocesses = 40\ndisk_bytes = 50_000_000";
    let relay = Setup::sandboxed().config(limits).with_tokens().start();
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    let bobs = bob.send(message(&with_full_access("echo undisturbed"))).await;
    let (mut browser, counted) =
        (bob.socket().await.watch().await, ann.send(message("@count")).await);
    let hidden = "mkdir closed; for n in 1 2 3; do head -c 15M /dev/zero >closed/$n; done; chmod 0 closed; head -c 15M /dev/zero >open";
    for (command, limit) in [
        (
            "python3 -c 'import time; x = b\"x\" * 900_000_000; time.sleep(60)'",
            "sandbox.memory_bytes",
        ),
        ("head -c 900M /dev/zero | split -b 30M - /tmp/part", "sandbox.memory_bytes"),
        ("for n in $(seq 50); do sleep 60 & done", "sandbox.processes"),
        (hidden, "sandbox.disk_bytes"),
    ] {
        let waiting = ann.send(message(&colour_question())).await;
        let task =
            ann.send_and_allow(message(&with_full_access(&format!("{command}; sleep 60")))).await;
        for task in [task, ann.when(&waiting, |task| state(task) != "INPUT_REQUIRED").await] {
            assert_eq!(state(&task), "FAILED", "{task}");
            assert_contains(status_text(&task), limit);
        }
        assert_eq!(relay.fetch("/readyz").await.status(), 200);
    }
    // Over the limit it still starts, so that the caller can make room.
    assert_contains(
        ann.shell("chmod -R u+rwx .. && rm -r ../*/closed && echo removed").await,
        "removed",
    );
    assert_eq!(answer(&ann.send(after(&counted, "@count")).await), "prompts seen: 2");

    assert_contains(answer(&bob.send(to(&bobs, "allow")).await), "undisturbed");
    bob.send(message(&colour_question())).await;
    browser.until("events", |item| item["event"] == "user-questions/request").await;
    assert_eq!(relay.log().matches("starting a worker agent=default caller=\"bob\"").count(), 1);
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_caller_who_breaks_their_own_home_is_told_so_and_stops_nobody_else() {
    let mut relay = Setup::sandboxed().with_tokens().start();
    relay.caller("ann").shell("cd \"$DSH_HOME\" && rm -r profiles && echo >profiles").await;
    relay.kill();
    relay.start_again();
    let task = relay.caller("ann").send(message("hi")).await;
    assert_eq!(state(&task), "FAILED");
    assert_contains(status_text(&task), "dsh ended");
    assert_eq!(answer(&relay.caller("bob").send(message("hi")).await), "echo: hi");
    assert_eq!(relay.fetch("/readyz").await.status(), 200);
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_caller_whose_workers_never_finish_has_no_more_than_two() {
    let relay = Setup::sandboxed().with_tokens().set("workers.replace_after_sessions", "1").start();
    let (ann, starts) =
        (relay.caller("ann"), || relay.log().matches("a worker agent=default caller").count());
    let first = ann.send(message(&colour_question())).await;
    eventually("its successor serves", async || relay.log().matches("linked to dsh").count() == 3)
        .await;
    let mut later = Vec::new();
    for _ in 0..10 {
        later.push(ann.send(message(&colour_question())).await);
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    }
    assert_eq!(starts(), 2);
    // A successor serves only a moment after it is linked, so the first worker may have had some of these.
    for task in &later[..9] {
        ann.cancel(task).await;
    }
    assert_contains(answer(&ann.send(to(&first, "red")).await), "red");
    eventually("the next one starts", async || starts() == 3).await;
}
