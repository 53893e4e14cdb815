//! One suite, which runs on each of A2A's three bindings.

use super::*;

macro_rules! on_each_binding {
    ($($case:ident),*) => {$(
        mod $case {
            #[tokio::test]
            async fn json_rpc() {
                super::run("JSONRPC", super::$case).await;
            }

            #[tokio::test]
            async fn rest() {
                super::run("HTTP+JSON", super::$case).await;
            }

            #[tokio::test]
            async fn grpc() {
                super::run("GRPC", super::$case).await;
            }
        }
    )*};
}

on_each_binding!(conversations, streams, requests, files, push_configs_and_the_card, errors);

async fn run(binding: &str, case: impl AsyncFn(&Relay, A2a)) {
    let setup = Setup::attached().with_tokens().set("grpc.port", "0");
    let skill = "[{id = 'deploy', name = 'D', description = 'd', tags = ['t'], examples = ['e']}]";
    let setup = setup.set("agent.extended_skills", skill).set("limits.inline_file_bytes", "1000");
    let relay = setup.set("server.allow_private_urls", "true").start();
    case(&relay, relay.caller("ann").over(binding).await).await;
}

/// Returns the task, which must be as JSON-RPC gives it.
async fn same_task(relay: &Relay, ann: &A2a, task: &Value) -> Value {
    let task = ann.get(task).await;
    assert_eq!(task, relay.caller("ann").get(&task).await);
    task
}

async fn conversations(relay: &Relay, ann: A2a) {
    let mut opening = message("@count é 🙂");
    opening["metadata"] = json!({"whole": 3, "part": 0.5, "none": null, "list": [true, {}]});
    (opening["extensions"], opening["referenceTaskIds"]) = (json!(["urn:e"]), json!(["other"]));
    let first = ann.send(opening.clone()).await;
    assert_eq!((state(&first), &*answer(&first)), ("COMPLETED", "prompts seen: 1"));
    assert_eq!(same_task(relay, &ann, &first).await, first);
    assert_eq!(first["history"][0]["metadata"], opening["metadata"]);
    assert_eq!(first["metadata"]["usage"]["outputTokens"], 7);
    assert_eq!(ann.send(opening).await, first);

    let second = ann.settled(&ann.submit(after(&first, "@count")).await).await;
    assert_eq!(answer(&second), "prompts seen: 2");
    let short = ann.result("GetTask", json!({"id": second["id"], "historyLength": 0})).await;
    assert_eq!(items(&short["history"]).len(), 0);

    let failed = ann.send(message("@fail 400")).await;
    assert_eq!(state(&same_task(relay, &ann, &failed).await), "FAILED");
    let of_state = json!({"status": "TASK_STATE_FAILED"});
    assert_eq!(ann.listed(of_state).await, (vec![failed["id"].clone()], 1));
    let later = json!({"statusTimestampAfter": second["status"]["timestamp"]});
    assert_eq!(ann.listed(later.clone()).await, relay.caller("ann").listed(later).await);
    let mut query =
        json!({"contextId": first["contextId"], "pageSize": 1, "includeArtifacts": true});
    let page = ann.result("ListTasks", query.clone()).await;
    assert_eq!(page, relay.caller("ann").result("ListTasks", query.clone()).await);
    query["pageToken"] = page["nextPageToken"].clone();
    assert_eq!(ann.listed(query).await, (vec![first["id"].clone()], 2));
}

async fn streams(_: &Relay, ann: A2a) {
    let events = ann.stream(message("@stream 40 2")).await.end().await;
    assert_eq!((events.answer(), events.states()), (numbered(40), vec!["WORKING", "COMPLETED"]));
    let events = ann.stream(message("@think")).await.end().await;
    assert_eq!([events.words("thought"), events.answer()], ["pondering deeply", "thought done"]);
    let events = ann.stream(message(&tool("glob", json!({"pattern": "*"})))).await.end().await;
    assert_eq!(status_data(events.updates("tool-call")[0])["name"], "glob");
    assert_eq!(status_data(events.updates("tool-result")[0])["isError"], false);
    let whole = with_options(message("@stream 9 2"), json!({"answers": "whole"}));
    let events = ann.stream(whole).await.end().await;
    let chunks = events.seen.iter().filter_map(|event| event.get("artifactUpdate"));
    assert_eq!(Vec::from_iter(chunks.map(|chunk| &chunk["lastChunk"])), [true]);

    // A hang-up stops nothing.
    let endless = ann.stream(message("@stream 100000 20")).await.answering().await;
    let mut subscribed = ann.subscribe(&endless).await;
    subscribed.until(|events| events.seen.len() > 3).await;
    assert_eq!(state(&ann.cancel(&endless).await), "CANCELED");
    let subscribed = subscribed.end().await;
    assert_eq!(state(subscribed.closing()), "CANCELED");
    assert_eq!(subscribed.answer(), answer(&ann.get(&endless).await));
}

