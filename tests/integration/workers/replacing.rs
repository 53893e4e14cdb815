//! A dsh that has loaded too many sessions, or has grown too large, gives way to a new one.

use super::*;

/// Keeps two old contexts and a stream of new ones going until it holds.
async fn under_load(relay: &Relay, holds: impl Fn() -> bool) -> usize {
    let stop = Cell::new(false);
    let new_contexts = async {
        let mut count = 0;
        eventually("it holds", async || {
            assert_eq!(answer(&relay.send(message("@stream 10 20")).await), numbered(10));
            count += 1;
            holds()
        })
        .await;
        stop.set(true);
        count
    };
    let (one, two, new) = tokio::join!(
        keep_counting(relay, "one", &stop),
        keep_counting(relay, "two", &stop),
        new_contexts
    );
    one + two + new
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn a_successor_takes_over_while_the_old_worker_finishes_what_it_has() {
    let relay = Setup::launching().set("workers.replace_after_sessions", "6").start();
    let (path, first) = (relay.folder().join("guarded"), relay.dsh_pid());
    let (mut browser, watched) = (relay.socket().await.watch().await, relay.create().await);
    browser.follow(&watched).await;
    let asking = relay.send(message(&guarded_write(&path))).await;

    // The first is held by the request, so this is the second that has come and gone.
    let tasks = under_load(&relay, || stops(&relay, "default", "sessions") > 0).await;
    assert!(is_alive(first));
    relay.prompt(&watched, "@count").await;
    assert_eq!(browser.frame(&watched).await["error"]["code"], "gateway/unavailable");
    assert_eq!(relay.reply(&browser.request().await, allow()).await["ok"], true);
    relay.when(&asking, |task| state(task) == "COMPLETED").await;
    eventually("the first has gone", async || !is_alive(first)).await;
    assert!(path.exists());

    // No worker has recorded another's running turn as interrupted.
    let rows = mirrored(&relay).await;
    let answers = rows.iter().filter(|it| it.contains("prompts seen: ") || it.contains("w9 "));
    assert_eq!(answers.count(), tasks + 1);
    assert_eq!(relay.metric("set_aside").await + relay.metric("dsh_restarts_total").await, 0.0);
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn without_room_for_a_successor_tasks_wait_for_the_swap() {
    let relay =
        Setup::launching().set("workers.max", "1").set("workers.replace_above_bytes", "1").start();
    under_load(&relay, || starts(&relay, "default", "memory") == 2).await;
    assert_eq!((most_at_once(&relay), relay.metric("dsh_restarts_total").await), (1, 0.0));
}
