//! The HTTP+JSON binding, in what the official clients do not show.

use reqwest::Method;

use crate::support::*;

async fn ask(client: &A2a, verb: &str, path: &str, body: impl ToString) -> (u16, Value) {
    let request = client.request(verb.parse().unwrap(), &format!("/a2a/rest{path}"));
    let response = request.body(body.to_string()).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap_or_default())
}

#[tokio::test]
async fn results_are_those_of_json_rpc_with_or_without_a_tenant() {
    let relay = Setup::attached().set("server.allow_private_urls", "true").start();
    let (_, sent) =
        ask(&relay, "POST", "/acme/message:send", json!({"message": message("hi")})).await;
    let (task, id) = (&sent["task"], text(&sent["task"]["id"]));
    assert_eq!(answer(task), "echo: hi");
    assert_eq!(ask(&relay, "GET", &format!("/tasks/{id}"), "").await, (200, relay.get(task).await));
    let query =
        "/tasks?includeArtifacts=true&historyLength=0&pageSize=1&status=TASK_STATE_COMPLETED";
    let params = json!({"includeArtifacts": true, "historyLength": 0, "pageSize": 1});
    assert_eq!(ask(&relay, "GET", query, "").await.1, relay.result("ListTasks", params).await);

    let configs = format!("/tasks/{id}/pushNotificationConfigs");
    let config = json!({"id": "a/b %41:c", "url": Inbox::start().url});
    let (_, made) = ask(&relay, "POST", &configs, config).await;
    let one = format!("{configs}/a%2Fb%20%2541%3Ac");
    assert_eq!(ask(&relay, "GET", &one, "").await, (200, made));
    assert_eq!(ask(&relay, "DELETE", &one, "").await, (200, json!({})));
    assert_eq!(ask(&relay, "GET", &configs, "").await.1["configs"], json!([]));

    let waiting = relay.send(message(&colour_question())).await;
    for verb in [Method::GET, Method::POST] {
        let path = format!("/a2a/rest/tasks/{}:subscribe", text(&waiting["id"]));
        let first =
            relay.request(verb, &path).send().await.unwrap().chunk().await.unwrap().unwrap();
        assert!(first.starts_with(br#"data: {"task":"#));
    }
}

#[tokio::test]
async fn an_error_has_its_status_and_its_reason() {
    let relay = Setup::attached().start();
    let id = text(&relay.send(message("hi")).await["id"]).to_owned();
    for (verb, path, body, expected) in [
        ("GET", "/tasks/absent", "", "404 NOT_FOUND TASK_NOT_FOUND"),
        ("POST", &format!("/tasks/{id}:cancel"), "", "400 FAILED_PRECONDITION TASK_NOT_CANCELABLE"),
        (
            "POST",
            &format!("/tasks/{id}:subscribe"),
            "",
            "400 FAILED_PRECONDITION UNSUPPORTED_OPERATION",
        ),
        ("GET", "/tasks?pageSize=many", "", "400 INVALID_ARGUMENT INVALID_PARAMS"),
        ("POST", "/message:stream", "{}", "400 INVALID_ARGUMENT INVALID_PARAMS"),
        ("POST", "/message:send", "{", "400 INVALID_ARGUMENT PARSE_ERROR"),
        ("POST", "/message:send", "[]", "400 INVALID_ARGUMENT INVALID_REQUEST"),
        ("DELETE", "/tasks", "", "404 NOT_FOUND METHOD_NOT_FOUND"),
    ] {
        let (status, Value::Object(body)) = ask(&relay, verb, path, body).await else {
            panic!("{path}")
        };
        let error = &body["error"];
        assert_eq!(
            format!("{status} {} {}", text(&error["status"]), text(&error["details"][0]["reason"])),
            expected
        );
        assert_eq!(error["code"], status);
    }
    for (version, path) in [(Some("0.3"), "/tasks"), (None, "/v1/tasks")] {
        assert_contains(ask(&relay.version(version), "GET", path, "").await.1, "A2A-Version: 1.0");
    }
}

#[tokio::test]
async fn only_the_extended_card_has_the_extended_skills() {
    let skill = "[{id = 'deploy', name = 'Deploy', description = 'Ships it', tags = ['ops']}]";
    let relay = Setup::attached().with_tokens().set("agent.extended_skills", skill).start();
    let mut public: Value = relay.fetch("/.well-known/agent-card.json").await.json().await.unwrap();
    let ann = relay.caller("ann");
    let extended = ann.result("GetExtendedAgentCard", Value::Null).await;
    assert_eq!(ask(&ann, "GET", "/extendedAgentCard", "").await.1, extended);
    assert_eq!(
        (items(&public["skills"]).len(), &extended["skills"][1]["id"]),
        (1, &json!("deploy"))
    );
    public["skills"] = extended["skills"].clone();
    assert_eq!(public, extended);
    let old = ann.version(None).result("agent/getAuthenticatedExtendedCard", Value::Null).await;
    assert_eq!((&old["skills"], &old["protocolVersion"]), (&extended["skills"], &json!("0.3.0")));
}

#[tokio::test]
async fn the_cards_urls_are_right_behind_a_proxy_and_on_a_wildcard_bind() {
    let relay = Setup::attached().with_tokens().start();
    for (headers, base) in [
        (&[("host", "0.0.0.0:8080")][..], "http://127.0.0.1:8080"),
        (&[("host", "agent.example"), ("x-forwarded-proto", "https")], "https://agent.example"),
        (&[("x-forwarded-host", "evil.example")], &relay.url),
    ] {
        let request = relay.request(Method::GET, "/.well-known/agent-card.json");
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let card: Value = request.send().await.unwrap().json().await.unwrap();
        let interface = json!({"url": format!("{base}/a2a/rest"), "protocolBinding": "HTTP+JSON", "protocolVersion": "1.0"});
        assert_eq!(card["supportedInterfaces"][1], interface);
    }
}
