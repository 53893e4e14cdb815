//! Runs the scenarios of `tests/browser` with Node.js.

use std::process::Command;

use super::*;

pub fn scenarios(file: &str, relay: &Relay) -> Command {
    let mut node = Command::new("node");
    node.arg(format!("{}/tests/browser/{file}.test.mjs", env!("CARGO_MANIFEST_DIR")));
    node.env("RELAY_URL", &relay.url).env("SCRATCH", relay.folder());
    node
}
