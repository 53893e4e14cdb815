//! The relay's rules. Nothing here does I/O or knows about actors.

pub mod agent;
pub mod caller;
pub mod context;
pub mod journal;
pub mod mirror;
pub mod pool;
mod surface;
pub mod task;
pub mod trace;
pub mod transcript;
