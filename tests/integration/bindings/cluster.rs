//! Each binding, through the node that does not own the context.

use futures_util::StreamExt;

use super::*;
use crate::cluster::Pair;

#[tokio::test]
#[ignore = "needs Redis; scripts/test-all runs it"]
async fn each_works_through_the_other_node() {
    let pair = Pair::start(|setup| setup.with_tokens().set("grpc.port", "0"));
    let (owner, other) = (pair.a.caller("ann"), pair.b.caller("ann"));
    let guarded = |name: &str| pair.a.folder().join(name);
    over_grpc(&owner, &other.over("GRPC").await, &guarded("grpc")).await;
    over_mcp(&owner, &other, &guarded("mcp")).await;
    over_chat(&owner, &other, &guarded("chat")).await;
    let sessions = pair.dsh[1].call("session/list", json!({"_request": {}})).await;
    assert_eq!(sessions["items"], json!([]));
}

async fn over_grpc(owner: &A2a, other: &A2a, path: &std::path::Path) {
    let first = owner.send(attach(message("@count"), b"alpha")).await;
    assert_eq!(other.get(&first).await, first);
    assert_eq!(other.stream(after(&first, "@count")).await.end().await.answer(), "prompts seen: 2");
    let asking = other.send(after(&first, &guarded_write(path))).await;
    assert_eq!(
        (state(&other.send(to(&asking, "allow")).await), path.exists()),
        ("COMPLETED", true)
    );
    let endless = other.stream(after(&first, "@stream 100000 20")).await.answering().await;
    assert_eq!(state(&other.cancel(&endless).await), "CANCELED");
}

async fn over_mcp(owner: &A2a, other: &A2a, path: &std::path::Path) {
    let first = Mcp::new(owner).done("ask", json!({"prompt": "@count"})).await;
    let ask = |prompt: &str| json!({"prompt": prompt, "contextId": first["contextId"]});
    assert_eq!(Mcp::new(other).done("ask", ask("@count")).await["answer"], "prompts seen: 2");

    // The session is on the other node, and each of its requests comes by way of the owner.
    let mut session = Mcp::new(other).eliciting().in_session().await;
    session.client = owner.clone();
    let params = json!({"name": "ask", "arguments": ask(&guarded_write(path))});
    let mut messages = session.open("1", "tools/call", params).await;
    let elicitation = messages.next().await.unwrap();
    let result = json!({"action": "accept", "content": {"decision": "allow"}});
    session.post(json!({"id": elicitation["id"], "result": result})).await;
    assert_eq!(messages.next().await.unwrap()["result"]["structuredContent"]["state"], "completed");
    assert!(path.exists());

    let params = json!({"name": "ask", "arguments": ask("@stream 100000 20"), "_meta": {"progressToken": 1}});
    let mut messages = session.open("2", "tools/call", params).await;
    messages.next().await;
    session.post(json!({"method": "notifications/cancelled", "params": {"requestId": "2"}})).await;
    let canceled = json!({"contextId": first["contextId"], "status": "TASK_STATE_CANCELED"});
    eventually("it is canceled", async || owner.listed(canceled.clone()).await.1 == 1).await;
}

async fn over_chat(owner: &A2a, other: &A2a, path: &std::path::Path) {
    let mut chat = Chat::new(owner, true);
    chat.say("@count").await;
    let context = chat.context();
    chat.client = other.clone();
    assert_eq!(chat.say("@count").await, "prompts seen: 2");
    chat.say(guarded_write(path)).await;
    chat.say("allow").await;
    assert_eq!((chat.context(), path.exists()), (context, true));
}
