//! The spans that the trace exporter makes.

use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use reqwest::Method;

use crate::support::*;

pub fn named<'a>(spans: &'a [Span], name: &str) -> &'a Span {
    spans
        .iter()
        .find(|span| span.name.starts_with(name))
        .unwrap_or_else(|| panic!("no {name} in {spans:#?}"))
}

/// A turn that says something, calls a tool, and ends.
pub fn turn(log: &mut Log, tool_name: &str) {
    let call = json!({"callId": "c", "name": tool_name, "arguments": "{}"});
    log.event("turn/start", json!({"turn": 1}))
        .user(&unique(), "go")
        .says(&unique(), "going")
        .event("tool/call", call);
    log.result("c", "done").event("turn/end", json!({"reason": {"kind": "completed"}}));
}

#[tokio::test]
async fn each_kind_of_turn_of_a_launched_dsh_gets_its_tree() {
    let receiver = Receiver::start();
    let setup = Setup::launching()
        .set("traces.tags", "['ci']")
        .set("traces.environment", "test")
        .set("traces.release", "r1");
    let relay = receiver
        .as_langfuse_of(setup)
        .config("[traces.prices.deepseek-flash]\ninput = 2\noutput = 10\ncache_read = 0.5")
        .start();
    let say = async |prompt: &str| relay.send(in_context("s", prompt)).await;
    let first = say("@stream 2 300").await;
    say(&format!(
        "{}\n{}",
        tool("write", json!({"file_path": "a.txt", "content": "x"})),
        tool("read", json!({"file_path": "no"}))
    ))
    .await;
    relay.send(to(&say(&guarded_write("../guarded".as_ref())).await, "reject")).await;
    say("@flaky").await;
    relay.cancel(&relay.stream(in_context("s", "@stream 9 2000")).await.answering().await).await;
    say("@fail 400").await;
    let delegating =
        say(&tool("subagent_fork", json!({"description": "Helper", "prompt": "@stream 3 300"})))
            .await;

    let expected = "\
dsh-turn
  llm-call [w0 w1]
  llm-call [session-title] [@stream 2 300]
dsh-turn
  llm-call
  tool:write [a.txt]
  tool:read [no] ERROR
  llm-call [tool said…]
dsh-turn
  llm-call
  tool:write [../guarded] ERROR
    approval:write WARNING
  llm-call [tool said…]
dsh-turn
  llm-call [lost words] ERROR
  llm-call [second try]
dsh-turn WARNING
  llm-call [w0] WARNING
dsh-turn ERROR
  llm-call ERROR
dsh-turn
  llm-call
  tool:subagent_fork [Helper]
    subagent: Helper
      llm-call [w0 w1 w2]
  llm-call [tool said…]
dsh-turn
  llm-call [echo: Background…]
";
    // The title's call runs beside the first, and either may start first.
    let (title, answer) = ("  llm-call [session-title] [@stream 2 300]\n", "  llm-call [w0 w1]\n");
    assert_eq!(
        receiver
            .tree("s", 8)
            .await
            .replace(&format!("{title}{answer}"), &format!("{answer}{title}")),
        expected
    );

    let spans = receiver.spans("s", 8).await;
    let (root, call) = (named(&spans, "dsh-turn"), named(&spans, "llm-call [w0 w1]"));
    assert_eq!(
        (root.get("input"), root.get("langfuse.trace.output")),
        (json!("@stream 2 300"), json!("w0 w1 "))
    );
    assert_eq!(
        call.get("usage_details"),
        json!({"input": 100, "output": 7, "cache_read_input_tokens": 20, "total": 127})
    );
    assert!((call.get("cost_details")["total"].as_f64().unwrap() - 280e-6).abs() < 1e-12);
    assert_eq!(
        (call.get("model.name"), &call.get("model.parameters")["reasoningEffort"]),
        (json!("deepseek-flash"), &json!("high"))
    );
    let first_token: jiff::Timestamp = text(&call.get("completion_start_time")).parse().unwrap();
    assert!((call.start + 1..call.end).contains(&(first_token.as_millisecond() as u64)));
    let request = spans.iter().find(|span| span.parent == call.id).unwrap();
    assert!(
        items(&request.get("input")["tools"]).len() > 10
            && items(&request.get("output")).len() == 6
    );
    assert_eq!(named(&spans, "llm-call [lost").get("metadata.errorCode"), "TRANSPORT");
    assert_eq!(spans.iter().filter(|span| span.get("metadata.hadErrors") == true).count(), 3);
    for span in &spans {
        let common = [
            "langfuse.trace.name",
            "langfuse.trace.tags",
            "langfuse.environment",
            "langfuse.release",
            "metadata.inputRebuilt",
        ];
        assert_eq!(
            json!(common.map(|key| span.get(key))),
            json!(["dsh-turn", ["ci"], "test", "r1", null]),
            "{}",
            span.name
        );
    }
    let task_of = |name| named(&spans, name).get("langfuse.trace.metadata.taskId");
    assert_eq!(
        [task_of("dsh-turn"), task_of("subagent:"), task_of("llm-call [echo: B")],
        [&first, &delegating, &delegating].map(|task| task["id"].clone())
    );
}

