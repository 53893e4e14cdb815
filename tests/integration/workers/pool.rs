//! Starting on demand, stopping when idle, and sharing `workers.max`.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use super::*;

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn a_worker_starts_for_a_task_stops_when_idle_and_is_not_woken_by_reading() {
    let mut relay = with_agents(&["a"]).set("workers.idle_timeout", "1s").start();
    assert_eq!((starts(&relay, "a", "check"), stops(&relay, "a", "idle")), (1, 1));
    let (a, mut browser) = (relay.agent("a"), relay.socket().await.watch().await);
    let first = a.send(message("@count")).await;
    eventually("it has stopped", async || stops(&relay, "a", "idle") == 2).await;

    assert_eq!(relay.fetch("/readyz").await.status(), 200);
    assert_eq!(relay.metric("agent_up{agent=\"a\"}").await, 1.0);
    assert_eq!(relay.metric("worker_starts_total{agent=\"a\",reason=\"task\"}").await, 1.0);
    assert_eq!((a.get(&first).await, a.listed(json!({})).await.1), (first.clone(), 1));
    assert_eq!(relay.sessions().await, [text(&first["contextId"])]);
    assert_contains(
        relay.console("sessions", json!({"limit": 9})).await,
        text(&first["contextId"]),
    );
    assert_eq!(relay.log().matches("started dsh agent=a ").count(), 2);

    // The stream that was opened two workers ago gets this one's request.
    let asking = a.send(after(&first, &guarded_write(&relay.folder().join("guarded")))).await;
    let request = browser.request().await;
    let doctor = relay.run(&["doctor"]).1;
    assert_contains(&doctor, &format!("worker (default): pid {} ", relay.dsh_pid()));
    assert!(doctor.contains("worker (a): pid") && doctor.contains("(reason: task)"), "{doctor}");
    assert_eq!(stops(&relay, "a", "idle"), 2);
    assert_eq!(relay.reply(&request, allow()).await["ok"], true);
    relay.agent("a").when(&asking, |task| state(task) == "COMPLETED").await;

    assert!(relay.terminate().success());
    relay.start_again();
    assert_eq!(starts(&relay, "a", "check"), 1);
    assert_eq!(relay.sessions().await, [text(&first["contextId"])]);
    assert_eq!(answer(&relay.agent("a").send(after(&first, "@count")).await), "prompts seen: 2");
    assert_eq!((starts(&relay, "default", "warm"), stops(&relay, "default", "idle")), (2, 0));
}

