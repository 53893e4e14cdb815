//! Budgets, with and without a sandbox, and in a cluster.

use futures_util::future::join_all;

use super::ledger::direct_call;
use super::*;

const DAILY: u64 = 40 * CALL_TOKENS;

#[track_caller]
fn assert_stopped_by(task: &Value, budget: &str) {
    assert_eq!(
        (state(task), &task["metadata"]["dshAgent"]["reason"]),
        ("FAILED", &json!("budget")),
        "{task}"
    );
    assert_contains(status_text(task), &format!("the budget {budget} of "));
}

async fn refusal(client: &A2a) -> Value {
    let response = client.post("SendMessage", json!({"message": message("more")})).await;
    assert_eq!(response.status(), 429);
    assert!(response.headers().contains_key("retry-after"));
    response.json::<Value>().await.unwrap()["error"].take()
}

/// A run that crosses midnight in UTC would get a second day's budget.
async fn away_from_midnight() {
    let seconds = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() % 86_400;
    while seconds() > 86_400 - 240 {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}

/// `uncounted` is what the ledger lacks of each context: without a sandbox, the call for its title.
async fn loops_and_parallel_tasks_stop(setup: Setup, uncounted: u64) {
    away_from_midnight().await;
    let settings = |daily: u64| {
        let of_task = token("looper", &format!("budget.tokens_per_task = {}", 5 * CALL_TOKENS));
        let of_day = token("ann", &format!("budget.tokens_per_day = {daily}"));
        let of_month = token("payer", &format!("budget.usd_per_month = {}", 3.5 * CALL_USD));
        [of_task, of_day, of_month, token("bob", ""), admin_token(), PRICES.into()].concat()
    };
    let model = Model::start();
    let relay = model.serve(setup).config(&settings(DAILY)).start();
    let calls = async || model.served().await["calls"].as_u64().unwrap();

    let looper = relay.caller("looper");
    let first = looper.send(message("@loop")).await;
    assert_stopped_by(&first, "tokens_per_task");
    assert!(answer(&first).starts_with("once more\n\nonce more\n\nonce more"), "{first}");
    // The call for the title may have been under way.
    let so_far = calls().await;
    assert!((5..=6).contains(&so_far), "{so_far}");
    assert_stopped_by(&looper.send(after(&first, "@loop")).await, "tokens_per_task");
    assert_eq!(calls().await, so_far + 5);
    assert_stopped_by(&looper.send(message(&subagent("@loop"))).await, "tokens_per_task");
    assert!(calls().await <= so_far + 5 + 7);

    let (ann, before) = (relay.caller("ann"), calls().await);
    let tasks = join_all((0..20).map(|_| ann.submit(message("@loop")))).await;
    for task in tasks {
        assert_stopped_by(&ann.settled(&task).await, "tokens_per_day");
    }
    let (spent, served) = (used(&ann, "totalTokens").await, (calls().await - before) * CALL_TOKENS);
    // Each task has one call under way, and in a sandbox perhaps that for its title.
    let under_way = 20 * (2 - uncounted);
    assert!((DAILY..DAILY + under_way * CALL_TOKENS).contains(&spent), "{spent}");
    assert!(
        (spent..=spent + 20 * uncounted * CALL_TOKENS).contains(&served),
        "{served} for {spent}"
    );
    eprintln!("twenty tasks spent {spent} of {DAILY} tokens");

    let error = refusal(&ann).await;
    let info = &error["data"][0];
    assert_eq!([&info["reason"], &info["metadata"]["budget"]], ["BUDGET_SPENT", "tokens_per_day"]);
    assert!(text(&info["metadata"]["resetsAt"]).ends_with("T00:00:00.000Z"));
    assert_contains(
        &error["message"],
        &format!("it resets at {}", text(&info["metadata"]["resetsAt"])),
    );
    let prompt = json!({"request": prompt_request(&ann.create().await, "more")});
    assert_eq!(
        ann.try_call("session/prompt", prompt).await["error"]["code"],
        "gateway/budget-spent"
    );
    assert_eq!(json_at(&ann, "/usage").await["you"]["budgets"][0]["spent"], spent as f64);
    assert_eq!(
        audited(&relay, "action=budget-refusal&caller=ann").await[0]["detail"]["budget"],
        "tokens_per_day"
    );
    assert_eq!(answer(&relay.caller("bob").send(message("hello")).await), "echo: hello");

    let payer = relay.caller("payer");
    let (session, mut socket) = (payer.create().await, payer.socket().await);
    socket.follow(&session).await;
    payer.prompt(&session, "@loop").await;
    assert_eq!(socket.turn(&session).await.1, "error");
    assert!((4..=5).contains(&used(&payer, "calls").await));
    assert!(
        text(&refusal(&payer).await["data"][0]["metadata"]["resetsAt"])
            .ends_with("-01T00:00:00.000Z")
    );

    relay.reload(&settings(100 * DAILY)).await;
    assert_eq!(answer(&ann.send(message("hello")).await), "echo: hello");
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn in_a_sandbox_a_looping_agent_and_twenty_parallel_tasks_stop_at_their_budget() {
    loops_and_parallel_tasks_stop(Setup::sandboxed(), 0).await;
}

#[tokio::test]
#[ignore = "takes a minute; scripts/test-all runs it"]
async fn without_a_sandbox_they_do_too() {
    loops_and_parallel_tasks_stop(Setup::launching(), 1).await;
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_command_that_calls_the_model_itself_is_held_to_the_budget_even_once_its_token_is_gone() {
    away_from_midnight().await;
    let settings = admin_token() + PRICES;
    let relay = Setup::sandboxed()
        .config(&(settings.clone() + &token("ann", "budget.usd_per_month = 1")))
        .start();
    let (ann, call) = (relay.caller("ann"), direct_call("hello", ""));
    let unpriced = ann.shell(&call.replace("deepseek-flash", "dearer")).await;
    assert!(
        unpriced.contains("no entry in traces.prices") && unpriced.contains(" 402"),
        "{unpriced}"
    );

    let flood = format!("until [ -e go ]; do sleep 0.1; done; for n in $(seq 30); do {call}; done");
    let task = ann.send(message(&with_full_access(&flood))).await;
    ann.submit(to(&task, "allow")).await;
    relay.reload(&settings).await;
    std::fs::write(relay.workspace(&task).join("go"), "").unwrap();
    let admin = relay.caller("admin");
    eventually("the task has failed", async || {
        admin.console("tasks", json!({})).await["value"]["tasks"][0]["state"] == "failed"
    })
    .await;
    let rows = json_at(&admin, "/admin/usage").await["rows"].take();
    assert_eq!(
        (items(&rows).len(), &rows[0]["calls"], &rows[0]["usd"]),
        (1, &json!(9), &json!(1.044))
    );
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn calls_in_the_openai_api_are_counted_and_stopped_too() {
    away_from_midnight().await;
    let model = Recorder::start();
    let provider = format!(
        "agent.provider = 'own'\n[providers.own]\nbase_url = '{}/v1'\nmodels = ['m']\n",
        model.url
    );
    let relay =
        Setup::sandboxed().config(&(provider + &token("ann", "budget.tokens_per_day = 1"))).start();
    let ann = relay.caller("ann");
    let first = ann.submit(message("one")).await;
    let second = ann.submit(after(&first, "two")).await;
    assert_stopped_by(&ann.settled(&second).await, "tokens_per_day");
    let calls = used(&ann, "calls").await;
    assert!((1..=2).contains(&calls), "with or without the call for a title: {calls}");
    assert_eq!(used(&ann, "totalTokens").await, 32 * calls);
}

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn the_nodes_of_a_cluster_share_budgets_usage_and_the_audit_log() {
    away_from_midnight().await;
    let (mut redis, budget) =
        (Redis::start(), format!("budget.tokens_per_day = {}", 6 * CALL_TOKENS));
    let settings = token("ann", &budget) + &admin_token();
    let [mut a, b] =
        [(); 2].map(|()| crate::cluster::node(&redis, Setup::launching().config(&settings)));
    let admin = b.caller("admin");
    eventually("they know each other", async || {
        json_at(&admin, "/admin/cluster").await["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|node| node["state"] == "up")
            .count()
            == 2
    })
    .await;
    let first = a.caller("ann").send(message(&bash("true"))).await;
    assert_eq!(used(&b.caller("ann"), "calls").await, 2);
    eventually("the other node knows", async || {
        json_at(&b.caller("ann"), "/usage").await["you"]["budgets"][0]["spent"] == 254.0
    })
    .await;
    assert_stopped_by(&b.caller("ann").send(message("@loop")).await, "tokens_per_day");
    assert_eq!(used(&a.caller("ann"), "calls").await, 6);
    let passed_on =
        b.caller("ann").post("SendMessage", json!({"message": after(&first, "more")})).await;
    assert_eq!(passed_on.status(), 429);
    assert_eq!(passed_on.json::<Value>().await.unwrap()["error"], refusal(&a.caller("ann")).await);

    let page = json_at(&admin, "/admin/audit?action=send&pageSize=1").await;
    let next = json_at(
        &admin,
        &format!("/admin/audit?action=send&pageToken={}", text(&page["nextPageToken"])),
    )
    .await;
    assert_eq!((items(&next["entries"]).len(), &next["entries"][0]["taskId"]), (1, &first["id"]));
    b.reload(&admin_token()).await;
    assert_eq!(admin.console("tasks", json!({})).await["value"]["total"], 2);
    b.reload(&settings).await;

    let spent = async |relay: &Relay| {
        json_at(&relay.caller("ann"), "/usage").await["you"]["budgets"][0]["spent"].take()
    };
    redis.kill();
    assert_eq!(spent(&a).await, 762.0);
    redis.start_again();
    a.kill();
    assert_eq!(items(&json_at(&admin, "/admin/usage").await["missingNodes"]).len(), 1);
    a.start_again();
    eventually("Redis has the figures again", async || spent(&a).await == 762.0).await;
}
