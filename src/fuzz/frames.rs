//! Cases for what dsh sends: a recorded turn with some of its frames spoiled, lost or repeated.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Value, json};

use super::conversation::Session;
use super::mutate::{pick, spoil};
use super::sinks;
use crate::domain::task::samples::{RECORDINGS, incoming};
use crate::domain::transcript::LiveTranscript;
use crate::dsh::bounds::check_summary;
use crate::dsh::checks::Check;
use crate::dsh::frames::{FollowItem, ServerFrame};
use crate::dsh::listing::{SessionList, families};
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

/// A frame on each line. A line that says `cancel` is the caller's.
pub fn any_frames(rng: &mut Rng) -> Vec<u8> {
    let (items, mut lines) = (any_stream(rng), Vec::new());
    for item in &items {
        let is_rare = |rng: &mut Rng, times| rng.usize(..items.len()) < times;
        let item = if is_rare(rng, 1) { pick(rng, &items) } else { item };
        let (frame, donor) =
            (json!({"type": "item", "streamId": "1", "value": item}), pick(rng, &items));
        lines.push(if is_rare(rng, 3) { spoil(rng, &frame, donor) } else { frame.to_string() });
        if is_rare(rng, 2) {
            let frame = json!({"type": "item", "streamId": "0", "value": any_host_item(rng)});
            lines.push(spoil(rng, &frame, donor));
        }
        if is_rare(rng, 1) && rng.u8(..4) == 0 {
            lines.push("cancel".to_owned());
        }
    }
    lines.join("\n").into()
}

pub fn frames(rng: &mut Rng, input: &[u8]) -> bool {
    let mut session = Session::start(incoming("m"), rng.bool()).unwrap();
    let request_id = json!(session.first)["run"]["inputs"][0]["request_id"].to_string();
    assert_ne!(request_id, "null");
    let (mut transcript, mut header, mut events) = (LiveTranscript::new(None), None, Vec::new());
    let mut all_decoded = true;
    for frame in String::from_utf8_lossy(input).lines() {
        let text = through_link(&frame.replace("\"REQUEST\"", &request_id));
        let item = text.as_deref().and_then(|text| serde_json::from_str(text).ok());
        let is_host_item = item.is_some_and(|item| host_item(&mut session, item));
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
            None if frame == "cancel" => session.conversation.cancel(&session.first.task.id),
            None => all_decoded &= is_host_item,
        }
        session.settle();
        serde_json::to_string(&transcript.take_change()).unwrap();
    }
    header.into_iter().for_each(|header| sinks::fold(rng, &header, &events));
    all_decoded
}

/// False for any other item.
fn host_item(session: &mut Session, item: HostItem) -> bool {
    match item {
        HostItem::Waterfall { event, event_id, request, .. } => {
            Request::new(&event, event_id, request)
                .into_iter()
                .for_each(|it| session.conversation.request(it));
        }
        HostItem::Cancel { event_id } => session.conversation.request_withdrawn(&event_id),
        HostItem::Emit { event, args } => {
            if let Some(SessionNotice::Added(summary)) = SessionNotice::new(&event, &args) {
                let _ = (summary.address(), summary.length());
            }
        }
        HostItem::Ready { .. } | HostItem::Other => return false,
    }
    true
}

/// To `session/list`, or to the poll for the calls that dsh holds.
pub fn any_reply(rng: &mut Rng) -> Vec<u8> {
    let root =
        json!({"sessionId": "s", "updatedAt": 5, "running": true, "projections": {"asOfSeq": 3}});
    let child =
        json!({"sessionId": "c", "updatedAt": 6, "origin": "subagent", "parentSessionId": "s"});
    let tool = json!({"name": "bash", "callId": "c", "arguments": {"command": "a && b"}, "isSubagents": false});
    let replies = [
        json!({"items": [root, child]}),
        json!([{"id": 1, "sessionId": "s", "rootId": "s", "requestId": "r", "tool": tool}]),
    ];
    let reply = pick(rng, &replies);
    spoil(rng, reply, &replies[0]).into()
}

pub fn reply(_: &mut Rng, input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let text = mend_surrogates(&text);
    if let Ok(list) = serde_json::from_str::<SessionList>(&text) {
        let listed = list.read();
        listed.iter().for_each(|it| _ = (check_summary(&it.summary), it.summary.length()));
        families(listed);
        return true;
    }
    serde_json::from_str::<Vec<Check>>(&text).is_ok()
}
