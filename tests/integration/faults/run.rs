//! The fault run for one relay, attached to its dsh, with every kind of caller and sink.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;

use super::client::Client;
use super::evidence::Evidence;
use super::ledger::Ledger;
use super::seeds::{for_each_seed, while_raging};
use super::stage::Stage;
use super::task_traffic::Tasks;
use super::{checks, other_traffic, storm};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Traffic {
    Blocking,
    Streaming,
    Pushed,
    Approved,
    Steered,
    Canceled,
    Stalled,
    Gateway,
    Webhooks,
}

/// One caller each, all at once.
const CALLERS: [Traffic; 10] = {
    use Traffic::*;
    [
        Blocking, Streaming, Streaming, Pushed, Approved, Steered, Canceled, Stalled, Gateway,
        Webhooks,
    ]
};

#[test]
#[ignore = "needs PostgreSQL and Redis; scripts/test-all runs it"]
fn nothing_acknowledged_is_lost_or_doubled() {
    for_each_seed(run);
}

fn run(seed: u64, length: Duration) {
    let started = Instant::now();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (mut rng, mut stage, ledger) = (Rng::with_seed(seed), Stage::start(), Ledger::default());
    let client = Client::new(stage.relay.clone());
    let tasks = Tasks {
        client: &client,
        ledger: &ledger,
        push_url: format!("http://127.0.0.1:{}", stage.inbox_link.port),
        folder: stage.relay.folder().to_owned(),
    };
    let mut weather = rng.fork();
    let storm = || storm::rage(&mut stage, &mut weather, length);
    let outages = while_raging(&runtime, storm, async |calm| {
        join_all(CALLERS.map(|traffic| keep_calling(traffic, &tasks, rng.fork(), calm))).await;
    });

    let (promises, calmed) = (ledger.into_inner(), Instant::now());
    let evidence = runtime.block_on(async {
        loop {
            let evidence = Evidence::gather(&stage, &promises, &outages).await;
            let problems = checks::problems(&promises, &evidence);
            if problems.is_empty() {
                return evidence;
            }
            let problems = problems.join("\n");
            assert!(calmed.elapsed() < PATIENCE, "seed {seed}:\n{problems}\nafter {outages:?}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    assert!(promises.has_approved(), "seed {seed}: no approved write was completed");
    checks::assert_each_can_fail(&promises, &evidence);
    assert!(!stage.relay.log().contains("panicked"), "seed {seed}: the relay panicked");
    println!(
        "seed {seed}: {} faults, {} unclear calls, {} in {:.0?}",
        outages.len(),
        client.unclear.get(),
        evidence.summary(),
        started.elapsed()
    );
}

async fn keep_calling(traffic: Traffic, tasks: &Tasks<'_>, mut rng: Rng, calm: &dyn Fn() -> bool) {
    let Tasks { client, ledger, .. } = tasks;
    loop {
        let (rng, was_calm) = (&mut rng, calm());
        match traffic {
            Traffic::Blocking => tasks.blocking(rng).await,
            Traffic::Streaming => tasks.streaming(rng).await,
            Traffic::Pushed => tasks.pushed(rng).await,
            Traffic::Approved => tasks.approved(rng).await,
            Traffic::Steered => tasks.steered(rng).await,
            Traffic::Canceled => tasks.canceled(rng).await,
            Traffic::Stalled => tasks.stalled(rng).await,
            Traffic::Gateway => other_traffic::gateway(client, ledger, rng).await,
            Traffic::Webhooks => other_traffic::webhooks(client, ledger, rng).await,
        }
        // A short storm can interrupt every approval, and the check of the files would be empty.
        let is_owed = matches!(traffic, Traffic::Approved) && !ledger.borrow().has_approved();
        if was_calm || (calm() && !is_owed) {
            return;
        }
        super::client::pause(rng.u64(0..400)).await;
    }
}
