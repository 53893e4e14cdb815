//! A task's stream as server-sent events.

use std::io;
use std::sync::Arc;

use actix_web::http::header::CACHE_CONTROL;
use actix_web::{HttpResponse, HttpResponseBuilder};
use futures_util::StreamExt;

use super::encoder::Encoder;
use crate::a2a::{Binding, Placeholders, StatusUpdate, StreamEvent, Task, Version, push_sse};
use crate::services::a2a::{Batch, OpenStream};

pub const COMMENT: &[u8] = b": keep-alive\n\n";
pub const ERROR_EVENT: &str = "event: error\n";
pub const NO_PROXY_BUFFER: (&str, &str) = ("X-Accel-Buffering", "no");

pub fn respond(first: Task, mut rest: OpenStream, encoder: Arc<Encoder>) -> HttpResponse {
    // 0.3 clients wait for a final status, even when the task was at its end from the start.
    let mut closing = (encoder.responder.version == Version::V03).then(|| {
        let Task { id, context_id, status, .. } = &first;
        let (task_id, context_id, status) = (id.clone(), context_id.clone(), status.clone());
        let update = StatusUpdate { task_id, context_id, status, ..StatusUpdate::default() };
        Batch { events: vec![StreamEvent::StatusUpdate(update)], ends: true }
    });
    let mut batch = Batch { events: vec![StreamEvent::Task(first)], ends: false };
    head().streaming(async_stream::stream! {
        loop {
            let (mut chunk, mut placeholders, ends) = (Vec::new(), Placeholders::default(), batch.ends);
            push_batch((&mut chunk, &mut placeholders), batch, &encoder);
            if placeholders.is_empty() {
                yield io::Result::Ok(chunk.into());
            } else {
                let mut chunks = encoder.stream(placeholders.document(chunk));
                while let Some(chunk) = chunks.next().await {
                    yield chunk;
                }
            }
            if ends {
                return;
            }
            batch = match rest.next().await.map(|batch| batch.or_else(|| closing.take())) {
                Ok(Some(batch)) => batch,
                Ok(None) => return,
                Err(error) => {
                    let is_rest = encoder.responder.binding == Binding::Rest;
                    let mut chunk = Vec::from(if is_rest { ERROR_EVENT } else { "" });
                    push_sse(&mut chunk, &encoder.responder.error(&error));
                    yield Ok(chunk.into());
                    return;
                }
            };
        }
    })
}

fn push_batch(
    (chunk, placeholders): (&mut Vec<u8>, &mut Placeholders),
    Batch { events, ends }: Batch,
    encoder: &Encoder,
) {
    let count = events.len();
    if count == 0 {
        chunk.extend_from_slice(COMMENT);
    }
    for (index, event) in events.into_iter().enumerate() {
        push_sse(chunk, &encoder.event(event, ends && index + 1 == count, placeholders));
    }
}

/// A stream of one event. `fields` go before its data.
pub fn single(fields: &str, json: &[u8]) -> HttpResponse {
    let mut body = fields.as_bytes().to_vec();
    push_sse(&mut body, json);
    head().body(body)
}

pub fn head() -> HttpResponseBuilder {
    let mut response = HttpResponse::Ok();
    response.content_type("text/event-stream").insert_header((CACHE_CONTROL, "no-cache"));
    response.insert_header(NO_PROXY_BUFFER);
    response
}
