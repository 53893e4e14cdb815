//! One suite for every task store.

use crate::support::*;

/// Leaves ann with three tasks, which it returns newest first, and bob with one.
async fn suite(relay: &Relay) -> [Value; 3] {
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    let hello = message("hi");
    let first = ann.send(hello.clone()).await;
    assert_eq!(ann.send(hello).await["id"], first["id"]);
    let second = ann.submit(after(&first, "@stream 100000 50")).await;
    ann.when(&second, |task| state(task) == "WORKING").await;
    assert_eq!(
        ann.listed(json!({"status": "TASK_STATE_WORKING"})).await,
        (vec![second["id"].clone()], 1)
    );
    let second = ann.cancel(&second).await;
    let third = ann.send(message("@fail 400")).await;
    bob.send(in_context(text(&first["contextId"]), "mine")).await;

    assert_eq!(answer(&ann.get(&first).await), "echo: hi");
    assert_eq!(bob.error("GetTask", json!({"id": first["id"]})).await["code"], -32001);
    let tasks = [third, second, first];
    assert_listings(relay, &tasks).await;
    let shown = ann.result("ListTasks", json!({"includeArtifacts": true})).await;
    assert_eq!(shown["tasks"][2], tasks[2]);
    tasks
}

async fn assert_listings(relay: &Relay, tasks: &[Value; 3]) {
    let (ann, [third, second, first]) = (relay.caller("ann"), tasks);
    let page = ann.result("ListTasks", json!({"pageSize": 2})).await;
    for (params, expected, total) in [
        (json!({}), &[third, second, first][..], 3),
        (json!({"pageSize": 2}), &[third, second], 3),
        (json!({"pageSize": 2, "pageToken": page["nextPageToken"]}), &[first], 3),
        (json!({"contextId": first["contextId"]}), &[second, first], 2),
        (json!({"contextId": first["contextId"], "status": "TASK_STATE_CANCELED"}), &[second], 1),
        (json!({"status": "TASK_STATE_WORKING"}), &[], 0),
        (json!({"statusTimestampAfter": second["status"]["timestamp"]}), &[third, second], 2),
    ] {
        let ids = expected.iter().map(|task| task["id"].clone()).collect();
        assert_eq!(ann.listed(params.clone()).await, (ids, total), "{params}");
    }
    assert_eq!(relay.caller("bob").listed(json!({})).await.1, 1);
}

/// The suite, and then the same listings from a relay with a blank disk.
async fn remote_suite(first: Setup, second: Setup) {
    let tasks = suite(&first.with_tokens().start()).await;
    let blank = second.with_tokens().start();
    assert_listings(&blank, &tasks).await;
    for task in tasks {
        let shell = blank.caller("ann").get(&task).await;
        assert_eq!((&shell["status"], &shell["metadata"]), (&task["status"], &task["metadata"]));
        assert_eq!((shell.get("history"), shell.get("artifacts")), (None, None));
        assert_eq!(
            blank.caller("bob").error("GetTask", json!({"id": task["id"]})).await["code"],
            -32001
        );
    }
}

#[tokio::test]
async fn in_memory() {
    suite(&Setup::attached().set("tasks.store", "memory").with_tokens().start()).await;
}

#[tokio::test]
async fn on_sqlite() {
    let mut relay = Setup::attached().with_tokens().start();
    let tasks = suite(&relay).await;
    relay.kill();
    relay.start_again();
    assert_listings(&relay, &tasks).await;
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn on_redis() {
    let redis = Redis::start();
    remote_suite(redis.as_store_of(Setup::attached()), redis.as_store_of(Setup::attached())).await;
}

#[tokio::test]
#[ignore = "needs the GCS emulator; scripts/test-all runs it"]
async fn on_the_gcs_emulator() {
    let setup = gcs_emulator(Setup::attached()).set("tasks.store", "gcs");
    let twin = setup.on_a_blank_disk();
    remote_suite(setup, twin).await;
}
