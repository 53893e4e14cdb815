//! An A2A client that works on plain JSON, so that it shares no type with the code under test.

use eventsource_stream::Eventsource;
use futures_util::stream::{BoxStream, StreamExt};
use reqwest::{Method, RequestBuilder, Response};

use super::*;

#[derive(Clone)]
pub struct A2a {
    pub url: String,
    http: reqwest::Client,
    pub token: Option<String>,
    version: Option<&'static str>,
    /// Of JSON-RPC.
    pub(super) path: String,
    pub(super) binding: Binding,
}

impl A2a {
    pub fn new(url: &str) -> Self {
        Self {
            url: url.to_owned(),
            http: http(),
            token: None,
            version: Some("1.0"),
            path: "/a2a".into(),
            binding: Binding::JsonRpc,
        }
    }

    pub fn caller(&self, name: &str) -> Self {
        Self { token: Some(format!("{name}-secret")), ..self.clone() }
    }

    pub fn agent(&self, id: &str) -> Self {
        self.at(&format!("/agents/{id}"))
    }

    pub fn at(&self, path: &str) -> Self {
        Self { path: path.to_owned(), ..self.clone() }
    }

    /// `None` sends no version header, as 0.3 clients do.
    pub fn version(&self, version: Option<&'static str>) -> Self {
        Self { version, ..self.clone() }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut request = self.http.request(method, format!("{}{path}", self.url));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        match self.version {
            Some(version) => request.header("A2A-Version", version),
            None => request,
        }
    }

    pub async fn fetch(&self, path: &str) -> Response {
        self.request(Method::GET, path).send().await.unwrap()
    }

    pub async fn metric(&self, name: &str) -> f64 {
        let all = self.fetch("/metrics").await.text().await.unwrap();
        let value = all.lines().find_map(|line| line.strip_prefix(&format!("dsh_relay_{name} ")));
        value.unwrap_or_else(|| panic!("{name} is not in {all}")).parse().unwrap()
    }

    pub async fn caught_up(&self, sink: &str) {
        let metric =
            async |name| self.caller("admin").metric(&format!("{name}{{sink=\"{sink}\"}}")).await;
        eventually("the sink has caught up", async || {
            metric("sink_lag_events").await == 0.0 && metric("sink_up").await == 1.0
        })
        .await;
    }

    /// Waits until Redis or GCS has every task's latest state.
    pub async fn published(&self) {
        let lag = async || self.caller("admin").metric("remote_store_lag_tasks").await;
        eventually("the task store has caught up", async || lag().await == 0.0).await;
    }

    /// Returns the report, which must have no problem.
    pub async fn prune(&self, query: &str) -> Value {
        self.remove(&format!("/admin/prune?{query}")).await
    }

    pub async fn erase(&self, query: &str) -> Value {
        self.remove(&format!("/admin/erase?{query}")).await
    }

    async fn remove(&self, path: &str) -> Value {
        let response = self.caller("admin").request(Method::POST, path).send().await.unwrap();
        let report: Value = response.json().await.unwrap();
        assert_eq!(report["problems"], json!([]), "{report}");
        report
    }

    /// Posts to the webhook, and returns how many events were new.
    pub async fn deliver(&self, body: impl ToString) -> u64 {
        let response = self
            .request(Method::POST, "/webhooks/dsh")
            .body(body.to_string())
            .send()
            .await
            .unwrap();
        let receipt: Value = response.json().await.unwrap();
        receipt["new"].as_u64().unwrap_or_else(|| panic!("{receipt}"))
    }

