//! A caller who expects the relay to vanish, and then does as the docs say: sends the same again.

use std::cell::Cell;
use std::time::{Duration, Instant};

use eventsource_stream::Eventsource;
use futures_util::{Stream, StreamExt};
use reqwest::{Method, Response};

use super::ledger::has_ended;
use crate::support::*;

pub const TASK_HAS_ENDED: i64 = -32004;
const UNAVAILABLE: i64 = -32603;

pub struct Client {
    pub relay: A2a,
    /// Calls that ended without a clear yes or no.
    pub unclear: Cell<usize>,
}

impl Client {
    pub fn new(relay: A2a) -> Self {
        Self { relay, unclear: Cell::new(0) }
    }

    /// Repeats `attempt` until its outcome is clear.
    pub async fn insist<T>(&self, what: &Value, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
        let started = Instant::now();
        loop {
            if let Some(outcome) = attempt().await {
                return outcome;
            }
            self.unclear.set(self.unclear.get() + 1);
            assert!(started.elapsed() < PATIENCE, "never got an answer to {what}");
            pause(200).await;
        }
    }

    pub async fn post(&self, path: &str, body: &Value) -> Option<Response> {
        let response = self.relay.request(Method::POST, path).json(body).send().await.ok()?;
        let status = response.status().as_u16();
        assert!(matches!(status, 200 | 429 | 503), "{status} for {body}");
        (status == 200).then_some(response)
    }

    pub async fn open(&self, method: &str, params: &Value) -> Option<Response> {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        self.post("/a2a", &body).await
    }

    /// The result, or the code of one of the `refusals`.
    pub async fn call(&self, method: &str, params: Value, refusals: &[i64]) -> Result<Value, i64> {
        let attempt = async || {
            let reply: Value = self.open(method, &params).await?.json().await.ok()?;
            (reply["error"]["code"] != UNAVAILABLE).then_some(reply)
        };
        let mut reply = self.insist(&params, attempt).await;
        let Some(code) = reply["error"]["code"].as_i64() else { return Ok(reply["result"].take()) };
        assert!(refusals.contains(&code), "{method} {params}: {reply}");
        Err(code)
    }

    /// Waits until the task has ended, or `holds`.
    pub async fn watch(&self, task: &Value, holds: impl Fn(&Value) -> bool) -> Value {
        let started = Instant::now();
        loop {
            let task = self.call("GetTask", json!({"id": task["id"]}), &[]).await.unwrap();
            if has_ended(&task) || holds(&task) {
                return task;
            }
            assert!(started.elapsed() < PATIENCE, "this task is stuck: {task}");
            pause(100).await;
        }
    }

    /// A gateway call's `result`, unless the outcome is unclear.
    pub async fn gateway(&self, method: &str, request: &Value) -> Option<Value> {
        let payload = json!({"args": {"request": request}});
        let body =
            json!({"type": "client-request", "rpcId": "1", "method": method, "payload": payload});
        let response = self.post(&format!("/dsh/api/{method}"), &body).await?;
        Some(response.json::<Value>().await.ok()?["result"].take())
    }

    pub async fn create_session(&self) -> String {
        let (id, method) = (unique(), "session/create");
        let request = json!({"sessionId": id});
        let result = self.insist(&request, async || self.gateway(method, &request).await).await;
        assert_eq!(result["ok"], true, "{request}: {result}");
        id
    }
}

/// The results in a stream, until it ends or breaks.
pub fn results(response: Response) -> impl Stream<Item = Value> + Unpin {
    let events = response.bytes_stream().eventsource().map(|event| {
        let mut reply: Value = serde_json::from_str(&event.ok()?.data).unwrap();
        reply.get_mut("result").map(Value::take)
    });
    events.take_while(|result| std::future::ready(result.is_some())).map(Option::unwrap)
}

pub async fn pause(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}
