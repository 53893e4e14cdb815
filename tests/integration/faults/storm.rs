//! Breaks and mends each part of the stage on a timetable of its own, so that outages overlap.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::ledger::now;
use super::stage::Stage;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Relay,
    /// A node is killed, released, and started again.
    Release,
    Dsh,
    Link,
    Postgres,
    Redis,
    Traces,
    Push,
}

#[derive(Clone, Debug)]
pub struct Outage {
    pub fault: Fault,
    /// In epoch milliseconds, just after the blow.
    pub at: i64,
    /// Just before the blow, which can take a while, and when the part is back.
    pub began_at: i64,
    pub ended_at: i64,
}

/// Breaks its part, calls the pause that it is given, and mends the part.
pub type Strike<'a> = Box<dyn FnMut(&mut dyn FnMut()) + Send + 'a>;

/// Every fault occurs at least once. All is mended when this returns.
pub fn rage(stage: &mut Stage, rng: &mut Rng, length: Duration) -> Vec<Outage> {
    let Stage { relay, dsh, dsh_link, postgres, redis, receiver_link, inbox_link, .. } = stage;
    // dsh takes long to start, and no task runs meanwhile.
    let parts = vec![
        (Fault::Relay, 7, strike(relay, Relay::kill, supervise)),
        (Fault::Dsh, 25, strike(dsh, Dsh::kill, Dsh::start_again)),
        (Fault::Link, 12, strike(dsh_link, |link| link.cut(), |link| link.mend())),
        (Fault::Postgres, 10, strike(postgres, |it| it.kill(), |it| it.start_again())),
        (Fault::Redis, 8, strike(redis, Redis::kill, Redis::start_again)),
        (Fault::Traces, 8, strike(receiver_link, |link| link.cut(), |link| link.mend())),
        (Fault::Push, 8, strike(inbox_link, |link| link.cut(), |link| link.mend())),
    ];
    on_timetables(parts, rng, length)
}

/// Each part comes with the seconds between two of its faults.
pub fn on_timetables(
    parts: Vec<(Fault, u64, Strike)>,
    rng: &mut Rng,
    length: Duration,
) -> Vec<Outage> {
    let mut outages: Vec<_> = std::thread::scope(|scope| {
        let threads = parts.into_iter().map(|(fault, every, strike)| {
            let (rng, count) = (rng.fork(), (length.as_secs() / every).max(1) as u32);
            scope.spawn(move || repeat(fault, strike, rng, count, length / count))
        });
        Vec::from_iter(threads).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    outages.sort_by_key(|outage| outage.at);
    outages
}

/// A relay exits if it cannot reach its dsh at start, and a service manager then starts it again.
fn supervise(relay: &mut Relay) {
    let started = Instant::now();
    while !relay.try_to_start_again() {
        let log = relay.log();
        let last = log.lines().last().unwrap();
        // The second is a dsh that listens, and has yet to mount its routes.
        assert!(
            last.starts_with("error: cannot reach dsh") || last.ends_with("gave 404 Not Found"),
            "{last}"
        );
        assert!(started.elapsed() < PATIENCE, "the relay never reached dsh");
    }
}

pub fn strike<'a, T: Send>(
    part: &'a mut T,
    mut harm: impl FnMut(&mut T) + Send + 'a,
    mut mend: impl FnMut(&mut T) + Send + 'a,
) -> Strike<'a> {
    Box::new(move |pause| {
        harm(part);
        pause();
        mend(part);
    })
}

/// One outage somewhere in each of `count` slots.
fn repeat(
    fault: Fault,
    mut strike: Strike,
    mut rng: Rng,
    count: u32,
    slot: Duration,
) -> Vec<Outage> {
    let (started, mut outages) = (Instant::now(), Vec::new());
    for index in 0..count {
        let due = slot * index + slot.mul_f64(0.15 + 0.7 * rng.f64());
        sleep(due.saturating_sub(started.elapsed()));
        let (began_at, mut at) = (now(), 0);
        strike(&mut || {
            at = now();
            sleep(Duration::from_millis(rng.u64(0..1500)));
        });
        outages.push(Outage { fault, at, began_at, ended_at: now() });
    }
    outages
}
