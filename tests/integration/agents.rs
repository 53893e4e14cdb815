//! Several agents on one relay.

use reqwest::Method;

use crate::cli::run;
use crate::support::*;

#[tokio::test]
async fn each_agent_has_its_own_card_contexts_messages_and_tasks() {
    let relay = Setup::attached().with_second_agent().set("limits.inline_file_bytes", "1").start();
    let (first, second) = (relay.agent("default"), relay.agent("second"));
    let listing: Value = relay.fetch("/agents").await.json().await.unwrap();
    let url = format!("{}/agents/second", relay.url);
    let card_url = format!("{url}/.well-known/agent-card.json");
    let listed = json!({"id": "second", "name": "second", "description": "The other one", "url": url, "cardUrl": card_url});
    assert_eq!((&listing["agents"][0]["id"], &listing["agents"][1]), (&json!("default"), &listed));
    let card: Value = http().get(card_url).send().await.unwrap().json().await.unwrap();
    assert_eq!((text(&card["name"]), text(&card["url"])), ("second", &*url));

    // An orchestrator may send one message, with one contextId, to several agents.
    let shared = in_context(&unique(), "@count");
    let (ours, theirs) = (first.send(shared.clone()).await, second.send(shared.clone()).await);
    assert_eq!([answer(&ours), answer(&theirs)], ["prompts seen: 1"; 2]);
    assert_eq!(
        (relay.send(shared.clone()).await, second.send(shared).await),
        (ours.clone(), theirs.clone())
    );
    assert_eq!(answer(&second.send(after(&theirs, "@count")).await), "prompts seen: 2");
    assert_eq!((relay.listed(json!({})).await.1, second.listed(json!({})).await.1), (1, 2));
    for (agent, task) in [(&first, &theirs), (&second, &ours)] {
        assert_eq!(agent.error("GetTask", json!({"id": task["id"]})).await["code"], -32001);
    }
    // Here the context's id is also that of a session of the other agent.
    let made = second.send(message("@count")).await;
    assert_eq!(answer(&first.send(after(&made, "@count")).await), "prompts seen: 1");
    assert_eq!(answer(&second.send(after(&made, "@count")).await), "prompts seen: 2");

    let write = tool("write", json!({"file_path": "a.txt", "content": "alpha"}));
    let prompt = format!("{write}\n{}", tool("present", json!({"files": [{"path": "a.txt"}]})));
    assert_eq!(run(relay.command("send").args([&prompt, "--agent", "second"]), "").0, 0);
    assert_eq!(std::fs::read_to_string(relay.folder().join("a.txt")).unwrap(), "alpha");
    assert_eq!(run(relay.command("tasks").args(["list", "--url", &url]), "").1.lines().count(), 5);
}

