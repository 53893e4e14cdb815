//! Streams without deltas, and which requests get them.

use reqwest::Method;

use crate::support::*;

/// Each event in a word.
fn outline(events: &Events) -> Vec<String> {
    let word = |event: &Value| match (&event["artifactUpdate"], &event["statusUpdate"]) {
        (Value::Null, Value::Null) => "task".to_owned(),
        (Value::Null, update) => state(update).to_owned(),
        (update, _) if update["lastChunk"] == true && update["append"] != true => {
            text(&update["artifact"]["name"]).to_owned()
        }
        _ => "delta".to_owned(),
    };
    events.seen.iter().map(word).collect()
}

async fn is_whole(client: &A2a, message: Value) -> bool {
    let events = client.stream(message).await.end().await;
    assert_eq!(events.answer(), "thought done");
    outline(&events) == ["task", "WORKING", "answer", "COMPLETED"]
}

#[tokio::test]
async fn the_answer_comes_once_after_the_files_and_nothing_withdrawn_leaks() {
    let relay = Setup::attached().start();
    let agent = relay.agent("default");
    let flaky = agent.stream(message("@flaky")).await.end().await;
    assert_eq!(outline(&flaky), ["task", "WORKING", "answer", "COMPLETED"]);
    assert!(flaky.answer() == "second try" && !json!(flaky.seen).to_string().contains("lost"));

    let write = tool("write", json!({"file_path": "a.txt", "content": "alpha"}));
    let present = tool("present", json!({"files": [{"path": "a.txt"}]}));
    let files = agent.stream(message(&format!("{write}\n{present}"))).await.end().await;
    assert_eq!(outline(&files), ["task", "WORKING", "a.txt", "answer", "COMPLETED"]);

    let outside = tool("present", json!({"files": [{"path": relay.folder().join("outside")}]}));
    std::fs::write(relay.folder().join("outside"), "beta").unwrap();
    let refused = agent.stream(message(&outside)).await.end().await;
    assert_contains(&refused.seen[3]["statusUpdate"]["metadata"]["notDelivered"][0], "outside");

    let long = message("@stream 60 30");
    let task = agent.submit(long.clone()).await;
    agent.when(&task, |task| !answer(task).is_empty()).await;
    assert_eq!(answer(&agent.submit(long).await), "");
    let joined = agent.subscribe(&task).await.end().await;
    assert_eq!(outline(&joined), ["task", "answer", "COMPLETED"]);
    assert_eq!((answer(&joined.seen[0]["task"]), joined.answer()), (String::new(), numbered(60)));
}

#[tokio::test]
async fn the_message_chooses_then_the_client_then_the_setting_then_the_route() {
    let think = || message("@think");
    let choosing = |answers| with_options(think(), json!({"answers": answers}));
    let of_adk = || with_parts(json!([{"text": "@think", "metadata": {"is_user_input": true}}]));
    let relay = Setup::attached().start();
    assert!(!is_whole(&relay, think()).await && !is_whole(&relay.at("/"), think()).await);
    assert!(is_whole(&relay, choosing("whole")).await && is_whole(&relay, of_adk()).await);
    assert!(!is_whole(&relay.agent("default"), choosing("deltas")).await);
    assert!(!is_whole(&relay, with_options(of_adk(), json!({"answers": "deltas"}))).await);
    let error = relay.refused(choosing("all")).await;
    assert_contains(&error["message"], "message.metadata.dshAgent.answers");

    let params = json!({"message": think(), "metadata": {"dshAgent": {"answers": "whole"}}});
    assert_eq!(relay.open("SendStreamingMessage", params).await.end().await.seen.len(), 4);
    let request =
        relay.request(Method::POST, "/a2a/rest/message:stream").header("user-agent", "litellm/1.0");
    let body =
        request.json(&json!({"message": think()})).send().await.unwrap().text().await.unwrap();
    assert!(body.contains("thought done") && !body.contains("pondering"), "{body}");

    let relay = Setup::attached().set("agent.answers", "deltas").start();
    let agent = relay.agent("default");
    assert!(!is_whole(&agent, think()).await && is_whole(&agent, of_adk()).await);
    assert!(is_whole(&Setup::attached().set("agent.answers", "whole").start(), think()).await);
}

#[tokio::test]
async fn the_reason_of_a_failure_is_the_last_entry_of_the_history() {
    let task = Setup::attached().start().send(message("@fail 400")).await;
    assert_contains(status_text(&task), "scripted 400");
    assert_eq!(items(&task["history"]).last(), Some(&task["status"]["message"]));
}

#[tokio::test]
async fn the_card_is_under_every_url_of_json_rpc() {
    let relay = Setup::attached().start();
    assert_contains(relay.log(), &format!("{}/agents/default", relay.url));
    for base in ["/a2a", "/agents/default"] {
        for path in ["", "/", "/.well-known/agent-card.json", "/.well-known/agent.json"] {
            let card: Value = relay.fetch(&format!("{base}{path}")).await.json().await.unwrap();
            assert_eq!(card["supportedInterfaces"][0]["url"], format!("{}{base}", relay.url));
            assert_eq!(
                card["capabilities"]["extensions"][0]["uri"],
                "urn:dsh-relay:message-options:1"
            );
        }
    }
}
