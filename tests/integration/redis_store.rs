//! The Redis task store, on a real Redis.

use crate::support::*;
use crate::task_stores::{USUAL, assert_plugin_records_are_served, plugin_records};

fn key(task: &Value) -> String {
    format!("a2a:tasks:{USUAL}:{}", text(&task["id"]))
}

async fn stored_in_state(redis: &Redis, task: &Value, state: u8) -> Value {
    let read = || redis.run::<Option<String>>(&["GET", &key(task)]).unwrap_or("null".into());
    let parsed = || serde_json::from_str::<Value>(&read()).unwrap();
    eventually("Redis has the state", async || parsed()["status"]["state"] == state).await;
    parsed()
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_shell_is_written_under_the_plugins_key_and_expires() {
    let redis = Redis::start();
    let relay = redis.as_store_of(Setup::attached()).set("tasks.redis.ttl_seconds", "3").start();
    let task = relay.send(message("a private word")).await;
    let stored = stored_in_state(&redis, &task, 3).await;
    assert_eq!((&stored["history"], &stored["artifacts"]), (&json!([]), &json!([])));
    assert_eq!(stored["_dshTaskList"]["contextId"], task["contextId"]);
    assert!(!stored.to_string().contains("private"));
    assert!((1..=3).contains(&redis.run::<i64>(&["TTL", &key(&task)])));

    eventually("it is gone, index and all", async || redis.run::<u32>(&["DBSIZE"]) == 1).await;
    assert_eq!(relay.listed(json!({})).await.1, 0);
    assert_eq!(relay.get(&task).await, task);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn the_plugins_records_are_served_in_every_encoding() {
    let redis = Redis::start();
    for (name, value) in plugin_records() {
        redis.run::<()>(&["SET", &format!("a2a:tasks:{name}"), &value, "EX", "1000"]);
    }

    let open = redis.as_store_of(Setup::attached()).set("a2a.style", "plugin").start();
    let guarded = redis.as_store_of(Setup::attached()).with_tokens().start();
    assert_plugin_records_are_served(&open, &guarded).await;
    redis.run::<()>(&["DEL", &format!("a2a:tasks:{USUAL}:proto")]);
    assert_eq!(
        open.listed(json!({})).await,
        (["old", "early", "headed"].map(Value::from).to_vec(), 3)
    );
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn twenty_thousand_deltas_cost_redis_the_same_commands_as_ten() {
    let redis = Redis::start();
    let relay = redis.as_store_of(Setup::attached()).start();
    let counts_for = async |prompt| {
        redis.take_counts();
        relay.send(message(prompt)).await;
        relay.published().await;
        redis.take_counts()
    };
    counts_for("the first also loads the script").await;
    // On a busy machine two changes can be merged, so the fullest of a few runs is compared.
    let (mut short, mut long) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        short.push(counts_for("@stream 10 30").await);
        long.push(counts_for("@stream 20000").await);
    }
    let [short, long] =
        [short, long].map(|runs| runs.into_iter().max_by_key(|counts| counts["set"]).unwrap());
    assert_eq!((short["set"], &short), (3, &long));
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_page_costs_the_same_commands_at_100_000_tasks_as_at_1000() {
    let mut costs = Vec::new();
    for count in [1000, 100_000] {
        let (redis, mut records) = (Redis::start(), redis::pipe());
        for n in 0..count {
            let status = json!({"state": 3, "timestamp": "2026-01-02T03:04:05.000Z"});
            let task = json!({"id": format!("t{n:06}"), "contextId": "c", "status": status});
            records.set(key(&task), task.to_string()).ignore();
        }
        records.exec(&mut redis.connect()).unwrap();
        let relay = redis.as_store_of(Setup::without_dsh()).start();
        let first = relay.result("ListTasks", json!({})).await;
        redis.take_counts();
        let (ids, total) = relay.listed(json!({"pageToken": first["nextPageToken"]})).await;
        assert_eq!((text(&ids[0]), ids.len(), total), (&*format!("t{:06}", count - 51), 50, count));
        costs.push(redis.take_counts());
    }
    assert_eq!(costs[0], costs[1]);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn an_outage_disturbs_no_task_and_the_states_arrive_after_a_restart() {
    let mut redis = Redis::start();
    let mut relay = redis.as_store_of(Setup::attached()).start();
    let before = relay.send(message("before")).await;
    stored_in_state(&redis, &before, 3).await;
    let running = relay.submit(message("@stream 20 50")).await;
    redis.kill();
    let during = relay.send(message("during")).await;
    assert_eq!(answer(&relay.settled(&running).await), numbered(20));
    assert_eq!(relay.listed(json!({})).await.1, 3);

    relay.kill();
    relay.start_again();
    redis.start_again();
    for task in [before, running, during] {
        stored_in_state(&redis, &task, 3).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn what_an_old_snapshot_lacks_is_written_again() {
    let mut redis = Redis::start();
    let relay = redis.as_store_of(Setup::attached()).start();
    let first = relay.send(message(&colour_question())).await;
    relay.published().await;
    redis.run::<()>(&["SAVE"]);
    relay.send(to(&first, "red")).await;
    let second = relay.send(message("hi")).await;
    relay.published().await;
    redis.kill();
    redis.start_again();

    let third = relay.send(message("hi")).await;
    for task in [first, second, third] {
        stored_in_state(&redis, &task, 3).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn keep_content_outlasts_the_disk_and_refuses_new_tasks_in_an_outage() {
    let mut redis = Redis::start();
    let setup = redis.as_store_of(Setup::attached()).set("tasks.keep_content", "true");
    let (blank, mut relay) = (setup.on_a_blank_disk(), setup.start());
    let waiting = relay.send(message(&colour_question())).await;
    redis.kill();
    let prompt = message("hi");
    let refused = relay.post("SendMessage", json!({"message": prompt})).await;
    assert_eq!(
        (refused.status().as_u16(), refused.headers().contains_key("retry-after")),
        (503, true)
    );
    assert_contains(refused.text().await.unwrap(), "Redis");
    let answered = relay.send(to(&waiting, "red")).await;
    assert_eq!(state(&answered), "COMPLETED");

    redis.start_again();
    let (accepted, cut_off) =
        (relay.send(prompt).await, relay.send(message(&colour_question())).await);
    relay.published().await;
    relay.kill();
    let blank = blank.start();
    assert_eq!((blank.get(&answered).await, blank.get(&accepted).await), (answered, accepted));
    let failed = blank.get(&cut_off).await;
    assert_eq!(
        (state(&failed), &failed["metadata"]["dshAgent"]["reason"]),
        ("FAILED", &json!("interrupted"))
    );
    stored_in_state(&redis, &cut_off, 4).await;
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn with_keep_content_a_message_sent_many_times_at_once_leaves_one_task() {
    let redis = Redis::start();
    let relay = redis.as_store_of(Setup::attached()).set("tasks.keep_content", "true").start();
    let twin = message("once");
    let tasks = futures_util::future::join_all((0..8).map(|_| relay.send(twin.clone()))).await;
    assert!(tasks.iter().all(|task| task["id"] == tasks[0]["id"]));
    relay.published().await;
    assert_eq!(redis.run::<Vec<String>>(&["KEYS", "a2a:tasks:*"]), [key(&tasks[0])]);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn doctor_names_a_redis_that_is_down() {
    let mut redis = Redis::start();
    let setup = redis.as_store_of(Setup::without_dsh());
    assert_eq!(setup.run(&["doctor"]).0, 0);
    redis.kill();
    let (code, output) = setup.run(&["doctor"]);
    assert_eq!(code, 1);
    assert_contains(output, "check tasks.redis.url");
}

#[test]
#[ignore = "needs Redis; scripts/test-all runs it"]
fn doctor_fails_where_a_real_write_would_and_leaves_no_key() {
    let doctor = |redis: &Redis| {
        let setup = redis.as_store_of(Setup::without_dsh()).set("cluster.redis_url", &redis.url());
        let setup = setup.set("cluster.advertise_url", "http://127.0.0.1:9");
        setup.set("cluster.secret", "the-secret-of-the-cluster").run(&["doctor"])
    };
    let good = Redis::start();
    assert_eq!((doctor(&good).0, good.run::<u32>(&["DBSIZE"])), (0, 0), "{}", doctor(&good).1);

    let assert_fails = |redis: &Redis, cause: &str| {
        let (code, output) = doctor(redis);
        for subject in ["FAIL  task store: ", "FAIL  cluster: "] {
            let line = output.lines().find(|line| line.starts_with(subject));
            assert!(code == 1 && line.is_some_and(|line| line.contains(cause)), "{output}");
        }
    };
    for (command, cause) in [
        (&["REPLICAOF", "127.0.0.1", &good.port.to_string()][..], "read only"),
        // Redis says "run this command", and Valkey "run the 'time' command".
        (&["ACL", "SETUSER", "relay", "-time"], " run th"),
        (&["ACL", "SETUSER", "relay", "resetkeys", "~other:*"], "permissions to access"),
    ] {
        let redis = Redis::start();
        redis.run::<()>(command);
        assert_fails(&redis, cause);
    }
    let bus = free_port().to_string();
    let cluster = Redis::start_with(&["--cluster-enabled", "yes", "--cluster-port", &bus]);
    cluster.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    assert_fails(&cluster, "same slot");
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn after_a_failover_writes_go_to_the_new_primary() {
    let [old, new] = [(); 2].map(|()| Redis::start_with(&["--repl-diskless-sync-delay", "0"]));
    let follow = |replica: &Redis, primary: &Redis| {
        replica.run::<()>(&["REPLICAOF", "127.0.0.1", &primary.port.to_string()]);
    };
    follow(&new, &old);
    let address = Proxy::to(old.port);
    let relay = crate::cluster::node_at(&Redis::url_at(address.port), Setup::attached());
    // Several at once, so that the pool has several connections.
    let tasks = futures_util::future::join_all((0..8).map(|_| relay.send(message("@count")))).await;
    stored_in_state(&new, &tasks[0], 3).await;

    new.run::<()>(&["REPLICAOF", "NO", "ONE"]);
    follow(&old, &new);
    address.redirect(new.port);
    let began = std::time::Instant::now();
    let task = crate::cluster::insist(&relay, message("hi")).await;
    stored_in_state(&new, &task, 3).await;
    eprintln!("a new task was in the new primary after {:?}", began.elapsed());
    assert_eq!(answer(&relay.send(after(&tasks[0], "@count")).await), "prompts seen: 2");
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn records_that_go_bad_after_indexing_do_not_end_the_pages() {
    let redis = Redis::start();
    let setup = redis.as_store_of(Setup::attached());
    let (reader, writer) = (setup.on_a_blank_disk().start(), setup.start());
    let mut tasks = Vec::new();
    for _ in 0..7 {
        tasks.insert(0, writer.send(message("hi")).await);
    }
    writer.published().await;
    for spoilt in &tasks[1..4] {
        redis.run::<()>(&["SET", &key(spoilt), "{"]);
    }
    redis.run::<()>(&["DEL", &key(&tasks[5])]);
    redis.run::<()>(&["HSET", &key(&tasks[5]), "another", "type"]);

    let (mut listed, mut token) = (Vec::new(), json!(""));
    while listed.is_empty() || token != "" {
        let mut page = reader.result("ListTasks", json!({"pageSize": 1, "pageToken": token})).await;
        listed.push(page["tasks"][0]["id"].take());
        token = page["nextPageToken"].take();
    }
    assert_eq!(listed, [0, 4, 6].map(|index| tasks[index]["id"].clone()));
}

#[test]
fn settings_that_cannot_work_are_named() {
    for (config, says) in [
        ("tasks.store = 'redis'", "tasks.redis.url: must be a URL"),
        ("tasks.keep_content = true", "tasks.keep_content: needs"),
        ("[tasks]\nstore = 'gcs'\ngcs.bucket = 'b'", "choose credentials"),
        ("cluster.secret = 'x'", "cluster.redis_url: must be set"),
        (
            "[cluster]\nredis_url = 'redis://127.0.0.1:1'\nadvertise_url = 'http://127.0.0.1:1'\nsecret = 'x'",
            "cluster.secret",
        ),
    ] {
        assert_contains(Setup::without_dsh().config(config).refusal(), says);
    }
}
