//! The console: in a real browser, and what its streams give to whom.

mod browser;

use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn the_page_needs_no_token_and_may_load_nothing_from_elsewhere() {
    let relay = Setup::without_dsh().with_tokens().start();
    let policy = relay.fetch("/").await.headers()["content-security-policy"].clone();
    assert_contains(policy.to_str().unwrap(), "default-src 'none'; script-src 'self'");
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/console/");
    for file in walkdir::WalkDir::new(folder).into_iter().flatten().filter(|it| it.path().is_file())
    {
        let name = file.path().strip_prefix(folder).unwrap().to_str().unwrap();
        let is_only_in_the_source =
            [".d.ts", "tsconfig.json"].iter().any(|end| name.ends_with(end));
        let status = relay.fetch(&format!("/console/{name}")).await.status();
        assert_eq!(status, if is_only_in_the_source { 404 } else { 200 }, "{name}");
    }
}

#[tokio::test]
async fn its_streams_and_routes_give_a_client_nothing_of_anothers() {
    let relay = Setup::attached().with_tokens().start();
    let (ann, bob, admin) = (relay.caller("ann"), relay.caller("bob"), relay.caller("admin"));
    let task =
        ann.send(message(&tool("write", json!({"file_path": "a.txt", "content": "alpha"})))).await;
    let (id, own) = (text(&task["contextId"]), bob.create().await);
    ann.send(after(&task, &tool("present", json!({"files": [{"path": "a.txt"}]})))).await;
    let waiting = ann.send(after(&task, &colour_question())).await;

    for target in [json!({"sessionId": id}), json!({"sessionId": id, "parentId": own})] {
        for (endpoint, is_stored) in
            [("conversation", false), ("history", false), ("history", true)]
        {
            let mut args = target.clone();
            (args["before"], args["isStored"]) = (10.into(), is_stored.into());
            assert_eq!(bob.console(endpoint, args).await["type"], "error", "{endpoint} {target}");
        }
    }
    assert_eq!(bob.console("health", json!({})).await["error"]["code"], "gateway/forbidden");
    for (caller, sees) in [(&ann, true), (&admin, true), (&bob, false)] {
        for (endpoint, args) in [("sessions", json!({"limit": 1000})), ("tasks", json!({}))] {
            assert_eq!(
                caller.console(endpoint, args).await["value"].to_string().contains(id),
                sees,
                "{endpoint}"
            );
        }
    }

    let opened = ann.console("conversation", json!({"sessionId": id})).await;
    let files =
        items(&opened["value"]["entries"]).iter().find(|entry| entry["kind"] == "files").unwrap();
    let file = format!("/console/api/file?sessionId={id}&seq={}&index=0", files["seq"]);
    assert_eq!(admin.fetch(&file).await.text().await.unwrap(), "alpha");
    assert_eq!(bob.fetch(&file).await.status(), 404);
    let cancel = format!("/console/api/cancel?id={}&owner=ann", text(&waiting["id"]));
    for (caller, status) in [(&bob, 404), (&admin, 200)] {
        assert_eq!(caller.request(Method::POST, &cancel).send().await.unwrap().status(), status);
    }
    assert_eq!(state(&ann.get(&waiting).await), "CANCELED");
}

#[tokio::test]
async fn a_trimmed_session_is_listed_and_paged_from_the_mirror() {
    let relay = Setup::without_dsh().set("journal.retain", "0s").start();
    let mut log = Log::new("old");
    log.event("session/title", json!({"title": "Long ago"}));
    for n in 0..50 {
        log.user(&format!("u{n}"), &format!("ask {n}")).says(&format!("a{n}"), &format!("**{n}**"));
    }
    log.model("last", json!([call_block("c")])).result("c", "listed");
    relay.deliver(log.batch(..)).await;
    let mut journal = Database::journal_of(&relay).await;
    eventually("it is trimmed", async || journal.run("SELECT 1 FROM journal").await.is_empty())
        .await;

    let line =
        relay.console("sessions", json!({"search": "long", "limit": 9})).await["value"]["sessions"]
            [0]
        .take();
    assert_eq!(
        (&line["title"], &line["origin"], &line["tokens"]),
        (&json!("Long ago"), &json!("webhook"), &json!(5100))
    );
    let newest = relay.console("conversation", json!({"sessionId": "old"})).await["value"].take();
    let args = json!({"sessionId": "old", "before": newest["opening"]["start"], "isStored": true});
    let older = relay.console("history", args).await["value"].take();
    assert_eq!(
        (&newest["opening"]["readOnly"], &older["opening"]["start"]),
        (&json!("notInDsh"), &json!(0))
    );
    let entries = [items(&older["entries"]), items(&newest["entries"])].concat();
    assert_eq!(
        (entries.len(), &entries[0]["text"], &entries[101]["text"]),
        (102, &json!("ask 0"), &json!("listed"))
    );
    assert_eq!(entries[99]["html"], "<p><strong>49</strong></p>\n");
}

#[tokio::test]
async fn health_shows_a_mirror_that_is_down_with_its_lag_and_its_error() {
    let url = format!("postgres://relay:the-password@127.0.0.1:{}/relay", free_port());
    let relay = Setup::without_dsh().set("mirror.url", &url).start();
    relay.deliver(Log::new("s").user("u", "hi").says("a", "ho").batch(..)).await;
    let mut health = Value::Null;
    eventually("the error is shown", async || {
        health = relay.console("health", json!({})).await["value"].take();
        health["parts"][2]["lastError"].is_object()
    })
    .await;
    let mirror = &health["parts"][2];
    assert_eq!((&mirror["isUp"], &mirror["lags"]), (&json!(false), &json!([[2, "events behind"]])));
    assert_eq!((&health["events"], &health["tokens"]), (&json!(2), &json!(100)));
    assert!(!health.to_string().contains("the-password"));
}
