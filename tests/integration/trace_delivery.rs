//! How spans reach their destination, and what becomes of those that it refuses.

use std::path::Path;

use crate::support::*;
use crate::tracing::{named, turn};

#[tokio::test]
async fn an_outage_and_a_kill_lose_no_span_and_hold_up_no_answer() {
    let receiver = Receiver::start();
    receiver.state().fault = Some(503);
    let mut relay = receiver.as_langfuse_of(Setup::attached()).start();
    // Answers that waited for the receiver would never come.
    let first = relay.send(message("one")).await;
    let open = relay.send(after(&first, &guarded_write("../guarded".as_ref()))).await;
    eventually("spans wait", async || receiver.state().attempts.len() > 1).await;
    relay.caught_up("traces").await;
    assert!(relay.metric(r#"spans_waiting{sink="langfuse"}"#).await > 0.0);
    relay.kill();
    relay.start_again();
    relay.send(to(&open, "allow")).await;
    receiver.state().fault = None;
    let expected = "dsh-turn\n  llm-call [echo: one]\ndsh-turn\n  llm-call\n  tool:write [../guarded]\n    approval:write\n  llm-call [tool said…]\n";
    assert_eq!(receiver.tree(text(&first["contextId"]), 2).await, expected);
}

#[tokio::test]
async fn wrong_keys_pause_retry_after_is_honoured_and_only_a_bad_span_is_set_aside() {
    let receiver = Receiver::start();
    let setup =
        || receiver.as_langfuse_of(Setup::without_dsh()).config("langfuse.secret_key = 'wrong'");
    assert_contains(setup().run(&["doctor"]).1, "FAIL  langfuse: it answered 401");
    let relay = setup().start();
    let mut log = Log::new("s");
    ["fine", "poison", "fine"].into_iter().for_each(|name| turn(&mut log, name));
    relay.deliver(log.batch(..)).await;
    eventually("the log says why", async || {
        let has_tried = !receiver.state().attempts.is_empty();
        has_tried && relay.log().contains("the export is paused: it answered 401")
    })
    .await;

    receiver.state().fault = Some(429);
    relay.reload("").await;
    eventually("it is throttled", async || relay.log().contains("429")).await;
    receiver.state().fault = None;
    let fine = "dsh-turn\n  llm-call [going]\n  tool:fine\n";
    assert_eq!(receiver.tree("s", 3).await, format!("{fine}dsh-turn\n  llm-call [going]\n{fine}"));
    assert!(receiver.state().attempts.windows(2).any(|pair| (pair[1] - pair[0]).as_secs() >= 3));
    assert_contains(relay.log(), "retry_in=3s");
    assert_contains(relay.fetch("/admin/set-aside").await.text().await.unwrap(), "tool:poison");
}

#[tokio::test]
async fn a_long_backlog_goes_in_batches_under_the_size_limit() {
    let receiver = Receiver::start();
    let relay = receiver.as_langfuse_of(Setup::without_dsh()).start();
    let mut log = Log::new("s");
    for _ in 0..30 {
        log.event("turn/start", json!({}))
            .user(&unique(), &"x".repeat(200_000))
            .event("turn/end", json!({}));
    }
    relay.deliver(log.batch(..)).await;
    assert_eq!(receiver.spans("s", 30).await.len(), 30);
    // The receiver refuses more than 5 MB, and that would have cost further attempts.
    assert!((4..=6).contains(&receiver.state().attempts.len()));
}

async fn set_aside(relay: &Relay) -> String {
    relay.fetch("/admin/set-aside").await.text().await.unwrap()
}

#[tokio::test]
async fn an_outage_that_answers_500_loses_nothing_and_a_span_that_gets_500_blocks_nothing() {
    let receiver = Receiver::start();
    receiver.state().fault = Some(500);
    let relay = receiver.as_langfuse_of(Setup::without_dsh()).start();
    let mut log = Log::new("s");
    ["fine", "fatal", "fine"].into_iter().for_each(|name| turn(&mut log, name));
    relay.deliver(log.batch(..)).await;
    eventually("it has tried again", async || receiver.state().attempts.len() > 2).await;
    assert_eq!(set_aside(&relay).await, "[]");

    receiver.state().fault = None;
    let mut later = 0;
    while !set_aside(&relay).await.contains("tool:fatal") {
        later += 1;
        let mut log = Log::new(&format!("later-{later}"));
        turn(&mut log, "fine");
        relay.deliver(log.batch(..)).await;
        receiver.spans(&format!("later-{later}"), 1).await;
        assert!(later < 40);
    }
    let fine = "dsh-turn\n  llm-call [going]\n  tool:fine\n";
    assert_eq!(receiver.tree("s", 3).await, format!("{fine}dsh-turn\n  llm-call [going]\n{fine}"));
    assert_eq!(set_aside(&relay).await.matches("\"problem\"").count(), 1);
}

#[tokio::test]
async fn many_bad_spans_in_a_row_do_not_keep_those_behind_them_waiting() {
    let receiver = Receiver::start();
    let relay = receiver.as_langfuse_of(Setup::without_dsh()).start();
    let mut log = Log::new("s");
    log.event("turn/start", json!({}));
    for id in 0..12 {
        log.event(
            "tool/call",
            json!({"callId": id.to_string(), "name": "fatal", "arguments": "{}"}),
        );
    }
    log.event("turn/end", json!({}));
    (0..3).for_each(|_| turn(&mut log, "fine"));
    relay.deliver(log.batch(..)).await;
    let fine = "dsh-turn\n  llm-call [going]\n  tool:fine\n";
    assert_eq!(receiver.tree("s", 4).await.matches(fine).count(), 3);
}

#[tokio::test]
async fn spans_that_a_success_has_dropped_are_reported_and_not_sent_again() {
    let (langfuse, other) = (Receiver::start(), Receiver::start());
    let setup = Setup::without_dsh().set("otlp.endpoint", &other.url);
    let relay = langfuse.as_langfuse_of(setup.set("otlp.headers", "{x-key = 'otlp-key'}")).start();
    let mut log = Log::new("s");
    turn(&mut log, "dropped");
    let usage = json!({"inputTokens": 1, "outputTokens": 9, "reasoningTokens": 4});
    log.event("turn/start", json!({})).says("a", "hm").events.last_mut().unwrap()["data"]["usage"] =
        usage;
    log.event("turn/end", json!({"reason": {"kind": "error", "error": {"code": "QUOTA"}}}));
    relay.deliver(log.batch(..)).await;
    let reports = async || set_aside(&relay).await.matches("it dropped 1 of").count();
    eventually("both are reported", async || reports().await == 2).await;
    assert_contains(set_aside(&relay).await, "too old");
    assert_eq!(langfuse.spans("s", 2).await.len(), 6);

    let spans = other.spans("s", 2).await;
    assert_eq!(named(&spans, "llm-call [hm]").get("gen_ai.usage.reasoning.output_tokens"), 4);
    let errors = spans.iter().filter_map(|span| span.attributes.get("error.type"));
    assert_eq!(Vec::from_iter(errors), ["QUOTA"]);
}

#[tokio::test]
#[ignore = "needs PyPI arize-phoenix; scripts/test-all runs it"]
async fn phoenix_gets_a_turn_as_a_tree() {
    let (tests, folder, port) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests"), scratch(), free_port());
    let mut command = tethered(python("phoenix"));
    command
        .arg("-B")
        .arg(tests.join("otlp/serve_phoenix.py"))
        .arg(port.to_string())
        .arg(folder.path());
    command.env("PYTHONPATH", tests.join("frameworks")).stdout(std::process::Stdio::null());
    let (_phoenix, url) = (Running(command.spawn().unwrap()), format!("http://127.0.0.1:{port}"));
    let relay = Setup::attached().set("otlp.endpoint", &url).start();
    let task = relay.send(message(&tool("read", json!({"file_path": "absent"})))).await;

    let mut spans = Vec::new();
    let is_turn = |span: &Value| span["name"] == "dsh-turn";
    let read =
        async || http().get(format!("{url}/v1/projects/default/spans")).send().await?.json().await;
    eventually("Phoenix is up", async || read().await.is_ok()).await;
    eventually("it has the turn", async || {
        spans = items(&read().await.unwrap_or(Value::Null)["data"]).to_vec();
        spans.len() == 6
    })
    .await;
    let turn = spans.iter().find(|span| is_turn(span)).unwrap();
    assert_eq!(turn["attributes"]["session.id"], task["contextId"]);
    let children = spans.iter().filter(|span| span["parent_id"] == turn["context"]["span_id"]);
    let mut found =
        Vec::from_iter(children.map(|it| [text(&it["span_kind"]), text(&it["status_code"])]));
    found.sort_unstable();
    assert_eq!(found, [["LLM", "UNSET"], ["LLM", "UNSET"], ["TOOL", "ERROR"]]);
}
