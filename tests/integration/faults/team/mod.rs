//! The fault run for a team: two nodes with launched and sandboxed workers, which are replaced and pruned as they work.

mod callers;
mod checks;
mod evidence;
mod leftovers;
mod stage;
mod storm;

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;

use super::seeds::{for_each_seed, while_raging};
use crate::support::*;
use callers::{CALLERS, Caller};
use evidence::Evidence;
use stage::Stage;

#[test]
#[ignore = "needs bubblewrap, git, PostgreSQL and Redis; scripts/test-all runs it"]
fn callers_stay_apart_the_ledger_is_right_and_nothing_is_left() {
    for_each_seed(run);
}

fn run(seed: u64, length: Duration) {
    let started = Instant::now();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (mut rng, mut stage) = (Rng::with_seed(seed), Stage::start());
    let callers = CALLERS.map(|(name, kinds)| Caller::new(name, kinds, &stage, rng.fork()));
    let everyone = async |turn: &dyn Fn(&Caller) -> bool| {
        let keep_calling = async |caller| {
            while turn(caller) {
                caller.run_task().await;
            }
        };
        join_all(callers.iter().map(keep_calling)).await;
    };
    // Starting workers takes most of the machine, so these faults are further apart.
    let storm = || storm::rage(&mut stage, &mut rng, 2 * length);
    let record = while_raging(&runtime, storm, async |calm| everyone(&|_| !calm()).await);

    let outages = &record.outages;
    let evidence = runtime.block_on(async {
        // A short storm can interrupt every task of a kind, or end before a worker is replaced.
        everyone(&|it| it.is_owed() || (!it.is_refused() && !stage.has_replaced_a_worker())).await;
        let after_storm = stage.settled_usage().await;
        join_all(callers.iter().map(Caller::run_each_kind)).await;
        let calmed = Instant::now();
        loop {
            let evidence = Evidence::gather(&stage, &callers, &record, &after_storm).await;
            let problems = checks::problems(&evidence).join("\n");
            if problems.is_empty() {
                return evidence;
            }
            assert!(calmed.elapsed() < PATIENCE, "seed {seed}:\n{problems}\nafter {outages:?}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    checks::assert_each_can_fail(&evidence);
    runtime.block_on(leftovers::assert_none(&mut stage));
    assert!(!stage.logs().contains("panicked"), "seed {seed}: a relay panicked");
    let (faults, summary) = (outages.len(), evidence.summary());
    println!("team seed {seed}: {faults} faults, {summary} in {:.0?}", started.elapsed());
}
