//! The settings files of a release.

use reqwest::Method;

use super::fixture::*;
use crate::support::*;

fn with_file(release: &Release, name: &str, setup: Setup) -> Setup {
    setup.config(&std::fs::read_to_string(release.folder.join(name)).unwrap())
}

#[tokio::test]
async fn the_shipped_file_runs_a_task() {
    for release in Release::all() {
        let relay = with_file(&release, "config.toml", Setup::attached()).start();
        assert_eq!(answer(&relay.send(message("hi")).await), "echo: hi");
    }
}

#[test]
fn a_file_that_sets_every_key_passes_every_check() {
    for release in Release::all() {
        // This command loads the settings and contacts none of their addresses.
        let setup = with_file(&release, "every-key.toml", Setup::bare());
        assert_eq!(setup.run(&["hook", "--url", "http://127.0.0.1"]).0, 0);
    }
}

#[tokio::test]
async fn a_file_that_sets_every_key_takes_effect() {
    for release in Release::all() {
        let (gcs, otlp) = (MockGcs::start(), Receiver::start());
        // Only what names another service is replaced.
        let relay = with_file(&release, "every-key.toml", Setup::bare())
            .set("tasks.gcs.endpoint", &gcs.url)
            .set("tasks.gcs.key_file", "")
            .set("otlp.endpoint", &otlp.url)
            .set("cluster", "{}")
            .start();
        let (ann, admin) = (relay.caller("ann"), relay.caller("admin"));

        let post = || ann.request(Method::POST, "/agents/review");
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "GetExtendedAgentCard"});
        let card = post().header("origin", "https://app.example").json(&call).send().await.unwrap();
        assert_eq!(card.headers()["access-control-allow-origin"], "https://app.example");
        let card = &card.json::<Value>().await.unwrap()["result"];
        let skills = json!([{"id": "review"}, {"id": "deploy", "examples": ["Ship it"]}]);
        assert_keeps(card, &json!({"name": "Reviewer", "version": "2.3.4", "skills": skills}));
        assert_contains(&card["supportedInterfaces"][0], "https://relay.example/agents/review");

        assert_eq!(post().body(" ".repeat(65_537)).send().await.unwrap().status(), 413);
        assert_eq!(ann.fetch("/metrics").await.status(), 403);
        assert_eq!(admin.fetch("/metrics").await.status(), 200);
        eventually("the relay's mark is under the prefix", async || {
            gcs.names().iter().any(|name| name.starts_with("review/tasks/"))
        })
        .await;
        assert!(!relay.folder().join("data/mirror.db").exists());
        let log = relay.log();
        assert!(serde_json::from_str::<Value>(log.lines().next().unwrap()).unwrap().is_object());
    }
}
