//! The relay beside the real dsh: its share of the CPU, and the delay that it adds.

use std::time::Instant;

use crate::client::Reading;
use crate::servers::{cpu, settle};
use crate::support::*;
use crate::table::{self, RUNS, quantile, spread};

const LONG: usize = 20_000;
const PACED: usize = 4000;

pub async fn run() {
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push(measure().await);
    }
    table::head(["With the real dsh", ""]);
    let names = ["The relay's CPU, as % of dsh's", "ms added to a delta, median", "The same, p99"];
    for (index, name) in names.into_iter().enumerate() {
        table::row(name, [spread(&Vec::from_iter(runs.iter().map(|run| run[index])))]);
    }
}

async fn measure() -> [f64; 3] {
    let dsh = Dsh::start();
    let relay = Setup::bare().set("dsh.url", &dsh.url()).start();
    let answer_at_length = async || {
        let reading =
            Reading::begin(&relay, message(&format!("@stream {LONG}"))).await.finish().await;
        assert!(reading.is_whole(&numbered(LONG)));
    };
    answer_at_length().await;
    settle(&relay).await;
    let used = || [relay.process.0.id(), dsh.pid()].map(cpu);
    let before = used();
    for _ in 0..10 {
        answer_at_length().await;
    }
    settle(&relay).await;
    let [ours, theirs] = [0, 1].map(|at| used()[at] - before[at]);
    let delays = delays(&dsh, &relay).await;
    [100.0 * ours / theirs, quantile(delays.clone(), 0.5), quantile(delays, 0.99)]
}

/// For each delta of one answer, how much later it comes through the relay than on a socket to dsh itself.
async fn delays(dsh: &Dsh, relay: &Relay) -> Vec<f64> {
    let first = relay.send(message("hi")).await;
    let (id, mut socket) = (text(&first["contextId"]), dsh.socket().await);
    socket.follow(id).await;
    let direct = async {
        let mut times = Vec::new();
        while times.len() < PACED {
            socket.delta(id).await;
            times.push(Instant::now());
        }
        times
    };
    let relayed = async {
        let mut reading = Reading::begin(relay, after(&first, &format!("@stream {PACED} 2"))).await;
        let (mut times, mut seen) = (Vec::new(), 0);
        while reading.read().await {
            let words = reading.text[std::mem::replace(&mut seen, reading.text.len())..]
                .matches(' ')
                .count();
            times.extend(std::iter::repeat_n(Instant::now(), words));
        }
        assert!(reading.is_whole(&numbered(PACED)));
        times
    };
    let (direct, relayed) = tokio::join!(direct, relayed);
    direct
        .into_iter()
        .zip(relayed)
        .map(|(direct, relayed)| (relayed - direct).as_secs_f64() * 1e3)
        .collect()
}
