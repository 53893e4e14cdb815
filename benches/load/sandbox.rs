//! What the sandbox and its proxies cost, with the real dsh: in CPU, and in the delay of a delta.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::client::Reading;
use crate::pairs::{Load, ROUNDS, compare_cpu, short_tasks};
use crate::support::*;
use crate::table::{self, figure, quantile};

const TIMED_DELTAS: usize = 1000;

fn loads() -> impl Iterator<Item = Load> {
    short_tasks().into_iter().chain([
        ("One answer at a time, a delta every 20 ms", 1, 1, "@stream 500 20".into()),
        ("Eight at a time, a delta every 20 ms", 8, 8, "@stream 300 20".into()),
        ("Answers of 20,000 deltas without a pause", 2, 1, "@stream 20000".into()),
    ])
}

/// Both are of `[[agents]]`, so that their dsh has the same plugins.
fn relays(model: &str) -> [Relay; 2] {
    [false, true].map(|is_sandboxed| {
        let agents =
            format!("[{{id = 'a', answers = 'deltas', sandbox.enabled = {is_sandboxed}}}]");
        let setup = Setup::attached().set("dsh.command", dsh_program().to_str().unwrap());
        setup.set("agents", &agents).env("DEEPSEEK_BASE_URL", model).start()
    })
}

pub async fn run() {
    let both = relays(scripted_model_url());
    compare_cpu(&both, |relay| relay.agent("a"), loads()).await;
    drop(both);

    let (both, mut delays) = (relays(&timing_model()), [Vec::new(), Vec::new()]);
    for round in 0..=ROUNDS {
        for (relay, all) in both.iter().zip(&mut delays) {
            all.extend(
                delays_of_one_answer(&relay.agent("a")).await.into_iter().filter(|_| round > 0),
            );
        }
    }
    table::head(["ms from the model to the client", "Without", "With", "Added"]);
    for (name, share) in [("A delta, median", 0.5), ("A delta, p99", 0.99)] {
        let [without, with] = delays.clone().map(|all| quantile(all, share));
        table::row(name, [figure(without), figure(with), format!("{:+.2}", with - without)]);
    }
}

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn now_ms() -> f64 {
    START.elapsed().as_secs_f64() * 1e3
}

async fn delays_of_one_answer(agent: &A2a) -> Vec<f64> {
    let (mut reading, mut delays, mut seen) =
        (Reading::begin(agent, message("now")).await, Vec::new(), 0);
    while reading.read().await {
        let (now, fresh) =
            (now_ms(), &reading.text[std::mem::replace(&mut seen, reading.text.len())..]);
        delays.extend(fresh.split_whitespace().map(|sent| now - sent.parse::<f64>().unwrap()));
    }
    assert_eq!(delays.len(), TIMED_DELTAS);
    delays
}

/// A model whose every delta is the time at which it was sent, 5 ms after the one before.
fn timing_model() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            std::thread::spawn(move || answer_with_times(stream));
        }
    });
    url
}

fn answer_with_times(mut stream: TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let mut request = BufReader::new(stream.try_clone()?);
    let head: Vec<_> =
        (&mut request).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let length =
        head.iter().find_map(|it| it.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let body: Value = serde_json::from_reader(request.take(length.unwrap_or(0)))?;
    stream.write_all(
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n",
    )?;
    let mut send = |event: Value| {
        stream.write_all(format!("event: {}\ndata: {event}\n\n", text(&event["type"])).as_bytes())
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    send(
        json!({"type": "message_start", "message": {"id": unique(), "role": "assistant", "model": body["model"], "content": [], "usage": usage}}),
    )?;
    send(
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
    )?;
    // dsh offers no tools when it asks for a title.
    for _ in 0..if body["tools"][0].is_null() { 1 } else { TIMED_DELTAS } {
        std::thread::sleep(Duration::from_millis(5));
        send(
            json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": format!("{:.3} ", now_ms())}}),
        )?;
    }
    send(json!({"type": "content_block_stop", "index": 0}))?;
    send(json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}))?;
    send(json!({"type": "message_stop"}))
}
