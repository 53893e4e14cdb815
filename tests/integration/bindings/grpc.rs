//! What only gRPC has: its statuses, its way to pick an agent, and its own port.

use super::*;

fn setup() -> Setup {
    Setup::attached().set("grpc.port", "0")
}

#[tokio::test]
async fn an_error_has_its_status_code() {
    let setup = setup().with_tokens().set("limits.body_bytes", "100000");
    let relay = setup.set("limits.open_streams", "1").start();
    let ann = relay.caller("ann").over("GRPC").await;
    let id = json!({"id": ann.send(message("hi")).await["id"]});
    let large = json!({"message": attach(message("hi"), &noise(100_000))});
    for (client, method, params, status, cause) in [
        (&ann, "GetTask", json!({"id": "absent"}), "NotFound", "absent"),
        (&ann, "CancelTask", id.clone(), "FailedPrecondition", "cannot be canceled"),
        (&ann, "SubscribeToTask", id.clone(), "FailedPrecondition", "is completed"),
        (&ann, "SendMessage", json!({}), "InvalidArgument", "message"),
        (&ann, "SendMessage", large, "ResourceExhausted", "limits.body_bytes"),
        (&ann, "ListTasks", json!({"tenant": "x"}), "InvalidArgument", "may use: default"),
        (
            &ann.with_metadata("a2a-version", "0.3"),
            "GetTask",
            id.clone(),
            "FailedPrecondition",
            "0.3",
        ),
        (&ann.caller("wrong"), "GetTask", id.clone(), "Unauthenticated", "token"),
        (&ann.caller("hook"), "GetTask", id.clone(), "PermissionDenied", "client"),
    ] {
        let error = client.error(method, params).await;
        assert_eq!((text(&error["status"]), &error["retries"]), (status, &json!(false)), "{error}");
        assert_contains(&error["message"], cause);
    }

    let mut open = ann.stream(message("@stream 100000 20")).await;
    let endless = open.answering().await;
    let busy = ann.error("SubscribeToTask", json!({"id": endless["id"]})).await;
    assert_eq!((text(&busy["status"]), &busy["retries"]), ("ResourceExhausted", &json!(true)));
    assert_contains(&busy["message"], "limits.open_streams");
    assert_eq!(state(&ann.cancel(&endless).await), "CANCELED");
}

#[tokio::test]
async fn what_is_no_call_of_the_service_is_refused_with_the_cause() {
    let relay = setup().start();
    let client = relay.over("GRPC").await;
    let get = "lf.a2a.v1.A2AService/GetTask";
    for (path, body, status, cause) in [
        ("a2a.v1.A2AService/GetTask", grpc_frame(b""), "Unimplemented", "lf.a2a.v1.A2AService"),
        ("lf.a2a.v1.A2AService/Get", grpc_frame(b""), "Unimplemented", "no method \\\"Get"),
        (get, Vec::new(), "InvalidArgument", "not one gRPC message"),
        (get, grpc_frame(b"").repeat(2), "InvalidArgument", "not one gRPC message"),
        (get, vec![1, 0, 0, 0, 1, 0], "Unimplemented", "uncompressed"),
        (get, grpc_frame(b"\x12\x05id"), "InvalidArgument", "cannot be read"),
        (get, grpc_frame(b"\x12\x01\xff"), "InvalidArgument", "UTF-8"),
    ] {
        let response = client.grpc().request(path).body(body).send().await.unwrap();
        let error = grpc_error(response.headers()).unwrap();
        assert_eq!(error["status"], status, "{error}");
        assert_contains(&error["message"], cause);
    }
    assert_eq!(answer(&client.send(message("hi")).await), "echo: hi");
}

#[tokio::test]
async fn the_tenant_of_a_card_or_metadata_picks_the_agent() {
    let relay = setup().with_second_agent().start();
    let (base, second) = (relay.over("GRPC").await, relay.agent("second").over("GRPC").await);
    let description =
        async |it: &A2a| it.result("GetExtendedAgentCard", json!({})).await["description"].take();
    assert_eq!(description(&second).await, "The other one");
    assert_eq!(description(&base.with_metadata("dsh-agent", "second")).await, "The other one");
    assert_ne!(description(&base).await, "The other one");

    // As at its URL, an agent that is named gives whole answers.
    let default = relay.agent("default").over("GRPC").await;
    let mut events = default.stream(message("@think")).await.end().await;
    assert_eq!([events.words("thought"), events.answer()], ["", "thought done"]);
    let id = json!({"id": events.task().await["id"]});
    assert_eq!(second.error("GetTask", id.clone()).await["status"], "NotFound");
    assert_eq!(answer(&base.result("GetTask", id).await), "thought done");
}

#[tokio::test]
async fn a_card_names_grpc_only_if_it_is_on_and_as_callers_reach_it() {
    let last_interface = async |setup: Setup| {
        let card: Value = setup.start().fetch("/agents/default").await.json().await.unwrap();
        items(&card["supportedInterfaces"]).last().unwrap().clone()
    };
    assert_eq!(last_interface(Setup::attached()).await["protocolBinding"], "JSONRPC");
    assert_eq!(
        last_interface(setup().set("grpc.public_url", "agent.example:443")).await,
        json!({"url": "agent.example:443", "protocolBinding": "GRPC", "protocolVersion": "1.0", "tenant": "default"})
    );

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (setup, cause) in [
        (setup().set("grpc.port", &port), "(server.host, grpc.port)"),
        (setup().set("server.host", "0.0.0.0"), "[[auth.tokens]]"),
        (setup().set("grpc.public_url", "agent.example"), "like agent.example:443"),
        (Setup::attached().set("grpc.public_url", "agent.example:443"), "grpc.port"),
    ] {
        assert_contains(setup.refusal(), cause);
    }
}

#[tokio::test]
async fn a_stop_ends_a_stream_with_a_status_that_invites_another_try() {
    let mut relay = Setup::attached().set("grpc.port", &free_port().to_string()).start();
    let client = relay.over("GRPC").await;
    let mut events = client.stream(message("@stream 100000 20")).await;
    let task = events.answering().await;
    relay.process.signal(rustix::process::Signal::TERM);
    assert_eq!(events.end().await.seen.last().unwrap()["error"]["status"], "Unavailable");
    assert!(relay.process.wait().success());

    relay.start_again();
    let client = relay.over("GRPC").await;
    client.subscribe(&task).await.until(|events| events.seen.len() > 3).await;
    assert_eq!(state(&client.cancel(&task).await), "CANCELED");
}

#[tokio::test]
#[ignore = "needs bubblewrap and curl; scripts/test-all runs it"]
async fn without_tokens_an_agents_commands_cannot_call_it() {
    let relay = Setup::launching().set("grpc.port", "0").start();
    let client = relay.over("GRPC").await;
    let url = format!("http://{}/lf.a2a.v1.A2AService/ListTasks", client.grpc().address);
    let command = format!("curl -si --noproxy '*' --http2-prior-knowledge -X POST {url}");
    let task =
        client.send(message(&tool("bash", json!({"command": command, "description": "d"})))).await;
    assert_contains(answer(&task), "grpc-status: 7");
}
