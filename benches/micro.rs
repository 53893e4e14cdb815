//! The work that is done for each frame and event, on streams recorded from a real dsh.
//!
//! The library exports none of this, so its modules are compiled in here.

#![allow(clippy::unwrap_used)]

#[allow(dead_code, unused_imports, reason = "the server uses the rest")]
#[path = "../src"]
mod source {
    pub mod a2a;
    pub mod actors;
    pub mod archive;
    pub mod atomic;
    pub mod config;
    pub mod domain;
    pub mod dsh;
    pub mod git;
    pub mod ids;
    pub mod json;
    pub mod locks;
    pub mod metrics;
    pub mod net;
    pub mod offload;
    pub mod retry;
    pub mod sandbox;
    pub mod secret;
    pub mod stores;
    pub mod testing;
    pub mod text;
    pub mod time;
}

use std::sync::Arc;

use divan::counter::ItemsCount;
use divan::{Bencher, black_box};

use a2a::{Binding, Responder, Version};
use config::Reloadable;
use dsh::frames::{FollowItem, ServerFrame, Snapshot};
use dsh::log::CatchUp;
use journal::Entry;
use source::domain::{journal, mirror, task, trace};
use source::*;
use task::tests::{context, incoming, new_task};
use task::{Conversation, Effect, StreamHeader, Update};
use time::Timestamp;

/// One turn with tool calls.
const RECORDING: &str = include_str!("../tests/fixtures/streams/tools.jsonl");

fn main() {
    divan::main();
}

fn recorded(text: &str) -> (Snapshot, Vec<FollowItem>) {
    let mut items = text.lines().map(|line| FollowItem::parse(line).unwrap());
    let Some(FollowItem::Snapshot(snapshot)) = items.next() else { panic!("no snapshot") };
    (*snapshot, items.collect())
}

fn entries() -> Vec<Entry> {
    let (snapshot, items) = recorded(RECORDING);
    let header = Arc::new(snapshot.header);
    let entry = |(event, position): (&dsh::event::Event, _)| Entry {
        position,
        log_id: 1,
        header: header.clone(),
        event: event.clone(),
    };
    items.iter().filter_map(FollowItem::as_event).zip(1..).map(entry).collect()
}

#[divan::bench(args = ["text-delta", "assistant/message"])]
fn parse_frame(bencher: Bencher, kind: &str) {
    let item = RECORDING.lines().find(|line| line.contains(&format!("\"{kind}\""))).unwrap();
    let frame = format!(r#"{{"type":"item","streamId":"7","value":{item}}}"#);
    bencher.bench(|| {
        let text = json::mend_surrogates(black_box(&frame));
        FollowItem::parse(ServerFrame::parse_item(&text).unwrap().value.unwrap()).unwrap()
    });
}

#[divan::bench]
fn fold_task(bencher: Bencher) {
    let agent = Arc::new(domain::agent::AgentProfile::default());
    let prompted = || {
        let mut conversation = Conversation::new(agent.clone(), Vec::new(), Timestamp(0));
        let admission = conversation.start_task(new_task(context("", "c")), incoming("m")).unwrap();
        let task_id = &admission.record.task.id;
        let run = serde_json::json!(admission.record.run);
        let request_id = run["inputs"][0]["request_id"].as_str().unwrap();
        let (snapshot, items) = recorded(&RECORDING.replace("REQUEST", request_id));
        conversation.admitted(task_id, "m", true);
        conversation.leased();
        conversation.caught_up(&CatchUp::new(snapshot, None));
        conversation.baseline_saved(task_id, Ok(()));
        conversation.prompted(request_id, Ok(()));
        (conversation, items)
    };
    let bencher = bencher.counter(ItemsCount::new(recorded(RECORDING).1.len()));
    bencher.with_inputs(prompted).bench_local_refs(|(conversation, items)| {
        conversation.items(items);
        let ends = |effect: &Effect| matches!(effect, Effect::Save(record) if record.run.is_none());
        assert!(conversation.take_effects().iter().any(ends));
    });
}

#[divan::bench]
fn fold_rows(bencher: Bencher) {
    let entries = entries();
    bencher.counter(ItemsCount::new(entries.len())).bench(|| {
        let mut session_rows = mirror::SessionRows::new("journal", None, None, Timestamp(0));
        for change in entries.iter().filter_map(|e| mirror::changes(e, &Default::default())) {
            assert!(session_rows.apply(change));
        }
        assert!(!session_rows.new_rows().is_empty());
    });
}

#[divan::bench]
fn fold_spans(bencher: Bencher) {
    let (entries, masker) = (entries(), trace::Masker::new(&Reloadable::default()).unwrap());
    bencher.counter(ItemsCount::new(entries.len())).bench(|| {
        let mut fold = trace::Fold {
            header: &entries[0].header,
            state: &mut Default::default(),
            masker: &masker,
            trace_name: "turn",
            spans: &mut Vec::new(),
            delegations: &mut Vec::new(),
        };
        entries.iter().for_each(|entry| fold.event(&entry.event, trace::Input::Nothing));
        assert!(!fold.spans.is_empty());
    });
}

#[divan::bench(args = [Version::V1, Version::V03])]
fn encode_sse(bencher: Bencher, version: Version) {
    let responder = Responder { binding: Binding::JsonRpc { id: 1.into() }, version };
    let id = || uuid::Uuid::new_v4().to_string();
    let header =
        StreamHeader { task_id: id().into(), context_id: id().into(), model: String::new() };
    let delta = || Update::Answer { text: "sixteen bytes...".into(), append: true, last: false };
    bencher.with_inputs(delta).bench_values(|update| {
        let mut chunk = Vec::new();
        a2a::push_sse(&mut chunk, &responder.event(update.into_event(&header), false));
        chunk
    });
}
