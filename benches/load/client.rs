//! Asks for answers, and checks that each is whole.

use std::cell::Cell;
use std::time::{Duration, Instant};

use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::BoxStream;

use crate::support::*;

/// One stream that is being read.
pub struct Reading {
    events: BoxStream<'static, Option<Value>>,
    pub task_id: Value,
    pub text: String,
    /// The events that carried text.
    pub chunks: usize,
    is_completed: bool,
}

impl Reading {
    pub async fn begin(client: &A2a, message: Value) -> Self {
        let response = client.post("SendStreamingMessage", json!({"message": message})).await;
        let events = response
            .bytes_stream()
            .eventsource()
            .map(|event| serde_json::from_str(&event.ok()?.data).ok());
        Self {
            events: events.boxed(),
            task_id: Value::Null,
            text: String::new(),
            chunks: 0,
            is_completed: false,
        }
    }

    /// False at the stream's end.
    pub async fn read(&mut self) -> bool {
        let Some(Some(response)) = self.events.next().await else { return false };
        let event = &response["result"];
        if let Some(task) = event.get("task") {
            self.task_id = task["id"].clone();
        }
        if let Some(update) = event.get("artifactUpdate") {
            if update["append"] != true {
                self.text.clear();
            }
            self.text.extend(
                items(&update["artifact"]["parts"]).iter().filter_map(|part| part["text"].as_str()),
            );
            self.chunks += 1;
        }
        self.is_completed = event["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED";
        true
    }

    pub async fn finish(mut self) -> Self {
        while self.read().await {}
        self
    }

    pub fn is_whole(&self, expected: &str) -> bool {
        self.is_completed && self.text == expected
    }
}

#[derive(Clone, Copy)]
pub struct Load {
    pub deltas: usize,
    pub pause_ms: u32,
    pub at_once: usize,
    /// No answer is begun after that many, or after that long.
    pub answers: usize,
    pub seconds: u64,
}

#[derive(Default)]
pub struct Tally {
    pub whole: Vec<Value>,
    pub broken: usize,
    /// Of the whole answers.
    pub chunks: usize,
}

impl Load {
    pub fn expected(self) -> String {
        (0..self.deltas).map(padded_word).collect()
    }

    /// Each answer is a new task in a new context.
    pub async fn drive(self, client: &A2a) -> Tally {
        let (prompt, expected) =
            (format!("@stream {} {}", self.deltas, self.pause_ms), self.expected());
        let outcomes = repeat(self.at_once, self.answers, self.seconds, async |_| {
            let reading = Reading::begin(client, message(&prompt)).await.finish().await;
            reading.is_whole(&expected).then_some((reading.task_id, reading.chunks))
        });
        let mut tally = Tally::default();
        for outcome in outcomes.await {
            match outcome {
                Some((task_id, chunks)) => {
                    tally.whole.push(task_id);
                    tally.chunks += chunks;
                }
                None => tally.broken += 1,
            }
        }
        tally
    }
}

/// Does the work up to `times` times, for up to that many seconds. It is told its number.
pub async fn repeat<T>(
    at_once: usize,
    times: usize,
    seconds: u64,
    work: impl AsyncFn(usize) -> T,
) -> Vec<T> {
    let (begun, end) = (Cell::new(0), Instant::now() + Duration::from_secs(seconds));
    let worker = async |_| {
        let mut results = Vec::new();
        while begun.get() < times && Instant::now() < end {
            results.push(work(begun.replace(begun.get() + 1)).await);
        }
        results
    };
    join_all((0..at_once).map(worker)).await.into_iter().flatten().collect()
}
