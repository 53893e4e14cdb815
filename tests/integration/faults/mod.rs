//! The relay under faults: two seeded runs of crashes and outages, a memory cap and a full disk.

mod checks;
mod client;
mod evidence;
mod full_disk;
mod ledger;
// Only Linux counts all of the heap against the limit on data.
#[cfg(target_os = "linux")]
mod memory_cap;
mod other_traffic;
mod run;
mod seeds;
mod stage;
mod storm;
mod task_traffic;
mod team;
