//! `/mcp`, in what the official clients do not show.

use futures_util::StreamExt;
use reqwest::Method;

use super::*;

const ENDLESS: &str = "@stream 100000 20";

#[tokio::test]
async fn work_is_picked_up_by_its_id_also_after_a_restart() {
    let mut relay = Setup::attached().with_tokens().start();
    let ann = Mcp::new(&relay.caller("ann"));
    let begun = ann.done("ask", json!({"prompt": "@stream 60 20", "waitSeconds": 0})).await;
    assert_contains(&begun["answer"], &format!("wait with the taskId {}", text(&begun["taskId"])));
    let id = json!({"taskId": begun["taskId"]});
    relay.terminate();
    relay.start_again();

    let ann = Mcp::new(&relay.caller("ann"));
    let ended = ann.done("wait", id.clone()).await;
    assert_eq!([&ended["state"], &ended["answer"]], ["completed", &numbered(60)]);
    assert_eq!(ended["usage"]["outputTokens"], 7);
    assert_eq!(ann.done("wait", id.clone()).await, ended);
    assert_contains(Mcp::new(&relay.caller("bob")).failure("wait", id).await, "no task");

    let endless = ann.done("ask", json!({"prompt": ENDLESS, "waitSeconds": 1})).await;
    assert_eq!(endless["state"], "working");
    assert_eq!(ann.done("cancel", json!({"taskId": endless["taskId"]})).await["state"], "canceled");
}

