//! A release's fixture, and what that release said of it.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::relocate;
use crate::support::*;

pub struct Release {
    pub folder: PathBuf,
    pub expected: Value,
}

impl Release {
    pub fn all() -> Vec<Self> {
        let fixtures = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
        let releases: Vec<_> = (fixtures.unwrap().map(Result::unwrap))
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("release-"))
            .map(|entry| entry.path())
            .map(|folder| Self { expected: read_json(&folder.join("expected.json")), folder })
            .collect();
        assert!(!releases.is_empty());
        releases
    }

    pub fn first() -> Self {
        Self::all().into_iter().find(|release| release.folder.ends_with("release-1")).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        read_json(&self.folder.join(name))
    }

    /// `{owner, message, task, pushConfigs}`
    pub fn entry(&self, name: &str) -> &Value {
        self.expected["tasks"].get(name).unwrap()
    }

    pub fn task(&self, name: &str) -> &Value {
        &self.entry(name)["task"]
    }

    pub fn entries_of(&self, owner: &str) -> Vec<&Value> {
        let entries = self.expected["tasks"].as_object().unwrap().values();
        let entries: Vec<_> = entries.filter(|entry| entry["owner"] == owner).collect();
        assert!(!entries.is_empty());
        entries
    }

    /// Gives the relay a copy of the data folder, whose push configs lead to the inbox.
    pub async fn install(&self, setup: Setup) -> (Setup, Inbox) {
        let inbox = Inbox::start();
        relocate::copy(self, &setup.folder().join("data"), &inbox.url).await;
        let setup = setup.set("server.allow_private_urls", "true");
        // The fixture grows older with every run, and these are counted from its dates.
        (setup.set("journal.retain", "100y").set("agent.request_timeout", "100y"), inbox)
    }

    /// A bucket that holds the release's objects.
    pub fn bucket(&self) -> MockGcs {
        let gcs = MockGcs::start();
        for object in items(&self.json("gcs.json")) {
            let summary = object["metadata"]["dshTaskList"].as_str().map(str::to_owned);
            gcs.insert(text(&object["name"]), decoded(&object["content"]), summary);
        }
        gcs
    }
}

/// The anonymous caller and a token's name. No relay serves both at once.
pub const OWNERS: [&str; 2] = ["", "ann"];

pub fn start_for(owner: &str, setup: Setup) -> (Relay, A2a) {
    let relay = if owner.is_empty() { setup.start() } else { setup.with_tokens().start() };
    let client = if owner.is_empty() { A2a::clone(&relay) } else { relay.caller(owner) };
    (relay, client)
}

pub fn has_ended(task: &Value) -> bool {
    matches!(state(task), "COMPLETED" | "FAILED" | "CANCELED")
}

pub fn decoded(base64: &Value) -> Vec<u8> {
    STANDARD.decode(text(base64)).unwrap()
}

/// A later release may add members to an object, and may change nothing else.
#[track_caller]
pub fn assert_keeps(found: &Value, stored: &Value) {
    fn keeps(found: &Value, stored: &Value) -> bool {
        match (found, stored) {
            (Value::Object(found), Value::Object(stored)) => stored
                .iter()
                .all(|(key, stored)| found.get(key).is_some_and(|found| keeps(found, stored))),
            (Value::Array(found), Value::Array(stored)) => {
                found.len() == stored.len() && found.iter().zip(stored).all(|(a, b)| keeps(a, b))
            }
            _ => found == stored,
        }
    }
    assert!(keeps(found, stored), "the release had\n{stored}\nand now there is\n{found}");
}

/// These are all of the client's tasks, also when it lists those of a state or of a context.
pub async fn assert_listed(client: &A2a, mut tasks: Vec<&Value>) {
    tasks.sort_by_key(|task| Reverse((text(&task["status"]["timestamp"]), text(&task["id"]))));
    let page = |ids: Vec<Value>| (ids.clone(), ids.len() as u64);
    let all = tasks.iter().map(|task| task["id"].clone());
    assert_eq!(client.listed(json!({})).await, page(all.collect()));
    for (filter, pointer) in [("status", "/status/state"), ("contextId", "/contextId")] {
        for value in tasks.iter().map(|task| task.pointer(pointer)) {
            let alike = tasks.iter().filter(|task| task.pointer(pointer) == value);
            let alike = alike.map(|task| task["id"].clone());
            assert_eq!(client.listed(json!({filter: value})).await, page(alike.collect()));
        }
    }
}

#[track_caller]
pub fn assert_interrupted(task: &Value) {
    let reason = &task["metadata"]["dshAgent"]["reason"];
    assert_eq!((state(task), reason), ("FAILED", &json!("interrupted")), "{task}");
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A stored history, as it is once its task has failed.
pub fn with_reason(history: &Value, failed: &Value) -> Value {
    items(history).iter().chain([&failed["status"]["message"]]).cloned().collect()
}
