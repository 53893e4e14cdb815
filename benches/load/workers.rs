//! Launched workers with the real dsh: whether a new context's cost stays flat, and how long a start takes.

use std::time::{Duration, Instant};

use crate::client::{Reading, repeat};
use crate::servers::{cpu_with_ended_children, memory, settle, tree};
use crate::support::*;
use crate::table::{self, figure, quantile};

const CONTEXTS: usize = 5000;
/// The first and the last so many are compared.
const COMPARED: usize = 300;
const STEP: usize = 100;
const STARTS: usize = 11;

fn entries(folder: impl AsRef<std::path::Path>) -> usize {
    std::fs::read_dir(folder).map_or(0, Iterator::count)
}

pub async fn flat_cost() {
    let relay = Setup::launching().start();
    // This process's tree has the relay, its workers and the scripted model.
    let used = || tree(std::process::id()).into_iter().map(cpu_with_ended_children).sum::<f64>();
    let first = relay.send(message("@count")).await;
    let mut cpu = vec![used()];
    let per_task =
        |cpu: &[f64]| (cpu[cpu.len() - 1] - cpu[0]) / ((cpu.len() - 1) * STEP) as f64 / 1e3;
    table::head([
        "Contexts",
        "ms of CPU for each",
        "MiB",
        "Open files",
        "Folders that dsh searches",
    ]);
    for done in (STEP..=CONTEXTS).step_by(STEP) {
        let answers =
            repeat(2, STEP, 3600, async |_| answer(&relay.send(message("hi")).await)).await;
        assert_eq!(answers, ["echo: hi"; STEP]);
        settle(&relay).await;
        cpu.push(used());
        if done % 500 == 0 {
            let ours = tree(relay.process.0.id());
            let files = ours.iter().map(|pid| entries(format!("/proc/{pid}/fd"))).sum::<usize>();
            let mib = ours.into_iter().map(memory).sum::<f64>() / 1024.0;
            let folders = entries(relay.folder().join("data/dsh-home/sessions"));
            let cost = per_task(&cpu[cpu.len() - 1 - 500 / STEP..]);
            let cells = [figure(cost), figure(mib), files.to_string(), folders.to_string()];
            table::row(&done.to_string(), cells);
        }
    }
    let steps = COMPARED / STEP;
    let (early, late) = (per_task(&cpu[..=steps]), per_task(&cpu[cpu.len() - 1 - steps..]));
    table::head([format!("{CONTEXTS} new contexts"), String::new()]);
    table::row(&format!("ms of CPU for each of the first {COMPARED}"), [figure(early)]);
    table::row(&format!("ms of CPU for each of the last {COMPARED}"), [figure(late)]);
    table::row("The last as a share of the first", [figure(late / early)]);
    table::row("Workers replaced", [(relay.log().matches("started dsh").count() - 1).to_string()]);
    let cached = entries(relay.folder().join("data/dsh-home/storages/session_projcache/sessions"));
    table::row("Sessions in the cache that dsh reads at its start", [cached.to_string()]);
    let again = answer(&relay.send(after(&first, "@count")).await);
    assert_eq!(again, "prompts seen: 2");
    table::row("The first context then says", [again]);
}

/// The three kinds take turns, so that each meets the same machine.
pub async fn starts() {
    let relay = Setup::launching().with_second_agent().set("workers.idle_timeout", "2s").start();
    let (agent, mut dsh) = (relay.agent("second"), Dsh::start());
    dsh.stop();
    let first_delta = async || {
        let (started, prompt) = (Instant::now(), message("@stream 5 20"));
        let prompt = with_options(prompt, json!({"answers": "deltas"}));
        let mut reading = Reading::begin(&agent, prompt).await;
        while reading.text.is_empty() {
            assert!(reading.read().await, "the stream has ended");
        }
        let waited = started.elapsed();
        assert!(reading.finish().await.is_whole(&numbered(5)));
        waited
    };
    let mut times = [const { Vec::new() }; 3];
    for round in 1..=STARTS {
        let (cold, warm) = (first_delta().await, first_delta().await);
        let stopped = async || relay.log().matches("a worker has stopped").count() > round;
        eventually("the worker has stopped", stopped).await;
        for (all, time) in times.iter_mut().zip([warm, cold, plain_first_delta(&mut dsh).await]) {
            all.push(time.as_secs_f64() * 1e3);
        }
    }
    let [warm, cold, plain] = times.map(|all| quantile(all, 0.5));
    table::head([format!("ms to the first delta, median of {STARTS}"), String::new()]);
    table::row("A warm worker", [figure(warm)]);
    table::row("A cold worker", [figure(cold)]);
    table::row("A plain `dsh --profile web`, from its start", [figure(plain)]);
    table::row("Cold as a share of plain", [figure(cold / plain)]);
}

async fn plain_first_delta(dsh: &mut Dsh) -> Duration {
    let (id, workspace, started) = (unique(), scratch(), Instant::now());
    dsh.start_again();
    dsh.call("session/create", json!({"request": {"sessionId": id, "cwd": workspace.path()}}))
        .await;
    let mut socket = dsh.socket().await;
    socket.follow(&id).await;
    dsh.prompt(&id, "@stream 5 20").await;
    socket.delta(&id).await;
    let waited = started.elapsed();
    socket.turn(&id).await;
    dsh.stop();
    waited
}
