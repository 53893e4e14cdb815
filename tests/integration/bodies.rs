//! The memory that all request bodies share.

use futures_util::future::join_all;
use reqwest::{Method, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const BODY_BYTES: usize = 2_000_000;

fn batch() -> String {
    let mut body = Log::new(&unique()).says("a", "x").batch(..).to_string();
    body.push_str(&" ".repeat(BODY_BYTES - body.len()));
    body
}

async fn post(relay: &Relay) -> Response {
    relay.request(Method::POST, "/webhooks/dsh").body(batch()).send().await.unwrap()
}

/// Sends all of a batch but its last space.
async fn stall(relay: &Relay) -> TcpStream {
    let mut socket = TcpStream::connect(&relay.url["http://".len()..]).await.unwrap();
    let head = format!(
        "POST /webhooks/dsh HTTP/1.1\r\nHost: localhost\r\nContent-Length: {BODY_BYTES}\r\n\r\n"
    );
    socket.write_all((head + &batch()[..BODY_BYTES - 1]).as_bytes()).await.unwrap();
    socket
}

async fn finish(mut socket: TcpStream) -> String {
    let mut status = [0; 12];
    socket.write_all(b" ").await.unwrap();
    socket.read_exact(&mut status).await.unwrap();
    String::from_utf8_lossy(&status[9..]).into()
}

#[tokio::test]
async fn slow_senders_hold_no_memory_and_a_crowd_gets_429() {
    let limits = format!("[limits]\nbody_bytes = {BODY_BYTES}\nbody_memory_bytes = {BODY_BYTES}");
    let relay = Setup::attached().config(&limits).start();
    let drafts = relay.folder().join("data/files/_drafts");
    let have_moved_to_disk = async |count: usize| {
        let least = (count * (BODY_BYTES - 1)) as u64;
        eventually("they are on disk", async || bytes_below(&drafts) >= least).await;
        assert_eq!(relay.metric("body_memory_bytes").await, 0.0);
    };
    let mut stalled = join_all((0..5).map(|_| stall(&relay))).await;
    have_moved_to_disk(5).await;
    // Each of these needs all the memory that large bodies have, so they take turns.
    assert!(join_all((0..4).map(|_| post(&relay))).await.iter().all(|it| it.status() == 200));

    // The disk takes ten times as much.
    stalled.extend(join_all((0..5).map(|_| stall(&relay))).await);
    have_moved_to_disk(10).await;
    let late = stall(&relay).await;
    // It has memory for only a second, which a busy machine can miss.
    let (began, patience) = (std::time::Instant::now(), std::time::Duration::from_secs(5));
    eventually("it is being read", async || {
        relay.metric("body_memory_bytes").await > 0.0 || began.elapsed() > patience
    })
    .await;
    eventually("its memory is taken back", async || relay.metric("body_memory_bytes").await == 0.0)
        .await;
    assert_eq!(finish(late).await, "429");
    assert_eq!(relay.metric("bodies_refused_total").await, 1.0);
    assert_eq!(answer(&relay.send(message("small")).await), "echo: small");

    assert_eq!(join_all(stalled.into_iter().map(finish)).await, ["200"; 10]);
    assert_eq!((relay.metric("body_memory_bytes").await, bytes_below(&drafts)), (0.0, 0));
}
