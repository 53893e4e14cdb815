//! Runs the scenarios of `tests/browser` with Node.js.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use super::*;

pub fn scenarios(file: &str, relay: &Relay) -> Command {
    let mut node = Command::new("node");
    node.arg(format!("{}/tests/browser/{file}.test.mjs", env!("CARGO_MANIFEST_DIR")));
    node.env("RELAY_URL", &relay.url).env("SCRATCH", relay.folder());
    node
}

/// Fails unless all pass. `control` does to the servers what a scenario asks for.
pub async fn browse(mut node: Command, mut control: impl AsyncFnMut(&str)) {
    let mut node = Running(node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    for line in BufReader::new(node.0.stdout.take().unwrap()).lines().map_while(Result::ok) {
        println!("{line}");
        if let Some(command) = line.strip_prefix("control: ") {
            control(command).await;
            writeln!(node.0.stdin.as_ref().unwrap()).unwrap();
        }
    }
    assert!(node.wait().success());
}
