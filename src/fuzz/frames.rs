//! Cases for what dsh sends: a recorded turn with some of its frames spoiled, lost or repeated.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Value, json};

use super::conversation::Session;
use super::mutate::{pick, spoil};
use super::sinks;
use crate::domain::task::tests::{RECORDINGS, incoming};
use crate::domain::transcript::LiveTranscript;
use crate::dsh::frames::{FollowItem, ServerFrame};
use crate::dsh::log::CatchUp;
use crate::dsh::request::{HostItem, Request, SessionNotice};
use crate::json::mend_surrogates;

/// Each is a snapshot and the items after it.
static STREAMS: LazyLock<Vec<Vec<Value>>> = LazyLock::new(|| {
    let item = |line| {
        let mut item: Value = serde_json::from_str(&mend_surrogates(line)).unwrap();
        // The recordings leave out dsh's long prompts.
        if item["event"]["type"] == "system/message" {
            item["event"]["data"] = json!({"message": {"role": "system", "content": []}});
        }
        item
    };
    RECORDINGS.iter().map(|(lines, ..)| lines.lines().map(item).collect()).collect()
});

/// A recorded stream, with some events that no recording has put into its turn.
pub fn any_stream(rng: &mut Rng) -> Vec<Value> {
    let mut items = pick(rng, &STREAMS).clone();
    let result = json!({"id": "t", "role": "tool", "toolCallId": "c", "content": [{"type": "text", "text": "x"}]});
    let rare = [
        ("tool/call", json!({"callId": "c", "name": "bash", "arguments": r#"{"password":"x"}"#})),
        ("approval/asked", json!({"id": "a", "toolName": "bash", "callId": "c"})),
        ("approval/decided", json!({"id": "a", "outcome": "rejected"})),
        ("hook/invoked", json!({"point": "PreToolUse", "handlerId": "h", "input": {"a": 1}})),
        (
            "hook/result",
            json!({"point": "PreToolUse", "handlerId": "h", "exitCode": 1, "stdout": "x"}),
        ),
        ("tool/result", json!({"message": result, "error": {"code": "X"}, "meta": {"a": 1}})),
        ("deliverables/presented", json!({"files": [{"path": "a.txt", "description": "d"}]})),
        ("todo/write", json!({"todos": [{"content": "x", "status": "pending"}]})),
        (
            "user/message",
            json!({"id": "summary", "role": "user", "content": [], "source": {"kind": "compact"}}),
        ),
        ("compaction/end", json!({"compactionId": "k"})),
        ("session/end-seed", json!({"inherited": true})),
    ];
    let mut at = rng.usize(1..items.len());
    for (kind, data) in rare {
        if rng.u8(..3) == 0 {
            let mut event =
                json!({"type": kind, "seq": 0, "time": 1_767_323_045_000u64, "data": data});
            if kind == "user/message" {
                event["surfaceOp"] =
                    json!({"op": "replace", "startSeq": rng.u8(..20), "endSeq": rng.u8(..20)});
            }
            items.insert(at, json!({"type": "event", "event": event}));
            at += 1;
        }
    }
    let first = items[0]["records"].as_array().map_or(0, Vec::len);
    for (seq, event) in (first..).zip(items.iter_mut().filter_map(|item| item.get_mut("event"))) {
        event["seq"] = seq.into();
    }
    items
}

fn any_host_item(rng: &mut Rng) -> Value {
    let asks = |event, request| json!({"type": "waterfall", "event": event, "eventId": "e", "agentId": "s", "request": request});
    let question =
        json!({"id": "q", "question": "?", "options": [{"label": "red", "description": "d"}]});
    let summary = json!({"sessionId": "s", "agentAvailable": true, "projections": {"asOfSeq": 3}});
    let items = [
        asks("approval/request", json!({"toolName": "bash", "callId": "c", "reason": "why"})),
        asks("user-questions/request", json!({"questions": [question]})),
        json!({"type": "cancel", "eventId": "e"}),
        json!({"type": "emit", "event": "api-session/added", "args": [summary]}),
    ];
    pick(rng, &items).clone()
}

/// The item's text as the link would route it.
fn through_link(frame: &str) -> Option<String> {
    let text = mend_surrogates(frame);
    let frame = ServerFrame::parse_item(&text).or_else(|| ServerFrame::parse(&text).ok());
    Some(frame?.value?.to_owned())
}

pub fn stream(rng: &mut Rng) -> bool {
    let items = any_stream(rng);
    let mut session = Session::start(incoming("m"), rng.bool()).unwrap();
    let request_id = json!(session.first)["run"]["inputs"][0]["request_id"].to_string();
    assert_ne!(request_id, "null");
    let (mut transcript, mut header, mut events) = (LiveTranscript::new(None), None, Vec::new());
    let mut all_decoded = true;
    for item in &items {
        let is_rare = |rng: &mut Rng, times| rng.usize(..items.len()) < times;
        let item = if is_rare(rng, 1) { pick(rng, &items) } else { item };
        let (frame, donor) =
            (json!({"type": "item", "streamId": "1", "value": item}), pick(rng, &items));
        let frame = if is_rare(rng, 4) { spoil(rng, &frame, donor) } else { frame.to_string() };
        let text = through_link(&frame.replace("\"REQUEST\"", &request_id));
        match text.and_then(|text| FollowItem::parse(&text).ok()) {
            Some(FollowItem::Snapshot(snapshot)) => {
                header = Some(snapshot.header.clone());
                events.extend(snapshot.records.iter().map(|record| record.event.raw.clone()));
                transcript = LiveTranscript::from_snapshot((*snapshot).clone());
                session.conversation.lost();
                session.conversation.caught_up(&CatchUp::new(*snapshot, None));
            }
            Some(item) => {
                events.extend(item.as_event().map(|event| event.raw.clone()));
                session.conversation.items(std::slice::from_ref(&item));
                transcript.item(item);
            }
            None => all_decoded = false,
        }
        if is_rare(rng, 2) {
            host_item(rng, &mut session, donor);
        }
        if is_rare(rng, 1) && rng.u8(..4) == 0 {
            session.conversation.cancel(&session.first.task.id);
        }
        session.settle();
        serde_json::to_string(&transcript.take_change()).unwrap();
    }
    header.into_iter().for_each(|header| sinks::fold(rng, &header, &events));
    all_decoded
}

fn host_item(rng: &mut Rng, session: &mut Session, donor: &Value) {
    let frame = json!({"type": "item", "streamId": "0", "value": any_host_item(rng)});
    let text = through_link(&spoil(rng, &frame, donor));
    match text.and_then(|text| serde_json::from_str(&text).ok()) {
        Some(HostItem::Waterfall { event, event_id, request, .. }) => {
            Request::new(&event, event_id, request)
                .into_iter()
                .for_each(|it| session.conversation.request(it));
        }
        Some(HostItem::Cancel { event_id }) => session.conversation.request_withdrawn(&event_id),
        Some(HostItem::Emit { event, args }) => {
            if let Some(SessionNotice::Added(summary)) = SessionNotice::new(&event, &args) {
                let _ = (summary.address(), summary.length());
            }
        }
        _ => {}
    }
}
