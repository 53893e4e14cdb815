//! A task's stream as server-sent events.

use std::convert::Infallible;

use actix_web::http::header::CACHE_CONTROL;
use actix_web::{HttpResponse, HttpResponseBuilder};
use bytes::Bytes;

use crate::a2a::{Binding, Metadata, Responder, StreamEvent, Version, push_sse};
use crate::actors::rpc::{OpenStream, cut_off};
use crate::actors::stream::Frame;

pub const COMMENT: &[u8] = b": keep-alive\n\n";
pub const ERROR_EVENT: &str = "event: error\n";
pub const NO_PROXY_BUFFER: (&str, &str) = ("X-Accel-Buffering", "no");

pub fn respond(stream: OpenStream, responder: Responder) -> HttpResponse {
    let OpenStream { first, header, frames, slot } = stream;
    // 0.3 clients wait for a final status, even when the task was at its end from the start.
    let needs_closing = frames.is_none() && responder.version == Version::V03;
    let closing = needs_closing.then(|| header.status(first.status.clone(), Metadata::new()));
    let mut opening = Vec::new();
    push_sse(&mut opening, &responder.event(StreamEvent::Task(first), false));
    if let Some(closing) = closing {
        push_sse(&mut opening, &responder.event(closing, true));
    }
    head().streaming(async_stream::stream! {
        let _slot = slot;
        yield Ok::<_, Infallible>(Bytes::from(opening));
        let Some(mut frames) = frames else { return };
        loop {
            let mut chunk = Vec::new();
            let ends = match frames.recv().await {
                Some(Frame::KeepAlive) => {
                    chunk.extend_from_slice(COMMENT);
                    false
                }
                Some(Frame::Updates { updates, ends }) => {
                    let count = updates.len();
                    for (index, update) in updates.into_iter().enumerate() {
                        let is_final = ends && index + 1 == count;
                        push_sse(&mut chunk, &responder.event(update.into_event(&header), is_final));
                    }
                    ends
                }
                None => {
                    if responder.binding == Binding::Rest {
                        chunk.extend_from_slice(ERROR_EVENT.as_bytes());
                    }
                    push_sse(&mut chunk, &responder.error(&cut_off(&header.task_id)));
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
