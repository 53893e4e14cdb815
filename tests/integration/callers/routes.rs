//! Every route, with every kind of caller.

use std::collections::BTreeSet;

use reqwest::Method;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Needs {
    Nothing,
    Client,
    /// And the right to the agent `default`.
    Agent,
    Admin,
    Webhook,
}

/// Each caller, and the routes that let them in.
const CALLERS: [(Option<&str>, &[Needs]); 7] = [
    (None, &[]),
    (Some("wrong"), &[]),
    (Some("hook"), &[Needs::Webhook]),
    (Some("elsewhere"), &[Needs::Client]),
    (Some("bob"), &[Needs::Client, Needs::Agent]),
    (Some("admin"), &[Needs::Client, Needs::Agent, Needs::Admin]),
    (Some("ann"), &[Needs::Client, Needs::Agent]),
];

struct Row {
    pattern: String,
    method: Method,
    path: String,
    headers: Vec<(&'static str, String)>,
    body: Value,
    needs: Needs,
    /// For a request about something of ann's: what her answer has, and another client's must not.
    hers: Option<String>,
}

fn row(method: Method, pattern: &str, needs: Needs) -> Row {
    Row {
        pattern: pattern.into(),
        method,
        path: pattern.into(),
        headers: Vec::new(),
        body: json!({}),
        needs,
        hers: None,
    }
}

impl Row {
    fn at(self, path: &str) -> Self {
        Self { path: path.into(), ..self }
    }

    fn with(self, body: Value) -> Self {
        Self { body, ..self }
    }

