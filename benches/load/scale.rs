//! Whether anything grows with the number of stored tasks.

use std::time::Instant;

use crate::client::{Load, repeat};
use crate::servers::{cpu, memory, relay_on_the_stand_in, settle};
use crate::support::*;
use crate::table::{self, figure, quantile};

const ONE: Load = Load { deltas: 200, pause_ms: 0, at_once: 1, answers: 1, seconds: 60 };

pub async fn run() {
    table::head([
        "Stored tasks",
        "µs of CPU per ListTasks",
        "µs per GetTask, from disk",
        "ms to start",
        "MiB",
    ]);
    for count in [10_000, 100_000] {
        let mut relay = relay_on_the_stand_in();
        let model = ONE.drive(&relay).await.whole.remove(0);
        settle(&relay).await;
        copy_task(&relay, text(&model), count - 1).await;
        let restart = |_| {
            relay.terminate();
            let began = Instant::now();
            relay.start_again();
            began.elapsed().as_secs_f64() * 1e3
        };
        let start = quantile((0..7).map(restart).collect(), 0.5);

        let (pid, expected) = (relay.process.0.id(), ONE.expected());
        let before = cpu(pid);
        let pages = repeat(8, 2000, 60, async |_| {
            assert_eq!(relay.listed(json!({})).await.1, count as u64)
        })
        .await;
        let between = cpu(pid);
        let reads = repeat(8, 9999, 60, async |n| {
            let task =
                relay.get(&json!({"id": format!("copy-{}", n * 7919 % (count - 1) + 1)})).await;
            assert!(answer(&task) == expected);
        });
        let reads = reads.await;
        let (list, get) =
            ((between - before) / pages.len() as f64, (cpu(pid) - between) / reads.len() as f64);
        table::row(&count.to_string(), [list, get, start, memory(pid) / 1024.0].map(figure));
    }
}

/// Stores copies of a real task, each with a context and a message of its own.
async fn copy_task(relay: &Relay, task_id: &str, copies: usize) {
    let each = format!(
        "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {copies})"
    );
    let sql = format!(
        "{each} INSERT INTO contexts SELECT 'context-' || n, '', 'context-' || n, '', 'default', 0 FROM copies;
         {each} INSERT INTO messages SELECT '', 'message-' || n, hex(randomblob(32)), 'copy-' || n, 'default' FROM copies;
         {each} INSERT INTO tasks
             SELECT 'copy-' || n, owner, 'context-' || n, 'context-' || n, state, status_at - n, unfinished, revision,
                 replace(replace(record, id, 'copy-' || n), context_id, 'context-' || n), agent
             FROM copies, tasks WHERE id = '{task_id}';
         PRAGMA wal_checkpoint(TRUNCATE)"
    );
    Database::journal_of(relay).await.run(&sql).await;
}