#[tokio::test]
#[ignore = "needs dsh's sandbox; scripts/test-all runs it"]
async fn a_job_or_a_schedule_keeps_its_worker_until_it_has_run() {
    let agents = "[{id = 'a', description = 'One', sandbox.enabled = false, job_timeout = '1s'}]";
    let mut relay =
        Setup::launching().set("agents", agents).set("workers.idle_timeout", "0s").start();
    let wait = json!({"description": "Job", "command": "sleep 6; echo ran > job", "run_in_background": true});
    let task = relay.agent("a").send(message(&tool("bash", wait))).await;
    eventually("it has stopped", async || stops(&relay, "a", "idle") == 2).await;
    assert!(relay.workspace(&task).join("job").exists());

    let write = tool("write", json!({"file_path": "scheduled", "content": "ran"}));
    let later = json!({"title": "Later", "prompt": format!("now\n{write}\n"), "after_seconds": 12});
    relay.agent("a").send(after(&task, &tool("schedule_create", later))).await;
    // A relay that restarts brings the worker back for it.
    assert!(relay.terminate().success());
    relay.start_again();
    eventually("it has stopped again", async || stops(&relay, "a", "idle") == 3).await;
    let rows = mirrored(&relay).await;
    assert_contains(rows.join(""), "[SCHEDULE REMINDER");
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn in_a_full_pool_tasks_wait_and_callers_take_turns() {
    let setup = with_agents(&["a", "b", "c"]).with_tokens().set("workers.max", "2");
    let relay = setup.set("dsh.outage_timeout", "2s").start();
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    let first = ann.agent("a").send(message("hi")).await;
    let asking =
        ann.agent("b").send(message(&guarded_write(&relay.folder().join("guarded")))).await;
    assert_eq!((state(&asking), stops(&relay, "a", "room")), ("INPUT_REQUIRED", 1));

    let waiting = [
        (ann.agent("a"), after(&first, "hi")),
        (ann.agent("c"), message("hi")),
        (ann.agent("c"), message("never")),
    ];
    let mut tasks = Vec::new();
    for (client, message) in waiting {
        tasks.push((client.submit(message).await, client));
    }
    // Past the outage timeout, and past the time after which a busy worker would be drained.
    sleep(Duration::from_secs(7)).await;
    for (task, client) in &tasks {
        assert_eq!(state(&client.get(task).await), "SUBMITTED");
    }
    assert_eq!(relay.fetch("/readyz").await.status(), 200);
    assert_eq!(relay.caller("admin").metric("worker_waiting{agent=\"c\"}").await, 2.0);
    let (unwanted, client) = tasks.pop().unwrap();
    assert_eq!(state(&client.cancel(&unwanted).await), "CANCELED");

    ann.agent("b").send(to(&asking, "allow")).await;
    eventually("a starts again", async || starts(&relay, "a", "task") == 2).await;
    // Bob comes last, but Ann has just had her turn.
    tasks.insert(1, (bob.agent("b").submit(message("hi")).await, bob.agent("b")));
    let mut ends = Vec::new();
    for (task, client) in &tasks {
        let ended = client.settled(task).await;
        assert_eq!(answer(&ended), "echo: hi");
        ends.push(text(&ended["status"]["timestamp"]).to_owned());
    }
    assert!(ends.is_sorted(), "{ends:?}");
    assert_eq!(most_at_once(&relay), 2);
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn an_agent_under_constant_load_gives_way_to_one_that_waits() {
    let relay = with_agents(&["a", "b"]).set("workers.max", "2").start();
    let (a, stop) = (relay.agent("a"), Cell::new(false));
    let other = async {
        eventually("a is busy", async || a.listed(json!({})).await.1 > 2).await;
        assert_eq!(answer(&relay.agent("b").send(message("hi")).await), "echo: hi");
        stop.set(true);
    };
    tokio::join!(keep_counting(&a, "one", &stop), keep_counting(&a, "two", &stop), other);
    assert_eq!((stops(&relay, "a", "room"), most_at_once(&relay)), (1, 2));
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn a_worker_that_crashes_in_a_full_pool_keeps_its_place() {
    let relay = with_agents(&["a", "b"]).set("workers.max", "2").start();
    let guarded = || message(&guarded_write(&relay.folder().join("guarded")));
    let asking = relay.agent("a").send(guarded()).await;
    // This one would hold the place for as long as nobody answers.
    let waiting = relay.agent("b").submit(guarded()).await;
    kill_by_id(relay.pid_of("a"));
    let failed = relay.agent("a").when(&asking, |task| state(task) == "FAILED").await;
    assert_contains(status_text(&failed), "dsh stopped");
    assert_eq!(state(&relay.agent("b").settled(&waiting).await), "INPUT_REQUIRED");
    assert_eq!(relay.fetch("/readyz").await.status(), 200);
}

#[tokio::test]
#[ignore = "waits out a hang; scripts/test-all runs it"]
async fn a_dsh_that_hangs_is_replaced_and_its_task_keeps_its_text() {
    let relay = Setup::launching().set("workers.hang_timeout", "8s").start();
    let first = relay.send(message("@count")).await;
    let mut events = relay.stream(after(&first, "@stream 100000 20")).await;
    let (running, dsh) = (events.answering().await, relay.dsh_pid());
    kill_process(Pid::from_raw(dsh.cast_signed()).unwrap(), Signal::STOP).unwrap();
    let (queued, seen) = (relay.submit(after(&first, "@count")).await, events.answer());

    assert_eq!(answer(&relay.settled(&queued).await), "prompts seen: 2");
    let failed = relay.get(&running).await;
    assert!(state(&failed) == "FAILED" && answer(&failed).starts_with(&seen), "{failed}");
    assert_eq!((stops(&relay, "default", "hung"), is_alive(dsh)), (1, false));
}

#[tokio::test]
async fn a_lean_worker_has_the_tools_of_a_full_one() {
    let relay = with_agents(&["a"]).start();
    let tools = async |client: A2a| answer(&client.send(message("@model")).await);
    assert_eq!(tools(relay.agent("a")).await, tools(relay.agent("default")).await);
    assert!(!relay.log().contains("WARN"), "{}", relay.log());
}
