//! Workspace archives.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::support::*;
use crate::task_stores::USUAL;

fn archiving(setup: Setup) -> Setup {
    setup.set("tasks.gcs.archive_workspace", "true")
}

async fn uploaded(relay: &Relay) {
    eventually("the archives are up", async || relay.metric("archives_waiting").await == 0.0).await;
}

/// Each entry's path, mode, and content or target.
fn contents(workspace: &Path) -> Vec<(PathBuf, u32, Vec<u8>)> {
    let entries = walkdir::WalkDir::new(workspace).min_depth(1).sort_by_file_name().into_iter();
    let describe = |entry: walkdir::DirEntry| {
        let path = entry.path();
        let mode = fs::symlink_metadata(path).unwrap().permissions().mode();
        let target = fs::read_link(path).map(|target| target.into_os_string().into_encoded_bytes());
        let bytes = target.or_else(|_| fs::read(path)).unwrap_or_default();
        (path.strip_prefix(workspace).unwrap().to_owned(), mode, bytes)
    };
    entries.map(|entry| describe(entry.unwrap())).collect()
}

async fn assert_a_deleted_workspace_comes_back(setup: Setup) -> Value {
    let relay = archiving(setup).start();
    let opening = relay.send(message("@count")).await;
    let workspace = relay.workspace(&opening);
    fs::create_dir_all(workspace.join("src/empty")).unwrap();
    let noise: Vec<u8> = (0..300_000).flat_map(|_| *uuid::Uuid::new_v4().as_bytes()).collect();
    fs::write(workspace.join("src/noise.bin"), noise).unwrap();
    fs::write(workspace.join("résumé 2.sh"), "#!/bin/sh\r\n").unwrap();
    fs::set_permissions(workspace.join("résumé 2.sh"), PermissionsExt::from_mode(0o750)).unwrap();
    symlink("../../relay.db", workspace.join("outside")).unwrap();
    let write = tool("write", json!({"file_path": "a.txt", "content": "alpha"}));
    let packed = relay.send(after(&opening, &write)).await;
    let before = contents(&workspace);
    assert_eq!(before.len(), 6);
    uploaded(&relay).await;

    fs::remove_dir_all(&workspace).unwrap();
    let next = relay.send(after(&opening, "@count")).await;
    assert!(contents(&workspace) == before);
    assert_eq!(answer(&next), "prompts seen: 2");
    assert_eq!(next["metadata"]["workspaceRestoredFrom"], packed["id"]);
    assert_eq!(next["metadata"].get("conversationRestarted"), None);
    packed
}

#[tokio::test]
async fn a_deleted_workspace_comes_back_byte_for_byte() {
    let gcs = MockGcs::start();
    let task = assert_a_deleted_workspace_comes_back(gcs.serve(Setup::attached())).await;
    assert!(gcs.names().contains(&format!("tasks/{USUAL}/{}/workspace.tar.gz", text(&task["id"]))));
}

#[tokio::test]
#[ignore = "needs the GCS emulator; scripts/test-all runs it"]
async fn a_deleted_workspace_comes_back_from_the_emulator() {
    assert_a_deleted_workspace_comes_back(gcs_emulator(Setup::attached())).await;
}

