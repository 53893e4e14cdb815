//! Server CPU for streamed answers and for reading them back, beside the official servers.

use crate::client::{Load, Tally, repeat};
use crate::servers::{Kind, Server, cpu};
use crate::support::*;
use crate::table::{self, RUNS, median, ratio, spread};

const SHORT: Load = Load { deltas: 200, pause_ms: 0, at_once: 8, answers: 2000, seconds: 6 };
const LONG: Load = Load { deltas: 2000, answers: 400, ..SHORT };
const LOADS: [(&str, Load); 5] = [
    ("2,000 deltas 1 ms apart", Load { pause_ms: 1, ..LONG }),
    ("the same, one answer at a time", Load { pause_ms: 1, at_once: 1, ..LONG }),
    ("200-delta answers", SHORT),
    ("2,000-delta answers", LONG),
    ("20,000-delta answers", Load { deltas: 20_000, answers: 40, ..SHORT }),
];

/// One server's runs of one load.
#[derive(Clone, Default)]
struct Runs {
    micros: Vec<f64>,
    events: Vec<f64>,
}

pub async fn run() {
    let kinds = Kind::available();
    let names = kinds.iter().map(|kind| kind.name());
    table::head(["Server CPU"].into_iter().chain(names).chain(["Rust SDK ÷ dsh-relay"]));
    let mut totals = vec![(0, 0); kinds.len()];
    let mut count = |index: usize, tally: &Tally| {
        totals[index].0 += tally.broken;
        totals[index].1 += tally.broken + tally.whole.len();
    };
    for (name, load) in LOADS {
        let mut all = vec![Runs::default(); kinds.len()];
        for (index, kind) in in_turns(&kinds) {
            // The peers' cost for a delta grows with the answer, so this would take them minutes.
            if load.deltas <= LONG.deltas || kind == Kind::Relay {
                let (tally, used) = measure(&warm(kind).await, load).await;
                count(index, &tally);
                all[index]
                    .micros
                    .push(used / ((tally.whole.len() + tally.broken) * load.deltas) as f64);
                all[index].events.push(tally.chunks as f64 / tally.whole.len().max(1) as f64);
            }
        }
        print_row(&format!("µs per delta, {name}"), &kinds, &all);
    }

    let mut all = vec![Runs::default(); kinds.len()];
    for (index, kind) in in_turns(&kinds) {
        let server = warm(kind).await;
        let (tally, _) = measure(&server, Load { at_once: 100, answers: 500, ..SHORT }).await;
        count(index, &tally);
        all[index].micros.push(read_back(&server, &tally.whole).await);
    }
    print_row("µs per GetTask, 200-delta answer", &kinds, &all);
    table::row("Streams broken", totals.iter().map(|(broken, all)| format!("{broken} of {all}")));
}

/// Each server with its index, for every run.
pub fn in_turns(kinds: &[Kind]) -> impl Iterator<Item = (usize, Kind)> {
    (0..RUNS).flat_map(|_| kinds.iter().copied().enumerate())
}

fn print_row(name: &str, kinds: &[Kind], all: &[Runs]) {
    let cell = |Runs { micros, events }: &Runs| match (&micros[..], &events[..]) {
        ([], _) => "not run".to_owned(),
        (_, []) => spread(micros),
        _ => format!("{} in {:.0} events", spread(micros), median(events)),
    };
    let of = |kind| kinds.iter().position(|it| *it == kind).map_or(&[][..], |at| &all[at].micros);
    let times = (!of(Kind::Rust).is_empty()).then(|| ratio(of(Kind::Rust), of(Kind::Relay)));
    table::row(name, all.iter().map(cell).chain(times));
}

async fn warm(kind: Kind) -> Server {
    let server = kind.start();
    measure(&server, Load { answers: 40, ..SHORT }).await;
    server
}

async fn measure(server: &Server, load: Load) -> (Tally, f64) {
    let before = cpu(server.pid);
    let tally = load.drive(&server.client).await;
    server.settle().await;
    assert!(tally.broken == 0 || !server.is_relay(), "the relay broke a stream");
    (tally, cpu(server.pid) - before)
}

async fn read_back(server: &Server, task_ids: &[Value]) -> f64 {
    let (before, expected) = (cpu(server.pid), SHORT.expected());
    let reads = repeat(SHORT.at_once, 50_000, SHORT.seconds, async |n| {
        let task = server.client.get(&json!({"id": task_ids[n % task_ids.len()]})).await;
        let parts = items(&task["artifacts"][0]["parts"]).iter().map(|part| text(&part["text"]));
        assert!(parts.collect::<String>() == expected);
    });
    let count = reads.await.len();
    (cpu(server.pid) - before) / count as f64
}
