//! The dsh processes that the relay launches: when they start and stop, and what outlasts them.

mod lingering;
mod parking;
mod pool;
mod replacing;
mod stopping;

use std::cell::Cell;

use crate::support::*;

fn with_agents(ids: &[&str]) -> Setup {
    let agent = |id| format!("{{id = '{id}', description = 'One', sandbox.enabled = false}}");
    let agents: Vec<_> = ids.iter().map(agent).collect();
    Setup::launching().set("agents", &format!("[{}]", agents.join(",")))
}

/// How many of the agent's workers have started or stopped for that reason.
fn logged(relay: &Relay, what: &str, agent: &str, reason: &str) -> usize {
    let words = [what.to_owned(), format!("agent={agent} "), format!("reason={reason}")];
    relay.log().lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
}

fn starts(relay: &Relay, agent: &str, reason: &str) -> usize {
    logged(relay, "starting a worker", agent, reason)
}

fn stops(relay: &Relay, agent: &str, reason: &str) -> usize {
    logged(relay, "a worker has stopped", agent, reason)
}

/// The most workers that the log shows at one time.
fn most_at_once(relay: &Relay) -> i32 {
    let change = |line: &str| {
        i32::from(line.contains("starting a worker"))
            - i32::from(line.contains("a worker has stopped"))
    };
    let (mut running, log) = (0, relay.log());
    log.lines().fold(0, |most, line| {
        running += change(line);
        most.max(running)
    })
}

/// Counts in one context, a task at a time, until told to stop. Returns how far it came.
async fn keep_counting(client: &A2a, context: &str, stop: &Cell<bool>) -> usize {
    let mut count = 0;
    while !stop.get() {
        count += 1;
        let task = client.send(in_context(context, "@count")).await;
        assert_eq!(answer(&task), format!("prompts seen: {count}"), "{task}");
    }
    count
}

/// Sends the message until a relay that comes and goes has answered it.
async fn insist(client: &A2a, message: Value) -> Value {
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}});
    let mut task = Value::Null;
    eventually("the task has ended", async || {
        let Ok(response) = client.request(reqwest::Method::POST, "/a2a").json(&body).send().await
        else {
            return false;
        };
        task = response.json::<Value>().await.unwrap_or_default()["result"]["task"].take();
        task.is_object() && !matches!(state(&task), "SUBMITTED" | "WORKING")
    })
    .await;
    task
}

async fn mirrored(relay: &Relay) -> Vec<String> {
    let rows = relay.mirror().await.run("SELECT content FROM ai_messages ORDER BY content").await;
    rows.into_iter().flatten().flatten().collect()
}
