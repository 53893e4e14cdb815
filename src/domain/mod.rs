//! The relay's rules. Nothing here does I/O or knows about actors.

pub mod agent;
pub mod audit;
pub mod budget;
pub mod caller;
pub mod chat;
pub mod claims;
pub mod context;
pub mod journal;
pub mod mirror;
pub mod pool;
pub mod repo;
pub mod rules;
mod surface;
pub mod task;
pub mod trace;
pub mod transcript;
pub mod usage;
