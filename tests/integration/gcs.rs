//! The GCS task store, on a mock for what the emulator lacks.

use std::io::{Read, Write};
use std::process::Command;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use crate::support::*;
use crate::task_stores::{USUAL, assert_plugin_records_are_served, plugin_records};

fn setup(gcs: &MockGcs) -> Setup {
    gcs.serve(Setup::attached()).set("tasks.store", "gcs")
}

fn name(task: &Value) -> String {
    format!("tasks/{USUAL}/{}/metadata.json.gz", text(&task["id"]))
}

fn gzip(json: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(json.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn stored(gcs: &MockGcs, task: &Value) -> Value {
    let mut json = String::new();
    GzDecoder::new(&*gcs.object(&name(task)).unwrap().content).read_to_string(&mut json).unwrap();
    serde_json::from_str(&json).unwrap()
}

#[tokio::test]
async fn a_shell_is_written_under_the_plugins_name_at_most_once_a_second() {
    let gcs = MockGcs::start();
    let relay = setup(&gcs).start();
    let asking = relay.send(message(&colour_question())).await;
    let task = relay.send(to(&asking, "a private word")).await;
    relay.published().await;

    let shell = stored(&gcs, &task);
    assert_eq!((&shell["status"]["state"], &shell["history"]), (&json!(3), &json!([])));
    assert!(!shell.to_string().contains("private"));
    let object = gcs.object(&name(&task)).unwrap();
    assert_eq!(object.description["contentType"], "application/gzip");
    assert_eq!(object.description.get("contentEncoding"), None);
    let summary: Value = serde_json::from_str(&object.summary.unwrap()).unwrap();
    assert_eq!((&summary["id"], &summary["status"]["state"]), (&task["id"], &json!(3)));
    assert_eq!(gcs.state().throttled, 0);
}

#[tokio::test]
async fn the_plugins_records_are_served_in_every_encoding() {
    let gcs = MockGcs::start();
    for (name, json) in plugin_records() {
        gcs.insert(
            &format!("tasks/{}/metadata.json.gz", name.replace(':', "/")),
            gzip(&json),
            None,
        );
    }
    let open = setup(&gcs).set("a2a.style", "plugin").start();
    assert_plugin_records_are_served(&open, &setup(&gcs).with_tokens().start()).await;
}

#[tokio::test]
async fn a_listing_walks_every_page_of_the_bucket_and_downloads_only_its_own() {
    let gcs = MockGcs::start();
    gcs.state().page_size = 7;
    for n in 0..60 {
        let status = json!({"state": 3, "timestamp": format!("2026-01-02T03:04:{n:02}.000Z")});
        let task = json!({"id": format!("t{}", 99 - n), "contextId": "c", "status": status});
        gcs.insert(&name(&task), gzip(&task.to_string()), Some(task.to_string()));
    }
    let relay = setup(&gcs).start();
    let ids = ["t40", "t41", "t42"].map(Value::from).to_vec();
    assert_eq!(relay.listed(json!({"pageSize": 3})).await, (ids, 60));
    // One more than the page shows whether another follows.
    assert_eq!(gcs.state().downloads.len(), 4);
}

#[tokio::test]
async fn the_last_state_arrives_after_refusals_lost_answers_and_a_kill() {
    let gcs = MockGcs::start();
    let mut relay = setup(&gcs).start();
    let mut tasks = Vec::new();
    for status in [429, 500, 503] {
        gcs.state().fault = Some(status);
        let faulted = gcs.state().faulted;
        tasks.push(relay.send(message("hi")).await);
        eventually("a write is refused", async || gcs.state().faulted > faulted).await;
    }
    assert_eq!(relay.listed(json!({})).await.1, 3);
    relay.kill();
    gcs.set_outage(false);
    gcs.state().lost_answers = 3;
    relay.start_again();
    relay.published().await;
    for task in tasks {
        assert_eq!(stored(&gcs, &task)["status"]["state"], 3);
    }
}

#[tokio::test]
async fn refused_tasks_do_not_have_the_marker_written_twice_in_a_second() {
    let gcs = MockGcs::start();
    gcs.state().refuses = Some(USUAL);
    let relay = setup(&gcs).start();
    for _ in 0..3 {
        relay.send(message("hi")).await;
    }
    eventually("each is refused again", async || gcs.state().faulted >= 9).await;
    gcs.state().refuses = None;
    relay.published().await;
    assert_eq!(gcs.state().throttled, 0);
}

#[tokio::test]
async fn a_write_does_not_undo_an_end_that_another_writer_stored() {
    let gcs = MockGcs::start();
    let relay = setup(&gcs).start();
    let asking = relay.send(message(&colour_question())).await;
    relay.published().await;
    let status = json!({"state": 5, "timestamp": "2026-01-02T03:04:05.000Z"});
    let canceled = json!({"id": asking["id"], "contextId": "c", "status": status}).to_string();
    gcs.insert(&name(&asking), gzip(&canceled), Some(canceled));

    relay.send(to(&asking, "red")).await;
    relay.published().await;
    assert_eq!(stored(&gcs, &asking)["status"]["state"], 5);
    assert_eq!(gcs.state().failed_preconditions, 1);
}

#[tokio::test]
#[ignore = "needs openssl; scripts/test-all runs it"]
async fn a_key_file_is_traded_for_a_token_at_its_own_token_uri() {
    let gcs = MockGcs::start();
    gcs.state().needs_token = true;
    let (code, output) = gcs.serve(Setup::without_dsh()).set("tasks.store", "gcs").run(&["doctor"]);
    assert_eq!(code, 1);
    assert_contains(output, "set tasks.gcs.key_file");

    let key = Command::new("openssl").args(["genpkey", "-algorithm", "RSA"]).output().unwrap();
    let key = json!({
        "type": "service_account", "project_id": "p", "client_email": "relay@p.example",
        "private_key": String::from_utf8(key.stdout).unwrap(), "token_uri": format!("{}/token", gcs.url),
    });
    let folder = scratch();
    let path = folder.path().join("key.json");
    std::fs::write(&path, key.to_string()).unwrap();
    let relay = setup(&gcs).set("tasks.gcs.key_file", path.to_str().unwrap()).start();
    let task = relay.send(message("hi")).await;
    relay.published().await;
    assert_eq!(stored(&gcs, &task)["status"]["state"], 3);
    assert_eq!(gcs.state().assertions.len(), 1);

    gcs.state().revocations += 1;
    let task = relay.send(message("hi")).await;
    relay.published().await;
    assert_eq!(stored(&gcs, &task)["status"]["state"], 3);
    assert!(!relay.log().contains(ACCESS_TOKEN));

    let default =
        || setup(&gcs).set("dsh.enabled", "false").set("tasks.gcs.application_default", "true");
    let by_variable = || default().env("GOOGLE_APPLICATION_CREDENTIALS", path.to_str().unwrap());
    assert_contains(by_variable().run(&["doctor"]).1, "ok    bucket");
    let mut unreachable = key.clone();
    unreachable["token_uri"] = format!("http://127.0.0.1:{}", free_port()).into();
    std::fs::write(&path, unreachable.to_string()).unwrap();
    let behind_a_proxy = by_variable().env("HTTPS_PROXY", "http://127.0.0.1:9");
    assert_contains(behind_a_proxy.run(&["doctor"]).1, "do not use HTTPS_PROXY");
}

/// Each case has a file or the variable, so the search ends before any metadata server.
#[test]
fn default_credentials_that_cannot_be_used_are_refused_by_name() {
    let (gcs, folder) = (MockGcs::start(), scratch());
    let (gcloud, name) =
        (folder.path().join(".config/gcloud"), "application_default_credentials.json");
    let doctor = |variable: &str, value: &str| {
        let setup = gcs.serve(Setup::without_dsh()).set("tasks.store", "gcs");
        let setup = setup.set("tasks.gcs.application_default", "true");
        let setup = setup.env("GOOGLE_APPLICATION_CREDENTIALS", "").env("CLOUDSDK_CONFIG", "");
        let (code, output) = setup.env(variable, value).run(&["doctor"]);
        assert!(code == 1 && !output.contains("hush"), "{output}");
        output
    };
    for (kind, variable, place) in [
        ("external_account", "GOOGLE_APPLICATION_CREDENTIALS", gcloud.join(name)),
        ("impersonated_service_account", "HOME", folder.path().to_owned()),
        ("external_account_authorized_user", "CLOUDSDK_CONFIG", gcloud.clone()),
    ] {
        write_file(&gcloud, name, json!({"type": kind, "refresh_token": "hush"}).to_string());
        assert_contains(doctor(variable, place.to_str().unwrap()), &format!("the type {kind},"));
    }
    let pasted = doctor("GOOGLE_APPLICATION_CREDENTIALS", r#"{"private_key": "hush"}"#);
    assert_contains(pasted, "GOOGLE_APPLICATION_CREDENTIALS: its file cannot be read");
    assert_eq!(gcs.state().requests, 0);
}
