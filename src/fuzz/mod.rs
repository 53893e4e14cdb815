//! A seeded mutation fuzzer for all that the relay decodes. `docs/testing.md` says how to run it.
//!
//! A case spoils a valid input, decodes it, and hands what decodes to the rules behind the decoder.
//! Nothing may panic, and what would be stored must be readable again.

mod conversation;
mod frames;
mod mutate;
mod requests;
mod sinks;

use fastrand::Rng;

const MAX_FAILURES: usize = 10;

/// `case` says whether its input decoded.
fn fuzz(case: fn(&mut Rng) -> bool) {
    let cases = std::env::var("RELAY_FUZZ_CASES").unwrap_or("1-500".to_owned());
    let (first, last) = cases.split_once('-').unwrap_or((&cases, &cases));
    let (mut decoded, mut refused, mut failed) = (0, 0, Vec::new());
    for seed in first.parse::<u64>().unwrap()..=last.parse().unwrap() {
        match std::panic::catch_unwind(|| case(&mut Rng::with_seed(seed))) {
            Ok(true) => decoded += 1,
            Ok(false) => refused += 1,
            Err(_) if failed.len() < MAX_FAILURES => failed.push(seed),
            Err(_) => break,
        }
    }
    assert!(failed.is_empty(), "these cases failed: {failed:?}");
    // Inputs that all pass, or all fail at the first byte, would show nothing.
    let is_varied = decoded.min(refused) * 20 >= decoded + refused;
    assert!(is_varied || decoded + refused < 100, "{decoded} decoded, {refused} refused");
    println!("{decoded} decoded, {refused} refused");
}

#[test]
fn json_rpc_requests() {
    fuzz(requests::json_rpc);
}

#[test]
fn rest_requests() {
    fuzz(requests::rest);
}

#[test]
fn grpc_requests() {
    fuzz(requests::grpc);
}

#[test]
fn gateway_calls() {
    fuzz(requests::gateway);
}

#[test]
fn dsh_frames() {
    fuzz(frames::stream);
}

#[test]
fn webhook_bodies() {
    fuzz(sinks::webhook);
}
