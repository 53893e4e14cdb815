//! The bindings beside JSON-RPC: gRPC, MCP and OpenAI's chat API.

mod a2a;
mod chat;
mod cluster;
mod grpc;
mod mcp;
mod official;

use crate::support::*;

/// Waits for the caller's one task to be in that state, and returns it.
async fn only_task(client: &A2a, expected: &str) -> Value {
    let mut tasks = Value::Null;
    eventually(&format!("the task is {expected}"), async || {
        tasks = client.result("ListTasks", json!({})).await["tasks"].take();
        items(&tasks).first().is_some_and(|task| state(task) == expected)
    })
    .await;
    assert_eq!(items(&tasks).len(), 1, "{tasks}");
    tasks[0].take()
}
