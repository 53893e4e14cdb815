//! In a cluster, with archives, and at a context's end.

use reqwest::Method;

use super::*;
use crate::cluster::node;

#[tokio::test]
#[ignore = "needs git and Redis; scripts/test-all runs it"]
async fn any_node_takes_the_upload_the_message_and_the_routes() {
    let (redis, dsh, origin) = (Redis::start(), [Dsh::start(), Dsh::start()], scratch());
    let nodes = dsh.each_ref().map(|dsh| {
        node(&redis, Setup::attached_to(&dsh.url()).set("limits.inline_file_bytes", "1"))
    });
    let [a, b] = &nodes;
    commit(origin.path(), &[("a.txt", "alpha\n")]);
    git(origin.path(), "bundle create --quiet .git/bundle HEAD");
    // The second is passed on to the node that has taken the first.
    for node in [a, b] {
        let upload = node
            .request(Method::PUT, "/a2a/contexts/c/bundle")
            .body(fs::read(origin.path().join(".git/bundle")).unwrap());
        assert_eq!(upload.send().await.unwrap().status(), 204);
    }
    let task = b
        .send(with_options(
            in_context("c", &write("b.txt", "beta")),
            json!({"repo": {"bundle": true}}),
        ))
        .await;
    assert_eq!(patched(b, &task, origin.path()).await, tree_hash(&a.workspace(&task)));
    assert_eq!(diff_of(&b.get(&task).await)["metadata"]["filesChanged"], 1);
    let listed: Value = b.fetch("/a2a/contexts/c/files").await.json().await.unwrap();
    assert_eq!(b.content(&listed["files"][1]).await, b"beta");

    assert_eq!(b.request(Method::DELETE, "/a2a/contexts/c").send().await.unwrap().status(), 204);
    assert_eq!((a.workspace(&task).exists(), b.listed(json!({})).await.1), (false, 0));
}

async fn assert_it_goes_on_from_an_archive(setup: Setup) {
    let (gcs, origin) = (MockGcs::start(), scratch());
    let setup = gcs.serve(setup).set("tasks.gcs.archive_workspace", "true");
    let setup = setup.set("tasks.gcs.archive_exclude", "['build', '*.pack']");
    commit(origin.path(), &[("a.txt", "alpha\n"), ("build/tracked", "t")]);
    let (blank, last, relay) = (setup.on_a_blank_disk(), setup.on_a_blank_disk(), setup.start());
    let (code, notes) = send_in(
        &relay,
        origin.path(),
        &["--repo", ".", "--context", "c", "--diff", ".git/p", &write("b.txt", "beta")],
    );
    assert_eq!(code, 0, "{notes}");
    eventually("the archive is up", async || relay.metric("archives_waiting").await == 0.0).await;
    drop(relay);

    let relay = blank.start();
    assert_eq!(relay.fetch("/a2a/contexts/c/files/b.txt").await.text().await.unwrap(), "beta");
    assert_eq!(files_below(&relay.folder().join("data/files/_drafts")).len(), 0);
    for name in ["c.txt", "d.txt"] {
        let task = relay.send(in_context("c", &write(name, "more"))).await;
        assert_eq!(changed_files(&relay, &task).await[..2], ["b.txt", "c.txt"]);
        assert_eq!(patched(&relay, &task, origin.path()).await, tree_hash(&relay.workspace(&task)));
        assert!(relay.workspace(&task).join("build/tracked").exists());
    }
    eventually("the archive is up", async || relay.metric("archives_waiting").await == 0.0).await;
    drop(relay);

    let relay = last.start();
    assert_eq!(
        relay.request(Method::DELETE, "/a2a/contexts/c").send().await.unwrap().status(),
        204
    );
    assert_eq!(relay.fetch("/a2a/contexts/c/files").await.status(), 404);
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn on_a_blank_disk() {
    assert_it_goes_on_from_an_archive(Setup::launching()).await;
}

#[tokio::test]
#[ignore = "needs git and bubblewrap; scripts/test-all runs it"]
async fn on_a_blank_disk_in_a_sandbox() {
    assert_it_goes_on_from_an_archive(Setup::sandboxed()).await;
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn retention_takes_the_checkout_and_a_start_the_caches_that_nobody_has() {
    let (setup, _) = with_local_repo(Setup::attached());
    let stray = setup.folder().join("data/repos/cache/other.git");
    write_file(&stray, "HEAD", "");
    let relay = setup.set("agent.repo", "app").start();
    let first = relay.send(message(&write("b.txt", "beta"))).await;
    eventually("it is removed", async || relay.prune("workspaces=1ms").await["contexts"] == 1)
        .await;
    assert_eq!(
        (files_below(&relay.folder().join("data/repos/contexts")).len(), stray.exists()),
        (0, false)
    );
    assert_eq!(diff_of(&relay.send(after(&first, "hi")).await)["metadata"]["filesChanged"], 0);
}
