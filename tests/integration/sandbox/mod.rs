//! Each caller's sandbox: what it keeps in, what it lets through, and what a relay does without one.

mod canaries;
mod forging;
mod limits;
mod moving;
mod setting_up;
mod tools;
mod without;

use crate::support::*;

const FORGER: &str = include_str!("../../sandbox/forger.mjs");

/// Stands for a dsh that its caller has taken over. Returns the patch that loads it.
fn install_forger(folder: &std::path::Path) -> String {
    let (plugin, patch) = (folder.join("forger/forger.mjs"), folder.join("forger/patch.yml"));
    std::fs::create_dir(folder.join("forger")).unwrap();
    std::fs::write(&plugin, FORGER).unwrap();
    let rows =
        json!([{"insert": [{"id": "forger", "name": format!("file://{}", plugin.display())}]}]);
    std::fs::write(&patch, rows.to_string()).unwrap();
    "patches = ['forger/patch.yml']\nsandbox.read_only = ['forger']\n".to_owned()
}

/// From now on, the caller's dsh sends its frames with each pattern replaced.
async fn forge(caller: &A2a, rules: Value) {
    let written = caller
        .shell(&format!("cat >\"$DSH_HOME/forgeries.json\" <<'END'\n{rules}\nEND\necho written"))
        .await;
    assert_contains(written, "written");
}

/// A rule that sends that item of `$events` in place of each one that says whether a session runs.
fn instead_of_status(item: Value) -> Value {
    json!([r#"\{"type":"emit","event":"api-session/status".*\}(?=\}$)"#, item.to_string()])
}
