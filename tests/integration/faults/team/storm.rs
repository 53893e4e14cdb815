//! Kills nodes, workers and what the nodes share, and releases a node.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use reqwest::Method;

use super::evidence::Counts;
use super::stage::Stage;
use crate::faults::ledger::now;
use crate::faults::storm::{Fault, Outage, on_timetables, strike};
use crate::support::*;

/// The model's counts at each tenth of a second.
pub type Timeline = Vec<(i64, Counts)>;

#[derive(Debug)]
pub struct Record {
    pub outages: Vec<Outage>,
    /// Of the sandboxes' model.
    pub served: Timeline,
}

pub fn rage(stage: &mut Stage, rng: &mut Rng, length: Duration) -> Record {
    let (mut workers, model) = ((stage.data_dirs(), rng.fork()), &stage.models[0]);
    let Stage { nodes: [first, second], redis, postgres, .. } = stage;
    let (admin, mut stops) = (first.caller("admin"), rng.fork());
    let id = block_on(own_id(second));
    let parts = vec![
        (
            Fault::Relay,
            13,
            strike(
                first,
                move |node| if stops.bool() { node.kill() } else { _ = node.terminate() },
                Relay::start_again,
            ),
        ),
        (
            Fault::Release,
            40,
            strike(second, Relay::kill, move |node| {
                block_on(release(&admin, &id));
                sleep(Duration::from_secs(3));
                node.start_again();
            }),
        ),
        (Fault::Dsh, 13, strike(&mut workers, kill_a_worker, |_| {})),
        (Fault::Postgres, 20, strike(postgres, |it| it.kill(), |it| it.start_again())),
        (Fault::Redis, 20, strike(redis, Redis::kill, Redis::start_again)),
    ];
    std::thread::scope(|scope| {
        let (storm, mut served) = (scope.spawn(|| on_timetables(parts, rng, length)), Vec::new());
        block_on(async {
            while !storm.is_finished() {
                served.push((now(), Counts::of(&[model.served().await])));
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Record { outages: storm.join().unwrap(), served }
    })
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

async fn own_id(node: &Relay) -> String {
    let members = A2a::new(&node.url).caller("admin").fetch("/admin/cluster").await;
    text(&members.json::<Value>().await.unwrap()["thisNode"]).to_owned()
}

/// The node that is asked, and Redis, may be down themselves.
async fn release(admin: &A2a, id: &str) {
    // A client of its own, since connections belong to a runtime.
    let admin = A2a::new(&admin.url).caller("admin");
    let request = || admin.request(Method::POST, &format!("/admin/cluster/{id}/release")).send();
    eventually("it is released", async || request().await.is_ok_and(|it| it.status() == 200)).await;
}

fn kill_a_worker((data_dirs, rng): &mut ([PathBuf; 2], Rng)) {
    let workers = Vec::from_iter(data_dirs.iter().flat_map(|data| workers_of(data)));
    rng.choice(&workers).inspect(|(folder, record)| end_worker(folder, record));
}
