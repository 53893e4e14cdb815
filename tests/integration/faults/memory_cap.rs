//! Input far past each limit of `docs/configuration.md`, to a relay that dies if it takes it in.

use std::io::{self, Read, Write};
use std::net::TcpListener;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::future::join_all;
use reqwest::{Method, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const CAP_MIB: usize = 400;
const BODY_BYTES: usize = 32 << 20;

fn capped(setup: Setup) -> Relay {
    // Each thread's stack counts against the cap, and there is a worker for each core.
    let one_core = r#""$(taskset -pc $$ | sed 's/.*[ ,-]//')""#;
    // So would the address space that the allocator maps ahead of any use.
    let lazily = "export MIMALLOC_ARENA_EAGER_COMMIT=0";
    let script =
        format!(r#"{lazily}; ulimit -d {} && exec taskset -c {one_core} "$@""#, CAP_MIB << 10);
    setup.under(&script).start()
}

async fn assert_lives(relay: &A2a) {
    assert_eq!(answer(&relay.send(message("alive")).await), "echo: alive");
}

async fn assert_refused(response: Response, status: u16, why: &str) {
    let (found, body) = (response.status(), response.text().await.unwrap());
    assert_contains(body, why);
    assert_eq!(found, status);
}

async fn post(relay: &A2a, path: &str, body: impl Into<reqwest::Body>) -> Response {
    relay.request(Method::POST, path).body(body).send().await.unwrap()
}

async fn begin_post(relay: &A2a, path: &str, header: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&relay.url["http://".len()..]).await.unwrap();
    let head =
        format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nA2A-Version: 1.0\r\n{header}\r\n\r\n");
    socket.write_all(head.as_bytes()).await.unwrap();
    socket
}

/// Fills the body's limit with a list of zeros, where `template` has `"LIST"`.
fn with_zeros(template: Value) -> String {
    let zeros = format!("[{}0]", "0,".repeat(BODY_BYTES / 2 - 1000));
    template.to_string().replace("\"LIST\"", &zeros)
}

const ROUTES: [&str; 4] =
    ["/a2a", "/a2a/rest/message:send", "/dsh/api/session/prompt", "/webhooks/dsh"];

#[tokio::test]
async fn the_cap_is_real() {
    let mut relay = capped(Setup::without_dsh().set("limits.body_bytes", "1000000000"));
    let mut socket = begin_post(&relay, "/webhooks/dsh", "Content-Length: 1000000000").await;
    let mut flood = tokio::io::repeat(b' ').take(2 * (CAP_MIB << 20) as u64);
    assert!(tokio::io::copy(&mut flood, &mut socket).await.is_err());
    assert!(!relay.process.wait().success());
    assert_contains(relay.log(), "memory allocation");
}

#[tokio::test]
async fn bodies_and_downloads_without_end_are_cut_off() {
    let relay = capped(Setup::attached().set("server.allow_private_urls", "true"));
    for path in ROUTES {
        let (mut reader, mut writer) =
            begin_post(&relay, path, "Transfer-Encoding: chunked").await.into_split();
        let chunk = format!("100000\r\n{}\r\n", " ".repeat(1 << 20));
        let flood = async {
            while writer.write_all(chunk.as_bytes()).await.is_ok() {}
            std::future::pending().await
        };
        let mut status = [0; 12];
        tokio::select! {
            read = reader.read_exact(&mut status) => assert!(read.is_ok(), "{path}: {read:?}"),
            () = flood => {}
        }
        assert_eq!(&status, b"HTTP/1.1 413", "{path}");
    }

    let mut member = GzEncoder::new(Vec::new(), Compression::default());
    member.write_all(&[b' '; 1 << 20]).unwrap();
    let gzipped = member.finish().unwrap().repeat(4 * CAP_MIB);
    let request = relay.request(Method::POST, "/webhooks/dsh").header("content-encoding", "gzip");
    assert_refused(request.body(gzipped).send().await.unwrap(), 413, "limits.body_bytes").await;

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/endless", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept()?;
        let _request = socket.read(&mut [0; 4096])?;
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        io::copy(&mut io::repeat(0), &mut socket)
    });
    assert_contains(
        relay.refused(with_parts(json!([{"url": url}]))).await,
        "limits.download_bytes",
    );
    assert_lives(&relay).await;
}

#[tokio::test]
async fn requests_that_would_swell_when_parsed_are_refused() {
    let relay = capped(Setup::attached());
    let wide = Bytes::from(with_zeros(json!({"params": "LIST"})));
    let deep = Bytes::from("[".repeat(BODY_BYTES));
    for (path, status) in ROUTES.into_iter().zip([200, 400, 200]) {
        assert_refused(post(&relay, path, wide.clone()).await, status, "more than 1000000").await;
        assert_refused(post(&relay, path, deep.clone()).await, status, "deeper than 64").await;
    }
    let parts = with_parts(vec![json!({"text": "x"}); 300_000].into());
    assert_contains(relay.refused(parts).await, "1 to 256 parts");
    let long_id = in_context(&"c".repeat(BODY_BYTES - 1000), "hi");
    assert_contains(relay.refused(long_id).await, "at most 1024 bytes");
    assert_lives(&relay).await;
}

