//! What a release wrote to Redis and to GCS, read by a relay that has nothing on its disk.

use super::fixture::*;
use crate::support::*;

/// The release wrote each task under two prefixes: as a shell, and with `tasks.keep_content`.
async fn assert_served(release: &Release, with_prefix: impl Fn(&str) -> Setup) {
    for (prefix, keeps_content) in [("shells", false), ("content", true)] {
        for owner in OWNERS {
            let setup = with_prefix(prefix).set("tasks.keep_content", &keeps_content.to_string());
            let (relay, client) = start_for(owner, setup);
            let mut tasks = Vec::new();
            for entry in release.entries_of(owner) {
                let mut stored = entry["task"].clone();
                let (found, had_ended) = (client.get(&stored).await, has_ended(&stored));
                let members = stored.as_object_mut().unwrap();
                if !keeps_content {
                    members.retain(|key, _| key != "history" && key != "artifacts");
                }
                if !had_ended {
                    // The relay that would have gone on with it is gone.
                    assert_interrupted(&found);
                    members.retain(|key, _| key != "status" && key != "metadata");
                    members
                        .entry("history")
                        .and_modify(|history| *history = with_reason(history, &found));
                }
                assert_keeps(&found, &stored);
                tasks.push(found);
            }
            relay.published().await;
            assert_listed(&client, tasks.iter().collect()).await;
            if !owner.is_empty() {
                assert_eq!(relay.caller("bob").listed(json!({})).await, (Vec::new(), 0));
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn the_records_in_redis_are_served() {
    for release in Release::all() {
        let redis = Redis::start();
        for command in items(&release.json("redis.json")) {
            redis.run::<()>(&items(command).iter().map(text).collect::<Vec<_>>());
        }
        redis.run::<()>(&["ACL", "SETUSER", "relay", "allkeys"]);
        let setup = || redis.as_store_of(Setup::without_dsh());
        assert_served(&release, |prefix| setup().set("tasks.redis.key_prefix", prefix)).await;
    }
}

#[tokio::test]
async fn the_records_in_gcs_are_served() {
    for release in Release::all() {
        let gcs = release.bucket();
        let setup = || gcs.serve(Setup::without_dsh()).set("tasks.store", "gcs");
        assert_served(&release, |prefix| setup().set("tasks.gcs.prefix", prefix)).await;
    }
}
