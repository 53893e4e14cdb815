//! Workers that outlive their relay, for the next one to adopt.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::*;

/// How many live processes that dsh's group has: dsh, its watcher and its commands.
fn group_size(dsh: u32) -> usize {
    let all = Command::new("ps").args(["-A", "-o", "pgid=,stat="]).output().unwrap().stdout;
    let is_member =
        |line: &&str| line.trim().starts_with(&format!("{dsh} ")) && !line.contains('Z');
    String::from_utf8(all).unwrap().lines().filter(is_member).count()
}

#[tokio::test]
async fn ten_restarts_under_traffic_fail_no_task_and_then_no_process_is_left() {
    let mut relay = Setup::launching().set("workers.linger", "8s").start();
    let (path, dsh) = (relay.outside("guarded"), relay.dsh_pid());
    let asking = relay.send(message(&guarded_write(&path))).await;
    let (client, stop) = (A2a::clone(&relay), AtomicBool::new(false));
    let traffic = async |context: &str, prompt: &str, expected: &dyn Fn(usize) -> String| {
        let mut count = 0;
        while !stop.load(Ordering::Relaxed) {
            count += 1;
            let task = insist(&client, in_context(context, prompt)).await;
            assert_eq!((state(&task), answer(&task)), ("COMPLETED", expected(count)), "{task}");
        }
        count
    };
    let restarts = tokio::task::spawn_blocking(move || {
        for round in 0..10 {
            std::thread::sleep(Duration::from_millis(300 + 100 * round));
            match round % 2 {
                0 => assert!(relay.terminate().success()),
                _ => relay.kill(),
            }
            relay.start_again();
        }
        relay
    });
    let (relay, counted, fresh, long) = tokio::join!(
        async { restarts.await.inspect(|_| stop.store(true, Ordering::Relaxed)) },
        traffic("counting", "@count", &|count| format!("prompts seen: {count}")),
        traffic("", "@stream 20 20", &|_| numbered(20)),
        traffic("long", "@stream 100 30", &|_| numbered(100)),
    );
    let mut relay = relay.unwrap();
    assert_eq!(relay.listed(json!({})).await.1, (counted + fresh + long + 1) as u64);
    assert_eq!(
        (state(&relay.send(to(&asking, "allow")).await), path.exists()),
        ("COMPLETED", true)
    );
    assert_eq!((starts(&relay, "default", "adopted"), relay.dsh_pid()), (10, dsh));

    relay.submit(message("@stream 100000 20")).await;
    relay.kill();
    assert!(group_size(dsh) >= 2);
    eventually("no process is left", async || group_size(dsh) == 0).await;
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn a_relay_with_other_settings_lets_an_adopted_worker_finish_and_starts_its_own() {
    let mut relay = Setup::launching().config("[workers]\nlinger = '1m'").start();
    let (path, old) = (relay.outside("guarded"), relay.dsh_pid());
    let counted = relay.send(message("@count")).await;
    let asking = relay.send(message(&guarded_write(&path))).await;
    assert!(relay.terminate().success());

    let changed = "[agent]\ninstructions = 'Be brief.'";
    std::fs::write(relay.folder().join("config.toml"), changed).unwrap();
    relay.start_again();
    assert_ne!(relay.dsh_pid(), old);
    assert_eq!(answer(&relay.send(after(&counted, "@count")).await), "prompts seen: 2");
    assert_eq!(
        (state(&relay.send(to(&asking, "allow")).await), path.exists()),
        ("COMPLETED", true)
    );
    eventually("the old one has stopped", async || stops(&relay, "default", "outdated") == 1).await;
    eventually("none of it is left", async || group_size(old) == 0).await;
}

#[tokio::test]
#[ignore = "starts dsh many times; scripts/test-all runs it"]
async fn a_dsh_that_dies_while_it_lingers_or_after_its_adoption_is_replaced() {
    let mut relay = Setup::launching().set("workers.linger", "8s").start();
    let (first, gone) = (relay.send(message("@count")).await, relay.dsh_pid());
    assert!(relay.terminate().success());
    kill_dsh(gone);
    relay.start_again();
    eventually("its watcher has ended", async || group_size(gone) == 0).await;

    relay.kill();
    relay.start_again();
    kill_dsh(relay.dsh_pid());
    eventually("it is missed", async || stops(&relay, "default", "exited") == 1).await;
    assert_eq!(answer(&relay.send(after(&first, "@count")).await), "prompts seen: 2");
}
