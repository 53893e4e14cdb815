//! The relay under faults: a seeded storm of crashes and outages, a memory cap and a full disk.

mod checks;
mod client;
mod evidence;
mod ledger;
mod other_traffic;
mod run;
mod stage;
mod storm;
mod task_traffic;
