//! The CPU of two relays that differ in one thing, each with all its processes.

use crate::client::{Reading, repeat};
use crate::servers::{cpu_with_ended_children, settle, tree};
use crate::support::*;
use crate::table::{self, figure, quantile};

pub const ROUNDS: usize = 15;

/// A name, and so many tasks, so many at a time, with that prompt.
pub type Load = (&'static str, usize, usize, String);

pub fn short_tasks() -> [Load; 2] {
    let command = tool("bash", json!({"command": "true", "description": "d"}));
    [
        ("Short tasks, each in a new context", 30, 2, "hi".into()),
        ("Tasks that run a command", 20, 2, command),
    ]
}

/// The two take turns, so that each meets the same machine.
pub async fn compare_cpu(
    both: &[Relay; 2],
    client: fn(&Relay) -> A2a,
    loads: impl IntoIterator<Item = Load>,
) {
    table::head([&*format!("ms of CPU, median of {ROUNDS} rounds"), "Without", "With", "Added"]);
    for (name, count, at_once, prompt) in loads {
        let mut rounds = Vec::new();
        for _ in 0..=ROUNDS {
            let mut round = [0.0; 2];
            for (relay, cost) in both.iter().zip(&mut round) {
                let used = || {
                    tree(relay.process.0.id()).into_iter().map(cpu_with_ended_children).sum::<f64>()
                };
                let (agent, before) = (client(relay), used());
                let task =
                    async |_| Reading::begin(&agent, message(&prompt)).await.finish().await.text;
                assert!(
                    repeat(at_once, count, 3600, task).await.iter().all(|text| !text.is_empty())
                );
                settle(relay).await;
                *cost = (used() - before) / 1e3 / count as f64;
            }
            rounds.push(round);
        }
        // The first warms up.
        let median = |of: fn(&[f64; 2]) -> f64| quantile(rounds[1..].iter().map(of).collect(), 0.5);
        let added = format!("{:+.1}%", 100.0 * (median(|it| it[1] / it[0]) - 1.0));
        table::row(name, [figure(median(|it| it[0])), figure(median(|it| it[1])), added]);
    }
}
