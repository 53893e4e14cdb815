//! What open streams cost, and whether the relay gives memory back.

use std::time::Duration;

use crate::client::{Load, Reading, repeat};
use crate::servers::{Kind, Server, memory};
use crate::streams::in_turns;
use crate::support::*;
use crate::table::{self, figure, spread};

const BRIEF: Load = Load { deltas: 10, pause_ms: 0, at_once: 32, answers: 200, seconds: 600 };

pub async fn run() {
    let kinds = Kind::available();
    table::head(["Resident memory"].into_iter().chain(kinds.iter().map(|kind| kind.name())));
    for count in [1000, 10_000] {
        let mut runs = vec![Vec::new(); kinds.len()];
        for (index, kind) in in_turns(&kinds) {
            runs[index].push(per_open_stream(&kind.start(), count).await);
        }
        table::row(&format!("KiB per open stream, {count} open"), runs.iter().map(|it| spread(it)));
    }

    let server = Kind::Relay.start();
    let after = async |answers| {
        assert_eq!(Load { answers, ..BRIEF }.drive(&server.client).await.whole.len(), answers);
        let peak = memory(server.pid);
        eventually("the sessions are retired", async || {
            server.client.metric("live_sessions").await == 0.0
        })
        .await;
        tokio::time::sleep(Duration::from_secs(12)).await;
        [peak, memory(server.pid)].map(|kib| figure(kib / 1024.0))
    };
    table::head(["MiB of the relay", "At their end", "Once they are retired"]);
    table::row("The base: 200 sessions", after(200).await);
    table::row("10,000 sessions more", after(10_000).await);
    table::row("Another 10,000", after(10_000).await);
}

/// Each stream is a running task in a context of its own, and has had its first delta.
async fn per_open_stream(server: &Server, count: usize) -> f64 {
    BRIEF.drive(&server.client).await;
    server.settle().await;
    let before = memory(server.pid);
    let open = repeat(BRIEF.at_once, count, BRIEF.seconds, async |_| {
        let mut reading = Reading::begin(&server.client, message("@stream 2 3600000")).await;
        while reading.text != padded_word(0) {
            assert!(reading.read().await, "a stream has ended");
        }
        reading
    });
    let open = open.await;
    server.settle().await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    if server.is_relay() {
        assert_eq!(server.client.metric("open_streams").await, count as f64);
    }
    (memory(server.pid) - before) / open.len() as f64
}
