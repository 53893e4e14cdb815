//! Large files and webhooks: the relay's peak memory, what it writes, and what other streams notice.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures_util::future::join_all;
use reqwest::{Body, Method};

use crate::servers::{bytes_written, cpu, peak_memory, settle};
use crate::support::*;
use crate::table::{self, figure, quantile};
use crate::timing::{delays_of_one_answer, timing_model};

const MB: usize = 1_000_000;

pub async fn run() {
    table::head([
        "Load",
        "Peak MiB",
        "Longest delay in ms, another dsh",
        "The same dsh",
        "Outcome",
    ]);
    beside_streams("None", async |_| {
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        String::new()
    })
    .await;
    let sends = Vec::from_iter((0..6).map(|_| send_body(attach(message("read"), &noise(20 * MB)))));
    beside_streams("Six 20 MB sends at once, then four listings at once", async |relay| {
        join_all(sends.into_iter().map(|body| send(relay, body))).await;
        let listed = join_all((0..4).map(|_| list_all(relay))).await;
        format!("{} MB in each listing", listed[0] / MB)
    })
    .await;
    let events = events_of_30_mb();
    beside_streams("64 webhooks of 30 MB at once", async |relay| {
        let statuses = join_all((0..64).map(|n| post_webhook(relay, n, events.clone()))).await;
        settle(relay).await;
        assert!(statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
        format!("{} taken, the rest 429", statuses.iter().filter(|it| **it == 200).count())
    })
    .await;
    steer().await;
    gap().await;
}

/// One stream shares the load's dsh, and one only the relay. Their clients have a thread of their own.
async fn beside_streams(name: &str, load: impl AsyncFnOnce(&Relay) -> String) {
    let setup = Setup::launching().with_second_agent().env("DEEPSEEK_BASE_URL", &timing_model());
    let (relay, is_done) = (setup.start(), Arc::new(AtomicBool::new(false)));
    let agents = |url: &str| ["second", "default"].map(|id| A2a::new(url).agent(id));
    join_all(agents(&relay.url).iter().map(delays_of_one_answer)).await;
    let (url, has_ended) = (relay.url.clone(), is_done.clone());
    let listening = std::thread::spawn(move || {
        let listen = async |agent: A2a| {
            let mut delays = Vec::new();
            while !has_ended.load(Ordering::Relaxed) {
                delays.extend(delays_of_one_answer(&agent).await);
            }
            format!(
                "{} (p99 {})",
                figure(delays.iter().copied().fold(0.0, f64::max)),
                figure(quantile(delays, 0.99))
            )
        };
        actix::System::new().block_on(join_all(agents(&url).map(listen)))
    });
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let outcome = load(&relay).await;
    is_done.store(true, Ordering::Relaxed);
    let (delays, peak) =
        (listening.join().unwrap(), figure(peak_memory(relay.process.0.id()) / 1024.0));
    table::row(name, [peak].into_iter().chain(delays).chain([outcome]));
}

fn send_body(message: Value) -> String {
    json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}})
        .to_string()
}

async fn send(relay: &A2a, body: String) {
    let response = relay.request(Method::POST, "/a2a").body(body).send().await.unwrap();
    let (length, end) = read_through(response).await;
    assert!(length > 26 * MB && end.contains("completed"), "{end}");
}

/// Its length, and its last bytes. Parsing it all would take the cores that the relay is measured on.
async fn read_through(mut response: reqwest::Response) -> (usize, String) {
    let (mut length, mut end) = (0, Vec::new());
    while let Some(chunk) = response.chunk().await.unwrap() {
        length += chunk.len();
        end.extend_from_slice(&chunk[chunk.len().saturating_sub(2000)..]);
        end.drain(..end.len().saturating_sub(2000));
    }
    (length, String::from_utf8_lossy(&end).into())
}

/// Returns the bytes of all pages.
async fn list_all(relay: &A2a) -> usize {
    let (mut token, mut bytes) = (String::new(), 0);
    while bytes == 0 || !token.is_empty() {
        let (length, end) =
            read_through(relay.post("ListTasks", json!({"pageToken": token})).await).await;
        token = end.split_once(r#""nextPageToken":""#).unwrap().1.split('"').next().unwrap().into();
        bytes += length;
    }
    assert!(bytes > 6 * 26 * MB);
    bytes
}

fn events_of_30_mb() -> Bytes {
    let (mut log, words) = (Log::new(""), "Some words of a message. ".repeat(388));
    (0..3000).for_each(|_| _ = log.says(&unique(), &words));
    format!("{}}}", Value::from(log.events)).into()
}

async fn post_webhook(relay: &A2a, number: usize, events: Bytes) -> u16 {
    let head =
        Bytes::from(format!(r#"{{"session":{},"events":"#, Log::new(&format!("s{number}")).header));
    let request = relay
        .request(Method::POST, "/webhooks/dsh")
        .header("content-length", head.len() + events.len());
    let body =
        Body::wrap_stream(futures_util::stream::iter([head, events].map(Ok::<_, Infallible>)));
    request.body(body).send().await.unwrap().status().as_u16()
}

async fn steer() {
    table::head(["KB that the relay writes for a steer", ""]);
    let relay = Setup::launching().start();
    let agent = relay.agent("default");
    for count in [0, 5] {
        // This keeps the task working, and has it write nothing.
        let task = agent.submit(message("@stream 2 600000")).await;
        agent.when(&task, |task| state(task) == "WORKING").await;
        for _ in 0..count {
            agent.submit(attach(to(&task, "more"), &noise(20 * MB))).await;
        }
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        let before = bytes_written(relay.process.0.id());
        agent.submit(to(&task, "short")).await;
        settle(&relay).await;
        let written = bytes_written(relay.process.0.id()) - before;
        table::row(&format!("With {count} files of 20 MB in the task"), [figure(written / 1e3)]);
        agent.cancel(&task).await;
    }
}

async fn gap() {
    const EVENTS: usize = 50_000;
    table::head(["Events held behind a gap", "Seconds of CPU"]);
    let (relay, mut log) = (Setup::without_dsh().start(), Log::new("s"));
    (0..=3 * EVENTS).for_each(|_| _ = log.user(&unique(), "Some words of a message."));
    for round in 0..3 {
        let before = cpu(relay.process.0.id());
        for start in (1 + round * EVENTS..=(round + 1) * EVENTS).step_by(500) {
            assert_eq!(relay.deliver(log.batch(start..start + 500)).await, 500);
        }
        let seconds = (cpu(relay.process.0.id()) - before) / 1e6;
        table::row(&format!("{} to {}", round * EVENTS, (round + 1) * EVENTS), [figure(seconds)]);
    }
    assert_eq!(relay.metric("journal_gaps").await, 1.0);
}
