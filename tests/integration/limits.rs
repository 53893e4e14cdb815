//! Each stated limit gives a quick refusal that names it, and costs nothing that was accepted.

use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

async fn assert_busy(relay: &A2a, method: &str, params: Value, limit: &str) {
    let response = relay.post(method, params).await;
    assert_eq!(response.status(), 429);
    assert!(response.headers().contains_key("retry-after"));
    assert_contains(response.text().await.unwrap(), limit);
}

#[tokio::test]
async fn a_body_over_32_mib_is_refused_before_it_is_read() {
    let relay = Setup::attached().start();
    let mut socket = tokio::net::TcpStream::connect(&relay.url["http://".len()..]).await.unwrap();
    let head = format!(
        "POST /a2a HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n",
        (32 << 20) + 1
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    let mut response = vec![0; 1024];
    let count = socket.read(&mut response).await.unwrap();
    let response = String::from_utf8_lossy(&response[..count]);
    assert!(response.starts_with("HTTP/1.1 413"), "{response}");
    assert_contains(response, "33554432 bytes (limits.body_bytes)");

    let list = r#"{"jsonrpc":"2.0","id":1,"method":"ListTasks"}"#;
    let at_limit = list.to_owned() + &" ".repeat((32 << 20) - list.len());
    let response = relay.request(Method::POST, "/a2a").body(at_limit).send().await.unwrap();
    assert_contains(response.text().await.unwrap(), "totalSize");
}

#[tokio::test]
async fn a_body_of_unknown_length_is_cut_off_at_the_limit() {
    let relay = Setup::attached().set("limits.body_bytes", "1000").start();
    let chunks =
        futures_util::stream::iter([" ".repeat(600), " ".repeat(600)].map(Ok::<_, std::io::Error>));
    let request = relay.request(Method::POST, "/a2a").body(reqwest::Body::wrap_stream(chunks));
    assert_eq!(request.send().await.unwrap().status(), 413);
}

#[tokio::test]
async fn the_deepest_data_allowed_survives_the_store() {
    let relay = Setup::attached().start();
    let nested =
        |depth| with_parts(json!([{"data": (0..depth).fold(json!(1), |inner, _| json!([inner]))}]));
    // The request, params, message, parts and part are five of the 64 levels.
    let task = relay.send(nested(59)).await;
    assert_eq!(relay.get(&task).await, task);
    assert_contains(relay.refused(nested(60)).await, "deeper than 64");
    let bomb =
        relay.request(Method::POST, "/a2a").body("[".repeat(1_000_000)).send().await.unwrap();
    assert_contains(bomb.text().await.unwrap(), "deeper than 64");
}

#[tokio::test]
async fn streams_sessions_and_queues_have_limits_that_free_up() {
    let setup = Setup::attached().set("limits.open_streams", "1").set("limits.live_sessions", "1");
    let relay = setup.set("limits.queued_tasks", "1").start();
    let mut events = relay.stream(message("@stream 100000 50")).await;
    let running = events.answering().await;
    let at_once =
        |message| json!({"message": message, "configuration": {"returnImmediately": true}});

    assert_busy(&relay, "SubscribeToTask", json!({"id": running["id"]}), "limits.open_streams")
        .await;
    assert_busy(
        &relay,
        "SendMessage",
        json!({"message": after(&running, "x")}),
        "limits.open_streams",
    )
    .await;
    assert_busy(&relay, "SendMessage", at_once(message("x")), "limits.live_sessions").await;
    let queued = relay.submit(after(&running, "queued")).await;
    let surplus = after(&running, "surplus");
    assert_busy(&relay, "SendMessage", at_once(surplus.clone()), "limits.queued_tasks").await;
    assert_eq!(relay.result("ListTasks", json!({})).await["totalSize"], 2);

    relay.cancel(&running).await;
    events.end().await;
    assert_eq!(answer(&relay.settled(&queued).await), "echo: queued");
    assert_eq!(answer(&relay.send(surplus).await), "echo: surplus");
    // An idle session gives way to a new one, and comes back with its history.
    for message in [message("@count"), after(&running, "@count")] {
        let params = json!({"message": message});
        eventually("there is room", async || {
            relay.post("SendMessage", params.clone()).await.status() == 200
        })
        .await;
        assert_eq!(answer(&relay.send(message).await), "prompts seen: 1");
    }
}

#[tokio::test]
async fn a_token_that_asks_too_often_is_told_when_to_come_back() {
    let relay = Setup::attached().with_tokens().set("limits.requests_per_minute", "1").start();
    let ann = relay.caller("ann");
    ann.listed(json!({})).await;
    for response in [
        ann.post("ListTasks", json!({})).await,
        ann.fetch("/a2a/rest/tasks").await,
        ann.post_call("session/list", json!({})).await,
    ] {
        let wait: u32 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
        assert_eq!((response.status().as_u16(), (1..=60).contains(&wait)), (429, true));
        assert_contains(response.text().await.unwrap(), "limits.requests_per_minute");
    }
    assert_eq!(relay.caller("bob").listed(json!({})).await.1, 0);
}

#[tokio::test]
async fn a_tokens_tasks_and_turns_count_against_one_limit() {
    let relay = Setup::attached().with_tokens().set("limits.running_tasks", "2").start();
    let ann = relay.caller("ann");
    let (busy, idle, mut socket) =
        (ann.create().await, ann.create().await, ann.socket().await.watch().await);
    ann.prompt(&busy, &colour_question()).await;
    socket.request().await;
    let waiting = ann.send(message(&colour_question())).await;
    for response in [
        ann.post("SendMessage", json!({"message": message("hi")})).await,
        ann.post_call("session/prompt", json!({"request": prompt_request(&idle, "hi")})).await,
    ] {
        assert_eq!(
            (response.status().as_u16(), response.headers().contains_key("retry-after")),
            (429, true)
        );
        assert_contains(response.text().await.unwrap(), "limits.running_tasks");
    }
    assert_eq!(state(&relay.caller("bob").send(message("hi")).await), "COMPLETED");
    assert_eq!(state(&ann.send(to(&waiting, "red")).await), "COMPLETED");

    let racing =
        (0..6).map(|_| ann.post("SendMessage", json!({"message": message(&colour_question())})));
    let responses = futures_util::future::join_all(racing).await;
    assert_eq!(responses.iter().filter(|response| response.status() == 200).count(), 1);
}

#[tokio::test]
async fn as_many_tasks_as_the_limit_can_be_sent_at_once() {
    let relay = Setup::attached().with_tokens().set("limits.running_tasks", "6").start();
    let ann = relay.caller("ann");
    for _ in 0..4 {
        let tasks = futures_util::future::join_all((0..6).map(|_| ann.send(message("hi")))).await;
        assert!(tasks.iter().all(|task| state(task) == "COMPLETED"));
    }
}
