//! Readers who join late, leave early or stop reading.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

#[tokio::test]
async fn a_subscriber_who_joins_at_any_moment_assembles_the_stored_answer() {
    let relay = Setup::attached().start();
    // A retry that withdraws text, then a second step, then a wait that keeps the task open for all.
    let mut events = relay.stream(message("@flaky")).await;
    let task = events.task().await;
    let is_waiting = std::cell::Cell::new(false);
    let steer = async {
        events.answering().await;
        relay.submit(to(&task, "@stream 150 10")).await;
        events.until(|events| events.answer().contains("w1 ")).await;
        relay.send(to(&task, colour_question())).await;
        is_waiting.set(true);
    };
    let join = async {
        let mut subscribers = Vec::new();
        while !is_waiting.get() {
            subscribers.push(relay.subscribe(&task).await);
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
        subscribers
    };
    let (_, subscribers) = tokio::join!(steer, join);
    let stored = answer(&relay.send(to(&task, "blue")).await);
    assert!(
        stored.starts_with(&format!("second try\n\n{}\n\ntool said", numbered(150))),
        "{stored}"
    );

    let mut joined_at = std::collections::HashSet::new();
    for subscriber in subscribers {
        let mut subscriber = subscriber.end().await;
        assert_eq!(
            (subscriber.answer(), state(subscriber.closing())),
            (stored.clone(), "COMPLETED")
        );
        joined_at.insert(answer(&subscriber.task().await));
    }
    assert!(joined_at.len() > 2, "the subscribers did not join at different moments");
}

#[tokio::test]
async fn a_client_that_disconnects_does_not_stop_its_task() {
    let relay = Setup::attached().start();
    let task = relay.stream(message("@stream 40 50")).await.answering().await;
    eventually("the stream is closed", async || relay.metric("open_streams").await == 0.0).await;
    let task = relay.settled(&task).await;
    assert_eq!((state(&task), answer(&task)), ("COMPLETED", numbered(40)));
}

#[tokio::test]
async fn a_subscriber_who_stops_reading_holds_up_nobody_and_misses_no_text() {
    const DELTAS: usize = 60_000;
    let relay = Setup::attached().start();
    // The task waits behind this one until both subscribers are there.
    let blocker = relay.send(message(&colour_question())).await;
    let task = relay.submit(after(&blocker, &format!("@stream {DELTAS}"))).await;
    // A small window and a large echoed id make the socket fill within the first events.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stalled = socket.connect(relay.url["http://".len()..].parse().unwrap()).await.unwrap();
    let id = "i".repeat(2_000_000);
    let body = json!({"jsonrpc": "2.0", "id": id, "method": "SubscribeToTask", "params": {"id": task["id"]}}).to_string();
    let head = format!(
        "POST /a2a HTTP/1.0\r\nHost: localhost\r\nA2A-Version: 1.0\r\nContent-Length: {}",
        body.len()
    );
    stalled.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
    stalled.readable().await.unwrap();

    let reading = relay.subscribe(&task).await;
    relay.cancel(&blocker).await;
    let reading = reading.end().await;
    assert!(reading.answer() == numbered(DELTAS));
    assert_eq!(
        relay.metric("open_streams").await,
        1.0,
        "the stalled stream had room for everything"
    );

    let mut received = String::new();
    stalled.read_to_string(&mut received).await.unwrap();
    let events = received.lines().filter_map(|line| line.strip_prefix("data: "));
    let events: Vec<Value> = events.map(|event| serde_json::from_str(event).unwrap()).collect();
    let chunks = events.iter().filter_map(|event| {
        event["result"]["artifactUpdate"]["artifact"]["parts"][0]["text"].as_str()
    });
    assert!(chunks.collect::<String>() == reading.answer());
    assert_eq!(state(&events.last().unwrap()["result"]["statusUpdate"]), "COMPLETED");
    // What waited was merged, so it took the memory of the text and not of its deltas.
    assert!(events.len() < 50, "{} events", events.len());
}

#[tokio::test]
async fn silent_streams_and_blocking_calls_are_kept_alive() {
    let relay = Setup::attached().start();
    let params = || json!({"message": message("@stream 1 4500")});
    let body = async |method| relay.post(method, params()).await.text().await.unwrap();
    let (stream, blocking) = tokio::join!(body("SendStreamingMessage"), body("SendMessage"));
    assert!(stream.matches("\n: keep-alive\n").count() >= 2, "{stream}");
    assert!(blocking.starts_with("  "), "{blocking}");
    assert_eq!(answer(&serde_json::from_str::<Value>(&blocking).unwrap()["result"]["task"]), "w0 ");
}
