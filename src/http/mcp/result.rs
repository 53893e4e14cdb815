//! A task as the result of a tool.
//!
//! Some clients give their model only the content, and others only the structured content, so each has all that it needs to go on.

use std::string::FromUtf8Error;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rmcp::model::{CallToolResult, ContentBlock, Resource, ResourceContents};
use serde::Serialize;
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::domain::task::{RESTARTED, reply};
use crate::dsh::event::Usage;
use crate::dsh::request::Request;
use crate::ids::{AgentId, ContextId, TaskId};
use crate::services::agents::{AgentClient, Following, Standing, TaskFile};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary<'a> {
    /// The first content block.
    #[serde(skip_serializing_if = "Option::is_none")]
    answer: Option<&'a str>,
    state: &'static str,
    agent: &'a AgentId,
    context_id: &'a ContextId,
    task_id: &'a TaskId,
    #[serde(skip_serializing_if = "str::is_empty")]
    reason: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<Request>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    files: Vec<Listed<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    not_delivered: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    conversation_restarted: bool,
}

#[derive(Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    file: TaskFile<'a>,
    /// What the content has as an embedded resource.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

pub async fn of(client: &AgentClient, following: &Following) -> CallToolResult {
    let text = match following.standing() {
        Standing::Working => return paused(client, following).await,
        Standing::Waiting(request) => format!(
            "{}\nThe task waits until you call reply with the taskId {}.",
            reply::in_words(&request),
            following.task.id
        ),
        Standing::Completed => following.answer.clone(),
        Standing::Stopped(why) if following.answer.is_empty() => why,
        Standing::Stopped(why) => format!("{why}\n\nIts answer so far:\n{}", following.answer),
    };
    with_text(client, following, text).await
}

pub async fn paused(client: &AgentClient, following: &Following) -> CallToolResult {
    let text =
        format!("The task is not done yet. Call wait with the taskId {}.", following.task.id);
    with_text(client, following, text).await
}

async fn with_text(client: &AgentClient, following: &Following, text: String) -> CallToolResult {
    let (task, standing) = (&following.task, following.standing());
    let summary = Summary {
        answer: None,
        state: if let Standing::Completed = standing {
            "completed"
        } else {
            task.status.state.label()
        },
        agent: &client.endpoint.agent.id,
        context_id: &task.context_id,
        task_id: &task.id,
        reason: if let Standing::Working = standing { "" } else { following.reason() },
        request: reply::waiting(task),
        usage: following.usage(),
        files: following
            .files(client)
            .into_iter()
            .map(|file| Listed { file, text: None })
            .collect(),
        not_delivered: following.not_delivered(),
        conversation_restarted: task.metadata.contains_key(RESTARTED),
    };
    let mut content =
        vec![ContentBlock::text(&text), ContentBlock::text(json!(summary).to_string())];
    // All of it goes into a model's context, so the limit is on the files together.
    let (mut room, mut files) = (client.endpoint.inline_bytes, Vec::new());
    for Listed { file, .. } in summary.files {
        let fits = client.is_inline(file.stored) && file.bytes <= room;
        let bytes = if fits { read(client, &task.id, &file).await } else { None };
        room -= bytes.as_ref().map_or(0, |_| file.bytes);
        let text = bytes.map(String::from_utf8);
        content.push(as_resource(&file, text.as_ref()));
        files.push(Listed { file, text: text.and_then(Result::ok) });
    }
    let mut result = match standing {
        Standing::Stopped(_) => CallToolResult::error(content),
        _ => CallToolResult::success(content),
    };
    result.structured_content = Some(json!(Summary { answer: Some(&text), files, ..summary }));
    result
}

async fn read(client: &AgentClient, task_id: &TaskId, file: &TaskFile<'_>) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    client.open(task_id.clone(), file.stored).await.ok()?.read_to_end(&mut bytes).await.ok()?;
    Some(bytes)
}

/// A link, if it has not been read.
fn as_resource(file: &TaskFile, read: Option<&Result<String, FromUtf8Error>>) -> ContentBlock {
    let contents = match read {
        Some(Ok(text)) => ResourceContents::text(text, &file.url),
        Some(Err(binary)) => ResourceContents::blob(STANDARD.encode(binary.as_bytes()), &file.url),
        None => {
            let link = Resource::new(&file.url, file.name).with_mime_type(file.media_type);
            return ContentBlock::resource_link(link.with_size(file.bytes));
        }
    };
    ContentBlock::resource(contents.with_mime_type(file.media_type))
}
