//! A model that sends the time in each delta, and a client that sees how late each one is.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::client::Reading;
use crate::support::*;

const TIMED_DELTAS: usize = 1000;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn now_ms() -> f64 {
    START.elapsed().as_secs_f64() * 1e3
}

pub async fn delays_of_one_answer(agent: &A2a) -> Vec<f64> {
    let mut asked = message("now");
    asked["metadata"] = json!({"dshAgent": {"answers": "deltas"}});
    let (mut reading, mut delays, mut seen) = (Reading::begin(agent, asked).await, Vec::new(), 0);
    while reading.read().await {
        let (now, fresh) =
            (now_ms(), &reading.text[std::mem::replace(&mut seen, reading.text.len())..]);
        delays.extend(fresh.split_whitespace().map(|sent| now - sent.parse::<f64>().unwrap()));
    }
    assert_eq!(delays.len(), TIMED_DELTAS);
    delays
}

/// A model whose every delta is the time at which it was sent, 5 ms after the one before.
pub fn timing_model() -> String {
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
