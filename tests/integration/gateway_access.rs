//! What each token gets from the gateway.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use reqwest::{Method, Response};

use crate::support::*;

/// `ok`, or else the status and the error's code.
async fn verdict(response: Response) -> String {
    let status = response.status().as_u16();
    let body: Value = response.json().await.unwrap();
    let result = body.get("result").unwrap_or(&body);
    match result["ok"].as_bool().unwrap() {
        true => "ok".to_owned(),
        false => format!("{status} {}", text(&result["error"]["code"])),
    }
}

const ABSENT: &str = "200 session/not-found";
const FORBIDDEN: &str = "200 gateway/forbidden";

#[tokio::test]
async fn each_method_needs_the_sessions_owner_or_an_admin() {
    let relay = Setup::attached().with_tokens().start();
    let ann = relay.caller("ann");
    let (id, mut socket) = (&ann.create().await, ann.socket().await.watch().await);
    ann.prompt(id, &guarded_write(&relay.outside("guarded"))).await;
    let approval = socket.request().await;

    let about = |mut request: Value| {
        request["sessionId"] = id.as_str().into();
        json!({"request": request})
    };
    let next =
        json!({"clientId": "c", "eventId": approval["eventId"], "outcome": {"kind": "next"}});
    let page = json!({"request": {"address": address(id), "throughSeq": 0}});
    let edit = about(json!({"itemId": "none", "action": {"kind": "remove"}}));
    let late_answer = json!({"agentId": id, "callId": "none", "answer": {"answers": []}});
    // What another client gets, and what the owner and an admin get.
    let table = [
        ("session/create", about(json!({})), "200 session/conflict", "ok"),
        ("session/list", json!({"_request": {}}), "ok", "ok"),
        ("session/rename", about(json!({"title": "t"})), ABSENT, "ok"),
        ("session/projections", about(json!({})), ABSENT, "ok"),
        ("session/page", page, ABSENT, "ok"),
        ("session/updateQueue", edit, ABSENT, "200 session/queue-item-not-found"),
        (
            "session/attachment",
            about(json!({"attachmentId": "none"})),
            ABSENT,
            "200 session/attachment-invalid",
        ),
        ("session/uploadFileBinary", Value::Null, ABSENT, "ok"),
        ("fileUploads/upload", json!({"agentId": id, "request": {"data": "aGk="}}), ABSENT, "ok"),
        ("userQuestions/answer", late_answer, ABSENT, "ok"),
        ("$events/result", next, FORBIDDEN, "ok"),
        ("session/prompt", json!({"request": prompt_request(id, "hi")}), ABSENT, "ok"),
        ("session/cancel", about(json!({})), ABSENT, "ok"),
        ("session/selectModel", about(json!({})), FORBIDDEN, FORBIDDEN),
        ("session/fork", about(json!({})), FORBIDDEN, FORBIDDEN),
        ("session/search", json!({"request": {"query": "hi"}}), FORBIDDEN, FORBIDDEN),
        ("commands/execute", json!({"agentId": id}), FORBIDDEN, FORBIDDEN),
        ("credentials/describe", json!({"refs": []}), FORBIDDEN, FORBIDDEN),
        ("session/delete", about(json!({})), ABSENT, "ok"),
    ];
    for (method, args, for_another, for_owner) in table {
        for (caller, expected) in [
            (relay.clone(), "401 gateway/unauthenticated"),
            (relay.caller("wrong"), "401 gateway/unauthenticated"),
            (relay.caller("hook"), "403 gateway/forbidden"),
            (relay.caller("bob"), for_another),
            (relay.caller("ann"), for_owner),
            (relay.caller("admin"), for_owner),
        ] {
            let response = match method {
                "session/uploadFileBinary" => caller.upload(id, "alpha").await,
                _ => caller.post_call(method, args.clone()).await,
            };
            assert_eq!(verdict(response).await, expected, "{method} with {:?}", caller.token);
        }
    }
    let file = ann.request(Method::GET, "/dsh/api/file?path=/etc/hostname").send().await.unwrap();
    assert_eq!(verdict(file).await, "404 gateway/forbidden");
}

#[tokio::test]
async fn a_socket_takes_its_token_in_three_ways_and_logs_none() {
    let setup = Setup::attached().with_tokens().env("RUST_LOG", "trace");
    let relay = setup.set("server.allowed_origins", "['https://app.example']").start();
    for (name, refusal) in
        [("ann", None), ("admin", None), ("hook", Some(403)), ("wrong", Some(401))]
    {
        let token = format!("{name}-secret");
        for (query, header) in [
            (format!("?token={token}"), ("origin", "https://app.example".to_owned())),
            (String::new(), ("authorization", format!("Bearer {token}"))),
            (String::new(), ("sec-websocket-protocol", format!("bearer, {token}"))),
            (String::new(), ("sec-websocket-protocol", token.clone())),
        ] {
            assert_eq!(
                relay.dial(&query, &[(header.0, &header.1)]).await.err(),
                refusal,
                "{name} {header:?}"
            );
        }
    }
    assert_eq!(relay.dial("", &[]).await.err(), Some(401));
    assert_eq!(
        relay.dial("?token=ann-secret", &[("origin", "https://evil.example")]).await.err(),
        Some(403)
    );
    assert_contains(relay.log(), "/dsh/api/remote.mux");
    assert!(!relay.log().contains("-secret"));
}

