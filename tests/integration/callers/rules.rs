//! Tool rules in a real dsh. The matching itself has unit tests.

use super::*;

const RULES: &str = "
[[agent.rules]]
command = 'touch denied'
decision = 'deny'
message = 'Not here.'

[[agent.rules]]
command = 'touch asked'
decision = 'ask'

[[agent.rules]]
command = 'echo'
decision = 'allow'

[[agent.rules]]
tool = 'write'
arguments = '\\.env$'
decision = 'deny'
";

fn settings(rules: &str) -> String {
    format!("{rules}\n{}{}", token("ann", ""), admin_token())
}

#[tokio::test]
#[ignore = "needs dsh's sandbox; scripts/test-all runs it"]
async fn rules_deny_ask_and_allow_in_a_task() {
    let relay = Setup::launching().config(&settings("")).start();
    let ann = relay.caller("ann");
    let first = ann.send(message(&bash("touch denied && rm denied"))).await;
    let (run, made) = (
        async |prompt: &str| ann.send(after(&first, prompt)).await,
        |name| relay.workspace(&first).join(name).exists(),
    );
    assert!(!answer(&first).contains("forbidden"));
    relay.reload(&settings(RULES)).await;

    let denied = run(&bash("true && bash -c 'X=1 /usr/bin/touch denied'")).await;
    assert_contains(
        answer(&denied),
        "forbidden by the operator's rule on command \"touch denied\": Not here.",
    );
    assert_contains(
        answer(&run(&tool("write", json!({"file_path": ".env", "content": "a"}))).await),
        "forbidden",
    );
    assert_contains(answer(&run(&bash("echo 'touch denied'")).await), "tool said: touch denied");
    assert!(!made("denied") && !made(".env"));

    for (reply, is_made) in [("reject", false), ("allow", true)] {
        let asking = run(&bash("touch asked\nls")).await;
        assert_contains(
            status_text(&asking),
            "rule on command \"touch asked\").\n\n    touch asked\n    ls\n\nReply",
        );
        assert_eq!(
            status_data(&asking)["rule"],
            json!({"decision": "ask", "rule": "command \"touch asked\""})
        );
        assert_eq!(
            (state(&ann.send(to(&asking, reply)).await), made("asked")),
            ("COMPLETED", is_made)
        );
    }
    let unreadable = run(&bash("touch 'unclosed")).await;
    assert_contains(status_text(&unreadable), "cannot be read well enough");
    ann.cancel(&unreadable).await;
    let unattended =
        with_options(after(&first, &bash("touch asked too")), json!({"unattended": true}));
    assert_eq!((state(&ann.send(unattended).await), made("too")), ("COMPLETED", false));

    assert_contains(answer(&run(&with_full_access("echo free")).await), "tool said: free");
    let beside = run(&with_full_access("echo free; id")).await;
    assert_eq!(status_data(&beside)["arguments"]["command"], "echo free; id");
    ann.cancel(&beside).await;

    let entries = audited(&relay, "").await;
    let decided = entries
        .iter()
        .filter(|entry| ["rule-refusal", "approve", "reject"].contains(&text(&entry["action"])));
    let decided: Vec<_> =
        decided.map(|it| json!([it["action"], it["caller"], it["detail"]["decidedBy"]])).collect();
    let expected = json!([
        ["rule-refusal", "ann", "rule"],
        ["rule-refusal", "ann", "rule"],
        ["reject", "ann", null],
        ["approve", "ann", null],
        ["reject", null, "unattended"],
        ["approve", null, "rule"],
    ]);
    assert_eq!(json!(decided), expected);
    assert_eq!(audited(&relay, "action=rule-refusal").await[0]["taskId"], denied["id"]);
}

