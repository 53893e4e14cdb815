//! Two relays with a dsh each, on one real Redis.

use reqwest::Method;
use rustix::process::Signal;

use crate::support::*;
use crate::task_stores::USUAL;

pub struct Pair {
    pub a: Relay,
    pub b: Relay,
    redis: Redis,
    pub dsh: Vec<Dsh>,
}

pub fn node(redis: &Redis, setup: Setup) -> Relay {
    node_at(&redis.url(), setup)
}

pub fn node_at(redis_url: &str, setup: Setup) -> Relay {
    let port = free_port().to_string();
    let setup = setup.set("tasks.store", "redis").set("tasks.redis.url", redis_url);
    let setup = setup.set("server.port", &port).set("cluster.redis_url", redis_url);
    let setup = setup.set("cluster.advertise_url", &format!("http://127.0.0.1:{port}"));
    setup.set("cluster.secret", "the-secret-of-the-cluster").start()
}

impl Pair {
    pub fn start(adjust: impl Fn(Setup) -> Setup) -> Self {
        let (redis, dsh) = (Redis::start(), vec![Dsh::start(), Dsh::start()]);
        let [a, b] =
            [&dsh[0], &dsh[1]].map(|dsh| node(&redis, adjust(Setup::attached_to(&dsh.url()))));
        Self { a, b, redis, dsh }
    }
}

async fn members(relay: &Relay) -> Value {
    relay.caller("admin").fetch("/admin/cluster").await.json().await.unwrap()
}

async fn release(relay: &Relay, id: &Value) -> u16 {
    let path = format!("/admin/cluster/{}/release", text(id));
    relay.caller("admin").request(Method::POST, &path).send().await.unwrap().status().as_u16()
}

/// The text of a refusal that invites another try.
async fn postponed(client: &A2a, method: &str, params: Value) -> String {
    let response = client.post(method, params).await;
    let (status, has_hint) =
        (response.status().as_u16(), response.headers().contains_key("retry-after"));
    let body = response.text().await.unwrap();
    assert_eq!((status, has_hint), (503, true), "{body}");
    body
}

