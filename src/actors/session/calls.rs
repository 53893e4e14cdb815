//! The conversation's prompts and calls, as requests to dsh.

use std::sync::Arc;

use backon::Retryable;
use reqwest::Body;
use tokio_util::io::ReaderStream;

use crate::a2a::{FileContent, Placeholders};
use crate::actors::pool::{Home, Lease, LeaseRequest, Purpose};
use crate::domain::task::prompt::{Piece, session_references};
use crate::domain::task::{Call, Prompt};
use crate::dsh::{DshError, PromptBlock, PromptMode, PromptRequest, Refusal};
use crate::ids::{CallerId, SessionId, TaskId};
use crate::offload::if_large;
use crate::retry;
use crate::stores::files::FileStore;

const CHUNK_BYTES: usize = 256 << 10;

pub async fn send_prompt(
    (home, worker): (&Arc<Home>, &Lease),
    files: &FileStore,
    session_id: &SessionId,
    prompt: &Prompt,
) -> Result<(), DshError> {
    let connection = worker.link.connection()?;
    let client = &connection.client;
    let texts = prompt.pieces.iter().filter_map(Piece::as_text);
    let references: Vec<_> = texts.flat_map(session_references).collect();
    if !references.is_empty() {
        home.lease(LeaseRequest { references, ..joining(session_id) }).await?;
    }
    if prompt.mode == PromptMode::Queue {
        home.make_workspace(&prompt.workspace).await;
        if let Some(model) = &worker.model {
            client.select_model(session_id, model).await?;
        }
    }
    let has_files = prompt.pieces.iter().any(|piece| piece.file().is_some());
    let _uploading = if has_files { Some(home.uploading().await) } else { None };
    let (mut content, mut images, mut placeholders) =
        (Vec::new(), Vec::new(), Placeholders::default());
    for piece in prompt.pieces.iter().cloned() {
        content.push(match piece {
            Piece::Text(text) => PromptBlock::Text { text },
            Piece::Image { label, media_type, mut data } => {
                read(files, &data).await.map_err(|error| blame(error, &label))?;
                placeholders.replace(&TaskId::default(), &mut data);
                images.push(label);
                PromptBlock::Image { media_type, data }
            }
            Piece::File { label, name, data } => {
                let uploaded =
                    async { client.upload(session_id, &name, read(files, &data).await?).await };
                PromptBlock::File {
                    receipt_id: uploaded.await.map_err(|error| blame(error, &label))?,
                }
            }
        });
    }
    let request = PromptRequest {
        session_id: session_id.clone(),
        request_id: prompt.request_id.clone(),
        mode: prompt.mode,
        content,
    };
    let size = prompt.pieces.iter().filter_map(Piece::as_text).map(str::len).sum();
    let body = if_large(size, move || placeholders.document(request.encode())).await;
    client.prompt(|request| files.send(request, body)).await.map_err(|error| match &error {
        DshError::Refused(refusal) if refusal.code.contains("attachment") => {
            blame(error, &images.join(" or "))
        }
        _ => error,
    })
}

async fn read(files: &FileStore, content: &FileContent) -> Result<Body, DshError> {
    let file = match content {
        FileContent::Inline(bytes) => return Ok(bytes.0.clone().into()),
        FileContent::Stored(file) => files.read(file).await,
    };
    let message = |error| format!("the relay cannot read its copy: {error}");
    let file =
        file.map_err(|error| Refusal { code: "relay/file".into(), message: message(error) })?;
    Ok(Body::wrap_stream(ReaderStream::with_capacity(file, CHUNK_BYTES)))
}

/// Names the part that dsh refused.
fn blame(error: DshError, label: &str) -> DshError {
    match error {
        DshError::Refused(Refusal { code, message }) => {
            Refusal { code, message: format!("{label}: {message}") }.into()
        }
        other => other,
    }
}

/// Cancels the session's turn as soon as dsh can be reached.
pub async fn stop_turn(home: Arc<Home>, session_id: SessionId) {
    let cancel = async || {
        make_call(&home.lease(joining(&session_id)).await?, &session_id, &Call::CancelTurn).await
    };
    drop(cancel.retry(retry::POLICY).when(DshError::is_outage).await);
}

/// A session that is busy gets its worker at once, so it is nobody's turn.
fn joining(session_id: &SessionId) -> LeaseRequest {
    LeaseRequest::new(Purpose::Call, &CallerId::Anonymous, session_id)
}

pub async fn make_call(
    worker: &Lease,
    session_id: &SessionId,
    call: &Call,
) -> Result<(), DshError> {
    let connection = worker.link.connection()?;
    let client = &connection.client;
    match call {
        Call::CancelTurn => client.cancel_turn(session_id).await,
        Call::RemoveQueued { item_id } => client.remove_queued(session_id, item_id).await,
        Call::InterruptChild { parent_id, child_id } => {
            client.interrupt_child(parent_id, child_id).await
        }
        Call::KillJob { session_id, job_id } => client.kill_job(session_id, job_id).await,
        Call::PauseGoal { id, revision } => client.pause_goal(session_id, id, *revision).await,
        Call::ConfirmGoal => match client.goal(session_id).await? {
            Some(goal) if goal.phase == "active" && goal.activation == "armed" => Ok(()),
            _ => {
                Err(Refusal { code: "goal/disarmed".into(), message: "no goal is armed".into() }
                    .into())
            }
        },
        Call::Answer { request_id, verdict } => {
            connection.answer(request_id, verdict).await?;
            worker.link.forget_request(request_id);
            Ok(())
        }
    }
}
