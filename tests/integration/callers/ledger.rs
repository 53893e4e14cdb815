//! The usage ledger, against what the scripted model says that it has served.

use super::*;

/// The same sums as the model keeps.
async fn counted(relay: &Relay) -> Value {
    let report = json_at(&relay.caller("admin"), "/admin/usage").await;
    let sum = |column| {
        items(&report["rows"]).iter().map(|row| row[column].as_u64().unwrap()).sum::<u64>()
    };
    Value::Object(
        ["calls", "inputTokens", "cacheReadTokens", "outputTokens"]
            .map(|it| (it.to_owned(), sum(it).into()))
            .into_iter()
            .collect(),
    )
}

/// A command that calls the model as dsh would, and prints the status and the end of the reply.
pub fn direct_call(prompt: &str, options: &str) -> String {
    let body = json!({"model": "deepseek-flash", "tools": [{}], "messages": [{"role": "user", "content": prompt}]});
    format!(
        "curl -s {options} -w ' %{{http_code}}' -d '{body}' $DEEPSEEK_BASE_URL/v1/messages | tail -c 300"
    )
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_sandboxs_calls_are_each_counted_once_over_subagents_retries_and_a_kill() {
    let (model, settings) = (
        Model::start(),
        [token("ann", ""), token("bob", ""), admin_token(), PRICES.into()].concat(),
    );
    let mut relay = model.serve(Setup::sandboxed()).config(&settings).start();
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    assert_eq!(state(&ann.send(message(&subagent("@flaky"))).await), "COMPLETED");
    assert_contains(answer(&ann.send(message("@flaky")).await), "second try");
    assert_eq!(state(&ann.send(message("@fail 400")).await), "FAILED");
    assert_contains(ann.shell(&direct_call("hello", "")).await, " 200");
    let (session, mut socket) = (bob.create().await, bob.socket().await);
    socket.follow(&session).await;
    bob.prompt(&session, "hello").await;
    socket.turn(&session).await;

    let cut = ann.stream(message("@stream 100000 20")).await.answering().await;
    eventually("only that call is under way", async || {
        counted(&relay).await == model.served().await
    })
    .await;
    relay.kill();
    relay.start_again();
    let ann = relay.caller("ann");
    assert_eq!(state(&ann.settled(&cut).await), "FAILED");
    assert!(answer(&ann.send(after(&cut, "again")).await).ends_with("again"));
    let served = model.served().await;
    assert_eq!(counted(&relay).await, served);
    // Two flaky calls and the one that was cut never reported their output.
    assert_eq!(served["outputTokens"], 7 * (served["calls"].as_u64().unwrap() - 3));

    let rows = json_at(&relay.caller("bob"), "/usage").await["rows"].take();
    let row = &rows[0];
    assert_eq!(
        [&row["caller"], &row["agent"], &row["model"]],
        ["bob", "default", "deepseek-flash"]
    );
    assert_eq!(
        [
            used(&relay.caller("bob"), "calls").await,
            used(&relay.caller("bob"), "totalTokens").await
        ],
        [2, 2 * CALL_TOKENS]
    );
    assert_eq!(
        items(&rows).iter().map(|row| row["usd"].as_f64().unwrap()).sum::<f64>(),
        2.0 * CALL_USD
    );

    // Hanging up before the provider's last word does not make a call free.
    let before = used(&ann, "estimatedTokens").await;
    ann.shell(&direct_call("@stream 100000 2", "--max-time 2")).await;
    eventually("it is estimated", async || used(&ann, "estimatedTokens").await > before + 50).await;
}

#[tokio::test]
#[ignore = "starts a dsh of its own; scripts/test-all runs it"]
async fn without_a_sandbox_the_events_are_counted_once_and_shown_in_every_form() {
    let name = "=1+\"1\",é";
    let odd = format!("[[auth.tokens]]\nname = '{name}'\ntoken = 'odd-secret'\n");
    let settings =
        [token("ann", ""), odd, admin_token(), token("hook", "role = 'webhook'"), PRICES.into()]
            .concat();
    let model = Model::start();
    let mut relay = model.serve(Setup::launching()).config(&settings).start();
    let task = relay.caller("ann").send(message(&subagent("hello"))).await;
    relay.caller("odd").send(message("hello")).await;
    let reply = json!({"seq": 0, "time": 1, "type": "assistant/message", "data": {"message": {"content": []}, "usage": {"inputTokens": 5}}});
    relay
        .caller("hook")
        .deliver(json!({"session": {"id": "of another dsh", "createdAt": 1}, "events": [reply]}))
        .await;
    // dsh logs no usage for the titles of the two contexts.
    let calls = model.served().await["calls"].as_u64().unwrap() - 2;
    eventually("all are counted", async || counted(&relay).await["calls"] == calls).await;

    relay.kill();
    relay.start_again();
    let admin = relay.caller("admin");
    admin
        .request(reqwest::Method::POST, "/admin/backfill")
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    assert_eq!(counted(&relay).await["calls"], calls);
    assert_eq!(used(&relay.caller("ann"), "totalTokens").await, (calls - 1) * CALL_TOKENS);
    let labels = r#"caller="=1+\"1\",é",agent="default",model="deepseek-flash""#;
    assert_eq!(admin.metric(&format!("usage_tokens_total{{{labels},kind=\"output\"}}")).await, 7.0);
    assert_eq!(admin.metric(&format!("usage_usd_total{{{labels}}}")).await, CALL_USD);

    let usage = |caller: &str, arguments: &[&str]| {
        let output = relay
            .command("usage")
            .args(arguments)
            .env("DSH_RELAY_TOKEN", format!("{caller}-secret"))
            .output()
            .unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    assert_contains(
        usage("admin", &["--csv"]).1,
        ",\"'=1+\"\"1\"\",é\",default,deepseek-flash,1,100,20,0,7,127,0.116,0,0\n",
    );
    let all: Value = serde_json::from_str(&usage("admin", &["--json"]).1).unwrap();
    assert_eq!(all, json_at(&admin, "/admin/usage").await);
    let own = usage("odd", &[]).1;
    assert_eq!(
        own.lines().last().unwrap().split_whitespace().collect::<Vec<_>>(),
        ["total", "1", "100", "20", "7", "127", "0.1160"],
        "{own}"
    );
    assert_eq!(
        usage("admin", &["--csv", "--caller", "ann", "--to", "2020-01-01"]).1.lines().count(),
        1
    );
    assert!(matches!(usage("odd", &["--caller", "ann"]), (1, said) if said.contains("role admin")));
    for query in ["from=yesterday", "colour=red", "caller=ann"] {
        assert_eq!(
            relay.caller("odd").fetch(&format!("/usage?{query}")).await.status(),
            400,
            "{query}"
        );
    }

    admin.caught_up("mirror").await;
    let mut mirror =
        Database::connect(&format!("sqlite:{}", relay.folder().join("data/mirror.db").display()))
            .await;
    let named = "SELECT metadata ->> '$.\"dsh-relay:caller\"', metadata ->> '$.\"dsh-relay:agent\"' FROM ai_chat_histories WHERE";
    let id = text(&task["contextId"]);
    let family =
        mirror.run(&format!("{named} session_id = '{id}' OR metadata LIKE '%{id}%'")).await;
    assert_eq!(family, vec![vec![Some("ann".to_owned()), Some("default".to_owned())]; 2]);
    assert_eq!(mirror.run(&format!("{named} session_id = 'of another dsh'")).await, [[None, None]]);
}
