//! Cases for webhook bodies, and the folds that read the journal: mirror, traces and console.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use serde_json::json;

use super::frames::any_stream;
use super::mutate::{pick, spoil};
use crate::config::Reloadable;
use crate::domain::journal::{Entry, webhook};
use crate::domain::mirror::{Related, SessionRows, changes};
use crate::domain::trace::{Destination, Fold, Input, Masker, Need, State, encode};
use crate::domain::transcript::{self, LiveTranscript};
use crate::dsh::event::{Body, Event, RawEvent};
use crate::dsh::frames::Header;
use crate::time::Timestamp;

static SETTINGS: LazyLock<[(Reloadable, Masker); 2]> = LazyLock::new(|| {
    [true, false].map(|captures| {
        let mut config = Reloadable::default();
        config.traces.capture_content = captures;
        config.traces.redact_fields = vec!["password".into()];
        config.traces.max_payload_bytes = 1001;
        let masker = Masker::new(&config).unwrap();
        (config, masker)
    })
});

pub fn any_webhook(rng: &mut Rng) -> Vec<u8> {
    let items = any_stream(rng);
    let events: Vec<_> = items.iter().filter_map(|item| item.get("event")).collect();
    let request = json!({"model": "m", "purpose": "session-title", "messages": [{"role": "system", "content": "x"}], "tools": []});
    let chunks = json!([{"type": "text-delta", "index": 0, "text": "a"}, {"type": "usage", "usage": {"inputTokens": 1}}]);
    let call =
        json!({"afterSeq": 3, "startedAt": 5, "endedAt": 9, "request": request, "chunks": chunks});
    let batch = json!({"session": items[0]["header"], "events": events, "requests": [call]});
    let body = if rng.bool() { json!([batch]) } else { batch };
    spoil(rng, &body, &body).into()
}

pub fn webhook(rng: &mut Rng, input: &[u8]) -> bool {
    let body = String::from_utf8_lossy(input);
    let Ok(batches) = webhook::parse(&body, Some(&pick(rng, &*SETTINGS).1)) else { return false };
    for mut batch in batches {
        for call in batch.calls {
            let stored = serde_json::to_string(&call).unwrap();
            serde_json::from_str::<crate::domain::trace::Captured>(&stored).unwrap();
            let json = json!({"data": call}).to_string().into();
            let kind = crate::domain::trace::SIDE_CALL.into();
            batch.events.push(RawEvent {
                seq: call.after_seq.into(),
                time: call.started_at,
                kind,
                json,
            });
        }
        fold(rng, &batch.header, &batch.events);
    }
    true
}

pub fn fold(rng: &mut Rng, header: &Header, events: &[RawEvent]) {
    let events = &events.iter().cloned().map(RawEvent::decode).collect::<Vec<_>>();
    mirror(header, events);
    traces(pick(rng, &*SETTINGS), header, events);
    let mut transcript = LiveTranscript::new(None);
    events.iter().for_each(|event| transcript.event(event));
    serde_json::to_string(&transcript.take_change()).unwrap();
}

fn mirror(header: &Header, events: &[Event]) {
    let (header, mut session_rows) =
        (Arc::new(header.clone()), SessionRows::new("j", None, None, Timestamp(0)));
    for (at, event) in events.iter().enumerate() {
        let entry = Entry { position: 0, log_id: 0, header: header.clone(), event: event.clone() };
        let before = if matches!(event.body, Body::Compacted { .. }) {
            events[..at].to_vec()
        } else {
            Vec::new()
        };
        if let Some(change) = changes(&entry, &Related { events: before, incomplete: false }) {
            session_rows.apply(change);
        }
    }
    let rows = session_rows.new_rows();
    for row in &rows {
        assert!(!row.content.contains('\0'), "PostgreSQL refuses NUL");
        serde_json::to_string(&transcript::Entry::of_row(row)).unwrap();
    }
    let messages = rows.iter().filter(|row| matches!(&*row.kind, "user" | "model")).count();
    let counted = session_rows.into_rollup().map_or(0, |(rollup, _)| rollup.message_count);
    assert_eq!(counted as usize, messages);
}

fn traces((config, masker): &(Reloadable, Masker), header: &Header, events: &[Event]) {
    let (mut whole, mut spans, mut delegations) = (State::default(), Vec::new(), Vec::new());
    for (at, event) in events.iter().enumerate() {
        let state = whole.for_event(event);
        let input = match state.need(header, event) {
            Need::Request(_) => Input::Messages(events[..at].to_vec()),
            _ => Input::Nothing,
        };
        let (spans, delegations) = (&mut spans, &mut delegations);
        Fold { header, state, masker, trace_name: "t", spans, delegations }.event(event, input);
        // The exporter may stop after any event, and goes on from what it has stored.
        whole = serde_json::from_str(&serde_json::to_string(&whole).unwrap()).unwrap();
    }
    let (state, delegations) = (&mut whole, &mut delegations);
    Fold { header, state, masker, trace_name: "t", spans: &mut spans, delegations }.abandon();
    for span in &spans {
        let sent = encode(span, Destination::Otlp, &config.traces, masker);
        assert_eq!((sent.trace_id.len(), sent.span_id.len()), (16, 8));
        assert!(sent.start_time_unix_nano <= sent.end_time_unix_nano, "{}", sent.name);
    }
}
