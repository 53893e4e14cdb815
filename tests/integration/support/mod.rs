mod a2a;
mod bindings;
mod browser;
mod chat;
mod database;
mod dsh;
mod events;
mod files;
mod gateway;
mod gcs;
mod git;
mod inbox;
mod mcp;
mod oidc;
mod postgres;
mod process;
mod proxy;
mod receiver;
mod recorder;
mod redis;
mod relay;
mod sandbox;
mod site;
mod stand_in;

use std::time::{Duration, Instant};

pub use a2a::*;
pub use bindings::*;
pub use browser::*;
pub use chat::*;
pub use database::*;
pub use dsh::*;
pub use events::*;
pub use files::*;
pub use gateway::*;
pub use gcs::*;
pub use git::*;
pub use inbox::*;
pub use mcp::*;
pub use oidc::*;
pub use postgres::*;
pub use process::*;
pub use proxy::*;
pub use receiver::*;
pub use recorder::*;
pub use redis::*;
pub use relay::*;
pub use sandbox::*;
pub use serde_json::{Value, json};
pub use site::*;
pub use stand_in::*;

/// Only ever reached by a failing test, so it can be generous to a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

pub fn http() -> reqwest::Client {
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    // Loading the system's certificates would take longer than most requests.
    client.tls_certs_only([]).timeout(PATIENCE).build().unwrap()
}

pub fn unique() -> String {
    uuid::Uuid::new_v4().to_string()
}

/// What the script answers to `@stream count`.
pub fn numbered(count: usize) -> String {
    (0..count).map(|n| format!("w{n} ")).collect()
}

/// The directive that makes the script call a tool.
pub fn tool(name: &str, arguments: Value) -> String {
    format!("@tool {name} {arguments}")
}

/// A write that dsh asks approval for.
pub fn guarded_write(path: &std::path::Path) -> String {
    let (permissions, why) = ("danger-full-access", "a test");
    tool(
        "write",
        json!({"file_path": path, "content": "written", "sandbox_permissions": permissions, "justification": why}),
    )
}

pub fn colour_question() -> String {
    let options = json!([{"label": "red"}, {"label": "blue"}]);
    tool(
        "ask_user_question",
        json!({"questions": [{"id": "colour", "question": "Which colour?", "options": options}]}),
    )
}

#[track_caller]
pub fn assert_contains(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}
