//! What both seeded fault runs share. `docs/testing.md` has the command for a long one.

use std::time::Duration;

use tokio::runtime::Runtime;

/// `run` gets a seed, and how long the faults are to last.
pub fn for_each_seed(run: fn(u64, Duration)) {
    let setting = |name, default: &str| std::env::var(name).unwrap_or(default.to_owned());
    let seeds = setting("RELAY_FAULT_SEEDS", "1");
    let (first, last) = seeds.split_once('-').unwrap_or((&seeds, &seeds));
    let seeds = first.parse::<u64>().unwrap()..=last.parse().unwrap();
    let length = Duration::from_secs(setting("RELAY_FAULT_SECONDS", "20").parse().unwrap());
    assert!(!seeds.is_empty(), "RELAY_FAULT_SEEDS names no seed");
    let fails = |&seed: &u64| std::panic::catch_unwind(|| run(seed, length)).is_err();
    let failed: Vec<_> = seeds.filter(fails).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// Runs both to their ends. `traffic` can ask whether the storm is over.
pub fn while_raging<T: Send>(
    runtime: &Runtime,
    storm: impl FnOnce() -> T + Send,
    traffic: impl AsyncFnOnce(&dyn Fn() -> bool),
) -> T {
    // Killing and starting block, so the storm has threads of its own.
    std::thread::scope(|scope| {
        let storm = scope.spawn(storm);
        runtime.block_on(traffic(&|| storm.is_finished()));
        storm.join().unwrap()
    })
}