async fn rules_hold_for_subagents_and_browsers(setup: Setup) {
    let relay = setup.set("agent.approvals", "allow").config(&settings(RULES)).start();
    let ann = relay.caller("ann");
    let task = ann
        .send(message(&subagent(
            &[bash("touch denied"), bash("touch asked"), bash("touch other")].join("\n"),
        )))
        .await;
    let made = |name| relay.workspace(&task).join(name).exists();
    assert_eq!([made("denied"), made("asked"), made("other")], [false, false, true]);
    let mut causes: Vec<_> = audited(&relay, "action=rule-refusal")
        .await
        .iter()
        .map(|it| it["detail"]["decidedBy"].to_string())
        .collect();
    causes.sort();
    assert_eq!(causes, ["\"rule\"", "\"unattended\""]);

    let (id, mut socket) = (&ann.create().await, ann.socket().await.watch().await);
    socket.follow(id).await;
    ann.prompt(id, &bash("touch denied")).await;
    assert_contains(socket.turn(id).await.0, "forbidden");
    ann.prompt(id, &bash("touch asked && echo made")).await;
    let request = socket.request().await;
    assert_eq!(request["request"]["arguments"]["command"], "touch asked && echo made");
    assert_eq!(ann.reply(&request, allow()).await["ok"], true);
    assert_contains(socket.turn(id).await.0, "made");
    ann.prompt(id, &with_full_access("id -u >/dev/null && printf unasked")).await;
    assert_contains(socket.turn(id).await.0, "unasked");
    let approvals: Vec<_> = audited(&relay, "action=approve")
        .await
        .iter()
        .map(|it| json!([it["caller"], it["detail"]["decidedBy"]]))
        .collect();
    assert_eq!(json!(approvals), json!([["ann", null], [null, "approvals"]]));
}

#[tokio::test]
#[ignore = "starts a dsh of its own; scripts/test-all runs it"]
async fn they_hold_for_subagents_and_gateway_sessions() {
    rules_hold_for_subagents_and_browsers(Setup::launching()).await;
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn they_hold_in_a_sandbox() {
    rules_hold_for_subagents_and_browsers(Setup::sandboxed()).await;
}

#[tokio::test]
#[ignore = "starts a dsh of its own; scripts/test-all runs it"]
async fn they_hold_for_the_calls_of_a_program() {
    let relay = Setup::launching().set("agent.preset", "ptc").config(&settings(RULES)).start();
    let program = |command: &str| {
        let code =
            format!("return await tools.bash({})", json!({"command": command, "description": "d"}));
        message(&tool("run_code", json!({"code": code, "description": "d"})))
    };
    let ann = relay.caller("ann");
    assert_contains(answer(&ann.send(program("touch denied")).await), "forbidden");
    let asking = ann.send(program("touch asked")).await;
    assert_eq!(status_data(&asking)["arguments"]["command"], "touch asked");
    assert!(relay.workspace(&ann.send(to(&asking, "allow")).await).join("asked").exists());
}

#[tokio::test]
#[ignore = "starts dsh several times; scripts/test-all runs it"]
async fn no_call_runs_unchecked_while_the_relay_is_away_or_the_plugin_is_missing() {
    let mut relay =
        Setup::launching().set("workers.linger", "20s").config(&settings(RULES)).start();
    let calls = [
        bash("touch started; until [ -e go ]; do sleep 0.1; done; touch ended"),
        bash("touch denied"),
        bash("touch other"),
    ];
    let task = relay.caller("ann").submit(message(&calls.join("\n"))).await;
    let workspace = relay.workspace(&task);
    eventually("the first call runs", async || workspace.join("started").exists()).await;
    relay.kill();
    std::fs::write(workspace.join("go"), "").unwrap();
    eventually("it has ended", async || workspace.join("ended").exists()).await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert!(!workspace.join("denied").exists() && !workspace.join("other").exists());
    relay.start_again();
    assert_contains(answer(&relay.caller("ann").settled(&task).await), "forbidden");
    assert!(!workspace.join("denied").exists() && workspace.join("other").exists());

    relay.reload(&settings("[[agent.rules]]\ncommand = 'git *'\ndecision = 'deny'")).await;
    assert_contains(
        answer(&relay.caller("ann").send(message(&bash("touch denied"))).await),
        "forbidden",
    );

    let without_plugin = |rules| {
        let setup = Setup::launching().config(&settings(rules)).set("agent.patches", "['off.yml']");
        let patch = "- id: dsh-relay-checks\n  disabled: true\n";
        std::fs::write(setup.folder().join("off.yml"), patch).unwrap();
        setup
    };
    let complaint = "has not loaded the plugin dsh-relay-checks";
    assert_contains(without_plugin(RULES).refusal(), complaint);
    let relay = without_plugin("").start();
    let ann = relay.caller("ann");
    let running = ann.submit(message(&bash("touch started; sleep 50"))).await;
    let started = relay.workspace(&running).join("started");
    eventually("its call runs", async || started.exists()).await;
    relay.reload(&settings(RULES)).await;
    eventually("its worker is stopped", async || relay.log().contains(complaint)).await;
    relay.reload(&settings("")).await;
    assert_eq!(state(&ann.settled(&running).await), "FAILED");
}
