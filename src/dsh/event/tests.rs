use serde_json::{Value, json};

use super::{Body, Event};
use crate::dsh::frames::FollowItem;

fn followed(kind: &str, data: Value) -> Event {
    let event = json!({"type": kind, "seq": 7, "time": 1, "data": data});
    let item = FollowItem::parse(&json!({"type": "event", "event": event}).to_string()).unwrap();
    item.as_event().unwrap().clone()
}

#[test]
fn a_known_type_of_a_changed_shape_is_still_an_event_and_names_the_change() {
    for (kind, data, says) in [
        ("tool/call", json!({"callId": 5}), "data.callId: invalid type"),
        ("job/settled", json!({}), "data: missing field `jobId`"),
        (
            "assistant/message",
            json!({"message": {"content": "x"}}),
            "data.message.content: invalid",
        ),
    ] {
        let live = followed(kind, data);
        for event in [live.raw.clone().decode(), live] {
            assert!(matches!(event.body, Body::Other), "{event:?}");
            assert!(event.unreadable.unwrap().to_string().starts_with(says), "{kind}");
        }
    }
}

#[test]
fn a_turn_ends_even_if_its_reason_cannot_be_read() {
    let Body::TurnEnd(end) = followed("turn/end", json!({"reason": 5})).body else { panic!() };
    assert!(end.has_failed());
    assert!(end.reason.unwrap().error.unwrap().message.contains("data.reason: invalid type"));
}

#[test]
fn an_unknown_type_is_no_problem() {
    let event = followed("new/thing", json!([1]));
    assert!(matches!((event.body, event.unreadable), (Body::Other, None)));
}

#[test]
fn only_the_sinks_get_nul_replaced() {
    let live = followed("session/title", json!({"title": "a\0b"}));
    assert!(matches!(&live.body, Body::Title(title) if title == "a\0b"));
    assert!(matches!(live.raw.decode().body, Body::Title(title) if title == "a\u{fffd}b"));
}

#[test]
fn a_fork_is_told_by_its_data_in_any_spacing() {
    for (data, expected) in
        [(r#"{ "inherited" : true }"#, true), (r#"{"a":{"inherited":true}}"#, false)]
    {
        let text = format!(r#"{{"type":"session/end-seed","seq":1,"time":1,"data":{data}}}"#);
        let event: Event = serde_json::from_str(&text).unwrap();
        assert!(matches!(event.body, Body::Resumed { is_fork } if is_fork == expected), "{data}");
    }
}
