//! The audit log.

use reqwest::Method;

use super::*;

#[tokio::test]
async fn it_says_who_did_what_and_holds_no_secret() {
    let settings = token("ann", "") + &admin_token();
    let mut relay = Setup::attached().config(&settings).start();
    let (ann, admin) = (relay.caller("ann"), relay.caller("admin"));
    let asking = ann.send(message(&with_full_access("echo hunter2"))).await;
    ann.send(to(&asking, "allow")).await;
    let question = ann.send(after(&asking, &colour_question())).await;
    ann.send(to(&question, "hunter2")).await;
    let running = ann.submit(after(&asking, "@stream 100000 20")).await;
    ann.cancel(&running).await;

    let (id, mut socket) = (&ann.create().await, admin.socket().await.watch().await);
    socket.follow(id).await;
    ann.prompt(id, &with_full_access("echo hunter2")).await;
    let request = loop {
        let request = socket.request().await;
        if request["agentId"] == **id {
            break request;
        }
    };
    admin.reply(&request, json!({"kind": "result", "value": "rejected"})).await;
    socket.turn(id).await;
    admin.request(Method::POST, &format!("/admin/sessions/{id}/archive")).send().await.unwrap();
    ann.call("session/delete", json!({"sessionId": id})).await;
    ann.fetch("/admin/audit").await;
    relay.caller("hunter2").fetch("/a2a/rest/tasks/hunter2?token=hunter2").await;
    relay.fetch("/usage").await;
    relay.reload(&settings).await;
    eventually("the reload is there", async || audited(&relay, "action=admin").await.len() == 2)
        .await;
    let last = ann.submit(message("hunter2")).await;
    relay.kill();
    relay.start_again();

    let entries = audited(&relay, "").await;
    let expected = json!([
        ["send", "ann", asking["id"]],
        ["approve", "ann", asking["id"]],
        ["send", "ann", question["id"]],
        ["answer", "ann", question["id"]],
        ["send", "ann", running["id"]],
        ["cancel", "ann", running["id"]],
        ["send", "ann", null],
        ["reject", "admin", null],
        ["admin", "admin", null],
        ["delete", "ann", null],
        ["access-refusal", "ann", null],
        ["sign-in-failure", null, null],
        ["admin", null, null],
        ["send", "ann", last["id"]],
    ]);
    assert_eq!(
        Value::from_iter(entries.iter().map(|it| json!([
            it["action"],
            it["caller"],
            it["taskId"]
        ]))),
        expected
    );
    assert_eq!(
        [&entries[7]["sessionId"], &entries[7]["detail"]["tool"], &entries[7]["detail"]["owner"]],
        [&**id, "bash", "ann"]
    );
    assert_eq!(
        [&entries[11]["detail"]["route"], &entries[11]["detail"]["address"]],
        ["GET /a2a/rest/{operation:.*}", "127.0.0.1"]
    );
    assert!(
        !json!(entries).to_string().contains("hunter2")
            && !json!(entries).to_string().contains("-secret")
    );

    for (query, expected) in [
        (format!("taskId={}", text(&running["id"])), &entries[4..6]),
        (format!("sessionId={id}&caller=admin"), &entries[7..9]),
        (
            format!("since={}&until={}", text(&entries[2]["time"]), text(&entries[4]["time"])),
            &entries[2..4],
        ),
        ("agent=other".to_owned(), &[]),
    ] {
        assert_eq!(audited(&relay, &query).await, expected, "{query}");
    }
    let (admin, mut paged, mut token) = (relay.caller("admin"), Vec::new(), String::new());
    for _ in 0..2 {
        let page = json_at(&admin, &format!("/admin/audit?pageSize=7&pageToken={token}")).await;
        paged.extend(items(&page["entries"]).iter().cloned());
        token = text(&page["nextPageToken"]).to_owned();
    }
    paged.reverse();
    assert_eq!((paged, token), (entries, String::new()));
    assert_contains(
        admin.fetch("/admin/audit?action=sent").await.text().await.unwrap(),
        "expected one of `send`",
    );

    relay.reload(&format!("retention.audit = '1ms'\n{settings}")).await;
    eventually("old entries are gone", async || audited(&relay, "action=send").await.is_empty())
        .await;
}

#[tokio::test]
async fn failed_sign_ins_cannot_flood_it() {
    let relay = Setup::without_dsh().config(&admin_token()).start();
    let guesser = relay.caller("guess");
    assert_eq!(relay.fetch("/dsh/api/remote.mux?token=guess").await.status(), 401);
    let as_node = relay.request(Method::GET, "/usage").header("x-relay-secret", "guess");
    assert_eq!(as_node.send().await.unwrap().status(), 421);
    for _ in 2..500 {
        assert_eq!(guesser.fetch("/usage").await.status(), 401);
    }
    let (admin, kept) =
        (relay.caller("admin"), audited(&relay, "action=sign-in-failure").await.len() as f64);
    assert!((60.0..200.0).contains(&kept), "{kept}");
    assert_eq!(
        [admin.metric("sign_in_failures_total").await, admin.metric("audit_left_out_total").await],
        [500.0, 500.0 - kept]
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_refused_connection_is_there_without_its_path() {
    let relay = Setup::sandboxed().config(&(token("ann", "") + &admin_token())).start();
    relay.caller("ann").shell("curl -s http://unlisted.invalid/hunter2").await;
    let entry = &audited(&relay, "action=egress-refusal").await[0];
    assert_eq!(
        (&entry["caller"], &entry["detail"]),
        (&json!("ann"), &json!({"host": "unlisted.invalid"}))
    );
}
