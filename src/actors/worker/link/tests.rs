//! The link alone, against a stand-in for dsh.

use std::pin::pin;

use futures_util::StreamExt;
use serde_json::json;

use super::*;
use crate::testing::{MockDsh, soon, until};

async fn start() -> (MockDsh, Link, Arc<Metrics>) {
    let (dsh, metrics) = (MockDsh::start(), Arc::<Metrics>::default());
    let link = dsh.link(&ActorGroup::default(), metrics.clone()).await;
    (dsh, link, metrics)
}

async fn was_cancelled(dsh: &MockDsh, stream_id: &str) {
    let cancel = json!({"type": "cancel", "streamId": stream_id});
    until("the stream is cancelled", async || dsh.state().frames.contains(&cancel)).await;
}

#[actix::test]
async fn each_stream_gets_its_own_items_and_dropping_it_cancels_it() {
    let (dsh, link, _) = start().await;
    let [mut one, mut two] =
        [link.follow(json!({})).await.unwrap(), link.follow(json!({})).await.unwrap()];
    dsh.send("2", json!("b")).await;
    dsh.send("1", json!("a")).await;
    assert_eq!(soon(one.items.next()).await, Some(Ok("\"a\"".to_owned())));
    assert_eq!(soon(two.items.next()).await, Some(Ok("\"b\"".to_owned())));
    drop(two);
    was_cancelled(&dsh, "2").await;
}

#[actix::test]
async fn a_reader_who_stalls_loses_its_stream_and_holds_up_no_other() {
    let (dsh, link, metrics) = start().await;
    let [_stalled, mut other] =
        [link.follow(json!({})).await.unwrap(), link.follow(json!({})).await.unwrap()];
    for _ in 0..=STREAM_CAPACITY {
        dsh.send("1", json!(0)).await;
    }
    dsh.send("2", json!(1)).await;
    assert_eq!(soon(other.items.next()).await, Some(Ok("1".to_owned())));
    assert_eq!(metrics.follow_overflows.get(), 1);
    was_cancelled(&dsh, "1").await;
}

#[actix::test]
async fn a_session_gets_the_requests_that_are_pending_and_their_withdrawal() {
    let (dsh, link, _) = start().await;
    let mut events = pin!(link.events().skip(1));
    dsh.ask_approval("theirs", "r0").await;
    dsh.ask_approval("ours", "r1").await;
    soon(events.by_ref().take(2).count()).await;

    let mut notices = pin!(link.watch_requests(&"ours".into()));
    assert!(
        matches!(soon(notices.next()).await, Some(RequestNotice::Asked(request)) if request.request_id == "r1")
    );
    dsh.send("0", json!({"type": "cancel", "eventId": "r1"})).await;
    assert!(matches!(soon(notices.next()).await, Some(RequestNotice::Withdrawn(id)) if id == "r1"));
    assert!(matches!(soon(events.next()).await, Some(LinkEvent::Settled(id)) if id == "r1"));
}

#[actix::test]
async fn a_closed_socket_ends_its_streams_and_is_opened_again() {
    let (dsh, link, metrics) = start().await;
    let (mut stream, mut events) =
        (link.follow(json!({})).await.unwrap(), pin!(link.events().skip(1)));
    dsh.close_socket().await;
    assert_eq!(soon(stream.items.next()).await, None);
    assert!(matches!(soon(events.next()).await, Some(LinkEvent::Down)));
    assert!(matches!(soon(events.next()).await, Some(LinkEvent::Up)));
    assert_eq!(metrics.dsh_connects.get(), 2);
}

#[actix::test]
async fn a_reader_of_events_who_falls_behind_starts_again_from_the_present() {
    let (dsh, link, metrics) = start().await;
    let events = link.events();
    for _ in 0..EVENT_CAPACITY {
        dsh.send("0", json!({"type": "emit", "event": "api-session/status", "args": ["s", true]}))
            .await;
    }
    dsh.ask_approval("s", "r").await;
    until("all is read", async || metrics.dsh_frames.get() == EVENT_CAPACITY as u64 + 2).await;
    let rest: Vec<_> = soon(events.skip(EVENT_CAPACITY).take(3).collect()).await;
    assert!(matches!(rest[..], [LinkEvent::Down, LinkEvent::Up, LinkEvent::Asked(_)]), "{rest:?}");
}