    pub async fn post(&self, method: &str, params: Value) -> Response {
        let body = json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params});
        self.request(Method::POST, &self.path).json(&body).send().await.unwrap()
    }

    /// The result, or else the error as JSON-RPC has it.
    pub async fn outcome(&self, method: &str, params: Value) -> Result<Value, Value> {
        match &self.binding {
            Binding::JsonRpc => {
                let mut response: Value = self.post(method, params).await.json().await.unwrap();
                if response["error"].is_object() {
                    return Err(response["error"].take());
                }
                assert!(response["id"] == 7 && response.get("result").is_some(), "{response}");
                Ok(response["result"].take())
            }
            _ => {
                let mut first = self.results(method, params).await.next().await.unwrap();
                if first["error"].is_object() { Err(first["error"].take()) } else { Ok(first) }
            }
        }
    }

    pub async fn result(&self, method: &str, params: Value) -> Value {
        self.outcome(method, params).await.unwrap_or_else(|error| panic!("{method}: {error}"))
    }

    pub async fn error(&self, method: &str, params: Value) -> Value {
        self.outcome(method, params).await.expect_err(method)
    }

    /// Sends and blocks, and returns the task.
    pub async fn send(&self, message: Value) -> Value {
        self.result("SendMessage", json!({"message": message})).await["task"].take()
    }

    pub async fn refused(&self, message: Value) -> Value {
        self.error("SendMessage", json!({"message": message})).await
    }

    /// Sends, and returns as soon as the task exists.
    pub async fn submit(&self, message: Value) -> Value {
        let params = json!({"message": message, "configuration": {"returnImmediately": true}});
        self.result("SendMessage", params).await["task"].take()
    }

    pub async fn get(&self, task: &Value) -> Value {
        self.result("GetTask", json!({"id": task["id"]})).await
    }

    /// The ids on a page of ListTasks, and the total.
    pub async fn listed(&self, params: Value) -> (Vec<Value>, u64) {
        let list = self.result("ListTasks", params).await;
        let ids = items(&list["tasks"]).iter().map(|task| task["id"].clone());
        (ids.collect(), list["totalSize"].as_u64().unwrap())
    }

    pub async fn cancel(&self, task: &Value) -> Value {
        self.result("CancelTask", json!({"id": task["id"]})).await
    }

    /// Waits for the task to be neither submitted nor working.
    pub async fn settled(&self, task: &Value) -> Value {
        self.when(task, |task| !matches!(state(task), "SUBMITTED" | "WORKING")).await
    }

    pub async fn when(&self, task: &Value, holds: impl Fn(&Value) -> bool) -> Value {
        let mut latest = Value::Null;
        eventually("the task is as expected", async || {
            latest = self.get(task).await;
            holds(&latest)
        })
        .await;
        latest
    }

    pub async fn stream(&self, message: Value) -> Events {
        self.open("SendStreamingMessage", json!({"message": message})).await
    }

    pub async fn subscribe(&self, task: &Value) -> Events {
        self.open("SubscribeToTask", json!({"id": task["id"]})).await
    }

    pub async fn open(&self, method: &str, params: Value) -> Events {
        Events { source: self.results(method, params).await, seen: Vec::new() }
    }

    async fn results(&self, method: &str, params: Value) -> BoxStream<'static, Value> {
        match &self.binding {
            Binding::JsonRpc => self.json_rpc_stream(method, params).await,
            Binding::Rest => self.over_rest(method, params).await,
            Binding::Grpc(grpc) => self.over_grpc(grpc, method, params).await,
        }
    }

    async fn json_rpc_stream(&self, method: &str, params: Value) -> BoxStream<'static, Value> {
        let response = self.post(method, params).await;
        if response.headers()["content-type"] != "text/event-stream" {
            panic!("{method} opened no stream: {}", response.text().await.unwrap());
        }
        let events = json_events(response).map(|mut response| {
            assert_eq!(response["id"], 7);
            if response.get("result").is_some() { response["result"].take() } else { response }
        });
        events.boxed()
    }
}

/// The data of each server-sent event that has any. What is not JSON comes as a string.
pub fn json_events(response: Response) -> BoxStream<'static, Value> {
    let events = response.bytes_stream().eventsource().filter_map(async |event| {
        let data = Some(event.unwrap().data).filter(|data| !data.is_empty())?;
        Some(serde_json::from_str(&data).unwrap_or(data.into()))
    });
    events.boxed()
}

pub struct Events {
    source: BoxStream<'static, Value>,
    /// Each event's result, or the whole response if it is an error.
    pub seen: Vec<Value>,
}

