//! A browser's conversation through the gateway.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::support::*;

#[tokio::test]
async fn the_adapters_calls_carry_a_whole_conversation() {
    let relay = Setup::attached().with_tokens().start();
    let ann = relay.caller("ann");
    let wish = json!({"cwd": relay.folder().join("elsewhere")});
    let id = &text(&ann.call("session/create", wish).await["sessionId"]).to_owned();
    let mut socket = ann.socket().await.watch().await;
    let cwd = relay.folder().join("data/workspaces").join(id);
    assert_eq!(socket.follow(id).await["header"]["cwd"], json!(cwd));

    ann.prompt(id, "@stream 30 2").await;
    assert_eq!(socket.turn(id).await, (numbered(30), "completed".into()));

    ann.prompt(id, "@stream 40 50").await;
    socket.delta(id).await;
    let mut steer = prompt_request(id, "this way");
    steer["mode"] = "steer".into();
    ann.call("session/prompt", steer).await;
    assert!(socket.turn(id).await.0.ends_with("w39 echo: this way"));

    ann.prompt(id, "@stream 100000 20").await;
    socket.delta(id).await;
    ann.call("session/cancel", json!({"sessionId": id})).await;
    assert_eq!(socket.turn(id).await.1, "aborted");

    let image = STANDARD.encode(include_bytes!("../fixtures/images/dot.png"));
    let receipt: Value = ann.upload(id, "alpha").await.json().await.unwrap();
    let mut request = prompt_request(id, "@images");
    let block = json!({"type": "image", "mediaType": "image/png", "data": image});
    request["content"].as_array_mut().unwrap().push(block);
    ann.call("session/prompt", request).await;
    assert_contains(socket.turn(id).await.0, "1");
    let mut blocks =
        socket.skipped.iter().flat_map(|item| items(&item["event"]["data"]["content"]));
    let attachment = blocks.find(|block| block["type"] == "image").unwrap();
    let wanted = json!({"sessionId": id, "attachmentId": attachment["attachment"]["attachmentId"]});
    assert!(!text(&ann.call("session/attachment", wanted).await["data"]).is_empty());
    let mut request = prompt_request(id, "");
    request["content"] = json!([{"type": "file", "receiptId": receipt["value"]["receiptId"]}]);
    ann.call("session/prompt", request).await;
    assert_contains(socket.turn(id).await.0, "a.txt");

    ann.prompt(id, &colour_question()).await;
    let question = socket.request().await;
    assert_eq!(ann.reply(&question, allow()).await["error"]["code"], "gateway/bad-request");
    let answers = json!({"answers": [{"id": "colour", "selected": ["blue"]}]});
    assert_eq!(ann.reply(&question, json!({"kind": "result", "value": answers})).await["ok"], true);
    assert_contains(socket.turn(id).await.0, "blue");

    // The page is reloaded, after its adapter has passed the request on.
    let path = relay.outside("guarded");
    ann.prompt(id, &guarded_write(&path)).await;
    let approval = socket.request().await;
    assert_eq!(ann.reply(&approval, json!({"kind": "next"})).await["ok"], true);
    drop(socket);
    let mut socket = ann.socket().await.watch().await;
    socket.follow(id).await;
    assert_eq!((socket.request().await, path.exists()), (approval.clone(), false));
    assert_eq!(ann.reply(&approval, allow()).await["ok"], true);
    assert_eq!((socket.turn(id).await.1, path.exists()), ("completed".into(), true));

    ann.call("session/rename", json!({"sessionId": id, "title": "Mine"})).await;
    let end = ann.call("session/projections", json!({"sessionId": id})).await;
    assert_eq!(end["values"]["title"], "Mine");
    let mut request =
        json!({"address": address(id), "throughSeq": end["asOfSeq"], "maxMessages": 5});
    let mut seqs = Vec::new();
    loop {
        let page = ann.call("session/page", request.clone()).await;
        seqs.splice(
            ..0,
            items(&page["records"]).iter().map(|record| record["event"]["seq"].as_u64().unwrap()),
        );
        request["beforeSeq"] = seqs[0].into();
        if page["hasMore"] == false {
            break;
        }
    }
    assert_eq!(seqs, (0..=end["asOfSeq"].as_u64().unwrap()).collect::<Vec<_>>());
    assert_eq!(ann.sessions().await, [id.as_str()]);
}

