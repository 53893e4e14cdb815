//! An owner reads a context's workspace, and deletes the context, without the agent.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};

use reqwest::Method;

use crate::support::*;

async fn listed(client: &A2a, task: &Value, query: &str) -> Value {
    client.fetch(&client.of_context(task, &format!("/files?{query}"))).await.json().await.unwrap()
}

fn paths(page: &Value) -> Vec<String> {
    items(&page["files"]).iter().map(|file| text(&file["path"]).to_owned()).collect()
}

#[tokio::test]
async fn its_files_are_listed_in_pages_and_downloaded_and_no_path_leads_outside() {
    let relay = Setup::attached().start();
    let (agent, task) = (relay.agent("default"), relay.send(message("hi")).await);
    let (workspace, names) =
        (relay.workspace(&task), ["a/b/c.html", "a/z", "a b#?%.txt", "a.txt", "é\n"]);
    names.iter().chain(&[".git/HEAD"]).for_each(|name| write_file(&workspace, name, name));
    fs::write(workspace.join(OsStr::from_bytes(b"\xff")), "\u{fffd}").unwrap();
    write_file(relay.folder(), "host/secret", "secret");
    symlink(relay.folder().join("host"), workspace.join("b")).unwrap();

    let whole = listed(&agent, &task, "").await;
    assert_eq!(paths(&whole), [&names[..4], &["b", "é\n", "\u{fffd}"]].concat());
    assert_eq!(whole["files"][4], json!({"path": "b", "type": "link"}));
    for file in items(&whole["files"]).iter().filter(|it| it["type"] == "file") {
        assert_eq!(agent.content(file).await, text(&file["path"]).as_bytes());
        assert_eq!(file["bytes"], text(&file["path"]).len());
    }
    let (mut paged, mut token) = (Vec::new(), String::new());
    while paged.is_empty() || !token.is_empty() {
        let page = listed(&agent, &task, &format!("pageSize=1&pageToken={token}")).await;
        paged.extend(paths(&page));
        token = text(&page["nextPageToken"]).to_owned();
    }
    assert_eq!(paged, paths(&whole));
    assert_eq!(paths(&listed(&relay, &task, "folder=a/b/").await), ["a/b/c.html"]);
    assert_eq!(paths(&listed(&relay, &task, "folder=.git").await), [".git/HEAD"]);

    let part = agent
        .request(Method::GET, &agent.of_context(&task, "/files/a/b/c.html"))
        .header("range", "bytes=1-3");
    let part = part.send().await.unwrap();
    assert_eq!(part.headers()["content-security-policy"], "sandbox");
    assert_eq!(part.text().await.unwrap(), "/b/");
    for (below, status) in [
        ("/files/b/secret", 404),
        ("/files?folder=b", 404),
        ("/files/a", 404),
        ("/files/absent", 404),
        ("/files/..%2F..%2Frelay.db", 400),
        ("/files/%2Fetc%2Fpasswd", 400),
        ("/files/a%00", 404),
        ("/files?folder=..", 400),
        ("/files?pageSize=0", 400),
        ("/files?pageToken=!", 400),
        ("/files?path=a", 400),
    ] {
        assert_eq!(agent.fetch(&agent.of_context(&task, below)).await.status(), status, "{below}");
    }

    let setup = Setup::attached().set("agent.workspace", "shared");
    let shared = setup.folder().join("shared");
    fs::create_dir(&shared).unwrap();
    // For the user of a sandbox.
    fs::set_permissions(shared, PermissionsExt::from_mode(0o777)).unwrap();
    let sharing = setup.start();
    let task = sharing.send(message("hi")).await;
    assert_contains(listed(&sharing, &task, "").await, "not its alone");
}

#[tokio::test]
async fn deleting_it_stops_and_removes_all_but_what_the_team_has() {
    let relay = Setup::launching().with_tokens().start();
    let (ann, bob, word) = (relay.caller("ann"), relay.caller("bob"), unique());
    let write = tool("write", json!({"file_path": "a.txt", "content": word}));
    let first = ann.send(attach(in_context("c", &write), word.as_bytes())).await;
    let mut running = ann.stream(after(&first, "@stream 100000 50")).await;
    running.answering().await;
    let delete = async |client: &A2a| {
        client.request(Method::DELETE, "/a2a/contexts/c").send().await.unwrap().status()
    };
    assert_eq!([delete(&bob).await, delete(&ann).await, delete(&ann).await], [404, 204, 404]);

    assert_eq!(state(running.end().await.closing()), "CANCELED");
    assert_eq!((ann.listed(json!({})).await.1, ann.sessions().await.len()), (0, 0));
    assert_eq!(ann.fetch("/a2a/contexts/c/files").await.status(), 404);
    let has_word =
        |path: &std::path::PathBuf| fs::read(path).is_ok_and(|bytes| bytes == word.as_bytes());
    eventually("its files are gone", async || !files_below(relay.folder()).iter().any(has_word))
        .await;
    let mut mirror = relay.mirror().await;
    assert!(mirror.run("SELECT id FROM ai_messages").await.len() > 2);
    eventually("its rows are marked", async || {
        mirror.run("SELECT id FROM ai_messages WHERE deleted_at IS NULL").await.is_empty()
    })
    .await;
    assert_contains(
        relay.caller("admin").fetch("/admin/audit?action=delete").await.text().await.unwrap(),
        r#""contextId":"c""#,
    );
    assert_eq!(answer(&ann.send(in_context("c", "@count")).await), "prompts seen: 1");
}