impl Events {
    pub async fn until(&mut self, holds: impl Fn(&Self) -> bool) -> &mut Self {
        while !holds(self) {
            let event = self.source.next().await;
            self.seen.push(event.unwrap_or_else(|| panic!("the stream ended: {:#?}", self.seen)));
        }
        self
    }

    /// The task of the first event.
    pub async fn task(&mut self) -> Value {
        self.until(|events| !events.seen.is_empty()).await.seen[0]["task"].clone()
    }

    /// Reads until the answer has begun, and returns the task of the first event.
    pub async fn answering(&mut self) -> Value {
        self.until(|events| !events.answer().is_empty()).await.task().await
    }

    pub async fn end(mut self) -> Self {
        while let Some(event) = self.source.next().await {
            self.seen.push(event);
        }
        self
    }

    /// The answer, put together as the protocol tells a client to.
    pub fn answer(&self) -> String {
        let mut whole = self.seen.first().map(|first| answer(&first["task"])).unwrap_or_default();
        for update in self.seen.iter().map(|event| &event["artifactUpdate"]) {
            if update["artifact"]["artifactId"] == "answer" {
                if update["append"] != true {
                    whole.clear();
                }
                whole.push_str(text(&update["artifact"]["parts"][0]["text"]));
            }
        }
        whole
    }

    /// The status updates of one `dshAgent.kind`.
    pub fn updates(&self, kind: &str) -> Vec<&Value> {
        let updates = self.seen.iter().map(|event| &event["statusUpdate"]);
        updates.filter(|update| update["metadata"]["dshAgent"]["kind"] == kind).collect()
    }

    /// The text of those updates, joined.
    pub fn words(&self, kind: &str) -> String {
        self.updates(kind).into_iter().map(status_text).collect()
    }

    pub fn states(&self) -> Vec<&str> {
        self.updates("state-change").into_iter().map(state).collect()
    }

    pub fn closing(&self) -> &Value {
        &self.seen.last().unwrap()["statusUpdate"]
    }
}

pub fn message(prompt: &str) -> Value {
    with_parts(json!([{"text": prompt}]))
}

pub fn with_parts(parts: Value) -> Value {
    json!({"messageId": unique(), "role": "ROLE_USER", "parts": parts})
}

/// A new task in the context of `task`.
pub fn after(task: &Value, prompt: &str) -> Value {
    in_context(text(&task["contextId"]), prompt)
}

pub fn in_context(context_id: &str, prompt: &str) -> Value {
    let mut message = message(prompt);
    message["contextId"] = context_id.into();
    message
}

/// A message to `task` itself: text, or else data.
pub fn to(task: &Value, content: impl Into<Value>) -> Value {
    let content = content.into();
    let mut message =
        with_parts(json!([{if content.is_string() { "text" } else { "data" }: content}]));
    message["taskId"] = task["id"].clone();
    message
}

pub fn with_options(mut message: Value, options: Value) -> Value {
    message["metadata"] = json!({"dshAgent": options});
    message
}

pub fn v03_message(prompt: &str) -> Value {
    json!({"kind": "message", "messageId": unique(), "role": "user", "parts": [{"kind": "text", "text": prompt}]})
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Of a task or a status update, without `TASK_STATE_`.
pub fn state(holder: &Value) -> &str {
    text(&holder["status"]["state"]).trim_start_matches("TASK_STATE_")
}

pub fn answer(task: &Value) -> String {
    let artifact =
        items(&task["artifacts"]).iter().find(|artifact| artifact["artifactId"] == "answer");
    artifact.map(|artifact| text(&artifact["parts"][0]["text"]).to_owned()).unwrap_or_default()
}

pub fn status_text(holder: &Value) -> String {
    items(&holder["status"]["message"]["parts"])
        .iter()
        .filter_map(|part| part["text"].as_str())
        .collect()
}

pub fn status_data(holder: &Value) -> &Value {
    &holder["status"]["message"]["parts"][0]["data"]
}
