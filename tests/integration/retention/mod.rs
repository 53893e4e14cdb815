//! What `[retention]`, `prune` and `erase` remove, and what they leave.

mod crashes;
mod erasing;
mod pruning;
mod remote;

use std::fs;
use std::path::PathBuf;

use crate::support::*;

const ALL: &str = "tasks=1ms&workspaces=1ms";

/// A context goes only once the sinks have all of it, which takes a moment.
async fn prune_contexts(relay: &Relay, query: &str, count: u64) {
    let mut removed = 0;
    eventually("the contexts are removed", async || {
        removed += relay.prune(query).await["contexts"].as_u64().unwrap();
        removed >= count
    })
    .await;
    assert_eq!(removed, count);
}

async fn is_gone(client: &A2a, task: &Value) -> bool {
    let response = client.post("GetTask", json!({"id": task["id"]})).await;
    response.json::<Value>().await.unwrap()["error"]["code"] == -32001
}

fn write(name: &str, content: &str) -> String {
    tool("write", json!({"file_path": name, "content": content}))
}

fn subagent(prompt: &str) -> String {
    tool("subagent", json!({"description": "Helper", "prompt": prompt}))
}

/// The files in the data folder that have the text, dsh's compressed logs included.
fn files_with(relay: &Relay, text: &str) -> Vec<PathBuf> {
    let data = relay.folder().join("data");
    let has_it = |path: &PathBuf| {
        let bytes = fs::read(path).unwrap_or_default();
        let bytes = zstd::decode_all(&*bytes).unwrap_or(bytes);
        memchr::memmem::find(&bytes, text.as_bytes()).is_some()
    };
    let found = files_below(&data).into_iter().filter(has_it);
    found.map(|path| path.strip_prefix(&data).unwrap().to_owned()).collect()
}

/// Those beside the mirror, which retention leaves, and `relay.db`, where a query finds more than a search does.
fn plain_files_with(relay: &Relay, text: &str) -> Vec<PathBuf> {
    let is_database = |path: &PathBuf| path.to_string_lossy().contains(".db");
    files_with(relay, text).into_iter().filter(|path| !is_database(path)).collect()
}
