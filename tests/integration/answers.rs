//! What one task gives its caller.

use crate::support::*;

#[tokio::test]
async fn an_answer_streams_as_appends_and_is_stored_as_one_part() {
    let relay = Setup::attached().start();
    let mut events = relay.stream(message("@stream 20 20")).await.end().await;
    let task = events.task().await;
    assert_eq!(
        (state(&task), &task["history"][0]["parts"][0]["text"]),
        ("SUBMITTED", &json!("@stream 20 20"))
    );
    assert_eq!(events.states(), ["WORKING", "COMPLETED"]);
    assert_eq!(events.answer(), numbered(20));

    let chunks: Vec<_> =
        events.seen.iter().filter_map(|event| event.get("artifactUpdate")).collect();
    assert!(chunks.len() > 1 && chunks[0].get("append").is_none());
    assert!(chunks[1..].iter().all(|chunk| chunk["append"] == true));
    assert_eq!(chunks.iter().position(|chunk| chunk["lastChunk"] == true), Some(chunks.len() - 1));

    let stored = relay.get(&task).await;
    assert_eq!(
        stored["artifacts"][0]["parts"],
        json!([{"text": numbered(20), "mediaType": "text/plain"}])
    );
    let usage = json!({"inputTokens": 100, "outputTokens": 7, "cacheReadTokens": 20});
    assert_eq!(
        (&events.closing()["metadata"]["usage"], &stored["metadata"]["usage"]),
        (&usage, &usage)
    );
}

#[tokio::test]
async fn thoughts_are_status_updates_and_not_part_of_the_answer() {
    let events = Setup::attached().start().stream(message("@think")).await.end().await;
    assert_eq!(
        (&*events.words("thought"), &*events.answer()),
        ("pondering deeply", "thought done")
    );
}

#[tokio::test]
async fn a_tool_writes_into_the_contexts_workspace() {
    let relay = Setup::attached().start();
    let write = tool("write", json!({"file_path": "a.txt", "content": "alpha"}));
    let read = tool("read", json!({"file_path": "missing.txt"}));
    let mut events = relay.stream(message(&format!("{write}\n{read}"))).await.end().await;
    let task = events.task().await;
    assert_eq!(std::fs::read_to_string(relay.workspace(&task).join("a.txt")).unwrap(), "alpha");

    let data = |kind| events.updates(kind).into_iter().map(status_data).collect::<Vec<_>>();
    let (calls, results) = (data("tool-call"), data("tool-result"));
    assert_eq!(calls[0]["arguments"], r#"{"file_path":"a.txt","content":"alpha"}"#);
    assert_eq!(
        (&results[0]["callId"], &results[0]["name"]),
        (&calls[0]["callId"], &json!("write"))
    );
    assert_eq!(
        (&results[0]["isError"], &results[0]["meta"]["operation"]),
        (&json!(false), &json!("create"))
    );
    assert_eq!(
        (&results[1]["isError"], &results[1]["error"]),
        (&json!(true), &json!("FsError: FS_NOT_FOUND"))
    );
    assert_eq!(events.closing()["metadata"]["usage"]["inputTokens"], 200);
}

#[tokio::test]
#[ignore = "needs dsh's sandbox; scripts/test-all runs it"]
async fn bash_runs_in_the_sandbox() {
    let relay = Setup::attached().start();
    let outside = relay.folder().join("outside");
    let command = format!("echo $((6 * 7)) > inside; touch {}; cat inside", outside.display());
    let task =
        relay.send(message(&tool("bash", json!({"description": "Try", "command": command})))).await;
    assert_contains(answer(&task), "42");
    assert!(relay.workspace(&task).join("inside").exists() && !outside.exists());
}

#[tokio::test]
async fn a_model_error_fails_the_task_with_dshs_words_and_the_context_goes_on() {
    let relay = Setup::attached().start();
    let task = relay.send(message("@fail 400")).await;
    assert_eq!((state(&task), &*status_text(&task)), ("FAILED", "scripted 400"));
    assert_eq!(task["metadata"]["errorCode"], "INVALID_REQUEST");

    let cut = relay.send(after(&task, "@maxtokens")).await;
    assert_eq!((state(&cut), &*answer(&cut)), ("COMPLETED", "cut off"));
    assert_eq!(cut["metadata"]["dshAgent"]["reason"], "max-tokens");
}

#[tokio::test]
async fn text_that_a_retry_withdraws_is_not_in_the_answer() {
    let relay = Setup::attached().start();
    let mut events = relay.stream(message("@flaky")).await;
    let task = events.answering().await;
    assert!(events.answer().starts_with("lost"));
    assert_eq!(events.end().await.answer(), "second try");
    assert_eq!(answer(&relay.get(&task).await), "second try");
}

#[tokio::test]
async fn a_lone_surrogate_and_a_nul_break_nothing() {
    let relay = Setup::attached().start();
    let mut events = relay.stream(message("@oddtext")).await.end().await;
    let task = relay.get(&events.task().await).await;
    let expected = "lone \u{fffd} nul \0 split 😀 end";
    assert_eq!(
        (state(&task), &*answer(&task), &*events.answer()),
        ("COMPLETED", expected, expected)
    );
    assert_eq!(answer(&relay.send(after(&task, "nul \0 in")).await), "echo: nul \0 in");
    assert_eq!(relay.metric("dsh_connects_total").await, 1.0);
}

#[tokio::test]
async fn a_long_answer_costs_the_store_no_more_writes_than_a_short_one() {
    let relay = Setup::attached().start();
    let mut writes = Vec::new();
    for deltas in [10, 20_000] {
        let before = relay.metric("task_store_writes_total").await;
        let events = relay.stream(message(&format!("@stream {deltas}"))).await.end().await;
        assert!(events.answer() == numbered(deltas));
        writes.push(relay.metric("task_store_writes_total").await - before);
    }
    assert_eq!(writes, [4.0, 4.0]);
}

#[tokio::test]
async fn the_preset_the_model_and_a_shared_workspace_take_effect() {
    // dsh saves a chosen model as its default, so the shared one must be spared.
    let dsh = Dsh::start();
    let usual = answer(&Setup::attached_to(&dsh.url()).start().send(message("@model")).await);
    assert!(usual.starts_with("model: deepseek-flash"), "{usual}");

    let setup = Setup::attached_to(&dsh.url())
        .set("agent.preset", "minimal")
        .set("agent.workspace", "common");
    let relay = setup
        .set("agent.provider", "deepseek-official")
        .set("agent.model", "deepseek-v4-pro")
        .start();
    let task = relay.send(message("@model")).await;
    assert!(answer(&task).starts_with("model: deepseek-v4-pro"), "{task}");
    assert_eq!(task["metadata"]["model"], "deepseek-v4-pro");
    let session =
        dsh.call("session/projections", json!({"request": {"sessionId": task["contextId"]}})).await;
    assert_eq!(session["values"]["agentPreset"], "minimal");
    assert_eq!(session["values"]["workingDirectory"], json!(relay.folder().join("common")));
}