#[tokio::test]
async fn a_webhook_that_would_swell_when_parsed_is_refused() {
    let relay = capped(Setup::attached());
    let wide = with_zeros(Log::new("wide").model("a", "LIST".into()).batch(..));
    assert_refused(post(&relay, "/webhooks/dsh", wide).await, 413, "more than 1000000").await;
    let deep = "[".repeat(BODY_BYTES);
    assert_refused(post(&relay, "/webhooks/dsh", deep).await, 413, "more than 1000000").await;
    // Text is one value, whatever it looks like.
    let long = Log::new("long").says("a", &"\",".repeat(1_100_000)).batch(..);
    assert_eq!(relay.deliver(long).await, 1);
    assert_lives(&relay).await;
}

#[tokio::test]
async fn a_crowd_past_each_count_is_turned_away() {
    let limits =
        "[limits]\nopen_streams = 1\nlive_sessions = 1\nqueued_tasks = 1\nopen_sockets = 1";
    let relay = capped(Setup::attached().with_tokens().config(limits));
    let ann = relay.caller("ann");
    let mut events = ann.stream(message("@stream 100000 200")).await;
    let running = events.answering().await;
    let queued = ann.submit(after(&running, "queued")).await;
    for (limit, context, at_once) in [
        ("limits.open_streams", text(&running["contextId"]), false),
        ("limits.queued_tasks", text(&running["contextId"]), true),
        ("limits.live_sessions", "another", true),
    ] {
        let params = || json!({"message": in_context(context, "hi"), "configuration": {"returnImmediately": at_once}});
        for response in join_all((0..100).map(|_| ann.post("SendMessage", params()))).await {
            assert_refused(response, 429, limit).await;
        }
    }

    let mut socket = ann.socket().await;
    let sockets = join_all((0..100).map(|_| ann.dial("?token=ann-secret", &[]))).await;
    assert!(sockets.into_iter().all(|socket| socket.err() == Some(429)));
    for id in 0..300 {
        let first = socket.open(&id.to_string(), "$events", json!({})).await;
        assert_eq!(first.to_string().contains("256 streams are open"), id >= 256, "{first}");
    }

    let (hook, header) =
        (relay.caller("hook"), "Authorization: Bearer hook-secret\r\nContent-Length: 33554432");
    let mut stalled = join_all((0..100).map(|_| begin_post(&hook, "/webhooks/dsh", header))).await;
    eventually("the intake is full", async || {
        // A probe that overtakes the crowd holds a slot, and leaves it free for the next probe.
        stalled.push(begin_post(&hook, "/webhooks/dsh", header).await);
        post(&hook, "/webhooks/dsh", "[]").await.status() == 429
    })
    .await;
    drop(stalled);

    ann.cancel(&running).await;
    events.end().await;
    assert_eq!(answer(&ann.settled(&queued).await), "echo: queued");
}

#[tokio::test]
async fn a_token_past_its_share_and_a_full_journal_are_refused() {
    let limits = "journal.max_bytes = 1000\n[limits]\nrunning_tasks = 1\nrequests_per_minute = 30";
    let relay = capped(Setup::attached().with_tokens().config(limits));
    let (ann, hook) = (relay.caller("ann"), relay.caller("hook"));
    ann.send(message(&colour_question())).await;
    let large = "x".repeat(4 << 20);
    let surplus = ann.post("SendMessage", json!({"message": message(&large)})).await;
    assert_refused(surplus, 429, "limits.running_tasks").await;
    let flood = join_all((0..200).map(|_| ann.post("ListTasks", json!({})))).await;
    let refused = flood.into_iter().find(|response| response.status() != 200).unwrap();
    assert_refused(refused, 429, "limits.requests_per_minute").await;
    let batch = Log::new("s").says("a", &large).batch(..).to_string();
    eventually("her turn has filled it", async || {
        relay.caller("admin").metric("journal_bytes").await > 1000.0
    })
    .await;
    assert_refused(post(&hook, "/webhooks/dsh", batch).await, 429, "journal.max_bytes").await;
    assert_lives(&relay.caller("bob")).await;
}

#[tokio::test]
async fn a_presented_file_past_its_limit_is_not_read() {
    let relay = capped(Setup::attached());
    let first = relay.send(message("hi")).await;
    std::fs::File::create(relay.workspace(&first).join("sparse"))
        .unwrap()
        .set_len(2 << 30)
        .unwrap();
    let task =
        relay.send(after(&first, &tool("present", json!({"files": [{"path": "sparse"}]})))).await;
    assert_contains(&task["metadata"]["notDelivered"], "limits.presented_file_bytes");
    assert_lives(&relay).await;
}

#[tokio::test]
async fn a_browser_that_reads_nothing_is_given_up() {
    let relay = capped(Setup::attached());
    let (session, mut stalled) = (relay.create().await, relay.socket().await);
    relay.send(in_context(&session, &format!("@count {}", "x".repeat(200_000)))).await;
    // Each snapshot holds the prompt, so together they are several times the buffer.
    let payload = json!({"args": {"request": {"address": address(&session)}}});
    for id in 0..100 {
        let open = json!({"type": "open", "streamId": id.to_string(), "endpoint": "session/follow", "payload": payload});
        stalled.send(open).await;
    }
    eventually("it is given up", async || relay.metric("stalled_sockets_total").await == 1.0).await;
    assert_contains(stalled.closure().await.1, "limits.socket_buffer_bytes");
    assert_lives(&relay).await;
}