#[tokio::test]
async fn a_socket_is_closed_when_its_token_is_taken_away() {
    let token = |name| format!("[[auth.tokens]]\nname = '{name}'\ntoken = '{name}-secret'\n");
    let relay = Setup::attached().config(&(token("ann") + &token("bob"))).start();
    let (mut ann, bob) = (relay.caller("ann").socket().await, relay.caller("bob").socket().await);
    relay.reload(&token("bob")).await;
    assert_eq!(ann.closure().await, (1008, "the token is no longer valid".into()));
    bob.watch().await;
}

#[tokio::test]
async fn a_client_sees_its_sessions_and_their_children_and_nothing_else() {
    let mut relay = Setup::attached().with_tokens().start();
    let (ann, bob, admin) = (relay.caller("ann"), relay.caller("bob"), relay.caller("admin"));
    let (mut anns, mut bobs) = (ann.socket().await.watch().await, bob.socket().await.watch().await);
    let id = &ann.create().await;
    ann.prompt(id, &tool("subagent", json!({"description": "d", "prompt": "@stream 3"}))).await;
    let added = anns.until("events", |item| item["args"][0]["parentSessionId"] == **id).await;
    let child = text(&added["args"][0]["sessionId"]);
    anns.until("events", |item| item["args"] == json!([child, false])).await;

    let own = bob.create().await;
    bobs.until("events", |item| item["args"][0]["sessionId"] == own).await;
    assert_eq!(bobs.skipped, [Value::Null; 0]);

    // Parents are learned again after a restart.
    relay.kill();
    relay.start_again();
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    let mut seen = ann.sessions().await;
    seen.sort_by_key(|session| session != id);
    assert_eq!(
        (seen, bob.sessions().await),
        (vec![id.clone(), child.to_owned()], vec![own.clone()])
    );
    assert!(relay.caller("admin").sessions().await.iter().any(|session| session == child));
    let below = |parent: &str| json!({"kind": "subagent", "parentSessionId": parent, "childSessionId": child, "mode": "unknown"});
    // His own sandbox has no such session.
    let not_his = if runs_sandboxed() { "subagent/not-found" } else { "subagent/unauthorized" };
    for (caller, endpoint, address, expected) in [
        (&ann, "session/follow", below(id), Value::Null),
        (&admin, "session/follow", address(id), Value::Null),
        (&bob, "session/follow", address(id), json!("session/not-found")),
        (&bob, "session/follow", address(child), json!("session/not-found")),
        (&bob, "session/follow", below(id), json!("session/not-found")),
        (&bob, "session/follow", below(&own), json!(not_his)),
        (&admin, "session/control", address(id), json!("gateway/forbidden")),
    ] {
        let first = caller
            .socket()
            .await
            .open("s", endpoint, json!({"request": {"address": address}}))
            .await;
        assert_eq!(first["error"]["code"], expected, "{endpoint} {address}");
    }
}

#[tokio::test]
async fn a_client_can_neither_adopt_nor_refer_to_another_session() {
    let relay = Setup::attached().with_tokens().start();
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    let (from_ui, from_webhook, chosen) = (unique(), unique(), unique());
    // A sandbox has no UI.
    let from_ui = (!runs_sandboxed()).then_some(from_ui);
    if let Some(id) = &from_ui {
        Dsh::shared().converse(id, "private").await;
    }
    relay.caller("hook").deliver(Log::new(&from_webhook).says("a", "private").batch(..)).await;
    let from_a2a = text(&ann.send(message("private")).await["contextId"]).to_owned();
    assert_eq!(ann.call("session/create", json!({"sessionId": chosen})).await["sessionId"], chosen);

    let own = bob.create().await;
    for other in from_ui.into_iter().chain([from_webhook, from_a2a, chosen]) {
        let adopted =
            bob.post_call("session/create", json!({"request": {"sessionId": other}})).await;
        assert_eq!(verdict(adopted).await, "200 session/conflict");
        let reference = format!("dsh-session:{}", URL_SAFE_NO_PAD.encode(json!(other).to_string()));
        let action = json!({"kind": "edit", "content": [{"type": "text", "text": reference}]});
        for (method, request) in [
            ("session/prompt", prompt_request(&own, &reference)),
            ("session/updateQueue", json!({"sessionId": own, "itemId": "i", "action": action})),
        ] {
            assert_eq!(
                verdict(bob.post_call(method, json!({"request": request})).await).await,
                FORBIDDEN
            );
        }
    }
    assert_eq!(bob.sessions().await, [own]);
}
