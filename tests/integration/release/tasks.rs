//! The tasks of a release's data folder, as they were stored. Without dsh, none of them moves.

use super::fixture::*;
use crate::support::*;

#[tokio::test]
async fn each_task_and_push_config_is_as_its_owner_last_saw_it() {
    for release in Release::all() {
        for owner in OWNERS {
            let (setup, inbox) = release.install(Setup::without_dsh()).await;
            let (_relay, client) = start_for(owner, setup);
            let entries = release.entries_of(owner);
            for entry in &entries {
                let task = &entry["task"];
                assert_keeps(&client.get(task).await, task);

                let params = json!({"taskId": task["id"]});
                let list = client.result("ListTaskPushNotificationConfigs", params).await;
                let configs = (entry["pushConfigs"].to_string())
                    .replace(text(&release.expected["receiverUrl"]), &inbox.url);
                let configs: Value = serde_json::from_str(&configs).unwrap();
                assert_keeps(&items(&list["configs"]).into(), &configs);
            }
            assert_listed(&client, entries.iter().map(|entry| &entry["task"]).collect()).await;
        }
    }
}

#[tokio::test]
async fn nobody_gets_a_task_that_was_anothers() {
    for release in Release::all() {
        for (caller, owners) in [("", &["ann"][..]), ("ann", &[""]), ("admin", &OWNERS)] {
            let (setup, _inbox) = release.install(Setup::without_dsh()).await;
            let (_relay, client) = start_for(caller, setup);
            for entry in owners.iter().flat_map(|owner| release.entries_of(owner)) {
                let error = client.error("GetTask", json!({"id": entry["task"]["id"]})).await;
                assert_eq!(error["code"], -32001, "{caller:?} asked for {entry}");
            }
        }
    }
}

#[tokio::test]
async fn presented_files_have_their_bytes() {
    for release in Release::all() {
        let (setup, _inbox) = release.install(Setup::without_dsh()).await;
        // What was presented does not depend on the originals.
        std::fs::remove_dir_all(setup.folder().join("data/workspaces")).unwrap();
        let (relay, ann) = start_for("ann", setup);
        let task = ann.get(release.task("ann-presented")).await;
        let part = |name: &str| {
            let mut artifacts = items(&task["artifacts"]).iter();
            &artifacts.find(|artifact| artifact["name"] == name).unwrap()["parts"][0]
        };
        let presented = &release.expected["presented"];
        assert_eq!(decoded(&part("small.txt")["raw"]), decoded(&presented["small.txt"]));

        let url = text(&part("large #1.bin")["url"]);
        let path = url.strip_prefix(text(&release.expected["publicUrl"])).unwrap();
        let large = ann.fetch(path).await.bytes().await.unwrap();
        assert_eq!(large, decoded(&presented["large #1.bin"]));
        assert_eq!(relay.caller("bob").fetch(path).await.status(), 404);
    }
}