/// Sends until the cluster takes it.
pub async fn insist(client: &A2a, message: Value) -> Value {
    let params = json!({"message": message});
    eventually("it is taken", async || {
        client.post("SendMessage", params.clone()).await.status() == 200
    })
    .await;
    client.send(message).await
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn any_node_takes_any_request() {
    let pair = Pair::start(|setup| setup.with_tokens().set("limits.inline_file_bytes", "1"));
    let (a, b) = (pair.a.caller("ann"), pair.b.caller("ann"));
    let first = a.send(message("@count")).await;
    for (count, node) in [(2, &b), (3, &a), (4, &b)] {
        assert_eq!(
            answer(&node.send(after(&first, "@count")).await),
            format!("prompts seen: {count}")
        );
    }
    assert_eq!(b.get(&first).await, first);
    assert_eq!(
        pair.b.caller("bob").error("GetTask", json!({"id": first["id"]})).await["code"],
        -32001
    );
    assert_eq!(b.stream(after(&first, "@stream 30 5")).await.end().await.answer(), numbered(30));

    let path = pair.a.folder().join("guarded");
    let asking = b.send(after(&first, &guarded_write(&path))).await;
    assert_eq!((state(&asking), path.exists()), ("INPUT_REQUIRED", false));
    assert_eq!((state(&b.send(to(&asking, "allow")).await), path.exists()), ("COMPLETED", true));

    let endless = a.submit(after(&first, "@stream 100000 20")).await;
    let mut events = b.subscribe(&endless).await;
    events.answering().await;
    assert_eq!(state(&b.cancel(&endless).await), "CANCELED");
    assert_eq!(state(events.end().await.closing()), "CANCELED");

    std::fs::write(pair.a.workspace(&first).join("out.txt"), "alpha").unwrap();
    let presented =
        b.send(after(&first, &tool("present", json!({"files": [{"path": "out.txt"}]})))).await;
    let url = text(&presented["artifacts"][1]["parts"][0]["url"]);
    assert_eq!(b.fetch(url.strip_prefix(&b.url).unwrap()).await.text().await.unwrap(), "alpha");

    pair.a.published().await;
    assert_eq!(b.listed(json!({"contextId": first["contextId"]})).await.1, 8);
    assert_eq!(
        items(&pair.dsh[1].call("session/list", json!({"_request": {}})).await["items"]).len(),
        0
    );
    let forged = pair.a.request(Method::GET, "/metrics").header("x-relay-secret", "a guess");
    assert_eq!(forged.send().await.unwrap().status(), 421);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_request_that_is_passed_on_is_answered_in_its_own_binding_and_version() {
    let Pair { a, b, .. } = &Pair::start(|setup| {
        setup.set("limits.inline_file_bytes", "1").set("server.allow_private_urls", "true")
    });
    let first = a.send(message("hi")).await;

    let rest = |path: &str| b.request(Method::POST, &format!("/a2a/rest{path}"));
    let sent = rest("/message:send").json(&json!({"message": after(&first, "rest")})).send().await;
    assert_eq!(answer(&sent.unwrap().json::<Value>().await.unwrap()["task"]), "echo: rest");
    let refused = rest(&format!("/tasks/{}:cancel", text(&first["id"]))).send().await.unwrap();
    assert_eq!(refused.status(), 400);
    assert_contains(refused.text().await.unwrap(), "TASK_NOT_CANCELABLE");

    let (mut old, inbox) = (v03_message("@stream 5"), Inbox::start());
    old["contextId"] = first["contextId"].clone();
    let params =
        json!({"message": old, "configuration": {"pushNotificationConfig": {"url": inbox.url}}});
    let events = b.version(None).open("message/stream", params).await.end().await.seen;
    let last = events.last().unwrap();
    assert_eq!(events[0]["kind"], "task");
    assert_eq!((&last["status"]["state"], &last["final"]), (&json!("completed"), &json!(true)));
    inbox.until("/", r#""state":"completed""#).await;

    std::fs::write(a.workspace(&first).join("out.txt"), "alphabet").unwrap();
    let presented =
        b.send(after(&first, &tool("present", json!({"files": [{"path": "out.txt"}]})))).await;
    let url = text(&presented["artifacts"][1]["parts"][0]["url"]);
    let part = http().get(url).header("range", "bytes=5-").send().await.unwrap();
    assert!(url.starts_with(&b.url));
    assert_eq!((part.status().as_u16(), &*part.text().await.unwrap()), (206, "bet"));
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_task_that_the_store_refuses_fails_nobody_elses_listing() {
    let redis = Redis::start();
    let relay = node(&redis, Setup::attached());
    // With a key of the wrong type in its index, the empty tenant's scope takes no task.
    let index = format!("a2a:index:{USUAL}:entries");
    redis.run::<()>(&["SET", &index, "x"]);
    let refused = relay.send(message("refused")).await;
    let sent =
        relay.result("SendMessage", json!({"tenant": "acme", "message": message("hi")})).await;
    assert_eq!(
        relay.listed(json!({"tenant": "acme"})).await,
        (vec![sent["task"]["id"].clone()], 1)
    );

    redis.run::<()>(&["DEL", &index]);
    relay.published().await;
    assert_eq!(relay.listed(json!({})).await, (vec![refused["id"].clone()], 1));
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_race_for_a_context_or_a_message_has_one_winner() {
    let Pair { a, b, .. } = &Pair::start(|setup| setup);
    for _ in 0..5 {
        let context = unique();
        let (x, y) = tokio::join!(
            a.send(in_context(&context, "@count")),
            b.send(in_context(&context, "@count"))
        );
        let mut answers = [answer(&x), answer(&y)];
        answers.sort();
        assert_eq!(answers, ["prompts seen: 1", "prompts seen: 2"]);

        let mut twin = message("once");
        let (x, y) = tokio::join!(a.send(twin.clone()), b.send(twin.clone()));
        assert_eq!(x["id"], y["id"]);
        twin["contextId"] = unique().into();
        assert_eq!(
            (&a.refused(twin.clone()).await["code"], &b.refused(twin).await["code"]),
            (&json!(-32602), &json!(-32602))
        );
    }
    b.published().await;
    assert_eq!(a.listed(json!({})).await.1, 15);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_dead_owners_tasks_can_be_read_and_go_on_when_it_returns() {
    let Pair { a, b, .. } = &mut Pair::start(|setup| setup);
    let opening = message("@count");
    let first = a.send(opening.clone()).await;
    let asking = a.send(after(&first, &colour_question())).await;
    a.published().await;
    a.kill();

    assert_eq!(b.get(&asking).await["status"], asking["status"]);
    assert_eq!((b.listed(json!({})).await.1, &b.send(opening).await["id"]), (2, &first["id"]));
    for (method, params) in [
        ("CancelTask", json!({"id": asking["id"]})),
        ("SubscribeToTask", json!({"id": asking["id"]})),
        ("SendMessage", json!({"message": to(&asking, "red")})),
        ("SendMessage", json!({"message": after(&first, "@count")})),
    ] {
        assert_contains(postponed(b, method, params).await, "which owns this, is down");
    }
    assert_eq!(answer(&b.send(message("elsewhere")).await), "echo: elsewhere");

    a.start_again();
    assert_contains(answer(&insist(b, to(&asking, "red")).await), "red");
    assert_eq!(answer(&b.send(after(&first, "@count")).await), "prompts seen: 2");
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_task_of_a_node_that_has_just_joined_is_read_whole_through_another() {
    let redis = Redis::start();
    let first = node(&redis, Setup::attached());
    // Each joins at another point between two beats of the first.
    for _ in 0..4 {
        let joined = node(&redis, Setup::attached());
        let task = joined.send(message("hi")).await;
        assert_eq!(answer(&first.get(&task).await), "echo: hi");
    }
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_returning_node_stops_a_task_whose_message_was_repeated_at_another() {
    let Pair { a, b, redis, dsh } = &mut Pair::start(|setup| setup);
    let (id, long) = (members(a).await["thisNode"].clone(), message("@stream 100000 20"));
    let first = a.stream(long.clone()).await.answering().await;
    a.kill();
    // As if the node had died before it could name the task in its claim.
    let claims: Vec<String> = redis.run(&["KEYS", "*message:*"]);
    assert_eq!(redis.run::<u32>(&["DEL", &claims[0]]), 1);
    eventually("it is released", async || release(b, &id).await == 200).await;
    let second = b.stream(long).await.answering().await;
    assert_ne!(second["id"], first["id"]);

    a.start_again();
    let set_aside = a.caller("admin").fetch("/admin/set-aside").await.text().await.unwrap();
    assert_contains(set_aside, text(&first["id"]));
    eventually("its turn stops", async || !dsh[0].is_busy(text(&first["contextId"])).await).await;
    assert_eq!(state(&b.get(&second).await), "WORKING");
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn claims_come_back_after_redis_has_lost_them() {
    let Pair { a, b, redis, .. } = &mut Pair::start(|setup| setup);
    redis.run::<()>(&["SAVE"]);
    let first = a.send(in_context("chosen", "@count")).await;
    let running = b.submit(after(&first, "@stream 40 50")).await;
    redis.kill();
    assert_eq!(answer(&b.settled(&running).await), numbered(40));
    assert_eq!(answer(&a.send(after(&first, "@count")).await), "prompts seen: 2");
    assert_contains(
        postponed(b, "SendMessage", json!({"message": after(&first, "@count")})).await,
        "Redis",
    );

    // It comes back from a snapshot that is older than the claim.
    redis.start_again();
    assert_eq!(answer(&insist(b, after(&first, "@count")).await), "prompts seen: 3");

    // It comes back empty while the owner is away, so nobody can know that the context is taken.
    a.kill();
    redis.run::<()>(&["FLUSHALL"]);
    let send = json!({"message": after(&first, "@count")});
    eventually("the cause is named", async || {
        postponed(b, "SendMessage", send.clone()).await.contains("has lost the claims of node")
    })
    .await;
    a.start_again();
    assert_eq!(answer(&insist(b, after(&first, "@count")).await), "prompts seen: 4");
    eventually("its tasks are back", async || b.listed(json!({})).await.1 == 5).await;
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_released_nodes_context_moves_with_its_workspace_and_the_node_stops_writing() {
    let gcs = MockGcs::start();
    let Pair { a, b, dsh, .. } = &Pair::start(|setup| {
        gcs.serve(setup)
            .set("tasks.gcs.archive_workspace", "true")
            .set("server.allow_private_urls", "true")
    });
    let first =
        a.send(message(&tool("write", json!({"file_path": "a.txt", "content": "alpha"})))).await;
    let untouched = a.send(message("@count")).await;
    let running = a.submit(after(&first, "@stream 100000 50")).await;
    a.when(&running, |task| !answer(task).is_empty()).await;
    let inbox = Inbox::start();
    a.result(
        "CreateTaskPushNotificationConfig",
        json!({"taskId": running["id"], "url": inbox.url}),
    )
    .await;
    a.published().await;
    eventually("the archives are up", async || a.metric("archives_waiting").await == 0.0).await;

    let id = members(a).await["thisNode"].clone();
    assert_eq!((release(b, &id).await, release(b, &"nobody".into()).await), (409, 404));
    // A node that is only frozen is the hard case, since it wakes up believing that it owns them.
    a.process.signal(Signal::STOP);
    eventually("it can be released", async || release(b, &id).await == 200).await;
    let failed = b.get(&running).await;
    assert_eq!(state(&failed), "FAILED");
    let moved = b.send(after(&first, &tool("read", json!({"file_path": "a.txt"})))).await;
    assert_contains(answer(&moved), "alpha");
    let notes =
        (&moved["metadata"]["workspaceRestoredFrom"], &moved["metadata"]["conversationRestarted"]);
    assert_eq!(notes, (&first["id"], &json!(true)));

    a.process.signal(Signal::CONT);
    inbox.until("/", "TASK_STATE_FAILED").await;
    eventually("its turn is stopped", async || !dsh[0].is_busy(text(&first["contextId"])).await)
        .await;
    assert_eq!(answer(&insist(a, after(&first, "@count")).await), "prompts seen: 1");
    assert_eq!(answer(&insist(b, after(&untouched, "@count")).await), "prompts seen: 2");
    assert_eq!(a.get(&running).await["status"], failed["status"]);
    assert_contains(a.fetch("/admin/set-aside").await.text().await.unwrap(), text(&running["id"]));
}

#[tokio::test]
#[ignore = "needs Redis and the GCS emulator; scripts/test-all runs it"]
async fn a_conversation_goes_on_after_its_node_is_killed_and_released() {
    let (redis, folder) = (Redis::start(), scratch());
    let mirror = format!("sqlite:{}", folder.path().join("shared.db").display());
    let setup = gcs_emulator(Setup::launching()).set("tasks.gcs.archive_workspace", "true");
    let setup = setup.set("mirror.url", &mirror);
    let (mut a, b) = (node(&redis, setup.on_a_blank_disk()), node(&redis, setup));
    let first = a.send(message("@count")).await;
    let last = b.send(after(&first, "@count")).await;
    assert_eq!(answer(&last), "prompts seen: 2");
    a.published().await;
    a.caught_up("mirror").await;
    eventually("the archives are up", async || a.metric("archives_waiting").await == 0.0).await;

    let id = members(&a).await["thisNode"].clone();
    a.kill();
    eventually("it can be released", async || release(&b, &id).await == 200).await;
    let moved = insist(&b, after(&first, "@count")).await;
    assert_eq!(answer(&moved), "prompts seen: 3");
    assert_eq!(moved["metadata"]["workspaceRestoredFrom"], last["id"]);
    assert_eq!(moved["metadata"].get("conversationRestarted"), None);
    assert_eq!(answer(&b.send(after(&first, "@count")).await), "prompts seen: 4");

    // The turns that came with the archive are in the mirror once.
    let count = "SELECT count(*) FROM ai_messages WHERE content LIKE '%prompts seen%'";
    let mut db = Database::connect(&mirror).await;
    eventually("the mirror has four answers", async || {
        b.caught_up("mirror").await;
        db.run(count).await == [[Some("4".to_owned())]]
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_sessions_webhooks_reach_one_journal_through_any_node() {
    let (redis, folder) = (Redis::start(), scratch());
    let url = format!("sqlite:{}", folder.path().join("shared.db").display());
    let start = || node(&redis, Setup::without_dsh().with_tokens().set("mirror.url", &url));
    let (mut a, b) = (start(), start());
    let [one, two] = ["one", "two"]
        .map(|id| Log::new(id).says("a", "x").failed_attempt().says("b", "y").clone());
    a.caller("hook").deliver(one.batch(..1)).await;
    assert_eq!(b.caller("hook").deliver(json!([one.batch(1..), two.batch(..2)])).await, 4);
    assert_eq!(a.caller("hook").deliver(json!([one.batch(..), two.batch(..)])).await, 1);
    let mut db = Database::connect(&url).await;
    tokio::join!(a.caught_up("mirror"), b.caught_up("mirror"));
    assert_eq!((db.totals("one").await, db.totals("two").await), ((2, 205), (2, 205)));

    a.kill();
    let post = b.caller("hook").request(Method::POST, "/webhooks/dsh").json(&one.batch(..));
    assert_eq!(post.send().await.unwrap().status(), 503);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_browser_and_a_push_config_reach_the_owner_through_any_node() {
    let mut pair =
        Pair::start(|setup| setup.with_tokens().set("server.allow_private_urls", "true"));
    let (a, b) = (pair.a.caller("ann"), pair.b.caller("ann"));
    let (far, near) = (&a.create().await, b.create().await);
    assert_eq!(b.sessions().await, [&*near, far]);
    let bob = pair.b.caller("bob");
    assert_eq!(bob.sessions().await, [""; 0]);
    let adopted = bob.try_call("session/create", json!({"request": {"sessionId": far}})).await;
    assert_eq!(adopted["error"]["code"], "session/conflict");

    let (mut socket, path) = (b.socket().await.watch().await, pair.a.folder().join("guarded"));
    socket.follow(far).await;
    assert_eq!(b.upload(far, "alpha").await.json::<Value>().await.unwrap()["ok"], true);
    b.prompt(far, &guarded_write(&path)).await;
    let approval = socket.request().await;
    assert_eq!(bob.reply(&approval, allow()).await["ok"], false);
    assert_eq!(b.reply(&approval, allow()).await["ok"], true);
    assert_eq!((socket.turn(far).await.1, path.exists()), ("completed".into(), true));

    let shown = b.console("conversation", json!({"sessionId": far})).await;
    assert_contains(&shown["value"]["entries"], "allowed-once");

    let (task, inbox) = (a.send(message(&colour_question())).await, Inbox::start());
    let config = json!({"taskId": task["id"], "url": inbox.url});
    b.result("CreateTaskPushNotificationConfig", config).await;
    a.cancel(&task).await;
    inbox.until("/", "CANCELED").await;

    let node = members(&pair.a).await["thisNode"].clone();
    pair.a.kill();
    while socket.frame(far).await["error"]["code"] != "gateway/unavailable" {}
    let refused =
        b.post_call("session/prompt", json!({"request": prompt_request(far, "hi")})).await;
    assert_eq!((refused.status().as_u16(), b.sessions().await), (503, vec![near]));
    // Only the node that is down knows whether the request still waits.
    assert_eq!(b.reply(&approval, allow()).await["error"]["code"], "gateway/unavailable");
    eventually("it is released", async || release(&pair.b, &node).await == 200).await;
    assert_eq!(b.reply(&approval, allow()).await["ok"], true);
    let adopted = bob.try_call("session/create", json!({"request": {"sessionId": far}})).await;
    assert_eq!(adopted["error"]["code"], "session/conflict");
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn a_forwarded_request_keeps_its_agent_and_its_defaults() {
    let pair = Pair::start(Setup::with_second_agent);
    let (a, b) = (pair.a.agent("second"), pair.b.agent("second"));
    let asking = a.send(message(&colour_question())).await;
    let events = b.stream(after(&asking, "greenish")).await.end().await;
    assert_contains(events.answer(), "greenish");
    assert_eq!(
        (&events.seen[0]["task"]["id"], events.updates("tool-result").len()),
        (&asking["id"], 0)
    );
    assert_eq!(answer(&pair.b.send(after(&asking, "@count")).await), "prompts seen: 1");
    assert_eq!(pair.b.error("GetTask", json!({"id": asking["id"]})).await["code"], -32001);
    a.published().await;
    assert_eq!(b.listed(json!({})).await, (vec![asking["id"].clone()], 1));
    assert_eq!(b.sessions().await, [text(&asking["contextId"])]);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn files_pass_through_any_node_and_any_node_erases_everywhere() {
    let Pair { a, b, redis, .. } = &Pair::start(Setup::with_tokens);
    let (through_a, through_b, bytes) = (a.caller("ann"), b.caller("ann"), noise(3_000_000));
    let first = through_a.send(message("hi")).await;
    let task = through_b.send(attach(after(&first, "read"), &bytes)).await;
    assert!(attachment(&task) == bytes);
    eventually("only its owner has it", async || b.stored_files().is_empty()).await;
    assert!(attachment(&through_b.get(&task).await) == bytes);
    let part = &through_b.agent("default").get(&task).await["history"][0]["parts"][0];
    assert!(part["url"].is_string() && through_b.content(part).await == bytes);

    let (own, his) =
        (through_b.send(message("hi")).await, a.caller("bob").send(message("hi")).await);
    let report = b.erase("caller=ann").await;
    assert_eq!((&report["tasks"], &report["contexts"]), (&json!(3), &json!(2)));
    for (node, task) in [(&through_a, &own), (&through_b, &task)] {
        assert_eq!(node.error("GetTask", json!({"id": task["id"]})).await["code"], -32001);
        assert_eq!(node.listed(json!({})).await, (vec![], 0));
    }
    assert_eq!((a.stored_files().len(), a.workspace(&first).exists()), (0, false));
    assert_eq!(b.caller("bob").get(&his).await, his);
    let keys: Vec<String> = redis.run(&["KEYS", &format!("*tasks*{}", text(&task["id"]))]);
    assert_eq!(keys, [""; 0]);
    assert_eq!(answer(&through_b.send(after(&first, "@count")).await), "prompts seen: 1");
}
