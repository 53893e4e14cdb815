//! A task's stream as server-sent events.

use std::convert::Infallible;

use actix_web::http::header::CACHE_CONTROL;
use actix_web::{HttpResponse, HttpResponseBuilder};
use bytes::Bytes;

use crate::a2a::{Binding, Responder, StatusUpdate, StreamEvent, Task, Version, push_sse};
use crate::services::a2a::{Batch, OpenStream};

pub const COMMENT: &[u8] = b": keep-alive\n\n";
pub const ERROR_EVENT: &str = "event: error\n";
pub const NO_PROXY_BUFFER: (&str, &str) = ("X-Accel-Buffering", "no");

pub fn respond(first: Task, mut rest: OpenStream, responder: Responder) -> HttpResponse {
    // 0.3 clients wait for a final status, even when the task was at its end from the start.
    let closing = (responder.version == Version::V03).then(|| {
        let Task { id, context_id, status, .. } = &first;
        let (task_id, context_id, status) = (id.clone(), context_id.clone(), status.clone());
        responder.event(
            StreamEvent::StatusUpdate(StatusUpdate {
                task_id,
                context_id,
                status,
                ..StatusUpdate::default()
            }),
            true,
        )
    });
    let mut opening = Vec::new();
    push_sse(&mut opening, &responder.event(StreamEvent::Task(first), false));
    head().streaming(async_stream::stream! {
        yield Ok::<_, Infallible>(Bytes::from(opening));
        loop {
            let mut chunk = Vec::new();
            let ends = match rest.next().await {
                Ok(Some(batch)) => push_batch(&mut chunk, batch, &responder),
                Ok(None) => {
                    let Some(closing) = &closing else { return };
                    push_sse(&mut chunk, closing);
                    true
                }
                Err(error) => {
                    if responder.binding == Binding::Rest {
                        chunk.extend_from_slice(ERROR_EVENT.as_bytes());
                    }
                    push_sse(&mut chunk, &responder.error(&error));
                    true
                }
            };
            yield Ok(chunk.into());
            if ends {
                return;
            }
        }
    })
}

/// Returns whether the stream ends with it.
fn push_batch(chunk: &mut Vec<u8>, Batch { events, ends }: Batch, responder: &Responder) -> bool {
    let count = events.len();
    if count == 0 {
        chunk.extend_from_slice(COMMENT);
    }
    for (index, event) in events.into_iter().enumerate() {
        push_sse(chunk, &responder.event(event, ends && index + 1 == count));
    }
    ends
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
