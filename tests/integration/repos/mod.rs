//! A repository goes in, and a patch comes out.

mod faults;
mod hostile;
mod local;
mod moving;
mod patches;
mod sources;

use std::fs;
use std::path::Path;

use crate::support::*;

fn bash(command: &str) -> String {
    tool("bash", json!({"command": command, "description": "d"}))
}

fn write(name: &str, content: &str) -> String {
    tool("write", json!({"file_path": name, "content": content}))
}

/// A relay that has a new repository on this machine as `app`, with `a.txt` in it.
fn with_local_repo(setup: Setup) -> (Setup, std::path::PathBuf) {
    let origin = setup.folder().join("origin");
    commit(&origin, &[("a.txt", "alpha\n")]);
    (setup.set("repos", &format!("[{{name = 'app', url = {origin:?}}}]")), origin)
}

/// The hash of the tree that the task's diff makes of its base commit, in a new clone.
async fn patched(client: &A2a, task: &Value, origin: &Path) -> String {
    let (folder, base) = (scratch(), text(&diff_of(task)["metadata"]["baseCommit"]));
    let clone = folder.path().join("clone");
    git(folder.path(), &format!("clone --quiet {} clone", origin.display()));
    git(&clone, &format!("checkout --quiet {base}"));
    fs::write(folder.path().join("patch"), client.patch_of(task).await).unwrap();
    git(&clone, "apply --allow-empty ../patch");
    tree_hash(&clone)
}

async fn changed_files(client: &A2a, task: &Value) -> Vec<String> {
    let patch = String::from_utf8_lossy(&client.patch_of(task).await).into_owned();
    let headers = patch.lines().filter_map(|line| line.strip_prefix("diff --git a/"));
    headers.map(|names| names.split_once(" b/").unwrap().1.to_owned()).collect()
}

/// Returns the exit code and stderr.
fn send_in(relay: &Relay, folder: &Path, arguments: &[&str]) -> (i32, String) {
    let mut command = relay.command("send");
    command
        .args(arguments)
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .stdin(std::process::Stdio::null());
    let output = command.current_dir(folder).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr).into())
}
