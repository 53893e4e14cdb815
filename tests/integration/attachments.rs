//! File content, which is stored once by its hash and outside the task records.

use std::fs;

use crate::support::*;

const MB: usize = 1_000_000;

async fn largest_record(relay: &Relay) -> usize {
    let mut db = Database::journal_of(relay).await;
    let rows = db.run("SELECT CAST(max(length(record)) AS TEXT) FROM tasks").await;
    rows[0][0].as_ref().unwrap().parse().unwrap()
}

fn presented<'a>(task: &'a Value, name: &str) -> &'a Value {
    let found = items(&task["artifacts"]).iter().find(|artifact| artifact["name"] == name);
    found.map_or(&Value::Null, |artifact| &artifact["parts"][0])
}

#[tokio::test]
#[ignore = "takes long; scripts/test-all runs it"]
async fn large_attachments_fill_neither_the_journal_nor_a_page() {
    let mut relay = Setup::attached().set("journal.max_bytes", "30000000").start();
    let (files, mut tasks) = (Vec::from_iter((0..5).map(|_| noise(5 * MB))), Vec::new());
    for bytes in &files {
        let params = json!({"message": attach(message("read"), bytes), "configuration": {"historyLength": 0}});
        tasks.push(relay.result("SendMessage", params).await["task"].take());
    }
    relay.kill();
    relay.start_again();
    for _ in 0..6 {
        tasks.push(relay.send(message("hi")).await);
    }
    let mut mirror = relay.mirror().await;
    eventually("all 11 answers are mirrored", async || {
        mirror.run("SELECT id FROM ai_messages WHERE type = 'model'").await.len() == 11
    })
    .await;
    assert!(largest_record(&relay).await < 5000);

    // Three of the files are more than a page may have.
    let (mut token, mut pages, mut contents) = (Value::from(""), Vec::new(), Vec::new());
    while pages.is_empty() || token != "" {
        let mut page = relay.result("ListTasks", json!({"pageToken": token})).await;
        token = page["nextPageToken"].take();
        pages.push(items(&page["tasks"]).len());
        let with_files =
            items(&page["tasks"]).iter().filter(|it| it["history"][0]["parts"][1].is_object());
        contents.extend(with_files.map(attachment));
    }
    assert_eq!(pages, [8, 2, 1]);
    assert!(contents.iter().rev().eq(&files));
    assert_eq!(relay.listed(json!({"historyLength": 0})).await.0.len(), 11);
    let by_url = relay.agent("default").post("ListTasks", json!({})).await.text().await.unwrap();
    assert!(by_url.len() < 50_000 && tasks.iter().all(|task| by_url.contains(text(&task["id"]))));
}

#[tokio::test]
async fn a_file_is_stored_once_and_each_route_gives_it_to_its_owner_alone() {
    let relay = Setup::attached().with_tokens().start();
    let (ann, bob, bytes) = (relay.caller("ann"), relay.caller("bob"), noise(300_001));
    let sent = attach(attach(message("read"), &bytes), b"small");
    let task = ann.stream(sent.clone()).await.end().await.task().await;
    assert!(task["history"][0]["parts"] == sent["parts"]);
    assert!(ann.send(sent.clone()).await["history"][0]["parts"] == sent["parts"]);
    let path = format!("/a2a/rest/tasks/{}", text(&task["id"]));
    assert!(attachment(&ann.fetch(&path).await.json().await.unwrap()) == bytes);
    let old = ann.version(None).result("tasks/get", json!({"id": task["id"]})).await;
    assert!(old["history"][0]["parts"][0]["file"]["bytes"] == sent["parts"][0]["raw"]);

    let parts = ann.agent("default").get(&task).await["history"][0]["parts"].take();
    assert_eq!((&parts[1], &parts[0]["filename"]), (&sent["parts"][1], &json!("a file.bin")));
    assert!(ann.content(&parts[0]).await == bytes);
    let path = text(&parts[0]["url"]).strip_prefix(&relay.url).unwrap();
    assert_eq!(bob.fetch(path).await.status(), 404);

    // Knowing its hash is not having it.
    let his = bob.send(message("hi")).await;
    assert_eq!(bob.fetch(&path.replace(text(&task["id"]), text(&his["id"]))).await.status(), 404);
    let reference = json!({"sha256": path.rsplit('/').nth(1), "bytes": bytes.len()});
    assert_contains(
        bob.refused(with_parts(json!([{"raw": reference}]))).await,
        "must have its bytes as base64",
    );
    assert!(attachment(&bob.send(attach(message("read"), &bytes)).await) == bytes);

    // The files of a message that is refused do not stay.
    ann.refused(attach(to(&task, "too late"), b"refused")).await;
    eventually("two files are left", async || relay.stored_files().len() == 2).await;

    relay.stored_files().iter().for_each(|file| fs::remove_file(file).unwrap());
    let part = &ann.get(&task).await["history"][0]["parts"][0];
    assert_eq!(ann.fetch(text(&part["url"]).strip_prefix(&relay.url).unwrap()).await.status(), 404);
}

