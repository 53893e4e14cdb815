//! A minimal streaming agent on the official Rust SDK. It answers `@stream COUNT PAUSE_MS` with
//! that many appends of 16 bytes.

use std::sync::Arc;
use std::time::Duration;

use a2a::*;
use a2a_server::{AgentExecutor, DefaultRequestHandler, ExecutorContext, InMemoryTaskStore};
use axum::serve::ListenerExt;
use futures::stream::{self, BoxStream, StreamExt};

type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

struct Counter;

impl AgentExecutor for Counter {
    fn execute(&self, context: ExecutorContext) -> Events {
        let prompt = context.message.as_ref().and_then(Message::text).unwrap_or_default();
        let mut numbers = prompt.split(' ').filter_map(|word| word.parse::<u64>().ok());
        let (count, pause) = (numbers.next().unwrap_or(1), numbers.next().unwrap_or(0));
        let (task_id, context_id) = context.task_info();
        Box::pin(async_stream::try_stream! {
            yield StreamResponse::Task(Task {
                id: task_id.clone(),
                context_id: context_id.clone(),
                status: status(TaskState::Working),
                artifacts: None,
                history: context.message.clone().map(|message| vec![message]),
                metadata: None,
            });
            let mut pace = (pause > 0).then(|| tokio::time::interval(Duration::from_millis(pause)));
            for n in 0..count {
                if let Some(pace) = &mut pace {
                    pace.tick().await;
                }
                yield StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
                    task_id: task_id.clone(),
                    context_id: context_id.clone(),
                    artifact: answer(format!("w{n:014} ")),
                    append: Some(n > 0),
                    last_chunk: Some(n + 1 == count),
                    metadata: None,
                });
            }
            yield ending(&context, TaskState::Completed);
        })
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        stream::iter([Ok(ending(&context, TaskState::Canceled))]).boxed()
    }
}

fn answer(text: String) -> Artifact {
    Artifact {
        artifact_id: "answer".into(),
        name: None,
        description: None,
        parts: vec![Part::text(text)],
        metadata: None,
        extensions: None,
    }
}

fn status(state: TaskState) -> TaskStatus {
    TaskStatus { state, message: None, timestamp: None }
}

fn ending(context: &ExecutorContext, state: TaskState) -> StreamResponse {
    let (task_id, context_id) = context.task_info();
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
        task_id,
        context_id,
        status: status(state),
        metadata: None,
    })
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let handler = Arc::new(DefaultRequestHandler::new(Counter, InMemoryTaskStore::new()));
    let routes = axum::Router::new().nest("/a2a", a2a_server::jsonrpc::jsonrpc_router(handler));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), routes).await
}
