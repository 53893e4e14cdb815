//! Whether the data folder levels off under a short retention, with the real dsh.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::client::repeat;
use crate::servers::{cpu_with_ended_children, memory, tree};
use crate::support::*;
use crate::table::{self, figure};

const TASKS: usize = 50_000;
const TASKS_PER_CONTEXT: usize = 5;
const FILE_BYTES: usize = 50_000;
const ROWS: usize = 10;

/// MiB on disk and the number of files and folders, without the mirror. Hard links count once.
fn measure(path: &Path) -> (f64, usize) {
    let entries = walkdir::WalkDir::new(path).into_iter().flatten();
    let entries = entries.filter(|it| !it.file_name().to_string_lossy().starts_with("mirror.db"));
    let blocks: std::collections::HashMap<_, _> = entries
        .flat_map(|it| it.path().symlink_metadata())
        .map(|it| (it.ino(), it.blocks()))
        .collect();
    (blocks.values().sum::<u64>() as f64 / 2048.0, blocks.len())
}

pub async fn run() {
    let total = std::env::var("RELAY_BENCH_TASKS").map_or(TASKS, |count| count.parse().unwrap());
    // One dsh can use only one core.
    let setup = Setup::launching().with_second_agent();
    let relay = setup.config("[retention]\ntasks = '1m'\nworkspaces = '1m'\naudit = '1m'").start();
    let (agents, data) =
        (["default", "second"].map(|id| relay.agent(id)), relay.folder().join("data"));
    let used = || tree(std::process::id()).into_iter().map(cpu_with_ended_children).sum::<f64>();
    let row = async |name: &str, cpu: String| {
        let ((mib, entries), stored) = (
            measure(&data),
            agents[0].listed(json!({})).await.1 + agents[1].listed(json!({})).await.1,
        );
        let [db, mirror] = ["relay.db", "mirror.db"]
            .map(|it| data.join(it).metadata().unwrap().len() as f64 / 1_048_576.0);
        let resident = memory(relay.process.0.id()) / 1024.0;
        table::row(
            name,
            [
                stored.to_string(),
                figure(mib),
                entries.to_string(),
                figure(db),
                figure(mirror),
                figure(resident),
                cpu,
            ],
        );
    };
    table::head([
        "Tasks so far",
        "Stored",
        "MiB without the mirror",
        "Files and folders",
        "MiB of relay.db",
        "MiB of the mirror",
        "Resident MiB of the relay",
        "ms of CPU for each",
    ]);
    row("0", String::new()).await;
    let step = total / ROWS;
    for done in (step..=total).step_by(step) {
        let before = used();
        repeat(4, step / TASKS_PER_CONTEXT, 36_000, async |n| {
            let context = unique();
            for count in 1..=TASKS_PER_CONTEXT {
                let task = agents[n % 2]
                    .send(attach(in_context(&context, "@count"), &noise(FILE_BYTES)))
                    .await;
                assert_eq!(answer(&task), format!("prompts seen: {count}"), "{task}");
            }
        })
        .await;
        row(&done.to_string(), figure((used() - before) / step as f64 / 1e3)).await;
    }
    tokio::time::sleep(std::time::Duration::from_secs(100)).await;
    row("100 s after the last", String::new()).await;
    assert_eq!(relay.metric("retention_up").await, 1.0);
}