#[tokio::test]
async fn a_steer_writes_none_of_the_tasks_files_again() {
    let relay = Setup::attached().start();
    let sent = (0..5).fold(message(&colour_question()), |message, _| attach(message, &noise(MB)));
    let (agent, pid) = (relay.agent("default"), relay.process.0.id());
    let task = agent.send(sent).await;
    assert_eq!(state(&task), "INPUT_REQUIRED");
    relay.caught_up("mirror").await;
    let written = || {
        let counts = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<usize>().ok()).unwrap()
    };
    let before = written();
    assert_eq!(state(&agent.send(to(&task, "red")).await), "COMPLETED");
    assert!(written() - before < 2 * MB, "{} bytes", written() - before);
    assert!(largest_record(&relay).await < 10_000);
}

#[tokio::test]
async fn a_restart_does_not_change_what_was_presented() {
    let mut relay = Setup::attached().start();
    let first = relay.send(message("hi")).await;
    let workspace = relay.workspace(&first);
    let files = [("small", noise(10)), ("large", noise(300_000)), ("deleted", noise(10))];
    files.iter().for_each(|(name, bytes)| fs::write(workspace.join(name), bytes).unwrap());
    let present =
        tool("present", json!({"files": files.each_ref().map(|(name, _)| json!({"path": name}))}));
    let task = relay.send(after(&first, &format!("{present}\n{}", colour_question()))).await;
    relay.when(&task, |task| files.iter().all(|(name, _)| presented(task, name).is_object())).await;

    ["small", "large"].iter().for_each(|name| fs::write(workspace.join(name), "changed").unwrap());
    fs::remove_file(workspace.join("deleted")).unwrap();
    relay.kill();
    relay.start_again();
    let task = relay.send(to(&task, "red")).await;
    assert_eq!((state(&task), items(&task["artifacts"]).len()), ("COMPLETED", 4));
    for (name, bytes) in files {
        assert!(relay.content(presented(&task, name)).await == bytes, "{name}");
    }
}

#[tokio::test]
#[ignore = "starts a dsh of its own; scripts/test-all runs it"]
async fn the_next_tool_call_cannot_change_a_presented_file() {
    let relay = Setup::launching().start();
    let first = relay.send(message("hi")).await;
    let present = tool("present", json!({"files": [{"path": "large"}, {"path": "out"}]}));
    let change =
        tool("bash", json!({"command": "echo changed > out; rm large", "description": "d"}));
    for _ in 0..3 {
        // Copying this takes far longer than the command does.
        fs::File::create(relay.workspace(&first).join("large"))
            .unwrap()
            .set_len(100 << 20)
            .unwrap();
        let (path, bytes) = (relay.workspace(&first).join("out"), noise(10));
        fs::write(&path, &bytes).unwrap();
        let task = relay.send(after(&first, &format!("{present}\n{change}"))).await;
        assert_eq!(fs::read_to_string(path).unwrap(), "changed\n");
        assert_eq!(relay.content(presented(&task, "out")).await, bytes);
        assert_eq!(presented(&task, "large").get("metadata"), None);
        assert_eq!(relay.content(presented(&task, "large")).await.len(), 100 << 20);
    }
}
