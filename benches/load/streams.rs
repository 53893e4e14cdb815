//! Server CPU for streamed answers and for reading them back, beside the official servers.

use crate::client::{Load, Tally, repeat};
use crate::servers::{Kind, Server, cpu};
use crate::support::*;
use crate::table::{self, figure};

const SHORT: Load = Load { deltas: 200, pause_ms: 0, at_once: 8, answers: 2000, seconds: 6 };
const LONG: Load = Load { deltas: 2000, answers: 400, ..SHORT };
const LOADS: [(&str, Load); 5] = [
    ("200-delta answers", SHORT),
    ("2,000-delta answers", LONG),
    ("20,000-delta answers", Load { deltas: 20_000, answers: 40, ..SHORT }),
    ("2,000 deltas 1 ms apart", Load { pause_ms: 1, ..LONG }),
    ("the same, one answer at a time", Load { pause_ms: 1, at_once: 1, ..LONG }),
];

pub async fn run() {
    let kinds = Kind::available();
    table::head(["Server CPU"].into_iter().chain(kinds.iter().map(|kind| kind.name())));
    let mut totals = vec![(0, 0); kinds.len()];
    for (name, load) in LOADS {
        let mut cells = Vec::new();
        for (kind, (broken, all)) in kinds.iter().zip(&mut totals) {
            // The peers' cost for a delta grows with the answer, so this would take them minutes.
            if load.deltas > LONG.deltas && *kind != Kind::Relay {
                cells.push("not run".to_owned());
                continue;
            }
            let (tally, used) = measure(&warm(*kind).await, load).await;
            let answers = tally.whole.len() + tally.broken;
            (*broken, *all) = (*broken + tally.broken, *all + answers);
            let events = tally.chunks / tally.whole.len().max(1);
            cells.push(format!("{} ({events})", figure(used / (answers * load.deltas) as f64)));
        }
        table::row(&format!("µs per delta (events per answer), {name}"), cells);
    }

    let mut cells = Vec::new();
    for (kind, (broken, all)) in kinds.iter().zip(&mut totals) {
        let server = warm(*kind).await;
        let (tally, _) = measure(&server, Load { at_once: 100, answers: 500, ..SHORT }).await;
        (*broken, *all) = (*broken + tally.broken, *all + tally.broken + tally.whole.len());
        cells.push(figure(read_back(&server, &tally.whole).await));
    }
    table::row("µs per GetTask, 200-delta answer", cells);
    table::row("Streams broken", totals.iter().map(|(broken, all)| format!("{broken} of {all}")));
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
