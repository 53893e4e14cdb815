//! An erased context or caller is in no file of the data folder.

use super::*;

/// Puts the word in every kind of place. Returns a task that has ended, and one that runs.
async fn spread(client: &A2a, context: &str, word: &str) -> [Value; 2] {
    let first = client.send(attach(in_context(context, word), word.as_bytes())).await;
    client.send(after(&first, &format!("{}\n{}", write("a.txt", word), subagent(word)))).await;
    client.send(after(&first, &tool("present", json!({"files": [{"path": "a.txt"}]})))).await;
    let push = json!({"url": format!("http://127.0.0.1:9/{word}")});
    let endless = after(&first, &format!("{word}\n@stream 100000 50"));
    let params = json!({"message": endless, "configuration": {"taskPushNotificationConfig": push}});
    let running = client.open("SendStreamingMessage", params).await.answering().await;
    client.submit(after(&first, word)).await;
    [first, running]
}

async fn assert_erases(setup: Setup) {
    let receiver = Receiver::start();
    let mut relay = receiver
        .as_langfuse_of(setup)
        .with_tokens()
        .set("server.allow_private_urls", "true")
        .start();
    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    let [one, other, pruned, his] = [(); 4].map(|()| unique());
    ann.send(message(&pruned)).await;
    prune_contexts(&relay, ALL, 1).await;
    // The spans wait in relay.db.
    receiver.state().fault = Some(503);
    let of_one = spread(&ann, "one", &one).await;
    let of_other = spread(&ann, "other", &other).await;
    let of_bob = spread(&bob, "one", &his).await;
    let session = ann.create().await;
    ann.prompt(&session, &other).await;
    relay.caught_up("mirror").await;
    let found = format!("{:?}", files_with(&relay, &one));
    for place in ["relay.db", "mirror.db", "files/", "a.txt", "attachments/", "sessions/"] {
        assert_contains(&found, place);
    }

    let mut erase = relay.command("erase");
    let output = erase
        .args(["ann", "--context", "one", "--yes", "--token", "admin-secret"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_contains(String::from_utf8_lossy(&output.stdout), "erased 5 tasks, 1 contexts");
    eventually("its file has gone", async || plain_files_with(&relay, &one).is_empty()).await;
    assert_eq!(files_with(&relay, &one), Vec::<PathBuf>::new());
    assert!(is_gone(&ann, &of_one[0]).await && is_gone(&ann, &of_one[1]).await);
    assert_eq!(state(&ann.get(&of_other[1]).await), "WORKING");

    assert_eq!(relay.erase("caller=ann").await["contexts"], 2);
    eventually("its file has gone", async || plain_files_with(&relay, &other).is_empty()).await;
    assert_eq!(files_with(&relay, &other), Vec::<PathBuf>::new());
    assert!(files_with(&relay, &pruned).iter().all(|path| !path.starts_with("mirror.db")));
    assert_eq!((ann.listed(json!({})).await.1, ann.sessions().await.len()), (0, 0));
    assert_eq!(state(&bob.get(&of_bob[1]).await), "WORKING");
    assert_eq!(attachment(&bob.get(&of_bob[0]).await), his.as_bytes());

    assert!(relay.terminate().success());
    relay.start_again();
    let ann = relay.caller("ann");
    assert_eq!(answer(&ann.send(in_context("one", "@count")).await), "prompts seen: 1");
    relay.caught_up("mirror").await;
    assert_eq!([&one, &other].map(|word| files_with(&relay, word).len()), [0, 0]);
    let admin = relay.caller("admin");
    assert_contains(admin.fetch("/admin/audit").await.text().await.unwrap(), "erase");
    assert_contains(ann.fetch("/usage").await.text().await.unwrap(), r#""caller":"ann""#);
}

#[tokio::test]
#[ignore = "takes long; scripts/test-all runs it"]
async fn from_a_dsh_that_callers_share() {
    assert_erases(Setup::launching()).await;
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn from_a_callers_sandbox() {
    assert_erases(Setup::sandboxed()).await;
}
