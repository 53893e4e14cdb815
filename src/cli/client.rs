//! The A2A 1.0 calls that `send` and `tasks` make.

use std::time::Duration;

use eventsource_stream::Eventsource;
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::a2a::{ListRequest, Message, StreamEvent, Task, TaskList};
use crate::cli::remote::{Problem, Remote, RemoteError};
use crate::ids::TaskId;

/// A second apart. Long enough for a relay to restart, with its dsh.
const REJOIN_ATTEMPTS: u32 = 30;

pub type Events = LocalBoxStream<'static, Result<StreamEvent, RemoteError>>;

pub async fn send(remote: &Remote, message: &Message) -> Result<Events, RemoteError> {
    open(remote, "SendStreamingMessage", json!({ "message": message })).await
}

/// Returns as soon as the task exists. For a message that was sent before, it is that one's task.
pub async fn submit(remote: &Remote, message: &Message) -> Result<Task, RemoteError> {
    #[derive(Deserialize)]
    struct Sent {
        task: Task,
    }
    let params = json!({ "message": message, "configuration": { "returnImmediately": true } });
    read(remote, call(remote, "SendMessage", params).await?).await.map(|Sent { task }| task)
}

pub async fn get(remote: &Remote, task_id: &TaskId) -> Result<Task, RemoteError> {
    read(remote, call(remote, "GetTask", json!({ "id": task_id })).await?).await
}

pub async fn list(remote: &Remote, request: &ListRequest) -> Result<TaskList, RemoteError> {
    read(remote, call(remote, "ListTasks", json!(request)).await?).await
}

pub async fn cancel(remote: &Remote, task_id: &TaskId) -> Result<Task, RemoteError> {
    read(remote, call(remote, "CancelTask", json!({ "id": task_id })).await?).await
}

/// The stream of a task that is under way, or only the task if it has ended.
pub async fn subscribe(remote: &Remote, task_id: &TaskId) -> Result<Events, RemoteError> {
    if let Ok(events) = open(remote, "SubscribeToTask", json!({ "id": task_id })).await {
        return Ok(events);
    }
    Ok(stream::iter([Ok(StreamEvent::Task(get(remote, task_id).await?))]).boxed_local())
}

/// The same, for a relay that may be restarting.
pub async fn rejoin(remote: &Remote, task_id: &TaskId) -> Result<Events, RemoteError> {
    for _ in 1..REJOIN_ATTEMPTS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Ok(events) = subscribe(remote, task_id).await {
            return Ok(events);
        }
    }
    subscribe(remote, task_id).await
}

async fn open(remote: &Remote, method: &str, params: Value) -> Result<Events, RemoteError> {
    let response = call(remote, method, params).await?;
    if response.headers().get(CONTENT_TYPE).is_none_or(|kind| kind != "text/event-stream") {
        return Ok(stream::iter([Ok(read(remote, response).await?)]).boxed_local());
    }
    let events = response.bytes_stream().eventsource().map(|event| match event {
        Ok(event) => result(&event.data),
        Err(_) => Err(RemoteError::Refused("the connection to the relay broke".to_owned())),
    });
    Ok(events.boxed_local())
}

async fn call(remote: &Remote, method: &str, params: Value) -> Result<Response, RemoteError> {
    remote.call(&json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })).await
}

async fn read<T: DeserializeOwned>(remote: &Remote, response: Response) -> Result<T, RemoteError> {
    result(&response.text().await.map_err(|error| remote.unreachable(&error))?)
}

fn result<T: DeserializeOwned>(response: &str) -> Result<T, RemoteError> {
    #[derive(Deserialize)]
    struct RpcResponse<T> {
        result: Option<T>,
        error: Option<Problem>,
    }
    match serde_json::from_str(response) {
        Ok(RpcResponse { result: Some(result), .. }) => Ok(result),
        Ok(RpcResponse { error: Some(problem), .. }) => Err(RemoteError::Refused(problem.message)),
        _ => Err(RemoteError::Refused("the answer is not A2A; is that a dsh-relay?".to_owned())),
    }
}