#[tokio::test]
async fn a_request_waits_across_a_cut_link_and_a_restart_of_the_relay() {
    let (proxy, mut relay) = Setup::attached().with_tokens().start_behind_proxy().await;
    let ann = relay.caller("ann");
    let (id, path) = (&ann.create().await, relay.outside("guarded"));
    let mut socket = ann.socket().await.watch().await;
    socket.follow(id).await;
    ann.prompt(id, &guarded_write(&path)).await;
    let approval = socket.request().await;

    proxy.cut();
    for stream in ["events", id] {
        while socket.frame(stream).await["error"]["code"] != "gateway/unavailable" {}
    }
    assert_eq!(ann.reply(&approval, allow()).await["error"]["code"], "gateway/unavailable");
    proxy.mend();
    relay.kill();
    relay.start_again();
    let ann = relay.caller("ann");
    assert_eq!(ann.socket().await.watch().await.request().await, approval);
    ann.reply(&approval, allow()).await;
    eventually("the file is written", async || path.exists()).await;
}

#[tokio::test]
async fn a_browser_can_answer_for_its_owners_task_and_hears_when_the_task_did() {
    let relay = Setup::attached().with_tokens().start();
    let ann = relay.caller("ann");
    let mut socket = ann.socket().await.watch().await;
    let task = ann.send(message(&guarded_write(&relay.outside("a")))).await;
    ann.reply(&socket.request().await, allow()).await;
    ann.when(&task, |task| state(task) == "COMPLETED").await;

    let task = ann.send(after(&task, &colour_question())).await;
    let question = socket.request().await;
    ann.send(to(&task, "red")).await;
    let withdrawn = socket.until("events", |item| item["type"] == "cancel").await;
    assert_eq!(withdrawn["eventId"], question["eventId"]);
}

#[tokio::test]
async fn the_policy_on_approvals_holds_for_browsers() {
    for (policy, is_written) in [("allow", true), ("reject", false)] {
        let relay = Setup::attached().with_tokens().set("agent.approvals", policy).start();
        let (ann, path) = (relay.caller("ann"), relay.outside("guarded"));
        let (id, mut socket) = (&ann.create().await, ann.socket().await);
        socket.follow(id).await;
        ann.prompt(id, &guarded_write(&path)).await;
        assert_eq!((socket.turn(id).await.1, path.exists()), ("completed".into(), is_written));

        let (task, path) = (ann.send(message("hi")).await, relay.outside("in-a-context"));
        let id = text(&task["contextId"]);
        socket.follow(id).await;
        ann.prompt(id, &guarded_write(&path)).await;
        assert_eq!((socket.turn(id).await.1, path.exists()), ("completed".into(), is_written));
    }
}

#[tokio::test]
async fn a_session_is_mirrored_and_traced_and_a_delete_hides_and_stops_it() {
    let receiver = Receiver::start();
    let relay = receiver.as_langfuse_of(Setup::attached()).with_tokens().start();
    let (ann, admin) = (relay.caller("ann"), relay.caller("admin"));
    let (id, mut socket) = (&ann.create().await, ann.socket().await.watch().await);
    socket.follow(id).await;
    ann.prompt(id, "hi").await;
    let spans = receiver.spans(id, 1).await;
    assert!(spans.iter().all(|span| span.attributes["user.id"] == "ann"));
    let mut mirror = relay.mirror().await;
    assert_eq!(mirror.contents(id, "model").await, ["echo: hi"]);

    socket.turn(id).await;
    ann.prompt(id, "@stream 100000 20").await;
    socket.delta(id).await;
    ann.call("session/delete", json!({"sessionId": id})).await;
    socket.until("events", |item| item["event"] == "api-session/removed").await;
    receiver.spans(id, 2).await;
    assert_eq!(ann.sessions().await, [""; 0]);
    assert!(admin.sessions().await.contains(id));
    let refused =
        ann.try_call("session/prompt", json!({"request": prompt_request(id, "hi")})).await;
    assert_eq!(refused["error"]["code"], "session/not-found");
    assert_contains(ann.refused(in_context(id, "hi")).await, "was deleted");

    let count = async |mirror: &mut Database, table, wanted| {
        let sql = format!("SELECT 1 FROM {table} WHERE deleted_at IS {wanted}");
        mirror.run(&sql).await.len()
    };
    eventually("no row is live", async || {
        count(&mut mirror, "ai_messages", "NULL").await
            + count(&mut mirror, "ai_chat_histories", "NULL").await
            == 0
    })
    .await;
    assert_eq!(count(&mut mirror, "ai_messages", "NOT NULL AND type = 'model'").await, 2);
}

