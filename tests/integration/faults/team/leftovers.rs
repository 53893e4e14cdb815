//! Once all is pruned and the nodes have stopped, no content, process, mount or temporary file is left.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use super::stage::{Stage, list_set_aside};
use crate::support::*;

/// Every dsh outside a sandbox uses this one copy of a native module.
const MODULE_CACHE: &str = "tmp/node-addon-native-custom-loader-";

pub async fn assert_none(stage: &mut Stage) {
    until_empty(async || {
        let (mut left, set_aside) = (Vec::new(), list_set_aside(&stage.admins()).await);
        for node in &stage.nodes {
            node.prune("tasks=1ms&workspaces=1ms").await;
            left.extend(files(node.folder()));
            left.extend(folders_of_ended_workers(node.folder()));
        }
        // A task that a released node has set aside is left to Redis's own expiry.
        let keys: Vec<String> = stage.redis.run(&["KEYS", "*a2a:tasks:*"]);
        let will_expire = |key: &str| {
            set_aside.contains(key.rsplit(':').next().unwrap())
                && stage.redis.run::<i64>(&["TTL", key]) > 0
        };
        left.extend(keys.into_iter().filter(|key| !will_expire(key)));
        left
    })
    .await;
    let folders = stage.nodes.each_ref().map(|node| node.folder().to_owned());
    assert!(!processes(&folders[0]).is_empty(), "not even the running relay is found");
    // Their workers linger, and then end by themselves.
    stage.nodes[0].kill();
    assert!(stage.nodes[1].terminate().success());
    until_empty(async || folders.iter().flat_map(|folder| processes(folder)).collect()).await;
    assert_eq!(folders.map(|folder| files(&folder)).concat(), [""; 0]);
}

async fn until_empty(find: impl AsyncFn() -> Vec<String>) {
    let started = Instant::now();
    while let left @ [_, ..] = &*find().await {
        assert!(started.elapsed() < PATIENCE, "these are left: {left:#?}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Temporary files, and what belongs to a context or a task.
fn files(folder: &Path) -> Vec<String> {
    let is_left = |path: &str| {
        let folders =
            ["workspaces", "files", "trash", "archives", "contexts", "sessions", "parked-sessions"];
        let is_content = folders.iter().any(|name| path.contains(&format!("/{name}/")));
        (path.starts_with("tmp/") && !path.starts_with(MODULE_CACHE))
            || path.contains("/.tmp")
            || (is_content && !path.starts_with("data/workers/"))
    };
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    let paths = entries.filter(|entry| !entry.file_type().is_dir());
    let paths = paths.map(|entry| entry.path().strip_prefix(folder).unwrap().display().to_string());
    paths.filter(|path| !path.starts_with("data/runtime/") && is_left(path)).collect()
}

fn folders_of_ended_workers(folder: &Path) -> Vec<String> {
    let data = folder.join("data");
    let runs = |(_, record): &(_, Value)| Path::new(&format!("/proc/{}", record["pid"])).exists();
    let running = Vec::from_iter(workers_of(&data).into_iter().filter(runs).map(|it| it.0));
    let all = fs::read_dir(data.join("workers")).unwrap().flatten().map(|entry| entry.path());
    let ended = all.filter(|path| path.is_dir() && !running.contains(path));
    ended.map(|path| path.display().to_string()).collect()
}

/// Those that name the folder in their command, their environment or their mounts. This one's mounts are the host's.
fn processes(folder: &Path) -> Vec<String> {
    let name = folder.file_name().unwrap().to_str().unwrap();
    let describe = |entry: fs::DirEntry| {
        let read = |file| fs::read(entry.path().join(file)).unwrap_or_default();
        let [command, rest @ ..] = ["cmdline", "environ", "mountinfo"].map(read);
        let names_it =
            [&command, &rest.concat()].map(|it| String::from_utf8_lossy(it).contains(name));
        names_it.contains(&true).then(|| String::from_utf8_lossy(&command).replace('\0', " "))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(describe).collect()
}