#[tokio::test]
async fn a_task_joins_its_callers_trace_and_without_the_plugin_the_input_is_rebuilt() {
    let (langfuse, other) = (Receiver::start(), Receiver::start());
    let setup = Setup::attached()
        .with_tokens()
        .set("otlp.endpoint", &other.url)
        .set("otlp.headers", "{x-key = 'otlp-key'}");
    let relay = langfuse.as_langfuse_of(setup).start();
    let (trace, parent) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message("hello")}});
    let request = relay
        .caller("ann")
        .request(Method::POST, "/a2a")
        .header("traceparent", format!("00-{trace}-{parent}-01"))
        .header("baggage", format!("a=b;c, langfuse_trace_id = {}", trace.to_uppercase()));
    let sent: Value = request.json(&body).send().await.unwrap().json().await.unwrap();
    let session = text(&sent["result"]["task"]["contextId"]);

    let spans = langfuse.spans(session, 1).await;
    assert!(spans.iter().all(|span| {
        span.trace == trace
            && span.get("metadata.userId") == "ann"
            && ["langfuse.trace.name", "session.id", "user.id"]
                .iter()
                .all(|key| span.get(key).is_null())
    }));
    let (root, call) = (named(&spans, "dsh-turn"), named(&spans, "llm-call"));
    assert_eq!(
        (
            &*root.parent,
            root.get("langfuse.internal.is_app_root"),
            root.get("langfuse.trace.input")
        ),
        (parent, json!(false), Value::Null)
    );
    assert_eq!(
        (
            call.get("metadata.inputRebuilt"),
            &call.get("input")["messages"][1]["content"][0]["text"]
        ),
        (json!(true), &json!("hello"))
    );

    let same = other.spans(session, 1).await;
    let twin = named(&same, "llm-call");
    assert_eq!(
        (&twin.id, twin.get("gen_ai.usage.input_tokens"), twin.get("gen_ai.request.model")),
        (&call.id, json!(120), json!("deepseek-flash"))
    );
    assert!(call.get("gen_ai.usage.input_tokens").is_null());
    let provider = named(&same, "dsh-turn").get("gen_ai.provider.name");
    assert!(provider.is_string() && provider == twin.get("gen_ai.provider.name"));
    assert_eq!((twin.kind, root.kind), (SpanKind::Client.into(), SpanKind::Internal.into()));
}

#[tokio::test]
async fn under_a_load_balancers_traceparent_a_turn_is_still_the_root() {
    let receiver = Receiver::start();
    let setup = receiver.as_langfuse_of(Setup::attached().with_tokens());
    let relay = setup.env("LANGFUSE_BASE_URL", "").env("LANGFUSE_HOST", &receiver.url);
    // With the variable unread, the export would go to Langfuse Cloud.
    let relay = relay.env("HTTPS_PROXY", "http://127.0.0.1:9").env("NO_PROXY", "127.0.0.1").start();
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    for baggage in ["", "langfuse_trace_id=0af7651916cd43dd8448eb211c80319c"] {
        let request = relay.caller("ann").request(Method::POST, "/a2a/rest/message:send");
        let request = request.header("traceparent", format!("00-{trace}-00f067aa0ba902b7-01"));
        let request = request.header("baggage", baggage).json(&json!({"message": message("hi")}));
        let sent: Value = request.send().await.unwrap().json().await.unwrap();
        let spans = receiver.spans(text(&sent["task"]["contextId"]), 1).await;
        let root = named(&spans, "dsh-turn");
        let keys = ["internal.is_app_root", "trace.name", "trace.input", "trace.output"];
        let found = keys.map(|key| root.get(&format!("langfuse.{key}")));
        assert_eq!(json!(found), json!([true, "dsh-turn", "hi", "echo: hi"]));
        assert_eq!((&*root.trace, root.get("user.id")), (trace, json!("ann")));
    }
    assert_contains(relay.log(), &format!("traces go to {}", receiver.url));
}

