//! Who gets in, and what they can see.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn another_address_needs_tokens_or_a_proxy() {
    let refusal = Setup::attached().set("server.host", "0.0.0.0").refusal();
    assert_contains(&refusal, "[[auth.tokens]]");
    assert_contains(&refusal, "auth.proxy_authenticates");
}

#[tokio::test]
async fn each_route_needs_its_role() {
    let relay = Setup::attached().with_tokens().start();
    let callers = [
        relay.clone(),
        relay.caller("wrong"),
        relay.caller("hook"),
        relay.caller("ann"),
        relay.caller("admin"),
    ];
    for (method, path, statuses) in [
        (Method::GET, "/.well-known/agent-card.json", [200; 5]),
        (Method::GET, "/healthz", [200; 5]),
        (Method::GET, "/readyz", [200; 5]),
        (Method::GET, "/metrics", [401, 401, 403, 403, 200]),
        (Method::POST, "/webhooks/dsh", [401, 401, 400, 403, 403]),
        (Method::POST, "/admin/backfill?traces=true", [401, 401, 403, 403, 400]),
        (Method::POST, "/admin/sessions/s/archive", [401, 401, 403, 403, 200]),
        (Method::GET, "/admin/set-aside", [401, 401, 403, 403, 200]),
        (Method::GET, "/.well-known/agent.json", [200; 5]),
        (Method::GET, "/admin/cluster", [401, 401, 403, 403, 404]),
        (Method::POST, "/admin/cluster/n/release", [401, 401, 403, 403, 404]),
        (Method::POST, "/dsh/api/session/list", [401, 401, 403, 200, 200]),
        (Method::GET, "/dsh/api/remote.mux", [401, 401, 403, 400, 400]),
        (Method::GET, "/", [200; 5]),
        (Method::GET, "/console/api/about", [401, 401, 403, 200, 200]),
        (Method::GET, "/console/api/remote.mux", [401, 401, 403, 400, 400]),
        (Method::GET, "/console/api/file", [401, 401, 403, 400, 400]),
        (Method::POST, "/console/api/cancel", [401, 401, 403, 400, 400]),
        (Method::POST, "/a2a", [401, 401, 403, 200, 200]),
        (Method::GET, "/a2a/files/t/a/name", [401, 401, 403, 404, 404]),
    ] {
        for (caller, status) in callers.iter().zip(statuses) {
            let response = caller.request(method.clone(), path).send().await.unwrap();
            assert_eq!(response.status(), status, "{path}");
            assert_eq!(
                response.headers().contains_key("www-authenticate"),
                status == 401,
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn each_operation_needs_the_tasks_owner_in_both_bindings() {
    let relay = Setup::attached().with_tokens().set("server.allow_private_urls", "true").start();
    let task = relay.caller("ann").send(message(&colour_question())).await;
    let (id, steer) =
        (text(&task["id"]), json!({"message": to(&task, json!({"requestId": "wrong"}))}));
    let config = json!({"taskId": id, "id": "p", "url": Inbox::start().url});
    let (of_task, configs) = (json!({"id": id}), format!("tasks/{id}/pushNotificationConfigs"));
    // The statuses over HTTP+JSON are for another caller, and for the owner.
    for (name, verb, path, params, statuses) in [
        ("SendMessage", "POST", "message:send", &steer, [404, 400]),
        ("SendStreamingMessage", "POST", "message:stream", &steer, [404, 400]),
        ("GetTask", "GET", &format!("tasks/{id}"), &of_task, [404, 200]),
        ("ListTasks", "GET", "tasks", &json!({}), [200, 200]),
        ("SubscribeToTask", "POST", &format!("tasks/{id}:subscribe"), &of_task, [404, 200]),
        ("CreateTaskPushNotificationConfig", "POST", &configs, &config, [404, 200]),
        ("GetTaskPushNotificationConfig", "GET", &format!("{configs}/p"), &config, [404, 200]),
        ("ListTaskPushNotificationConfigs", "GET", &configs, &config, [404, 200]),
        (
            "DeleteTaskPushNotificationConfig",
            "DELETE",
            &format!("{configs}/p"),
            &config,
            [404, 200],
        ),
        ("GetExtendedAgentCard", "GET", "extendedAgentCard", &json!({}), [200, 200]),
        ("CancelTask", "POST", &format!("tasks/{id}:cancel"), &of_task, [404, 200]),
    ] {
        for (caller, status) in [
            (relay.clone(), 401),
            (relay.caller("hook"), 403),
            (relay.caller("bob"), statuses[0]),
            (relay.caller("admin"), statuses[0]),
            (relay.caller("ann"), statuses[1]),
        ] {
            let request = caller.request(verb.parse().unwrap(), &format!("/a2a/rest/{path}"));
            assert_eq!(request.json(params).send().await.unwrap().status(), status, "{name}");
            match status {
                401 | 403 => assert_eq!(caller.post(name, params.clone()).await.status(), status),
                404 => assert_eq!(caller.error(name, params.clone()).await["code"], -32001),
                _ => {}
            }
        }
    }
}

#[tokio::test]
async fn another_callers_task_looks_missing_and_their_context_is_another() {
    let relay = Setup::attached().with_tokens().start();
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    let first = message("@count");
    let task = ann.send(first.clone()).await;
    let waiting = ann.send(after(&task, &colour_question())).await;
    assert_eq!(
        bob.result("ListTasks", json!({"contextId": task["contextId"]})).await["totalSize"],
        0
    );

    let same_ids = bob.send(after(&task, "@count")).await;
    assert_eq!(
        (&same_ids["contextId"], &*answer(&same_ids)),
        (&task["contextId"], "prompts seen: 1")
    );
    assert_ne!(bob.send(first).await["id"], task["id"]);
    assert_eq!(ann.get(&waiting).await, waiting);
}

#[tokio::test]
async fn a_prompt_cannot_pull_in_someone_elses_session() {
    let relay = Setup::attached().with_tokens().start();
    let task = relay.caller("ann").send(message("private words")).await;
    let reference =
        format!("dsh-session:{}", URL_SAFE_NO_PAD.encode(task["contextId"].to_string()));
    for parts in
        [json!([{"text": format!("see {reference}.")}]), json!([{"data": {"see": reference}}])]
    {
        assert_contains(relay.caller("bob").refused(with_parts(parts)).await, "not yours");
    }
    assert_contains(answer(&relay.caller("ann").send(message(&reference)).await), "private words");
}

#[tokio::test]
async fn foreign_origins_and_hosts_are_refused() {
    let open = Setup::attached().set("server.allowed_origins", "['https://app.example/']").start();
    let with_tokens = Setup::attached().with_tokens().start();
    let proxied = Setup::attached().set("server.public_url", "https://agent.example").start();
    for (relay, header, value, status) in [
        (&open, "origin", "https://evil.example", 403),
        (&open, "origin", "null", 403),
        (&open, "origin", "http://127.0.0.1:1", 403),
        (&open, "origin", &open.url, 200),
        (&open, "origin", "https://app.example", 200),
        (&open, "host", "evil.example", 403),
        (&open, "host", "localhost.evil.example", 403),
        (&open, "host", "localhost:8080", 200),
        (&with_tokens, "host", "agent.example", 200),
        (&with_tokens, "origin", "https://evil.example", 403),
        (&proxied, "host", "agent.example", 200),
        (&proxied, "origin", "https://agent.example", 200),
    ] {
        let response = relay
            .caller("ann")
            .request(Method::POST, "/a2a")
            .header(header, value)
            .send()
            .await
            .unwrap();
        assert_eq!(response.status(), status, "{header}: {value}");
    }
    let preflight = open.request(Method::OPTIONS, "/a2a").header("origin", "https://app.example");
    let preflight =
        preflight.header("access-control-request-headers", "authorization").send().await.unwrap();
    assert_eq!(preflight.headers()["access-control-allow-origin"], "https://app.example");
    assert_eq!(preflight.headers()["access-control-allow-headers"], "authorization");
}

#[tokio::test]
async fn no_secret_reaches_the_log_at_any_level() {
    let dsh = Dsh::shared();
    let relay = Setup::attached().with_tokens().env("RUST_LOG", "trace").start();
    relay.caller("ann").send(message("hi")).await;
    relay.caller("wrong").fetch("/metrics?token=query-secret").await;
    let cookie = std::fs::read_to_string(relay.folder().join("data/dsh-cookie")).unwrap();
    let log = relay.log();
    assert_contains(&log, "path=\"/metrics\"");
    for secret in ["-secret", &dsh.token, cookie.trim().rsplit('.').next().unwrap()] {
        assert!(!log.contains(secret), "{secret} is in the log");
    }
    let wrong =
        Setup::attached_to(&format!("http://127.0.0.1:{}/?token=wrong-secret", dsh.port)).refusal();
    assert_contains(&wrong, "refused the sign-in");
    assert!(!wrong.contains("wrong-secret"));
}
