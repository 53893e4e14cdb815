//! The wire: cards, both versions, listing, and the exact errors.

use reqwest::Method;

use crate::support::*;

const CARD: &str = "/.well-known/agent-card.json";

#[tokio::test]
async fn the_card_fits_the_version_that_asks_and_can_be_cached() {
    let relay = Setup::attached().set("agent.name", "Ada").with_tokens().start();
    let response = relay.fetch(CARD).await;
    let tag = response.headers()["etag"].clone();
    assert_eq!(response.headers()["vary"], "A2A-Version");
    let card: Value = response.json().await.unwrap();
    let endpoint = format!("{}/a2a", relay.url);
    assert_eq!(
        card["supportedInterfaces"][0],
        json!({"url": endpoint, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"})
    );
    assert_eq!(
        card["securitySchemes"],
        json!({"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}})
    );
    assert_eq!((&card["name"], card.get("url")), (&json!("Ada"), None));

    let both: Value =
        relay.version(None).fetch("/.well-known/agent.json").await.json().await.unwrap();
    assert_eq!((text(&both["url"]), &both["security"]), (&*endpoint, &json!([{"bearer": []}])));
    assert_eq!(both["securitySchemes"]["bearer"]["type"], "http");
    let again = relay.request(Method::GET, CARD).header("if-none-match", tag).send().await.unwrap();
    assert_eq!(again.status(), 304);
}

#[tokio::test]
async fn the_card_names_the_public_url_and_the_base_path() {
    let relay = Setup::attached()
        .set("server.public_url", "https://agent.example/dsh/")
        .set("a2a.base_path", "rpc/")
        .start();
    let card: Value = relay.fetch(CARD).await.json().await.unwrap();
    assert_eq!(card["supportedInterfaces"][0]["url"], "https://agent.example/dsh/rpc");
    let list = json!({"jsonrpc": "2.0", "id": 0, "method": "ListTasks"});
    let listed: Value = relay
        .request(Method::POST, "/rpc/")
        .json(&list)
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    let empty = json!({"tasks": [], "nextPageToken": "", "pageSize": 50, "totalSize": 0});
    assert_eq!(listed, json!({"jsonrpc": "2.0", "id": 0, "result": empty}));
}

#[tokio::test]
async fn version_0_3_has_its_own_shapes() {
    let relay = Setup::attached().start();
    let old = relay.version(None);
    let events =
        old.open("message/stream", json!({"message": v03_message("hi")})).await.end().await.seen;
    assert_eq!((&events[0]["kind"], state(&events[0])), (&json!("task"), "submitted"));
    assert_eq!(
        (&events[0]["history"][0]["kind"], &events[0]["history"][0]["role"]),
        (&json!("message"), &json!("user"))
    );
    let finals: Vec<_> = events
        .iter()
        .filter(|e| e["kind"] == "status-update")
        .map(|e| (state(e), &e["final"]))
        .collect();
    assert_eq!(finals, [("working", &json!(false)), ("completed", &json!(true))]);

    let task = old
        .result("message/send", json!({"message": v03_message("hi"), "configuration": {}}))
        .await;
    assert_eq!(task["artifacts"][0]["parts"], json!([{"kind": "text", "text": "echo: hi"}]));
    assert_eq!(old.result("tasks/get", json!({"id": task["id"]})).await, task);

    let params =
        json!({"message": v03_message("@stream 100000 50"), "configuration": {"blocking": false}});
    let running = old.result("message/send", params).await;
    assert_eq!(state(&old.result("tasks/cancel", json!({"id": running["id"]})).await), "canceled");
    // An error before a stream is that stream's one event.
    let refused = old.open("tasks/resubscribe", json!({"id": task["id"]})).await.end().await.seen;
    assert_eq!((refused.len(), &refused[0]["error"]["code"]), (1, &json!(-32004)));
}

#[tokio::test]
async fn protojson_spellings_are_accepted() {
    let relay = Setup::attached().start();
    let message = json!({"message_id": unique(), "role": 1, "taskId": "", "contextId": null, "novel": 1, "parts": [{"text": "hi", "data": null}]});
    let params =
        json!({"message": message, "tenant": "", "configuration": {"history_length": "0"}});
    let task = relay.version(Some("1.0.1")).result("SendMessage", params).await["task"].take();
    assert_eq!((&*answer(&task), task.get("history")), ("echo: hi", None));
    assert_eq!(
        relay.result("ListTasks", json!({"pageSize": null, "status": 3})).await["totalSize"],
        1
    );
}

#[tokio::test]
async fn tasks_are_listed_newest_first_with_filters_and_a_cursor() {
    let relay = Setup::attached().start();
    let first = relay.send(message("one")).await;
    let failed = relay.send(after(&first, "@fail 400")).await;
    let other = relay.send(message("three")).await;
    let ids = async |params| {
        let list = relay.result("ListTasks", params).await;
        (items(&list["tasks"]).iter().map(|task| task["id"].clone()).collect::<Vec<_>>(), list)
    };
    let of = |tasks: &[&Value]| tasks.iter().map(|task| task["id"].clone()).collect::<Vec<_>>();

    let (page, list) = ids(json!({"pageSize": 2})).await;
    assert_eq!(
        (page, &list["totalSize"], list["tasks"][0].get("artifacts")),
        (of(&[&other, &failed]), &json!(3), None)
    );
    let (page, list) =
        ids(json!({"pageToken": list["nextPageToken"], "includeArtifacts": true})).await;
    assert_eq!(
        (page, &list["nextPageToken"], &list["tasks"][0]),
        (of(&[&first]), &json!(""), &first)
    );
    assert_eq!(ids(json!({"contextId": first["contextId"]})).await.0, of(&[&failed, &first]));
    assert_eq!(ids(json!({"status": "TASK_STATE_FAILED"})).await.0, of(&[&failed]));
    assert_eq!(
        ids(json!({"statusTimestampAfter": failed["status"]["timestamp"]})).await.0,
        of(&[&other, &failed])
    );
}

#[tokio::test]
async fn each_mistake_gets_its_error() {
    let relay = Setup::attached().start();
    let done = relay.send(message("hi")).await;
    let changed = |key: &str, value: Value| {
        let mut message = to(&done, "x");
        message[key] = value;
        json!({"message": message})
    };

    for (method, params, code, says) in [
        ("GetTask", json!({"id": "t9"}), -32001, "t9"),
        ("CancelTask", json!({"id": "t9"}), -32001, "t9"),
        ("SubscribeToTask", json!({"id": "t9"}), -32001, "t9"),
        ("SendStreamingMessage", changed("taskId", json!("t9")), -32001, "t9"),
        ("CancelTask", json!({"id": done["id"]}), -32002, "completed"),
        ("SubscribeToTask", json!({"id": done["id"]}), -32004, "completed"),
        ("SendMessage", json!({"message": to(&done, "x")}), -32004, "completed"),
        ("SendMessage", changed("contextId", json!("other")), -32602, "message.contextId"),
        ("SendMessage", changed("messageId", json!("")), -32602, "message.messageId"),
        ("SendMessage", changed("role", json!("ROLE_AGENT")), -32602, "message.role"),
        ("SendMessage", changed("parts", json!([])), -32602, "message.parts"),
        (
            "SendMessage",
            changed("parts", json!([{"text": "a", "url": "b"}])),
            -32602,
            "message.parts[0]",
        ),
        ("SendMessage", changed("parts", json!([{"raw": "!"}])), -32602, "base64"),
        ("SendMessage", json!({"message": message(" \n")}), -32602, "blank"),
        ("SendMessage", json!({}), -32602, "message"),
        ("GetTask", json!({}), -32602, "id"),
        ("GetTask", json!(["t9"]), -32602, "object"),
        ("GetTask", json!({"id": done["id"], "historyLength": -1}), -32602, "historyLength"),
        ("ListTasks", json!({"pageSize": 0}), -32602, "pageSize"),
        ("ListTasks", json!({"pageToken": "junk"}), -32602, "pageToken"),
        ("ListTasks", json!({"status": "DONE"}), -32602, "TASK_STATE_COMPLETED"),
        ("Dance", json!({}), -32601, "Dance"),
        ("tasks/get", json!({"id": "t9"}), -32601, "A2A-Version: 0.3"),
    ] {
        let error = relay.error(method, params.clone()).await;
        assert_eq!(error["code"], code, "{method} {params}: {error}");
        assert_contains(text(&error["message"]), says);
    }
    let info = json!({
        "@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "TASK_NOT_FOUND",
        "domain": "a2a-protocol.org", "metadata": {"taskId": "t9"},
    });
    assert_eq!(relay.error("GetTask", json!({"id": "t9"})).await["data"], json!([info]));
    assert_contains(
        &relay.version(Some("0.3")).error("GetTask", json!({})).await["message"],
        "A2A-Version: 1.0",
    );
    assert_eq!(relay.version(Some("2.0")).error("GetTask", json!({})).await["code"], -32009);
    assert_eq!(relay.get(&done).await, done);

    for (body, code, says) in [
        (&b"{\"jsonrpc\":\n oops"[..], -32700, "line 2"),
        (b"", -32700, "not JSON"),
        (b"{\"id\": \"\xff\"}", -32700, "UTF-8"),
        (b"[]", -32600, "batch"),
        (br#"{"jsonrpc": "1.0", "id": 1, "method": "GetTask"}"#, -32600, "2.0"),
        (br#"{"jsonrpc": "2.0", "id": {}, "method": "GetTask"}"#, -32600, "id"),
    ] {
        let response = relay.request(Method::POST, "/a2a").body(body).send().await.unwrap();
        assert_eq!(response.status(), 200);
        let error = response.json::<Value>().await.unwrap()["error"].take();
        assert_eq!(error["code"], code, "{error}");
        assert_contains(text(&error["message"]), says);
    }
}

#[tokio::test]
async fn requests_with_only_one_possible_meaning_are_taken() {
    let relay = Setup::attached().start();
    let (unstated, early) = (relay.version(None), relay.version(Some("0.2.5")));
    let file = json!({"bytes": "aGk=", "name": "notes.txt", "mime_type": "text/plain"});
    for message in [
        json!({"role": "user", "parts": [{"type": "text", "text": "notes.txt"}]}),
        json!({"message_id": null, "role": "ROLE_USER", "parts": [{"text": "notes.txt"}]}),
        json!({"parts": [{"kind": "text", "text": "notes.txt", "data": {}}]}),
        json!({"role": "USER", "parts": [{"text": "see"}, {"kind": "file", "file": file}]}),
    ] {
        let params = json!({"message": message});
        // The answer has the form of the method's version.
        let new = unstated.result("SendMessage", params.clone()).await["task"].take();
        assert_eq!((state(&new), text(&new["history"][0]["role"])), ("COMPLETED", "ROLE_USER"));
        let old = early.result("message/send", params).await;
        assert_eq!((state(&old), text(&old["history"][0]["role"])), ("completed", "user"));
        for task in [new, old] {
            assert_contains(answer(&task), "notes.txt");
        }
    }

    let params = json!({"message": message("@stream 20 50"), "configuration": {"blocking": false}});
    let task = relay.result("SendMessage", params).await["task"].take();
    assert_eq!(state(&task), "SUBMITTED");
    let bare = json!({"id": 1, "method": "tasks/get", "params": {"taskId": task["id"]}});
    let response = unstated.request(Method::POST, "/a2a").json(&bare).send().await.unwrap();
    assert_eq!(response.json::<Value>().await.unwrap()["result"]["id"], task["id"]);
    assert_eq!(unstated.fetch("/a2a/rest/tasks").await.status(), 200);
}