#[tokio::test]
async fn the_mirror_traces_and_metrics_name_the_agent() {
    let receiver = Receiver::start();
    let relay = receiver.as_langfuse_of(Setup::attached().with_second_agent()).start();
    let (ours, theirs) =
        (relay.send(message("hi")).await, relay.agent("second").send(message("hi")).await);
    for (task, agent) in [(ours, Value::Null), (theirs, json!("second"))] {
        let session = text(&task["contextId"]);
        let spans = receiver.spans(session, 1).await;
        let named = |span: &Span| {
            span.attributes.get("langfuse.trace.metadata.agent").cloned().unwrap_or_default()
        };
        assert!(spans.iter().all(|span| named(span) == agent), "{spans:#?}");
        let mut mirror = relay.mirror().await;
        let rows = mirror.messages(session).await;
        assert!(
            rows.len() >= 2 && rows.iter().all(|row| row["metadata"]["dsh-relay:agent"] == agent),
            "{rows:#?}"
        );
        let rollup = &mirror.rollups(session).await[0]["metadata"];
        assert_eq!(rollup["dsh-relay:agent"], agent.as_str().unwrap_or("default"));
    }
    for (name, value) in [
        (r#"agent_tasks_ended_total{agent="second",state="completed"}"#, 1.0),
        (r#"tasks_ended_total{state="completed"}"#, 2.0),
        (r#"agent_up{agent="second"}"#, 1.0),
        ("dsh_up", 1.0),
    ] {
        assert_eq!(relay.metric(name).await, value, "{name}");
    }
}

#[tokio::test]
async fn the_gateway_finds_each_sessions_agent() {
    let relay = Setup::attached().with_second_agent().with_tokens().start();
    let (all, second) = (relay.caller("ann"), relay.caller("ann").agent("second"));
    assert_eq!(relay.fetch("/agents").await.status(), 401);
    let (ours, theirs) = (all.create().await, second.create().await);
    assert_eq!((all.sessions().await.len(), second.sessions().await), (2, vec![theirs.clone()]));
    let refused =
        second.try_call("session/prompt", json!({"request": prompt_request(&ours, "hi")})).await;
    assert_contains(&refused["error"]["message"], "of the agent default");
    let taken = all.try_call("session/create", json!({"request": {"sessionId": theirs}})).await;
    assert_eq!(taken["error"]["code"], "session/conflict");

    let (mut socket, path) = (all.socket().await, relay.folder().join("guarded"));
    socket.open("events", "$events", json!({})).await;
    all.prompt(&theirs, &guarded_write(&path)).await;
    let request = socket.until("events", |item| item["type"] == "waterfall").await;
    assert_eq!(all.reply(&request, allow()).await["ok"], true);
    eventually("it is written", async || path.exists()).await;

    let task = second.send(message(&colour_question())).await;
    let page = all.console("tasks", json!({})).await;
    assert_eq!(page["value"]["tasks"][0]["agent"], "second");
    let cancel = format!("/console/api/cancel?id={}&owner=ann&agent=second", text(&task["id"]));
    assert_eq!(all.request(Method::POST, &cancel).send().await.unwrap().status(), 200);
    assert_eq!(state(&second.settled(&task).await), "CANCELED");
}

#[tokio::test]
async fn the_id_of_another_agents_subagent_is_a_new_context() {
    let relay = Setup::launching().with_second_agent().start();
    let (second, helper) = (relay.agent("second"), json!({"description": "d", "prompt": "@count"}));
    let mut socket = second.socket().await.watch().await;
    second.send(message(&tool("subagent", helper))).await;
    let added = socket.until("events", |item| item["args"][0]["parentSessionId"].is_string()).await;
    let child = text(&added["args"][0]["sessionId"]);
    assert_eq!(answer(&relay.send(in_context(child, "@count")).await), "prompts seen: 1");
    let sessions = relay.agent("default").sessions().await;
    assert!(sessions.len() == 1 && sessions[0].starts_with("a2a."), "{sessions:?}");
}

#[tokio::test]
async fn one_agent_goes_on_while_anothers_dsh_is_down() {
    let mut dsh = Dsh::start();
    let relay = Setup::attached_to(&dsh.url()).with_second_agent().start();
    dsh.kill();
    eventually("it shows", async || relay.metric(r#"agent_up{agent="default"}"#).await == 0.0)
        .await;
    assert_eq!(answer(&relay.agent("second").send(message("hi")).await), "echo: hi");
    assert_eq!((relay.sessions().await.len(), relay.metric("dsh_up").await), (1, 0.0));
    assert_eq!(
        relay.socket().await.open("events", "$events", json!({})).await["value"]["type"],
        "ready"
    );
}

#[tokio::test]
async fn the_tasks_of_an_agent_that_was_removed_fail_and_its_contexts_stay() {
    let config = format!(
        "dsh.command = {:?}\n[[agents]]\nid = 'second'\nsandbox.enabled = false",
        dsh_program()
    );
    let mut relay = Setup::attached().config(&config).start();
    let first = relay.agent("second").send(message("@count")).await;
    let waiting = relay.agent("second").send(after(&first, &colour_question())).await;
    for config in ["", &config] {
        relay.kill();
        std::fs::write(relay.folder().join("config.toml"), config).unwrap();
        relay.start_again();
    }
    let second = relay.agent("second");
    assert_contains(status_text(&second.get(&waiting).await), "The agent second was removed");
    assert_eq!(answer(&second.send(after(&first, "@count")).await), "prompts seen: 2");
}
