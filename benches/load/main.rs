//! The release binary under load, on loopback. `docs/performance.md` has the method.
//!
//! Arguments pick parts. `scripts/bench` adds the official A2A servers and PostgreSQL.

#![allow(clippy::unwrap_used)]

mod bodies;
mod checks;
mod client;
mod floor;
mod memory;
mod pairs;
mod real_dsh;
mod repos;
mod retention;
mod sandbox;
mod scale;
mod servers;
mod streams;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/integration/support/mod.rs"]
mod support;
mod table;
mod timing;
mod webhooks;
mod workers;

use rustix::process::{Resource, getrlimit, setrlimit};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();

    let picked: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let wants = |part: &str| picked.is_empty() || picked.iter().any(|word| word == part);
    if wants("streams") {
        streams::run().await;
        floor::run();
    }
    if wants("memory") {
        memory::run().await;
    }
    if wants("dsh") {
        real_dsh::run().await;
    }
    if wants("starts") {
        workers::starts().await;
    }
    if wants("contexts") {
        workers::flat_cost().await;
    }
    if wants("sandbox") {
        sandbox::run().await;
    }
    if wants("checks") {
        checks::run().await;
    }
    if wants("webhooks") {
        webhooks::run().await;
    }
    if wants("scale") {
        scale::run().await;
    }
    if wants("bodies") {
        bodies::run().await;
    }
    if wants("repos") {
        repos::run().await;
    }
    // It is by far the longest, so it has to be named.
    if !picked.is_empty() && wants("retention") {
        retention::run().await;
    }
}
