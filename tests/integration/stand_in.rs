//! Keeps the benchmarks' stand-in true to the real dsh.

use crate::support::*;

/// What a follower gets of two turns of a new session, and how many bytes of events that is.
async fn two_turns(relay: &Relay) -> (Vec<String>, usize) {
    let (id, mut socket) = (&relay.create().await, relay.socket().await);
    let (mut items, mut bytes) = (vec![outline(&socket.follow(id).await)], 0);
    for _ in 0..2 {
        relay.prompt(id, "@stream 3 300").await;
        socket.turn(id).await;
        items.extend(socket.skipped.iter().map(outline));
        bytes += socket
            .skipped
            .iter()
            .filter_map(|item| item.get("event"))
            .map(|event| event.to_string().len())
            .sum::<usize>();
    }
    // The title is written beside the answer, so its events have no fixed place.
    items.sort_by_key(|item| item.starts_with("session").then(|| item.clone()));
    (items, bytes)
}

/// An item's type, and the keys of its outer levels in their order.
fn outline(item: &Value) -> String {
    let body = item.get("event").or(item.get("frame")).unwrap_or(item);
    let inner =
        body.get("data").or(body.get("chunk")).or(body.get("header")).unwrap_or(&Value::Null);
    let keys = |value: &Value| {
        value.as_object().map(|members| members.keys().cloned().collect::<Vec<_>>())
    };
    format!("{} {} {:?} {:?}", text(&body["type"]), inner["type"], keys(body), keys(inner))
}

#[tokio::test]
async fn its_turns_have_the_frames_and_the_weight_of_real_ones() {
    let stand_in = Setup::attached_to(&start_stand_in()).start();
    let (real, real_bytes) = two_turns(&Setup::attached().start()).await;
    let (played, played_bytes) = two_turns(&stand_in).await;
    assert_eq!(played.join("\n"), real.join("\n"));
    assert!(
        played_bytes.abs_diff(real_bytes) < real_bytes / 10,
        "{played_bytes} and {real_bytes} bytes"
    );

    let whole: String = (0..30_000).map(padded_word).collect();
    assert!(stand_in.stream(message("@stream 30000")).await.end().await.answer() == whole);
}