#[tokio::test]
async fn a_client_without_elicitation_is_told_what_waits_and_replies_with_a_tool() {
    let relay = Setup::attached().start();
    let (mcp, path) = (Mcp::new(&relay), relay.outside("guarded"));
    let asking = mcp.done("ask", json!({"prompt": guarded_write(&path)})).await;
    assert_eq!([&asking["state"], &asking["request"]["toolName"]], ["input-required", "write"]);
    assert_contains(&asking["answer"], "call reply with the taskId");
    let reply = |answer: &str, request: &Value| json!({"taskId": asking["taskId"], "answer": answer, "requestId": request});
    let request = &asking["request"]["requestId"];
    assert_contains(
        mcp.failure("reply", reply("perhaps", request)).await,
        "\"allow\" or \"reject\"",
    );
    assert_contains(mcp.failure("reply", reply("allow", &json!("old"))).await, "not waiting");
    let prompt = json!({"prompt": "yes", "contextId": asking["contextId"]});
    assert_contains(mcp.failure("ask", prompt).await, "waits for a reply");
    assert!(!path.exists());
    assert_eq!(mcp.done("reply", reply("allow", request)).await["state"], "completed");
    assert!(path.exists());

    let asking = mcp.done("ask", json!({"prompt": colour_question()})).await;
    let answered = mcp.done("reply", json!({"taskId": asking["taskId"], "answer": "Blue"})).await;
    assert_contains(text(&answered["answer"]), r#""selected":["blue"]"#);
}

#[tokio::test]
async fn a_dismissed_form_leaves_the_request_waiting_and_a_declined_one_rejects_it() {
    let relay = Setup::attached().start();
    let (mcp, path) = (Mcp::new(&relay).eliciting(), relay.outside("guarded"));
    let arguments = json!({"prompt": guarded_write(&path)});
    let asking = mcp.call("ask", arguments.clone()).await;
    let key = asking["inputRequests"].as_object().unwrap().keys().next().unwrap();
    let again = async |action: &str| {
        let inputs = json!({key: {"action": action}});
        let params = json!({"name": "ask", "arguments": arguments, "requestState": asking["requestState"], "inputResponses": inputs});
        mcp.respond("tools/call", params).await["result"]["structuredContent"].take()
    };
    assert_eq!(again("cancel").await["state"], "input-required");
    let declined = again("decline").await;
    assert_eq!((text(&declined["state"]), path.exists()), ("completed", false));
    // A client that repeats the round starts nothing.
    assert_eq!(again("decline").await, declined);
    only_task(&relay, "COMPLETED").await;
}

#[tokio::test]
async fn small_files_are_embedded_and_large_ones_are_linked() {
    let relay = Setup::attached().set("limits.inline_file_bytes", "10").start();
    let mcp = Mcp::new(&relay);
    let first = mcp.done("ask", json!({"prompt": "hi"})).await;
    let present = async |files: &[(&str, &[u8])]| {
        files.iter().for_each(|(name, bytes)| write_file(&relay.workspace(&first), name, bytes));
        let paths = Vec::from_iter(files.iter().map(|(name, _)| json!({"path": name})));
        let prompt = tool("present", json!({"files": paths}));
        mcp.call("ask", json!({"prompt": prompt, "contextId": first["contextId"]})).await
    };
    assert_eq!(present(&[("a.bin", b"\xff\0")]).await["content"][2]["resource"]["blob"], "/wA=");

    // The limit is on the files together.
    let result = present(&[("b.txt", b"either"), ("c.txt", b"either")]).await;
    let [_, _, embedded, link] = items(&result["content"]) else { panic!("{result}") };
    let listed = &result["structuredContent"]["files"];
    assert_eq!([&embedded["resource"]["text"], &listed[0]["text"]], ["either"; 2]);
    assert_eq!((text(&link["type"]), &link["uri"]), ("resource_link", &listed[1]["url"]));
    assert_eq!(relay.content(&listed[1]).await, b"either");
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_repository_goes_in_and_its_diff_comes_out() {
    let origin = scratch();
    commit(origin.path(), &[("a.txt", "alpha\n")]);
    let repos = format!("[{{name = 'app', url = {:?}}}]", origin.path());
    let relay = Setup::attached().set("repos", &repos).start();
    let mcp = Mcp::new(&relay);
    let tools = mcp.respond("tools/list", json!({})).await;
    assert_contains(tools, "(repositories: app)");
    let prompt = tool("write", json!({"file_path": "b.txt", "content": "beta\n"}));
    let result = mcp.call("ask", json!({"prompt": prompt, "repo": "app", "ref": ""})).await;
    write_file(origin.path(), "patch", text(&result["content"][2]["resource"]["text"]));
    git(origin.path(), "apply patch");
    assert_eq!(std::fs::read(origin.path().join("b.txt")).unwrap(), b"beta\n");
    assert!(result["structuredContent"]["files"][0]["baseCommit"].is_string(), "{result}");
    assert_contains(
        mcp.failure("ask", json!({"prompt": "hi", "repo": "other"})).await,
        "repo: names no",
    );
}

#[tokio::test]
async fn a_model_can_read_what_is_wrong() {
    let tokens = "[{name = 'ann', token = 'ann-secret', agents = ['default']}]";
    let relay = Setup::attached().with_second_agent().set("auth.tokens", tokens).start();
    let mcp = Mcp::new(&relay.caller("ann"));
    let listed = mcp.respond("tools/list", json!({})).await["result"]["tools"].take();
    let names = Vec::from_iter(items(&listed).iter().map(|tool| &tool["name"]));
    assert_eq!(names, ["ask", "reply", "wait", "cancel"]);
    assert!(!listed.to_string().contains("The other one"));
    for (arguments, cause) in [
        (json!({}), "missing field `prompt`"),
        (json!({"prompt": " "}), "prompt: is blank"),
        (json!({"prompt": "hi", "context": "c"}), "unknown field `context`"),
        (json!({"prompt": "hi", "waitSeconds": -1}), "waitSeconds"),
        (json!({"prompt": "hi", "agent": "third"}), "may use: default"),
        (json!({"prompt": "hi", "agent": "second"}), "second"),
        (json!({"prompt": "@fail 400"}), "scripted 400"),
    ] {
        assert_contains(mcp.failure("ask", arguments).await, cause);
    }
    let unknown = mcp.respond("tools/call", json!({"name": "run"})).await;
    assert_contains(&unknown["error"]["message"], "ask, reply, wait and cancel");
    let large = json!({"method": "ping", "params": {"_meta": {"a": "a".repeat(70_000)}}});
    for (body, cause) in
        [("{".to_owned(), "EOF"), (large.to_string(), "65536 bytes"), ("[".repeat(1000), "nested")]
    {
        let request = mcp.request(Method::POST).header("content-type", "application/json");
        let response = request.body(body).send().await.unwrap();
        assert_eq!(response.status(), 400);
        assert_contains(response.text().await.unwrap(), cause);
    }
}

#[tokio::test]
async fn a_session_is_its_callers_alone_and_sessions_are_limited() {
    let relay = Setup::attached().with_tokens().set("limits.open_sockets", "1").start();
    let ann = Mcp::new(&relay.caller("ann")).in_session().await;
    let mut bob = Mcp::new(&relay.caller("bob")).in_session().await;
    bob.session = ann.session.clone();
    assert_eq!(bob.post(json!({"id": 1, "method": "ping"})).await.status(), 404);
    bob.request(Method::DELETE).send().await.unwrap();
    assert_eq!(ann.done("ask", json!({"prompt": "hi"})).await["answer"], "echo: hi");

    let another = Mcp::new(&relay.caller("ann"));
    let refusal = another.initialize().await;
    assert_eq!(refusal.status(), 429);
    assert_contains(refusal.text().await.unwrap(), "limits.open_sockets");
    assert!(ann.request(Method::DELETE).send().await.unwrap().status().is_success());
    assert_eq!(another.initialize().await.status(), 200);
}

#[tokio::test]
async fn in_a_session_a_lost_connection_stops_no_task_and_nor_does_a_stop_of_the_relay() {
    let mut relay = Setup::attached().start();
    let mcp = Mcp::new(&relay).in_session().await;
    let params =
        json!({"name": "ask", "arguments": {"prompt": ENDLESS}, "_meta": {"progressToken": 1}});
    let progress = mcp.open("call", "tools/call", params).await.next().await.unwrap();
    let task = only_task(&relay, "WORKING").await;
    assert_contains(&progress["params"]["message"], text(&task["id"]));
    relay.when(&task, |task| answer(task).len() > 100).await;

    let params =
        json!({"name": "wait", "arguments": {"taskId": task["id"]}, "_meta": {"progressToken": 2}});
    let mut waiting = Mcp::new(&relay).open("call", "tools/call", params).await;
    waiting.next().await;
    assert!(relay.terminate().success());
    relay.start_again();
    let before = answer(&relay.get(&task).await).len();
    relay.when(&task, |task| answer(task).len() > before + 100).await;
    assert_eq!(state(&relay.cancel(&task).await), "CANCELED");
}

#[tokio::test]
async fn a_real_dsh_gets_an_answer_through_it() {
    let served = Setup::attached().with_tokens().start();
    let (url, header) = (&served.url, "Authorization = 'Bearer ann-secret'");
    let server = format!("[{{name = 'relay', url = '{url}/mcp', headers = {{{header}}}}}]");
    let calling = Setup::launching().set("agent.mcp_servers", &server).start();
    let task = calling.send(message(&tool("mcp__relay__ask", json!({"prompt": "hi"})))).await;
    assert!(answer(&task).starts_with("tool said: echo: hi"), "{task}");
    let asked = only_task(&served.caller("ann"), "COMPLETED").await;
    assert_contains(answer(&task), text(&asked["contextId"]));
}