#[tokio::test]
async fn secrets_and_with_capture_off_all_content_stay_out_of_every_byte() {
    let receiver = Receiver::start();
    let relay = receiver
        .as_langfuse_of(Setup::launching())
        .config("traces.redact_fields = ['password']")
        .start();
    // The script sends this in deltas of seven characters.
    let task = relay.send(message(&format!("@split {SECRET_KEY} and sk-lf-abcdef"))).await;
    relay
        .send(after(&task, &tool("read", json!({"file_path": "x", "Password": "hunter2 hunter3"}))))
        .await;
    let session = text(&task["contextId"]);
    let spans = receiver.spans(session, 2).await;
    assert_eq!(named(&spans, "llm-call [[").get("output"), "[REDACTED] and [REDACTED]");
    for secret in ["the-lan", "gfuse-key", "sk-lf", "abcdef", "hunter"] {
        assert!(!receiver.has_bytes(secret), "{secret}");
    }

    relay.reload("traces.capture_content = false").await;
    let child = tool("subagent", json!({"description": "zebra", "prompt": "zebra"}));
    relay
        .send(after(
            &task,
            &format!("zebra\n{}\n{child}", tool("read", json!({"file_path": "zebra"}))),
        ))
        .await;
    relay.send(after(&task, "zebra @fail 400")).await;
    eventually("the last turn has arrived", async || {
        receiver.has_bytes("INVALID_REQUEST") && receiver.has_bytes("childSessionId")
    })
    .await;
    assert!(!receiver.has_bytes("zebra") && !receiver.has_bytes("scripted 400"));
    let spans = receiver.spans(session, 3).await;
    let last = spans.iter().rfind(|span| span.name == "llm-call").unwrap();
    assert_eq!(
        (&last.get("input")["hasSystem"], last.get("level")),
        (&json!(true), json!("ERROR"))
    );
}

#[tokio::test]
async fn children_nest_at_any_depth_whichever_arrives_first_and_open_turns_hold_up_nobody() {
    let receiver = Receiver::start();
    let setup = Setup::without_dsh()
        .set("traces.abandon_after", "3s")
        .set("traces.max_payload_bytes", "200");
    let relay = receiver.as_langfuse_of(setup).start();
    let family = ["root", "child", "grandchild"];
    for (depth, id) in family.iter().enumerate().rev() {
        let mut log = Log::new(id);
        if depth > 0 {
            log.header = json!({"id": id, "createdAt": START, "origin": "subagent", "parentSession": family[depth - 1]});
        }
        log.event("subagent/descriptor", json!({"label": id}))
            .event("turn/start", json!({"turn": 1}))
            .user("u", &"long ".repeat(100));
        if let Some(child) = family.get(depth + 1) {
            log.event("tool/call", json!({"callId": "c", "name": "subagent", "arguments": "{"}));
            log.event("hook/invoked", json!({"point": "PreToolUse", "handlerId": "h"}));
            log.event(
                "hook/result",
                json!({"point": "PreToolUse", "handlerId": "h", "decision": "deny", "exitCode": 2}),
            );
            log.event("subagent/catalog", json!({"childId": child})).result("c", "started");
        }
        log.says("a", id).event("turn/end", json!({"reason": {"kind": "completed"}}));
        // dsh ends a turn again after a crash.
        log.event("turn/end", json!({"reason": {"kind": "interrupted"}}))
            .event("turn/start", json!({"turn": 2}));
        relay
            .deliver(log.event("turn/end", json!({"reason": {"kind": "completed"}})).batch(..))
            .await;
        relay.caught_up("traces").await;
    }
    relay
        .deliver(
            Log::new("abandoned")
                .event("turn/start", json!({}))
                .says("a", "then silence")
                .batch(..),
        )
        .await;
    assert_eq!(
        receiver.tree("abandoned", 1).await,
        "dsh-turn WARNING\n  llm-call [then silence]\n"
    );
    let expected = "\
dsh-turn
  tool:subagent
    subagent: child
      tool:subagent
        subagent: grandchild
          llm-call [grandchild]
        hook:PreToolUse WARNING
      llm-call [child]
    hook:PreToolUse WARNING
  llm-call [root]
";
    assert_eq!(receiver.tree("root", 1).await, expected);
    let root = named(&receiver.spans("root", 1).await, "dsh-turn").clone();
    assert_eq!(
        (&root.get("input")["truncated"], root.get("metadata.truncated")),
        (&json!(true), json!(true))
    );
}

