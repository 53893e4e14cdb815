//! The body of `POST /webhooks/dsh`.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Batch, Tracing};
use crate::domain::trace::{Masker, ModelCall};
use crate::dsh::bounds::{check_event, check_header};
use crate::dsh::event::{EventType, RawEvent};
use crate::dsh::frames::Header;
use crate::json::{describe, mend_surrogates};

#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct BadBatch {
    place: String,
    problem: String,
}

fn bad(place: impl Into<String>, problem: impl ToString) -> BadBatch {
    BadBatch { place: place.into(), problem: problem.to_string() }
}

#[derive(Deserialize)]
#[serde(expecting = "an object with session and events")]
struct Posted<'a> {
    session: Header,
    #[serde(borrow)]
    events: Vec<&'a RawValue>,
    #[serde(borrow, default)]
    requests: Vec<ModelCall<'a>>,
    /// The events are from before the sender was watching.
    #[serde(default)]
    history: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "an event object")]
struct Identity {
    #[serde(rename = "type")]
    kind: String,
    seq: u64,
    time: i64,
}

/// Without a masker nothing is exported, and the requests are dropped.
pub fn parse(body: &str, masker: Option<&Masker>) -> Result<Vec<Batch>, BadBatch> {
    let body = mend_surrogates(body);
    let whole: &RawValue =
        serde_json::from_str(&body).map_err(|error| bad("the body is not JSON", error))?;
    if !whole.get().starts_with('[') {
        return Ok(vec![batch(whole, "", masker)?]);
    }
    let batches: Vec<&RawValue> =
        serde_json::from_str(whole.get()).map_err(|error| bad("the body", error))?;
    batches
        .iter()
        .enumerate()
        .map(|(index, json)| batch(json, &format!("[{index}]."), masker))
        .collect()
}

fn batch(json: &RawValue, prefix: &str, masker: Option<&Masker>) -> Result<Batch, BadBatch> {
    let posted: Posted = typed(json, |path| format!("{prefix}{}", path.unwrap_or("batch")))?;
    // A webhook cannot pass its session off as an agent's.
    let header = Header { agent: Default::default(), ..posted.session };
    check_header(&header).map_err(|it| bad(format!("{prefix}session.{}", it.field), it.rule))?;
    let events = posted.events.iter().enumerate();
    let events = events.map(|(index, json)| event(json, &format!("{prefix}events[{index}]")));
    let tracing = if posted.history { Tracing::Recent } else { Tracing::New };
    let calls = posted.requests.iter().filter_map(|call| Some(call.capture(masker?))).collect();
    Ok(Batch {
        calls,
        followed: false,
        ..Batch::new(header, events.collect::<Result<_, _>>()?, tracing)
    })
}

fn event(json: &RawValue, place: &str) -> Result<RawEvent, BadBatch> {
    let Identity { kind, seq, time } =
        typed(json, |path| path.map_or(place.to_owned(), |path| format!("{place}.{path}")))?;
    check_event(&kind, seq, time).map_err(|it| bad(format!("{place}.{}", it.field), it.rule))?;
    let event_type = EventType::from_name(&kind);
    // dsh 0.1 logs every delta. Only its place in the sequence is needed.
    let json = match event_type {
        Some(EventType::AssistantChunk) => {
            format!(r#"{{"type":"{kind}","seq":{seq},"time":{time},"data":{{}}}}"#).into()
        }
        _ => json.get().into(),
    };
    let event = RawEvent { seq, time, kind, json };
    // The mirror would silently lack these, so their sender is told.
    let is_mirrored = |known: EventType| {
        EventType::MESSAGES.contains(&known)
            || matches!(known, EventType::AssistantAttempt | EventType::Title)
    };
    if event_type.is_some_and(is_mirrored)
        && let Some(unreadable) = event.clone().decode().unreadable
    {
        return Err(bad(format!("{place} ({}, seq {seq})", event.kind), unreadable));
    }
    Ok(event)
}

/// `place` names where a mistake is, given its path inside `json`.
fn typed<'a, T: Deserialize<'a>>(
    json: &'a RawValue,
    place: impl FnOnce(Option<&str>) -> String,
) -> Result<T, BadBatch> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json.get())).map_err(
        |error| {
            let (path, problem) = describe(&error);
            bad(place(path.as_deref()), problem)
        },
    )
}
