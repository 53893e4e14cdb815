//! Conversations that began on the other side of a sandbox.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

fn config(is_sandboxed: bool) -> String {
    format!(
        "agent.sandbox.enabled = {is_sandboxed}\n[workers]\nrecent_sessions = 1\nlinger = '20s'"
    )
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn contexts_go_on_when_it_is_turned_on_and_off_and_each_caller_gets_only_their_own() {
    let mut relay = Setup::launching().config(&config(false)).with_tokens().start();
    let mut contexts = Vec::new();
    for name in ["ann", "bob"] {
        let upload =
            json!({"raw": STANDARD.encode(format!("upload-of-{name}\0")), "filename": "a.bin"});
        let (caller, parts) = (relay.caller(name), json!([{"text": "@count"}, upload]));
        let task = caller.send(with_parts(parts)).await;
        caller
            .send(after(
                &task,
                &tool("write", json!({"file_path": "a.txt", "content": format!("file-of-{name}")})),
            ))
            .await;
        caller
            .send(after(&task, &tool("subagent", json!({"description": "d", "prompt": "hi"}))))
            .await;
        contexts.push((name, task));
    }
    let admin = relay.caller("admin");
    eventually("ann's is parked", async || admin.metric("sessions_parked_total").await > 0.0).await;
    let unconfined = relay.dsh_pid();

    for (count, is_sandboxed) in [(2, true), (3, false), (4, true)] {
        assert!(relay.terminate().success());
        std::fs::write(relay.folder().join("config.toml"), config(is_sandboxed)).unwrap();
        relay.start_again();
        assert!(!is_alive(unconfined));
        for (name, task) in &contexts {
            let caller = relay.caller(name);
            assert_eq!(
                answer(&caller.send(after(task, "@count")).await),
                format!("prompts seen: {count}")
            );
            let look = "touch b.txt a.txt && cat a.txt ../*/a.txt $(find $DSH_HOME/attachments -name a.bin) | grep -aoE '(file|upload)-of-(ann|bob)' | sort -u | xargs";
            let seen = answer(&caller.send_and_allow(after(task, &with_full_access(look))).await);
            let names = if is_sandboxed { vec![*name] } else { vec!["ann", "bob"] };
            let expected = ["file", "upload"]
                .map(|kind| Vec::from_iter(names.iter().map(|it| format!("{kind}-of-{it}"))));
            assert_eq!(seen.trim(), format!("tool said: {}", expected.concat().join(" ")));
            assert_eq!(caller.sessions().await.len(), 2, "with its subagent");
        }
    }
    std::fs::write(relay.folder().join("config.toml"), "agent.sandbox.enabled = true").unwrap();
    relay.kill();
    relay.start_again();
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn a_shared_workspace_is_in_every_sandbox_and_a_context_of_another_is_told_why_not() {
    let setup = Setup::launching().with_tokens().config("agent.workspace = 'old'");
    let shared = setup.folder().join("shared");
    std::fs::create_dir(&shared).unwrap();
    std::fs::set_permissions(&shared, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let mut relay = setup.start();
    let old = relay.caller("ann").send(message("hi")).await;
    assert!(relay.terminate().success());
    std::fs::write(
        relay.folder().join("config.toml"),
        "[agent]\nworkspace = 'shared'\nsandbox.enabled = true",
    )
    .unwrap();
    relay.start_again();

    let (ann, bob) = (relay.caller("ann"), relay.caller("bob"));
    assert_contains(
        status_text(&ann.send(after(&old, "hi")).await),
        "old, which is not in the sandbox",
    );
    ann.shell("echo shared >a.txt").await;
    let task = bob.send(message(&tool("present", json!({"files": [{"path": "a.txt"}]})))).await;
    assert_contains(&task["artifacts"], &STANDARD.encode("shared\n"));
}
