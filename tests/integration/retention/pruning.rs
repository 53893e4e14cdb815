//! Tasks, contexts and files that are past their time.

use std::time::Duration;

use futures_util::future::join_all;

use super::*;

fn printed(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
#[ignore = "takes long; scripts/test-all runs it"]
async fn all_of_an_idle_context_goes_and_it_then_says_that_it_starts_afresh() {
    let relay = Setup::launching().start();
    let (old, shared) = (unique(), noise(1000));
    let first = relay.send(attach(attach(message("@count"), old.as_bytes()), &shared)).await;
    relay.send(after(&first, &format!("{}\n{}", write("a.txt", &old), subagent(&old)))).await;
    let asking = relay.send(attach(message(&colour_question()), &shared)).await;
    let queued = relay.submit(after(&asking, "queued")).await;
    let places = plain_files_with(&relay, &old);
    for folder in ["files", "workspaces", "attachments", "sessions"] {
        assert!(places.iter().any(|path| path.to_string_lossy().contains(folder)), "{places:?}");
    }
    let report = relay.prune("").await;
    assert_eq!(
        (&report["tasks"], &report["contexts"], &report["files"]),
        (&json!(0), &json!(0), &json!(0))
    );

    // The file has yet to be reloaded.
    fs::write(relay.folder().join("config.toml"), "[retention]\ntasks = '1ms'\nworkspaces = '1ms'")
        .unwrap();
    let mut preview = String::new();
    eventually("the context is due", async || {
        preview = relay.run(&["prune", "--dry-run"]).1;
        preview.contains("would remove 2 tasks, 1 contexts, 1 files")
    })
    .await;
    assert_contains(&preview, &format!("task {}", first["id"]));
    assert_contains(&preview, &format!("context {}", first["contextId"]));
    assert!(relay.get(&first).await == first && relay.workspace(&first).exists());

    let mut mirror = relay.mirror().await;
    let rows = mirror.outcome(text(&first["contextId"])).await;
    let usage =
        async || relay.fetch("/admin/usage").await.json::<Value>().await.unwrap()["rows"].take();
    let spent = usage().await;
    relay.reload("[retention]\ntasks = '1s'\nworkspaces = '1s'").await;
    // Without the files, since a response is cut off at one that has just been removed.
    let count = async || relay.listed(json!({"historyLength": 0})).await.1;
    eventually("the tasks are gone", async || count().await == 2).await;
    eventually("no file has it", async || plain_files_with(&relay, &old).is_empty()).await;
    let mut db = Database::journal_of(&relay).await;
    eventually("relay.db has one session", async || {
        db.run("SELECT session_id FROM logs").await.len() == 1
    })
    .await;
    relay.reload("").await;
    assert!(is_gone(&relay, &first).await && !relay.workspace(&first).exists());
    assert_eq!(relay.sessions().await, [text(&asking["contextId"])]);
    assert_eq!(
        (usage().await, mirror.outcome(text(&first["contextId"])).await),
        (spent, rows.clone())
    );

    assert!(attachment(&relay.send(to(&asking, "red")).await) == shared);
    assert_eq!(answer(&relay.settled(&queued).await), "echo: queued");
    let events = relay.stream(after(&first, "@count")).await.end().await;
    assert_eq!(events.answer(), "prompts seen: 1");
    assert_eq!(events.closing()["metadata"]["conversationRestarted"], true);
    let next = relay.send(after(&first, "@count")).await;
    assert_eq!(
        (answer(&next), next["metadata"].get("conversationRestarted")),
        ("prompts seen: 2".into(), None)
    );
    assert_eq!(relay.mirror().await.outcome(text(&first["contextId"])).await, rows);
}

#[tokio::test]
async fn a_context_outlives_its_tasks_and_a_shared_workspace_its_contexts() {
    for store in ["sqlite", "memory"] {
        let workspace = scratch();
        let setup = Setup::attached().set("agent.workspace", workspace.path().to_str().unwrap());
        let relay = setup.set("tasks.store", store).start();
        let sent = attach(message("@count"), b"bytes");
        let first = relay.send(sent.clone()).await;
        relay.send(after(&first, &write("a.txt", "alpha"))).await;
        assert_eq!(relay.prune("tasks=1h&workspaces=1h").await["tasks"], 0);
        assert_contains(
            printed(relay.command("prune").args(["--tasks", "1ms"])),
            "removed 2 tasks, 0 contexts",
        );
        assert_eq!(relay.listed(json!({})).await, (vec![], 0));
        eventually("its file is gone", async || relay.stored_files().is_empty()).await;
        let second = relay.send(after(&first, "@count")).await;
        assert_eq!(answer(&second), "prompts seen: 2");

        prune_contexts(&relay, "workspaces=1ms", 1).await;
        assert_eq!(relay.get(&second).await, second);
        assert_eq!(fs::read_to_string(workspace.path().join("a.txt")).unwrap(), "alpha");
        let fresh = relay.send(after(&first, "@count")).await;
        assert_eq!(
            (answer(&fresh), &fresh["metadata"]["conversationRestarted"]),
            ("prompts seen: 1".into(), &json!(true))
        );
        // Its id is forgotten with its task.
        assert_ne!(relay.send(sent).await["id"], first["id"]);
    }
}

#[tokio::test]
async fn a_time_that_would_remove_everything_or_makes_no_sense_is_refused() {
    assert_contains(
        Setup::without_dsh().config("retention.tasks = '0s'").refusal(),
        "must have no time of 0",
    );
    let relay = Setup::without_dsh().start();
    for (path, cause) in [
        ("prune?workspaces=0s", "must not be 0"),
        ("prune?tasks=soon", "duration"),
        ("prune?dry_run=true", "unknown field"),
        ("erase", "missing field `caller`"),
        ("erase?caller=ann&contextId=", "contextId is empty"),
        ("erase?caller=ann&context=c", "unknown field"),
        ("erase?caller=ann&agent=..", "not the id of an agent"),
    ] {
        let response =
            relay.request(reqwest::Method::POST, &format!("/admin/{path}")).send().await.unwrap();
        assert_eq!(response.status(), 400, "{path}");
        assert_contains(response.text().await.unwrap(), cause);
    }
    assert_contains(
        String::from_utf8_lossy(&relay.command("erase").arg("ann").output().unwrap().stderr),
        "--yes",
    );
}

#[tokio::test]
async fn the_disk_gets_the_space_of_removed_tasks_back() {
    let relay = Setup::attached().start();
    let mut large = message("hi");
    large["metadata"] = json!({"notes": "x".repeat(3_000_000)});
    relay.send(large).await;
    let pages = async || {
        let rows = Database::journal_of(&relay)
            .await
            .run("SELECT CAST(page_count AS TEXT) FROM pragma_page_count")
            .await;
        rows[0][0].as_ref().unwrap().parse::<u64>().unwrap()
    };
    assert!(pages().await * 4096 > 3_000_000);
    relay.prune(ALL).await;
    assert!(pages().await * 4096 < 1_000_000);
    assert!(relay.folder().join("data/relay.db").metadata().unwrap().len() < 1_000_000);
}

#[tokio::test]
#[ignore = "takes long; scripts/test-all runs it"]
async fn pruning_never_takes_a_context_from_under_a_new_task() {
    let relay = Setup::launching().set("workers.recent_sessions", "1").start();
    let (shared, restarts) = (noise(1000), std::cell::Cell::new(0));
    let converse = async |context: &str| {
        let (mut count, mut pause) = (0, Duration::from_secs(2));
        while restarts.get() < 12 {
            let task = relay.send(attach(in_context(context, "@count"), &shared)).await;
            let is_fresh = task["metadata"]["conversationRestarted"] == true;
            count = if is_fresh { 1 } else { count + 1 };
            restarts.set(restarts.get() + usize::from(is_fresh));
            assert_eq!(
                (state(&task), answer(&task)),
                ("COMPLETED", format!("prompts seen: {count}")),
                "{task}"
            );
            assert!(attachment(&task) == shared);
            // This keeps the next message near the moment of the removal.
            pause = pause.mul_f64(if is_fresh { 0.9 } else { 1.2 });
            tokio::time::sleep(pause.mul_f64(0.8 + 0.4 * fastrand::f64())).await;
        }
    };
    let pruning = async {
        loop {
            relay.prune("tasks=10s&workspaces=1ms").await;
        }
    };
    tokio::select! {
        conversed = tokio::time::timeout(2 * PATIENCE, join_all(["a", "b", "c"].map(converse))) => drop(conversed.unwrap()),
        () = pruning => {}
    }
}

#[tokio::test]
#[ignore = "needs dsh's sandbox; scripts/test-all runs it"]
async fn a_job_or_a_schedule_is_unfinished_work_until_it_is_erased() {
    let dsh = Dsh::start();
    for setup in [Setup::launching(), Setup::attached_to(&dsh.url())] {
        let relay = setup.set("agent.job_timeout", "1s").start();
        let job = json!({"description": "Job", "command": "sleep 60", "run_in_background": true});
        let later = json!({"title": "Later", "prompt": "now", "after_seconds": 600});
        let mut busy = Vec::new();
        for call in [tool("bash", job), tool("schedule_create", later)] {
            busy.push(relay.send(message(&call)).await);
        }
        let idle = relay.send(message("hi")).await;
        prune_contexts(&relay, ALL, 1).await;
        assert!(!relay.workspace(&idle).exists());
        assert_eq!(relay.prune(ALL).await["contexts"], 0);
        for task in busy {
            assert!(relay.workspace(&task).exists());
            assert_eq!(
                relay.erase(&format!("caller=&contextId={}", text(&task["contextId"]))).await["contexts"],
                1
            );
            assert!(!relay.workspace(&task).exists());
        }
    }
}

#[tokio::test]
async fn a_context_waits_for_its_spans_and_a_workspace_for_whoever_else_works_in_it() {
    let receiver = Receiver::start();
    receiver.state().fault = Some(503);
    let relay = receiver.as_langfuse_of(Setup::attached()).start();
    let [alone, lent] = [relay.send(message("hi")).await, relay.send(message("hi")).await];
    relay.call("session/create", json!({"cwd": relay.workspace(&lent)})).await;
    relay.caught_up("traces").await;
    prune_contexts(&relay, ALL, 1).await;
    assert!(relay.workspace(&alone).exists());
    receiver.state().fault = None;
    eventually("it is removed", async || {
        relay.prune(ALL).await;
        !relay.workspace(&alone).exists()
    })
    .await;
    assert!(relay.workspace(&lent).exists());
}

#[tokio::test]
#[ignore = "takes long; scripts/test-all runs it"]
async fn a_context_that_left_for_another_node_and_was_pruned_here_is_mirrored_when_it_returns() {
    let relay = Setup::launching().start();
    relay.send(in_context("c", "before")).await;
    let (mut db, mut mirror) = (Database::journal_of(&relay).await, relay.mirror().await);
    for prompt in ["second", "third", "fourth"] {
        // As a node leaves a context that another has taken.
        db.run("UPDATE contexts SET context_id = char(1) || session_id").await;
        eventually("it is gone", async || {
            relay.prune("tasks=1ms&workspaces=1ms").await;
            db.run("SELECT session_id FROM contexts").await.is_empty()
        })
        .await;
        assert_eq!(answer(&relay.send(in_context("c", prompt)).await), format!("echo: {prompt}"));
        let rows = format!("SELECT id FROM ai_messages WHERE content = 'echo: {prompt}'");
        eventually("it is mirrored", async || mirror.run(&rows).await.len() == 1).await;
    }
}
