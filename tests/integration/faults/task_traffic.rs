//! The A2A callers. Each method sees one task through, and writes down what it was promised.

use std::path::PathBuf;

use fastrand::Rng;
use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;

use super::client::{Client, TASK_HAS_ENDED, pause, results};
use super::ledger::{Ledger, Promise, has_ended, now};
use crate::support::*;

/// Few enough that the callers meet, and their tasks queue.
const CONTEXTS: usize = 8;
const NOT_CANCELABLE: i64 = -32002;
const NO_SUCH_REQUEST: i64 = -32602;

pub struct Tasks<'a> {
    pub client: &'a Client,
    pub ledger: &'a Ledger,
    pub push_url: String,
    pub folder: PathBuf,
}

fn plan(context: String, prompt: &str, answer: String) -> (Value, Promise) {
    let mark = unique();
    let message = in_context(&context, &format!("{prompt}\n{mark}"));
    (message, Promise { context, sent_at: now(), marks: vec![mark], answer, ..Promise::default() })
}

fn any_context(rng: &mut Rng) -> String {
    format!("context-{}", rng.usize(..CONTEXTS))
}

fn plan_words(rng: &mut Rng) -> (Value, Promise) {
    let count = rng.usize(5..60);
    plan(any_context(rng), &format!("@stream {count} {}", rng.u8(..20)), numbered(count))
}

fn at_once(message: &Value) -> Value {
    json!({"message": message, "configuration": {"returnImmediately": true}})
}

impl Tasks<'_> {
    pub async fn blocking(&self, rng: &mut Rng) {
        let (message, promise) = plan_words(rng);
        let task = self.send(json!({"message": message})).await;
        assert!(has_ended(&task), "a blocking call came back early: {task}");
        assert_eq!(self.send(at_once(&message)).await["id"], task["id"], "a repeat made a task");
        self.record(&task, promise);
    }

    pub async fn streaming(&self, rng: &mut Rng) {
        let (message, promise) = plan_words(rng);
        self.stream(message, promise, 0).await;
    }

    /// Does not wait for the end, so only the relay itself can bring the task back after a crash.
    pub async fn pushed(&self, rng: &mut Rng) {
        let (message, promise) = plan_words(rng);
        let path = format!("/{}", promise.marks[0]);
        let (mut params, mut config) =
            (at_once(&message), json!({"url": self.push_url.clone() + &path}));
        let with_the_message = rng.bool();
        if with_the_message {
            params["configuration"]["taskPushNotificationConfig"] = config.clone();
        }
        let task = self.send(params).await;
        if !with_the_message {
            config["taskId"] = task["id"].clone();
            self.client.call("CreateTaskPushNotificationConfig", config, &[]).await.unwrap();
        }
        self.record(&task, Promise { push: Some(path), ..promise });
        pause(400).await;
    }

    pub async fn approved(&self, rng: &mut Rng) {
        let file = self.folder.join(unique());
        let (message, promise) =
            plan(any_context(rng), &guarded_write(&file), "tool said: ".into());
        let mut task = self.send(json!({"message": message})).await;
        eventually("the approval is taken", async || {
            task = self.client.watch(&task, |task| state(task) == "INPUT_REQUIRED").await;
            if !has_ended(&task) {
                pause(rng.u64(..500)).await;
                let data = json!({"requestId": status_data(&task)["requestId"], "outcome": "allowed-once"});
                // A reply whose answer was lost may have counted, and dsh may have died since.
                let refusals = [NO_SUCH_REQUEST, TASK_HAS_ENDED];
                let _ = self.client.call("SendMessage", at_once(&to(&task, data)), &refusals).await;
            }
            has_ended(&task)
        })
        .await;
        self.record(&task, Promise { file: Some(file), ..promise });
    }

    pub async fn steered(&self, rng: &mut Rng) {
        let (message, mut promise) = plan(any_context(rng), "@stream 40 20", numbered(40));
        let task = self.send(at_once(&message)).await;
        self.client.watch(&task, |task| !answer(task).is_empty()).await;
        pause(rng.u64(..900)).await;
        let mark = unique();
        let steering = at_once(&to(&task, format!("@stream 3\n{mark}")));
        if self.client.call("SendMessage", steering, &[TASK_HAS_ENDED]).await.is_ok() {
            promise.marks.push(mark);
            promise.answer += &format!("\n\n{}", numbered(3));
        } else {
            promise.refused.push(mark);
        }
        self.record(&self.client.watch(&task, |_| false).await, promise);
    }

    pub async fn canceled(&self, rng: &mut Rng) {
        let (message, promise) = plan_words(rng);
        let task = self.send(at_once(&message)).await;
        pause(rng.u64(..600)).await;
        let canceled =
            self.client.call("CancelTask", json!({"id": task["id"]}), &[NOT_CANCELABLE]).await;
        let may_be_canceled = canceled.is_ok();
        self.record(&canceled.unwrap_or(task), Promise { may_be_canceled, ..promise });
    }

    /// A long answer, with a reader who takes nothing for a while and a browser that never does.
    pub async fn stalled(&self, rng: &mut Rng) {
        let session = self.client.create_session().await;
        let url = self.client.relay.url.replace("http", "ws") + "/dsh/api/remote.mux";
        let args = json!({"request": {"address": address(&session), "assistantStream": true}});
        let connect = async || {
            let (mut socket, _) = tokio_tungstenite::connect_async(&url).await.ok()?;
            // Several streams, to fill the kernel's buffers too.
            for id in 0..10 {
                let open = json!({"type": "open", "streamId": id.to_string(), "endpoint": "session/follow", "payload": {"args": args}});
                socket.send(Message::text(open.to_string())).await.ok()?;
            }
            Some(socket)
        };
        let _browser = self.client.insist(&args, connect).await;
        let (message, promise) = plan(session, "@stream 2500", numbered(2500));
        self.stream(message, promise, rng.u64(3000..6000)).await;
    }

    async fn send(&self, params: Value) -> Value {
        self.client.call("SendMessage", params, &[]).await.unwrap()["task"].take()
    }

    /// Whatever breaks, each stream must spell the answer from its start with no gap or repeat.
    async fn stream(&self, message: Value, promise: Promise, mut stall: u64) {
        let (params, mut id) = (json!({"message": message}), None);
        let read = async || {
            let response = self.client.open("SendStreamingMessage", &params).await?;
            pause(std::mem::take(&mut stall)).await;
            let mut events = results(response);
            let mut task = events.next().await?["task"].take();
            assert_eq!(*id.get_or_insert(task["id"].clone()), task["id"], "a repeat made a task");
            let mut words = answer(&task);
            while !has_ended(&task) {
                let event = events.next().await?;
                if let Some(update) = event.get("artifactUpdate") {
                    if update["append"] != true {
                        words.clear();
                    }
                    words += text(&update["artifact"]["parts"][0]["text"]);
                } else {
                    task["status"] = event["statusUpdate"]["status"].clone();
                }
                assert!(promise.answer.starts_with(&words), "{} streamed {words}", task["id"]);
            }
            assert!(
                state(&task) != "COMPLETED" || words == promise.answer,
                "{task} streamed {words}"
            );
            Some(task)
        };
        let task = self.client.insist(&params, read).await;
        self.record(&task, promise);
    }

    fn record(&self, task: &Value, promise: Promise) {
        let (id, told) = (text(&task["id"]).into(), has_ended(task).then(|| state(task).into()));
        self.ledger.borrow_mut().tasks.push(Promise { id, told, ..promise });
    }
}