    fn shows(self, text: &str) -> Self {
        Self { hers: Some(text.into()), ..self }
    }
}

const ACCEPTED: &str = "application/json, text/event-stream";
const SECRET: &str = "what only ann may read";

/// `task` is ann's, and has presented a file.
fn table(task: &Value, presented_at: &Value) -> Vec<Row> {
    use Needs::*;
    let (get, post) = (
        |path: &str, needs| row(Method::GET, path, needs),
        |path: &str, needs| row(Method::POST, path, needs),
    );
    let (id, session) = (text(&task["id"]), text(&task["contextId"]));
    let rpc = |path: &str| {
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": id}});
        post(path, Agent).with(call).shows(SECRET)
    };
    let metadata = "/.well-known/oauth-protected-resource";
    let mut rows = vec![
        get("/", Nothing),
        rpc("/"),
        get("/healthz", Nothing),
        get("/readyz", Nothing),
        get(metadata, Nothing),
        get(&format!("{metadata}/{{path:.*}}"), Nothing).at(&format!("{metadata}/mcp")),
        get("/agents", Client),
        get("/usage", Client).shows("\"caller\":\"ann\""),
        get("/metrics", Admin),
        get("/admin/usage", Admin),
        get("/admin/audit", Admin),
        get("/admin/set-aside", Admin),
        get("/admin/workers", Admin),
        post("/admin/workers/{id}/stop", Admin).at("/admin/workers/none/stop"),
        get("/admin/cluster", Admin),
        post("/admin/cluster/{node}/release", Admin).at("/admin/cluster/n/release"),
        post("/admin/backfill", Admin).at("/admin/backfill?traces=true"),
        post("/admin/sessions/{id}/archive", Admin).at("/admin/sessions/none/archive"),
        post("/admin/prune", Admin),
        post("/admin/erase", Admin).at("/admin/erase?caller=nobody"),
        post("/webhooks/dsh", Webhook),
        get("/console/{file}", Nothing).at("/console/main.js"),
        get("/console/vendor/{file}", Nothing).at("/console/vendor/preact.js"),
        get("/console/api/changes", Client)
            .at(&format!("/console/api/changes?sessionId={session}")),
        get("/console/api/workspace", Client)
            .at(&format!("/console/api/workspace?sessionId={session}"))
            .shows("a.txt"),
        get("/console/api/workspace/file", Client)
            .at(&format!("/console/api/workspace/file?sessionId={session}&path=a.txt"))
            .shows(SECRET),
        get("/console/api/sign-in", Nothing),
        post("/console/api/sign-in", Nothing),
        get("/console/api/about", Client),
        get("/console/api/remote.mux", Client),
        get("/console/api/namespaces", Admin),
        get("/console/api/file", Client)
            .at(&format!("/console/api/file?sessionId={session}&seq={presented_at}&index=0"))
            .shows(SECRET),
        post("/console/api/cancel", Client)
            .at(&format!("/console/api/cancel?id={id}&owner=ann"))
            .shows("cannot be canceled"),
    ];
    let call = |name: &str, arguments: Value| {
        let meta = json!({"io.modelcontextprotocol/protocolVersion": MCP_CURRENT, "io.modelcontextprotocol/clientCapabilities": {}});
        let params = json!({"name": name, "arguments": arguments, "_meta": meta});
        let headers = [
            ("mcp-protocol-version", MCP_CURRENT),
            ("mcp-method", "tools/call"),
            ("mcp-name", name),
        ];
        let headers = headers.map(|(name, value)| (name, value.to_owned())).into();
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
        Row { headers, ..post("/mcp", Client).with(body) }
    };
    let chat = json!({"model": "default", "messages": []});
    rows.extend([
        call("wait", json!({"taskId": id})).shows("a.txt"),
        call("reply", json!({"taskId": id, "answer": "allow"})).shows("is not waiting"),
        call("cancel", json!({"taskId": id})).shows("cannot be canceled"),
        get("/mcp", Client),
        row(Method::DELETE, "/mcp", Client),
        get("/v1/models", Client),
        get("/v1/models/{id}", Agent).at("/v1/models/default"),
        post("/v1/chat/completions", Agent).with(chat),
    ]);
    let file = text(&items(&task["artifacts"]).last().unwrap()["parts"][0]["url"])
        .split_once("/files/")
        .unwrap()
        .1;
    for base in ["", "/a2a", "/a2a/rest", "/agents/default", "/agents/default/rest"] {
        rows.extend(
            ["agent-card", "agent"]
                .map(|name| get(&format!("{base}/.well-known/{name}.json"), Nothing)),
        );
    }
    for base in ["/a2a", "/agents/default"] {
        for path in [base, &format!("{base}/")] {
            rows.extend([get(path, Nothing), rpc(path)]);
        }
        let files = get(&format!("{base}/files/{{task}}/{{artifact}}/{{name}}"), Agent);
        rows.push(files.at(&format!("{base}/files/{file}")).shows(SECRET));
        let context = |method, pattern: &str, path: &str| {
            let row = row(method, &format!("{base}/contexts/{{context}}{pattern}"), Agent);
            row.at(&format!("{base}/contexts/{path}"))
        };
        rows.extend([
            context(Method::GET, "/files", &format!("{session}/files")).shows("a.txt"),
            context(Method::GET, "/files/{path:.*}", &format!("{session}/files/a.txt"))
                .shows(SECRET),
            context(Method::PUT, "/bundle", "none/bundle"),
            context(Method::DELETE, "", "none"),
        ]);
        let rest = |method, operation: &str| {
            row(method, &format!("{base}/rest/{{operation:.*}}"), Agent)
                .at(&format!("{base}/rest/{operation}"))
        };
        let configs = format!("tasks/{id}/pushNotificationConfigs");
        rows.extend([
            rest(Method::POST, "message:send")
                .with(json!({"message": to(task, "more")}))
                .shows("the task is completed"),
            rest(Method::POST, "message:stream")
                .with(json!({"message": to(task, "more")}))
                .shows("the task is completed"),
            rest(Method::GET, "tasks").shows(id),
            rest(Method::GET, &format!("tasks/{id}")).shows(SECRET),
            rest(Method::POST, &format!("tasks/{id}:cancel")).shows("cannot be canceled"),
            rest(Method::GET, &format!("tasks/{id}:subscribe")).shows("the task is completed"),
            rest(Method::POST, &configs)
                .with(json!({"id": "c", "url": "http://127.0.0.1:9/hers"}))
                .shows("/hers"),
            rest(Method::GET, &configs).shows("/hers"),
            rest(Method::GET, &format!("{configs}/c")).shows("/hers"),
            rest(Method::DELETE, &format!("{configs}/c")).shows("{}"),
            rest(Method::GET, "extendedAgentCard"),
        ]);
    }
    for (base, needs) in [("", Client), ("/agents/default", Agent)] {
        rows.push(get(&format!("{base}/dsh/api/remote.mux"), needs));
        let call = |method: &str, request: Value| {
            let row = post(&format!("{base}/dsh/api/{{method:.*}}"), needs)
                .at(&format!("{base}/dsh/api/{method}"));
            row.with(json!({"payload": {"args": {"request": request}}}))
        };
        rows.extend([
            call("session/list", json!({})).shows(session),
            call("session/projections", json!({"sessionId": session})).shows("\"ok\":true"),
            call("session/rename", json!({"sessionId": session, "title": "t"}))
                .shows("\"ok\":true"),
            call(&format!("session/uploadFileBinary?sessionId={session}&name=a"), json!({}))
                .shows("receiptId"),
        ]);
    }
    rows
}

/// The methods of gRPC, each with its params and what only ann's answer has.
fn grpc_table(task: &Value) -> Vec<(&'static str, Value, Option<&str>)> {
    let (id, more) = (json!({"id": task["id"]}), json!({"message": to(task, "more")}));
    let config = json!({"taskId": task["id"], "id": "c"});
    let created = json!({"taskId": task["id"], "id": "c", "url": "http://127.0.0.1:9/hers"});
    vec![
        ("SendMessage", more.clone(), Some("the task is completed")),
        ("SendStreamingMessage", more, Some("the task is completed")),
        ("ListTasks", json!({}), task["id"].as_str()),
        ("GetTask", id.clone(), Some(SECRET)),
        ("CancelTask", id.clone(), Some("cannot be canceled")),
        ("SubscribeToTask", id, Some("the task is completed")),
        ("CreateTaskPushNotificationConfig", created, Some("/hers")),
        ("ListTaskPushNotificationConfigs", json!({"taskId": task["id"]}), Some("/hers")),
        ("GetTaskPushNotificationConfig", config.clone(), Some("/hers")),
        ("DeleteTaskPushNotificationConfig", config, Some("Ok(")),
        ("GetExtendedAgentCard", json!({}), None),
    ]
}

async fn check_grpc(relay: &Relay, task: &Value) {
    let (table, schema) = (grpc_table(task), include_str!("../../../proto/a2a.proto"));
    assert_eq!(table.len(), schema.matches("  rpc ").count());
    let anonymous = relay.over("GRPC").await;
    for (method, params, hers) in table {
        for (name, lets_in) in CALLERS {
            let client = name.map_or(anonymous.clone(), |name| anonymous.caller(name));
            let outcome = client.outcome(method, params.clone()).await;
            let status = match outcome.as_ref().err().map(|error| text(&error["status"])) {
                Some("Unauthenticated") => 401,
                Some("PermissionDenied") => 403,
                _ => 200,
            };
            let said = format!("{outcome:?}");
            let case = format!("{method} by {name:?}: {said}");
            check((Needs::Agent, hers), (name, lets_in), (status, &said), &case);
        }
    }
}

fn check(
    (needs, hers): (Needs, Option<&str>),
    (name, lets_in): (Option<&str>, &[Needs]),
    (status, said): (u16, &str),
    case: &str,
) {
    let refusal = match name {
        _ if needs == Needs::Nothing || lets_in.contains(&needs) => None,
        None | Some("wrong") => Some(401),
        _ => Some(403),
    };
    assert_eq!(Some(status).filter(|status| [401, 403].contains(status)), refusal, "{case}");
    if let Some(hers) = hers.filter(|_| name != Some("admin")) {
        assert_eq!(said.contains(hers), name == Some("ann"), "{case}");
    }
}

#[tokio::test]
async fn each_route_lets_in_only_those_whom_it_should_and_none_is_left_out() {
    let tokens = [
        token("ann", ""),
        token("bob", ""),
        admin_token(),
        token("hook", "role = 'webhook'"),
        token("elsewhere", "agents = ['second']"),
    ];
    let setup = Setup::attached()
        .with_second_agent()
        .config(&tokens.concat())
        .set("limits.inline_file_bytes", "1");
    let relay = setup
        .set("server.allow_private_urls", "true")
        .set("grpc.port", "0")
        .set("log.level", "info,dsh_relay::http=trace")
        .start();
    let ann = relay.caller("ann");
    let first =
        ann.send(message(&tool("write", json!({"file_path": "a.txt", "content": SECRET})))).await;
    let task = ann
        .send(after(
            &first,
            &format!("{SECRET}\n{}", tool("present", json!({"files": [{"path": "a.txt"}]}))),
        ))
        .await;
    let log = Dsh::shared().log(text(&task["contextId"])).await;
    let presented = log.iter().find(|event| event["type"] == "deliverables/presented").unwrap();
    eventually("her usage is counted", async || used(&ann, "calls").await == 4).await;
    let table = table(&task, &presented["seq"]);

    check_grpc(&relay, &task).await;

    // Every agent has the same routes.
    let log = relay.log().replace("/agents/second", "/agents/default");
    let served: BTreeSet<_> =
        log.lines().filter_map(|line| Some(line.split_once("TRACE route ")?.1)).collect();
    assert_eq!(table.iter().map(|row| row.pattern.as_str()).collect::<BTreeSet<_>>(), served);

    for Row { pattern, method, path, headers, body, needs, hers } in &table {
        for (name, lets_in) in CALLERS {
            let client = name.map_or(A2a::clone(&relay), |name| relay.caller(name));
            let request = client.request(method.clone(), path).header("accept", ACCEPTED);
            let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, value));
            let response = request.json(body).send().await.unwrap();
            let (status, said) = (response.status().as_u16(), response.text().await.unwrap());
            let case = format!("{method} {path} by {name:?}: {status} {said}");
            check((*needs, hers.as_deref()), (name, lets_in), (status, &said), &case);
        }
        for other in [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE] {
            if !table.iter().any(|row| row.pattern == *pattern && row.method == other) {
                let status = ann
                    .request(other.clone(), path)
                    .json(&json!({}))
                    .send()
                    .await
                    .unwrap()
                    .status();
                assert!(
                    [403, 404, 405].contains(&status.as_u16()),
                    "{other} {path} is not in the table: {status}"
                );
                let status = relay
                    .caller("admin")
                    .request(other.clone(), path)
                    .send()
                    .await
                    .unwrap()
                    .status();
                assert!(
                    [404, 405].contains(&status.as_u16()),
                    "{other} {path} is not in the table: {status}"
                );
            }
        }
    }
}