#[tokio::test]
async fn on_a_new_host_the_files_come_back_and_the_conversation_starts_fresh() {
    let gcs = MockGcs::start();
    let start =
        |setup| archiving(gcs.serve(setup)).set("tasks.gcs.archive_exclude", "['*.log']").start();
    let old = start(Setup::attached());
    let context = unique();
    for name in ["build.log", "a.txt"] {
        let write = tool("write", json!({"file_path": name, "content": "alpha"}));
        old.send(in_context(&context, &write)).await;
    }
    uploaded(&old).await;

    let dsh = Dsh::start();
    let new = start(Setup::attached_to(&dsh.url()));
    gcs.set_outage(true);
    let task = new.submit(in_context(&context, "@count")).await;
    assert_eq!(state(&new.send(message("a new context does not wait")).await), "COMPLETED");
    assert_eq!(state(&new.get(&task).await), "SUBMITTED");
    gcs.set_outage(false);
    let task = new.settled(&task).await;
    assert_eq!(answer(&task), "prompts seen: 1");
    assert_eq!(task["metadata"]["conversationRestarted"], true);
    let names: Vec<_> = contents(&new.workspace(&task)).into_iter().map(|entry| entry.0).collect();
    assert_eq!(names, [Path::new("a.txt")]);
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn a_launched_dsh_gets_the_history_and_its_uploads_back() {
    let gcs = MockGcs::start();
    let mut relay = archiving(gcs.serve(Setup::launching())).start();
    let image = STANDARD.encode(include_bytes!("../fixtures/images/dot.png"));
    let file = json!({"raw": STANDARD.encode([0, 1, 2]), "filename": "a.bin"});
    let parts = json!([{"text": "@count"}, {"raw": image, "mediaType": "image/png"}, file]);
    let first = relay.send(with_parts(parts)).await;
    // A file of the history's name is only a file.
    let forged = json!({"file_path": ".dsh-relay-history.jsonl", "content": "forged"});
    relay.send(after(&first, &tool("write", forged))).await;
    uploaded(&relay).await;
    let (home, workspace) = (relay.dsh_home(), relay.workspace(&first));
    let uploads = || {
        let all = contents(&home.join("attachments/v1")).into_iter();
        let named =
            all.filter(|(path, ..)| path.starts_with("objects") || path.starts_with("files"));
        named.map(|(path, _, bytes)| (path, bytes)).collect::<Vec<_>>()
    };
    let before = (uploads(), contents(&workspace));
    assert_eq!(before.0.iter().filter(|(_, bytes)| !bytes.is_empty()).count(), 2);

    for (count, lost) in [(2, &[&home, &workspace][..]), (3, &[&home])] {
        assert!(relay.terminate().success());
        lost.iter().for_each(|folder| fs::remove_dir_all(folder).unwrap());
        relay.start_again();
        let next = relay.send(after(&first, "@count")).await;
        assert_eq!(answer(&next), format!("prompts seen: {count}"));
        assert_eq!(next["metadata"].get("conversationRestarted"), None);
        assert_eq!((uploads(), contents(&workspace)), before);
    }
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn an_archive_that_dsh_was_not_there_for_keeps_the_earlier_history() {
    let gcs = MockGcs::start();
    let setup = archiving(gcs.serve(Setup::launching())).set("dsh.outage_timeout", "1s");
    let other_host = setup.on_a_blank_disk().set("dsh.outage_timeout", "5m");
    let (relay, context) = (setup.start(), unique());
    relay.send(in_context(&context, "@count")).await;
    let running = relay.stream(in_context(&context, "@stream 100000 20")).await.answering().await;
    kill_by_id(relay.dsh_pid());
    assert_contains(status_text(&relay.settled(&running).await), "out of reach");
    assert_contains(relay.fetch("/admin/set-aside").await.text().await.unwrap(), "the history");
    uploaded(&relay).await;

    let next = other_host.start().send(in_context(&context, "@count")).await;
    assert_eq!(next["metadata"]["workspaceRestoredFrom"], running["id"]);
    assert_eq!(answer(&next), "prompts seen: 2");
}

#[tokio::test]
async fn a_workspace_over_the_limit_is_reported_and_fails_no_task() {
    let gcs = MockGcs::start();
    let setup = archiving(gcs.serve(Setup::attached()));
    let relay = setup.set("tasks.gcs.archive_max_bytes", "4").start();
    let write = tool("write", json!({"file_path": "a.txt", "content": "alpha"}));
    assert_eq!(state(&relay.send(message(&write)).await), "COMPLETED");
    let report = relay.fetch("/admin/set-aside").await.text().await.unwrap();
    assert_contains(report, "archive_max_bytes");
    assert_eq!(gcs.names(), [""; 0]);
}