#[tokio::test]
async fn a_deleted_session_cancels_its_tasks_and_gets_no_more_turns() {
    let relay = Setup::attached().start();
    let running = relay.submit(message("@stream 100000 20")).await;
    let queued = relay.submit(after(&running, "never")).await;
    let id = text(&running["contextId"]);
    relay.when(&running, |task| !answer(task).is_empty()).await;
    relay.call("session/delete", json!({"sessionId": id})).await;
    for task in [&running, &queued] {
        assert_eq!(state(&relay.settled(task).await), "CANCELED");
    }
    Dsh::shared().prompt(id, "@stream 100000 20").await;
    eventually("that turn is stopped too", async || {
        Dsh::shared().events(id, "turn/end").await.len() == 2
    })
    .await;
}

#[tokio::test]
async fn a_delete_that_fails_hides_nothing_and_can_be_repeated() {
    let (proxy, relay) = Setup::attached().with_tokens().start_behind_proxy().await;
    let ann = relay.caller("ann");
    let (id, mut socket) = (&ann.create().await, ann.socket().await);
    socket.follow(id).await;
    ann.prompt(id, "@stream 100000 20").await;
    socket.delta(id).await;

    proxy.lose_request("session/cancel");
    let failed = ann.try_call("session/delete", json!({"request": {"sessionId": id}})).await;
    assert_eq!(failed["error"]["code"], "gateway/unavailable", "{failed}");
    assert_eq!(ann.sessions().await, [id.as_str()]);

    ann.call("session/delete", json!({"sessionId": id})).await;
    eventually("its turn is stopped", async || !Dsh::shared().is_busy(id).await).await;
    assert_eq!(ann.sessions().await, [""; 0]);
}

#[tokio::test]
async fn a_stalled_browser_is_closed_and_another_misses_nothing() {
    let relay =
        Setup::attached().with_tokens().set("limits.socket_buffer_bytes", "2000000").start();
    let ann = relay.caller("ann");
    let (id, mut stalled, mut reading) =
        (&ann.create().await, ann.socket().await, ann.socket().await);
    reading.follow(id).await;
    // Several streams, to fill the kernel's buffers too.
    for stream in 0..20 {
        let args = json!({"request": {"address": address(id), "assistantStream": true}});
        stalled.open(&stream.to_string(), "session/follow", args).await;
    }
    ann.prompt(id, "@stream 4000").await;
    assert_eq!(reading.turn(id).await.0, numbered(4000));
    eventually("it is given up", async || {
        relay.caller("admin").metric("stalled_sockets_total").await == 1.0
    })
    .await;
    let (code, reason) = stalled.closure().await;
    assert_eq!(code, 1013);
    assert_contains(reason, "limits.socket_buffer_bytes");
}

#[tokio::test]
async fn bad_calls_and_frames_are_named() {
    let relay = Setup::attached().set("limits.open_sockets", "1").start();
    let mut ours = prompt_request("s", "hi");
    ours["requestId"] = "relay:task:1".into();
    for (method, args, says) in [
        ("session/cancel", json!({}), "args.request.sessionId is required"),
        (
            "session/cancel",
            json!({"request": {"sessionId": 1}}),
            "args.request.sessionId: invalid type",
        ),
        ("session/page", json!({"request": {"address": {"kind": "x"}}}), "args.request.address"),
        ("session/create", json!({"request": {"sessionId": "../up"}}), "must be 1 to 100"),
        ("session/prompt", json!({"request": ours}), "must not start with relay:"),
        ("$events/result", json!({"eventId": "e", "outcome": {"kind": "x"}}), "args.outcome"),
    ] {
        let error = relay.try_call(method, args).await["error"].take();
        assert_eq!(error["code"], "gateway/bad-request");
        assert_contains(error, says);
    }
    let mut socket = relay.socket().await;
    assert_eq!(relay.dial("", &[]).await.err(), Some(429));
    socket.send("{").await;
    assert_eq!(socket.closure().await.0, 1008);
}
