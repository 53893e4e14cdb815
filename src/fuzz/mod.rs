//! Fuzz targets for all that the relay decodes from a caller or a worker. `docs/testing.md` says how to run them.
//!
//! A target decodes its input, and hands what decodes to the rules behind the decoder. Nothing may panic, and what
//! would be stored must be readable again.

#![allow(clippy::unwrap_used, reason = "a panic is how a target reports what it has found")]

mod conversation;
mod frames;
mod mutate;
mod requests;
mod sinks;
mod texts;

use fastrand::Rng;

pub struct Target {
    pub name: &'static str,
    /// Spoils a valid input.
    generate: fn(&mut Rng) -> Vec<u8>,
    /// Says whether the input decoded. The generator picks its settings.
    check: fn(&mut Rng, &[u8]) -> bool,
}

pub const TARGETS: [Target; 10] = [
    Target { name: "json-rpc", generate: requests::any_json_rpc, check: requests::json_rpc },
    Target { name: "rest", generate: requests::any_rest, check: requests::rest },
    Target { name: "grpc", generate: requests::any_grpc, check: requests::grpc },
    Target { name: "gateway", generate: requests::any_gateway, check: requests::gateway },
    Target { name: "chat", generate: requests::any_chat, check: requests::chat },
    Target { name: "webhook", generate: sinks::any_webhook, check: sinks::webhook },
    Target { name: "dsh-frames", generate: frames::any_frames, check: frames::frames },
    Target { name: "dsh-replies", generate: frames::any_reply, check: frames::reply },
    Target { name: "shell", generate: texts::any_shell_line, check: texts::shell_line },
    Target { name: "markdown", generate: texts::any_markdown, check: texts::markdown },
];

impl Target {
    pub fn input(&self, seed: u64) -> Vec<u8> {
        let mut rng = Rng::with_seed(seed);
        [vec![rng.u8(..)], (self.generate)(&mut rng)].concat()
    }

    /// The first byte picks the settings.
    pub fn run(&self, input: &[u8]) -> bool {
        let Some((settings, input)) = input.split_first() else { return false };
        (self.check)(&mut Rng::with_seed((*settings).into()), input)
    }
}

#[test]
fn spoiled_inputs_are_taken_or_refused() {
    let cases = std::env::var("RELAY_FUZZ_CASES").unwrap_or("1-500".to_owned());
    let (first, last) = cases.split_once('-').unwrap_or((&cases, &cases));
    for target @ Target { name, .. } in &TARGETS {
        let (mut decoded, mut refused) = (0, 0);
        for seed in first.parse::<u64>().unwrap()..=last.parse().unwrap() {
            match std::panic::catch_unwind(|| target.run(&target.input(seed))) {
                Ok(true) => decoded += 1,
                Ok(false) => refused += 1,
                Err(_) => panic!("case {seed} of {name} failed"),
            }
        }
        // Inputs that all pass, or all fail at the first byte, would show nothing.
        let is_varied = decoded.min(refused) * 20 >= decoded + refused;
        assert!(
            is_varied || decoded + refused < 100,
            "{name}: {decoded} decoded, {refused} refused"
        );
    }
}
