//! Serves the script as a streaming Messages API.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{App, HttpResponse, HttpServer, web};
use bytes::Bytes;
use futures_util::Stream;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use uuid::Uuid;

use super::script::{self, Block, ModelRequest, ScriptedReply};
use crate::json::mend_surrogates;

const MAX_REQUEST_BYTES: usize = 256 << 20;
/// The tokens that every reply reports.
const INPUT: u64 = 100;
const CACHED: u64 = 20;
const OUTPUT: u64 = 7;

/// The conversations whose flaky call has been dropped and not yet retried.
type Dropped = Mutex<HashSet<u64>>;

/// The usage that it has reported so far, which `GET /served` answers.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Served {
    calls: u64,
    input_tokens: u64,
    cache_read_tokens: u64,
    output_tokens: u64,
}

/// Starts the model on a free loopback port and returns its URL.
pub fn start_model() -> io::Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let url = format!("http://{}", listener.local_addr()?);
    let (dropped, served) = <(web::Data<Dropped>, web::Data<Mutex<Served>>)>::default();
    let app = move || {
        App::new()
            .app_data(dropped.clone())
            .app_data(web::PayloadConfig::new(MAX_REQUEST_BYTES))
            .app_data(served.clone())
            .route(
                "/served",
                web::get()
                    .to(async |served: web::Data<Mutex<Served>>| web::Json(*served.lock().await)),
            )
            .route("/v1/messages", web::post().to(respond))
    };
    let server = HttpServer::new(app).workers(1).disable_signals().tcp_nodelay(true);
    actix::spawn(server.listen(listener)?.run());
    Ok(url)
}

async fn respond(
    body: String,
    dropped: web::Data<Dropped>,
    served: web::Data<Mutex<Served>>,
) -> HttpResponse {
    let request: ModelRequest = match serde_json::from_str(&mend_surrogates(&body)) {
        Ok(request) => request,
        Err(error) => return refusal(400, &error.to_string()),
    };
    let (blocks, stop_reason) = match script::reply_to(&request) {
        ScriptedReply::Refuse(status) => return refusal(status, &format!("scripted {status}")),
        ScriptedReply::Stream { blocks, stop_reason } => (blocks, Some(stop_reason)),
        ScriptedReply::Flaky if is_retry(&body, &mut *dropped.lock().await) => {
            (vec![Block::Text("second try".into())], Some("end_turn"))
        }
        ScriptedReply::Flaky => (vec![Block::Text("lost words ".into())], None),
    };
    let events = events(request.model, blocks, stop_reason, served);
    HttpResponse::Ok().content_type("text/event-stream").streaming(events)
}

/// A retry repeats the messages, though not the rest of the request.
fn is_retry(body: &str, dropped: &mut HashSet<u64>) -> bool {
    let request: Value = serde_json::from_str(&mend_surrogates(body)).unwrap_or_default();
    let mut hasher = DefaultHasher::new();
    request["messages"].to_string().hash(&mut hasher);
    let key = hasher.finish();
    dropped.remove(&key) || !dropped.insert(key)
}

fn refusal(status: u16, message: &str) -> HttpResponse {
    HttpResponse::build(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST))
        .json(json!({ "type": "error", "error": { "type": "scripted", "message": message } }))
}

/// With no stop reason, the connection breaks after the first block's deltas.
fn events(
    model: String,
    blocks: Vec<Block>,
    stop_reason: Option<&'static str>,
    served: web::Data<Mutex<Served>>,
) -> impl Stream<Item = io::Result<Bytes>> {
    async_stream::try_stream! {
        let usage = json!({ "input_tokens": INPUT, "cache_read_input_tokens": CACHED, "output_tokens": 0 });
        let message = json!({
            "id": new_id("msg"), "role": "assistant", "model": model, "content": [], "usage": usage,
        });
        {
            let Served { calls, input_tokens, cache_read_tokens, .. } = &mut *served.lock().await;
            (*calls, *input_tokens, *cache_read_tokens) = (*calls + 1, *input_tokens + INPUT, *cache_read_tokens + CACHED);
        }
        yield event("message_start", &format!(r#","message":{message}"#));
        for (index, block) in blocks.into_iter().enumerate() {
            let pause = if let Block::Numbered { pause, .. } = block { pause } else { Duration::ZERO };
            let (start, (kind, field), deltas) = spell(block);
            yield event("content_block_start", &format!(r#","index":{index},"content_block":{start}"#));
            for delta in deltas {
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
                let fields = format!(r#","index":{index},"delta":{{"type":"{kind}","{field}":{delta}}}"#);
                yield event("content_block_delta", &fields);
            }
            if stop_reason.is_none() {
                tokio::time::sleep(Duration::from_millis(200)).await;
                Err(io::Error::other("the script drops this connection"))?;
            }
            yield event("content_block_stop", &format!(r#","index":{index}"#));
        }
        let ending = json!({ "stop_reason": stop_reason });
        served.lock().await.output_tokens += OUTPUT;
        yield event("message_delta", &format!(r#","delta":{ending},"usage":{{"output_tokens":{OUTPUT}}}"#));
        yield event("message_stop", "");
    }
}

type Deltas = Box<dyn Iterator<Item = String>>;

/// A block's opening, the type and field of its deltas, and the deltas as JSON strings.
fn spell(block: Block) -> (Value, (&'static str, &'static str), Deltas) {
    let text = |deltas| (json!({ "type": "text", "text": "" }), ("text_delta", "text"), deltas);
    let words = |text: String| -> Deltas {
        let words: Vec<_> = text.split_inclusive(' ').map(|word| json!(word).to_string()).collect();
        Box::new(words.into_iter())
    };
    match block {
        Block::Text(content) => text(words(content)),
        Block::Split(content) => {
            let characters: Vec<_> = content.chars().collect();
            let pieces: Vec<_> = characters
                .chunks(7)
                .map(|piece| json!(String::from_iter(piece)).to_string())
                .collect();
            text(Box::new(pieces.into_iter()))
        }
        Block::Numbered { count, .. } => text(Box::new((0..count).map(|n| format!("\"w{n} \"")))),
        Block::Escaped(deltas) => text(Box::new(deltas.iter().map(|delta| (*delta).to_owned()))),
        Block::Thought(content) => {
            let start = json!({ "type": "thinking", "thinking": "" });
            (start, ("thinking_delta", "thinking"), words(content))
        }
        Block::Tool { name, arguments } => {
            let start =
                json!({ "type": "tool_use", "id": new_id("call"), "name": name, "input": {} });
            (start, ("input_json_delta", "partial_json"), words(arguments))
        }
    }
}

fn event(kind: &str, fields: &str) -> Bytes {
    format!("event: {kind}\ndata: {{\"type\":\"{kind}\"{fields}}}\n\n").into()
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}_{}", Uuid::new_v4().simple())
}
