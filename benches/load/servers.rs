//! The servers under test, and what the kernel says that they use.

use std::process::Command;

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    JavaScript,
    Rust,
    Relay,
}

impl Kind {
    /// The relay, after the peers that `scripts/bench` has made ready.
    pub fn available() -> Vec<Self> {
        [Self::JavaScript, Self::Rust, Self::Relay]
            .into_iter()
            .filter(|kind| *kind == Self::Relay || kind.peer().is_some())
            .collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::JavaScript => "JS SDK",
            Self::Rust => "Rust SDK",
            Self::Relay => "dsh-relay",
        }
    }

    pub fn start(self) -> Server {
        let Some(mut command) = self.peer() else {
            let relay = relay_on_the_stand_in();
            return Server {
                client: relay.clone(),
                pid: relay.process.0.id(),
                relay: Some(relay),
                _peer: None,
            };
        };
        let mut peer = Running(command.spawn().unwrap());
        let client = A2a::new(&peer.line_after("listening on ").unwrap());
        Server { client, pid: peer.0.id(), relay: None, _peer: Some(peer) }
    }

    fn peer(self) -> Option<Command> {
        match self {
            Self::JavaScript => std::env::var_os("RELAY_BENCH_JS_PEER").map(|script| {
                let mut node = tethered("node");
                node.arg(script);
                node
            }),
            Self::Rust => std::env::var_os("RELAY_BENCH_RUST_PEER").map(tethered),
            Self::Relay => None,
        }
    }
}

/// Every setting is at its default: the SQLite store, the journal, the mirror and following.
pub fn relay_on_the_stand_in() -> Relay {
    Setup::bare().set("dsh.url", &start_stand_in()).start()
}

pub struct Server {
    pub client: A2a,
    pub pid: u32,
    relay: Option<Relay>,
    _peer: Option<Running>,
}

impl Server {
    pub fn is_relay(&self) -> bool {
        self.relay.is_some()
    }

    /// Waits for the work that follows an answer, so that it is counted.
    pub async fn settle(&self) {
        if let Some(relay) = &self.relay {
            settle(relay).await;
        }
    }
}

pub async fn settle(relay: &Relay) {
    // Followed events wait a moment for a commit to share.
    tokio::time::sleep(std::time::Duration::from_millis(400)).await;
    relay.caught_up("mirror").await;
}

/// User and system time of all of the process's threads, in µs.
pub fn cpu(pid: u32) -> f64 {
    times(pid, 2).expect("the load benchmarks need Linux")
}

/// The same with the children that it has waited for. Nothing for a process that has just gone.
pub fn cpu_with_ended_children(pid: u32) -> f64 {
    times(pid, 4).unwrap_or(0.0)
}

fn times(pid: u32, fields: usize) -> Option<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let ticks = stat.rsplit_once(')')?.1.split(' ').skip(12).take(fields);
    let ticks: f64 = ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    Some(ticks * 1e6 / rustix::param::clock_ticks_per_second() as f64)
}

/// The resident set, in KiB. Nothing for a process that has just gone.
pub fn memory(pid: u32) -> f64 {
    number_in(pid, "status", "VmRSS:")
}

/// The most that it has been, in KiB.
pub fn peak_memory(pid: u32) -> f64 {
    number_in(pid, "status", "VmHWM:")
}

/// To files and pipes.
pub fn bytes_written(pid: u32) -> f64 {
    number_in(pid, "io", "wchar:")
}

fn number_in(pid: u32, file: &str, label: &str) -> f64 {
    let lines = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let line = lines.lines().find_map(|line| line.strip_prefix(label));
    line.map_or(0.0, |line| line.trim_end_matches("kB").trim().parse().unwrap())
}

/// The process and all below it.
pub fn tree(root: u32) -> Vec<u32> {
    let parent_of = |entry: std::fs::DirEntry| {
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        Some((entry.file_name().to_str()?.parse().ok()?, parent))
    };
    let parents: std::collections::HashMap<u32, u32> =
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(parent_of).collect();
    let is_below = |pid: &u32| {
        std::iter::successors(Some(pid), |pid| parents.get(pid)).any(|ancestor| *ancestor == root)
    };
    parents.keys().copied().filter(is_below).collect()
}
