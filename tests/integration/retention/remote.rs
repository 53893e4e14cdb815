//! What is removed does not come back from Redis or GCS.

use super::*;

async fn assert_stays_removed(setup: Setup) {
    let blank = setup.on_a_blank_disk();
    let relay = setup.set("tasks.keep_content", "true").start();
    let (old, bytes) = (relay.send(attach(message("old"), b"old")).await, noise(100_000));
    relay.published().await;
    assert_eq!(relay.prune("tasks=1ms").await["tasks"], 1);
    let kept = relay.send(attach(message("kept"), &bytes)).await;
    relay.published().await;
    let blank = blank.start();
    for relay in [&relay, &blank] {
        assert!(is_gone(relay, &old).await);
        assert_eq!(relay.listed(json!({})).await, (vec![kept["id"].clone()], 1));
        assert!(attachment(&relay.get(&kept).await) == bytes);
    }
    // Only the store has it there.
    assert_eq!(blank.erase("caller=").await["tasks"], 1);
    assert!(is_gone(&blank, &kept).await);
}

#[tokio::test]
async fn from_gcs() {
    let gcs = MockGcs::start();
    assert_stays_removed(gcs.serve(Setup::attached()).set("tasks.store", "gcs")).await;
    assert!(gcs.names().iter().all(|name| !name.contains("metadata.json")), "{:?}", gcs.names());
}

#[tokio::test]
#[ignore = "needs the GCS emulator; scripts/test-all runs it"]
async fn from_the_gcs_emulator() {
    assert_stays_removed(gcs_emulator(Setup::attached()).set("tasks.store", "gcs")).await;
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn from_redis() {
    let redis = Redis::start();
    assert_stays_removed(redis.as_store_of(Setup::attached())).await;
}

#[tokio::test]
async fn a_task_stays_while_its_store_is_down_and_the_newest_archive_goes_with_its_context() {
    let gcs = MockGcs::start();
    let setup = gcs.serve(Setup::attached()).set("tasks.store", "gcs");
    let relay = setup.set("tasks.gcs.archive_workspace", "true").start();
    let archives = || gcs.names().into_iter().filter(|name| name.ends_with(".tar.gz")).count();
    let context = unique();
    let mut task = Value::Null;
    for (count, name) in [(1, "a.txt"), (2, "b.txt")] {
        task = relay.send(in_context(&context, &write(name, "alpha"))).await;
        eventually("it is up", async || {
            archives() == count && relay.metric("archives_waiting").await == 0.0
        })
        .await;
    }
    relay.published().await;

    gcs.set_outage(true);
    let output = relay.command("prune").args(["--tasks", "1ms"]).output().unwrap();
    assert_contains(String::from_utf8_lossy(&output.stderr), "cannot remove tasks");
    assert_eq!((output.status.code(), relay.metric("retention_up").await), (Some(1), 0.0));
    assert_eq!(relay.get(&task).await, task);
    gcs.set_outage(false);

    assert_eq!((relay.prune("tasks=1ms").await["tasks"].as_u64(), archives()), (Some(2), 1));
    fs::remove_dir_all(relay.workspace(&task)).unwrap();
    relay.send(in_context(&context, "hi")).await;
    assert!(relay.workspace(&task).join("b.txt").exists());
    eventually("it is up", async || relay.metric("archives_waiting").await == 0.0).await;

    prune_contexts(&relay, ALL, 1).await;
    assert_eq!(archives(), 0);
    let fresh = relay.send(in_context(&context, "@count")).await;
    assert_eq!(
        (answer(&fresh), fresh["metadata"].get("workspaceRestoredFrom")),
        ("prompts seen: 1".into(), None)
    );
    assert!(files_below(&relay.folder().join("data/workspaces")).is_empty());
}