#[tokio::test]
async fn old_sessions_are_exported_only_by_backfill_with_traces() {
    let (receiver, dsh) = (Receiver::start(), Dsh::start());
    dsh.converse("old", "before").await;
    dsh.converse("resumed", "before").await;
    let relay = receiver.as_langfuse_of(Setup::attached_to(&dsh.url())).start();
    relay.send(in_context("resumed", "after")).await;
    assert!(relay.command("backfill").output().unwrap().status.success());
    relay.caught_up("traces").await;
    assert_eq!(receiver.tree("resumed", 1).await, "dsh-turn\n  llm-call [echo: after]\n");
    assert!(receiver.spans("old", 0).await.is_empty());

    for _ in 0..2 {
        assert!(relay.command("backfill").arg("--traces").output().unwrap().status.success());
    }
    relay.caught_up("traces").await;
    assert_eq!(receiver.tree("old", 1).await, "dsh-turn\n  llm-call [echo: before]\n");
    assert_eq!(
        receiver.tree("resumed", 2).await,
        "dsh-turn\n  llm-call [echo: before]\ndsh-turn\n  llm-call [echo: after]\n"
    );
    assert_eq!(relay.mirror().await.totals("old").await.1, 127);
}

#[tokio::test]
async fn old_events_that_come_late_leave_the_live_turn_open() {
    let receiver = Receiver::start();
    let relay =
        receiver.as_langfuse_of(Setup::without_dsh()).set("journal.gap_timeout", "1s").start();
    let mut log = Log::new("s");
    turn(&mut log, "old");
    turn(&mut log, "live");
    relay.deliver(log.batch(6..10)).await;
    eventually("the gap is given up on", async || receiver.has_bytes("going")).await;
    relay.deliver(log.batch(..6)).await;
    relay.deliver(log.batch(10..)).await;
    let tree = |name| format!("dsh-turn\n  llm-call [going]\n  tool:{name}\n");
    assert_eq!(receiver.tree("s", 2).await, tree("old") + &tree("live"));
}

#[tokio::test]
async fn a_side_call_is_deleted_once_its_span_is_made() {
    let receiver = Receiver::start();
    let relay = receiver.as_langfuse_of(Setup::without_dsh()).start();
    let mut batch = Log::new("s").user("u", "hi").batch(..);
    batch["requests"] =
        json!([{"afterSeq": 0, "startedAt": START, "request": {"system": "zebra"}, "chunks": []}]);
    relay.deliver(batch).await;
    eventually("it is exported", async || receiver.has_bytes("zebra")).await;
    let kept = Database::journal_of(&relay).await.run("SELECT type FROM journal").await;
    assert_eq!(kept, [[Some("user/message".to_owned())]]);
}

#[tokio::test]
async fn an_open_turn_is_kept_from_trimming_only_while_an_exporter_is_on() {
    let receiver = Receiver::start();
    let retain = "journal.retain = '0s'";
    let otlp = format!("otlp.endpoint = '{}'\notlp.headers.x-key = 'otlp-key'", receiver.url);
    let relay = Setup::without_dsh().config(&format!("{retain}\n{otlp}")).start();
    relay.deliver(Log::new("open").event("turn/start", json!({})).batch(..)).await;
    relay.deliver(Log::new("idle").user("u", "hi").batch(..)).await;
    let mut journal = Database::journal_of(&relay).await;
    let mut kept = async || journal.run("SELECT type FROM journal").await.concat();
    eventually("only the open turn is left", async || {
        kept().await == [Some("turn/start".to_owned())]
    })
    .await;
    relay.reload(retain).await;
    eventually("that is trimmed too", async || kept().await.is_empty()).await;
}
