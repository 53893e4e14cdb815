//! Keeps each caller to their own uploads, which the provider holds under one key for all.

use std::collections::HashSet;
use std::sync::LazyLock;

use bytes::Bytes;
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use percent_encoding::percent_decode_str;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::model::{read_whole, send};
use super::reply::{self, Refusal, Reply};
use super::routes::Route;
use crate::json::{has_too_many_values, mend_surrogates};
use crate::stores::uploads::Uploads;
use crate::text::excerpt;

const MAX_PAGE: u32 = 1000;

#[derive(Deserialize)]
struct File {
    id: String,
}

#[derive(Serialize)]
struct Page {
    data: Vec<Box<RawValue>>,
    has_more: bool,
    first_id: Option<String>,
    last_id: Option<String>,
}

/// `rest` is empty, or a slash and a file's id.
pub async fn answer(
    uploads: &Uploads,
    (route, rest): (&Route, &str),
    head: &Parts,
    body: Bytes,
) -> Result<Reply, Refusal> {
    let Some(id) = rest.strip_prefix('/') else {
        return match head.method {
            Method::POST => upload(uploads, route, head, body).await,
            _ => list(uploads, head.uri.query().unwrap_or_default()).await,
        };
    };
    let id = percent_decode_str(id).decode_utf8_lossy();
    require(uploads, &id).await?;
    let mut url = route.url.clone();
    let _ = url.path_segments_mut().map(|mut path| _ = path.push(&id));
    let reply = send(route, url, head, Bytes::new()).await?;
    let is_deleted = head.method == Method::DELETE && reply.status().is_success();
    if is_deleted || reply.status() == StatusCode::NOT_FOUND {
        uploads.remove(&id).await?;
    }
    Ok(reply)
}

async fn upload(
    uploads: &Uploads,
    route: &Route,
    head: &Parts,
    body: Bytes,
) -> Result<Reply, Refusal> {
    let (head, text) = read_whole(send(route, route.url.clone(), head, body).await?).await?;
    if let Some(File { id }) = serde_json::from_str(&text).ok().filter(|_| head.status.is_success())
    {
        uploads.add(&id, &text).await?;
    }
    Ok(Response::from_parts(head, reply::whole(text)))
}

/// The provider is not asked, since its list has everyone's.
async fn list(uploads: &Uploads, query: &str) -> Result<Reply, Refusal> {
    let parameter = |name| {
        url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|it| it.1)
    };
    let limit = parameter("limit").and_then(|it| it.parse().ok()).unwrap_or(MAX_PAGE).min(MAX_PAGE);
    let mut files = uploads.list(&parameter("after_id").unwrap_or_default(), limit + 1).await?;
    let has_more = files.len() > limit as usize;
    files.truncate(limit as usize);
    let [first_id, last_id] = [files.first(), files.last()].map(|file| Some(file?.0.clone()));
    let data = files.into_iter().filter_map(|(_, json)| RawValue::from_string(json).ok()).collect();
    let page = serde_json::to_string(&Page { data, has_more, first_id, last_id });
    page.map(reply::json).map_err(Refusal::unavailable)
}

/// Another caller's file looks like a missing one. On these words dsh uploads its own again.
async fn require(uploads: &Uploads, id: &str) -> Result<(), Refusal> {
    let missing =
        || Refusal::new(StatusCode::NOT_FOUND, format!("file {} not found", excerpt(id, 200)));
    uploads.has(id).await?.then_some(()).ok_or_else(missing)
}

/// Refuses a model request that has the model read someone else's file. Returns the body to send.
pub async fn check_references(uploads: &Uploads, body: Bytes) -> Result<Bytes, Refusal> {
    // The key, also with escapes or in another encoding. Most requests have none, and are not parsed.
    static MAY_REFER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i-u)file_id|\\u00[4-7]|\x00").expect("a valid pattern"));
    if !MAY_REFER.is_match(&body) {
        return Ok(body);
    }
    let reading = tokio::task::spawn_blocking(move || {
        let text = str::from_utf8(&body).map_err(Refusal::bad_request)?;
        if has_too_many_values(text) {
            return Err(Refusal::bad_request("the request has too many keys and values"));
        }
        let request: Value =
            serde_json::from_str(&mend_surrogates(text)).map_err(Refusal::bad_request)?;
        let mut ids = HashSet::new();
        let fields = request.as_object().into_iter().flatten();
        for (_, content) in fields.filter(|(key, _)| is_any(key, &["messages", "system", "input"]))
        {
            collect_ids(content, &mut ids);
        }
        // What was checked is sent, since parsers differ on a key that comes twice.
        Ok((ids, request.to_string()))
    });
    let (ids, body) = reading.await.map_err(Refusal::unavailable)??;
    for id in ids {
        require(uploads, &id).await?;
    }
    Ok(body.into())
}

/// A tool's arguments and schema may have a `file_id` of their own.
fn collect_ids(value: &Value, ids: &mut HashSet<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_ids(item, ids)),
        Value::Object(fields) => {
            for (key, value) in
                fields.iter().filter(|(key, _)| !is_any(key, &["input", "input_schema"]))
            {
                ids.extend(value.as_str().filter(|_| is_any(key, &["file_id"])).map(str::to_owned));
                collect_ids(value, ids);
            }
        }
        _ => {}
    }
}

/// Some parsers ignore the case of keys.
fn is_any(key: &str, names: &[&str]) -> bool {
    names.iter().any(|name| key.eq_ignore_ascii_case(name))
}
