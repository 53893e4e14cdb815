//! One suite for every task store.

use crate::support::*;

/// The scopes of `["","unknown"]` and `["acme","unknown"]`.
pub const USUAL: &str = "02e0ccf225ae6cecbeb47b0f65d377383686b170cac2ff49a3721aea67916ade";
const ACME: &str = "32431750d69e14dde4e04bbad76e4702523d7cf2589668db18efe7b9e2019479";

fn history(role: Value, parts: Value) -> Value {
    json!([{"messageId": "m", "role": role, "parts": parts}])
}

/// What the versions of dsh-a2a left in a store, each named `SCOPE:ID` or `ID`.
pub fn plugin_records() -> [(String, String); 7] {
    let context = unique();
    let status = |state: Value, second: u8| json!({"state": state, "timestamp": format!("2026-01-02T03:04:0{second}.000Z")});

    let internal = |id: &str, second, bytes: Value| {
        let parts = json!([
            {"content": {"$case": "text", "value": "Hi"}, "filename": "", "mediaType": ""},
            {"content": {"$case": "raw", "value": bytes}, "filename": "a", "mediaType": ""},
        ]);
        json!({"id": id, "contextId": context, "status": status(json!(6), second), "history": history(json!(1), parts), "artifacts": []})
    };
    let proto = json!({"id": "proto", "contextId": context, "status": status(json!("TASK_STATE_INPUT_REQUIRED"), 3),
        "history": history(json!("ROLE_USER"), json!([{"text": "Hi"}, {"raw": "aGk=", "filename": "a"}]))});
    let parts = json!([{"kind": "text", "text": "Hi"}, {"kind": "file", "file": {"bytes": "aGk=", "name": "a"}}]);
    let old = json!({"kind": "task", "id": "old", "contextId": context, "status": {"state": "input-required"},
        "history": history(json!("user"), parts), "artifacts": []});
    let summary = json!({"id": "headed", "contextId": context, "status": status(json!(6), 5), "history": [], "artifacts": []});
    let body = internal("headed", 5, json!({"type": "Buffer", "data": [104, 105]})).to_string();
    [
        (format!("{USUAL}:headed"), format!("{{\"_dshTaskList\":{summary},\n{}", &body[1..])),
        ("headed".to_owned(), internal("headed", 9, json!({})).to_string()),
        ("early".to_owned(), internal("early", 4, json!({"0": 104, "1": 105})).to_string()),
        (format!("{USUAL}:proto"), proto.to_string()),
        ("old".to_owned(), old.to_string()),
        (format!("{ACME}:theirs"), internal("theirs", 1, json!({})).to_string()),
        ("broken".to_owned(), "{".to_owned()),
    ]
}

/// `open` is in the plugin style, and `guarded` has tokens.
pub async fn assert_plugin_records_are_served(open: &Relay, guarded: &Relay) {
    let ids = ["headed", "early", "proto", "old"].map(Value::from).to_vec();
    for reader in [A2a::clone(open), guarded.caller("admin")] {
        assert_eq!(reader.listed(json!({})).await, (ids.clone(), 4));
        assert_eq!(reader.listed(json!({"tenant": "acme"})).await, (vec!["theirs".into()], 1));
        for id in &ids {
            let task = reader.get(&json!({"id": id})).await;
            let parts = json!([{"text": "Hi"}, {"raw": "aGk=", "filename": "a"}]);
            assert_eq!(
                (state(&task), &task["history"]),
                ("INPUT_REQUIRED", &history(json!("ROLE_USER"), parts))
            );
        }
        assert_eq!(
            reader.error("GetTask", json!({"id": format!("{ACME}:theirs")})).await["code"],
            -32001
        );
        assert_eq!(reader.error("GetTask", json!({"id": "broken"})).await["code"], -32603);
    }
    assert_eq!(guarded.caller("ann").listed(json!({})).await.1, 0);
    assert_eq!(guarded.caller("ann").error("GetTask", json!({"id": "old"})).await["code"], -32001);
    assert_contains(
        guarded.caller("admin").error("CancelTask", json!({"id": "old"})).await,
        "only read",
    );

    assert_eq!(status_text(&open.send(to(&json!({"id": "early"}), "again")).await), "echo: again");
    assert_eq!(state(&open.cancel(&json!({"id": "old"})).await), "CANCELED");
}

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
