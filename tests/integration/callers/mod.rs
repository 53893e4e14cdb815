//! Who calls, what they may do and what they spend.

mod audit;
mod budgets;
mod ledger;
mod oidc;
mod routes;
mod rules;
mod tokens;

use crate::support::*;

/// What the scripted model reports for each call.
const CALL_TOKENS: u64 = 127;
const PRICES: &str =
    "[traces.prices.deepseek-flash]\ninput = 1000\ncache_read = 100\noutput = 2000\n";
/// At those prices.
const CALL_USD: f64 = 0.116;

/// The token is the name followed by `-secret`.
fn token(name: &str, keys: &str) -> String {
    format!("[[auth.tokens]]\nname = '{name}'\ntoken = '{name}-secret'\n{keys}\n")
}

fn admin_token() -> String {
    token("admin", "role = 'admin'")
}

fn holding(relay: &Relay, token: &str) -> A2a {
    let mut client = A2a::clone(relay);
    client.token = Some(token.to_owned());
    client
}

fn bash(command: &str) -> String {
    tool("bash", json!({"command": command, "description": "d"}))
}

fn subagent(prompt: &str) -> String {
    tool("subagent", json!({"description": "Helper", "prompt": prompt}))
}

async fn json_at(client: &A2a, path: &str) -> Value {
    let response = client.fetch(path).await;
    assert_eq!(response.status(), 200, "{path}");
    response.json().await.unwrap()
}

/// Oldest first.
async fn audited(relay: &Relay, query: &str) -> Vec<Value> {
    let page =
        json_at(&relay.caller("admin"), &format!("/admin/audit?pageSize=1000&{query}")).await;
    items(&page["entries"]).iter().rev().cloned().collect()
}

/// The sum of one column of the caller's rows.
async fn used(client: &A2a, column: &str) -> u64 {
    items(&json_at(client, "/usage").await["rows"])
        .iter()
        .map(|row| row[column].as_u64().unwrap())
        .sum()
}