async fn requests(relay: &Relay, ann: A2a) {
    let path = relay.outside("guarded");
    let asking = ann.send(message(&guarded_write(&path))).await;
    assert_eq!(state(&same_task(relay, &ann, &asking).await), "INPUT_REQUIRED");
    assert!(!path.exists());
    assert_eq!((state(&ann.send(to(&asking, "allow")).await), path.exists()), ("COMPLETED", true));

    let mut events = ann.stream(message(&colour_question())).await.end().await;
    let request = status_data(events.closing())["requestId"].clone();
    let answers = json!({"requestId": request, "answers": [{"id": "colour", "selected": ["red"]}]});
    let answered = ann.stream(to(&events.task().await, answers)).await.end().await;
    assert_contains(answered.answer(), r#""selected":["red"]"#);
}

async fn files(relay: &Relay, ann: A2a) {
    for bytes in [noise(900), noise(5_000_000)] {
        let task = ann.send(attach(message("hi"), &bytes)).await;
        assert_eq!(ann.content(&task["history"][0]["parts"][0]).await, bytes);
    }
    let task = ann.send(with_parts(json!([{"data": {"n": 3}}]))).await;
    assert_contains(answer(&task).replace([' ', '\n'], ""), r#"{"n":3}"#);

    let contents = [noise(1000), noise(1001)];
    for (name, bytes) in ["small", "large"].iter().zip(&contents) {
        std::fs::write(relay.workspace(&task).join(name), bytes).unwrap();
    }
    let present = tool("present", json!({"files": [{"path": "small"}, {"path": "large"}]}));
    let mut events = ann.stream(after(&task, &present)).await.end().await;
    let presented = same_task(relay, &ann, &events.task().await).await;
    let streamed = events.seen.iter().map(|event| &event["artifactUpdate"]["artifact"]);
    let streamed: Vec<_> = streamed.filter(|it| it["parts"][0]["filename"].is_string()).collect();
    assert_eq!(streamed, Vec::from_iter(&items(&presented["artifacts"])[1..]));
    for ((name, form), bytes) in [("small", "raw"), ("large", "url")].into_iter().zip(contents) {
        let part = &streamed.iter().find(|it| it["name"] == name).unwrap()["parts"][0];
        assert!(part[form].is_string(), "{part}");
        assert_eq!(ann.content(part).await, bytes);
    }
}

async fn push_configs_and_the_card(relay: &Relay, ann: A2a) {
    let inbox = Inbox::start();
    let configuration = json!({"taskPushNotificationConfig": {"url": inbox.url}});
    let params = json!({"message": message("hi"), "configuration": configuration});
    let id = ann.result("SendMessage", params).await["task"]["id"].take();
    inbox.until("/", "TASK_STATE_COMPLETED").await;

    let authentication = json!({"scheme": "Bearer", "credentials": "c"});
    let config = json!({"taskId": id, "id": "p", "url": inbox.url, "token": "t", "authentication": authentication});
    let made = ann.result("CreateTaskPushNotificationConfig", config).await;
    let (named, all) = (json!({"taskId": id, "id": "p"}), json!({"taskId": id}));
    let get =
        async |client: &A2a| client.outcome("GetTaskPushNotificationConfig", named.clone()).await;
    assert_eq!([get(&ann).await, get(&relay.caller("ann")).await], [Ok(made.clone()), Ok(made)]);
    let list = async || ann.result("ListTaskPushNotificationConfigs", all.clone()).await;
    assert_eq!(items(&list().await["configs"]).len(), 2);
    ann.result("DeleteTaskPushNotificationConfig", named.clone()).await;
    assert_eq!((items(&list().await["configs"]).len(), get(&ann).await.is_err()), (1, true));

    let card = async |client: &A2a| {
        let card = client.result("GetExtendedAgentCard", json!({})).await;
        // Protobuf's JSON leaves an empty list out.
        card.to_string().replace(r#""list":[]"#, "").parse::<Value>().unwrap()
    };
    assert_eq!(card(&ann).await, card(&relay.caller("ann")).await);
    assert_eq!(card(&ann).await["skills"][1]["id"], "deploy");
}

async fn errors(_: &Relay, ann: A2a) {
    let task = ann.send(message("hi")).await;
    let (id, bob) = (json!({"id": task["id"]}), ann.caller("bob"));
    for (client, method, params, reason) in [
        (&ann, "GetTask", json!({"id": "absent"}), "TASK_NOT_FOUND"),
        (&bob, "GetTask", id.clone(), "TASK_NOT_FOUND"),
        (&ann, "CancelTask", id.clone(), "TASK_NOT_CANCELABLE"),
        (&ann, "SubscribeToTask", id.clone(), "UNSUPPORTED_OPERATION"),
        (&ann, "SendMessage", json!({"message": to(&task, "more")}), "UNSUPPORTED_OPERATION"),
        (&ann, "SendStreamingMessage", json!({}), "INVALID_PARAMS"),
        (&ann, "ListTasks", json!({"pageSize": 100_000}), "INVALID_PARAMS"),
    ] {
        let info = client.error(method, params).await["data"][0].take();
        assert_eq!([&info["reason"], &info["domain"]], [reason, "a2a-protocol.org"], "{method}");
    }
    let error = ann.refused(with_parts(json!([]))).await;
    assert_eq!(error["data"][1]["fieldViolations"][0]["field"], "message.parts");
    assert_contains(&ann.caller("wrong").error("GetTask", id).await["message"], "token");
}
