//! What cannot be checked out fails its task with the cause, and leaves nothing behind.

use super::*;

fn assert_nothing_is_left(relay: &Relay) {
    for folder in ["data/workspaces", "data/repos/contexts"] {
        assert_eq!(files_below(&relay.folder().join(folder)), Vec::<std::path::PathBuf>::new());
    }
}

#[tokio::test]
async fn an_option_that_makes_no_sense_is_refused() {
    let repos =
        "[{name = 'app', url = '/absent'}, {name = 'other', url = '/absent', agents = ['second']}]";
    let relay = Setup::attached().with_second_agent().set("repos", repos).start();
    for (repo, cause) in [
        (json!("other"), "names no repository of this agent, which has app"),
        (json!("file:///etc"), "must be an https URL"),
        (json!("http://127.0.0.1/a"), "must be an https URL"),
        (json!("/etc"), "must be an https URL"),
        (json!("https://token@127.0.0.1/a"), "no user or token"),
        (json!({"name": "app", "ref": "--upload-pack=x"}), "not the name of a branch"),
        (json!({"name": "app", "branch": "main"}), "unknown field `branch`"),
        (json!({"name": "app", "url": "https://127.0.0.1/a"}), "one of name, url and bundle"),
        (json!({"ref": "main"}), "one of name, url and bundle"),
        (json!({"bundle": true}), "no part is a git bundle"),
        (json!(7), "a name, a URL or an object"),
    ] {
        let error = relay.refused(with_repo("hi", repo)).await;
        assert_eq!(error["code"], -32602);
        assert_contains(&error["message"], cause);
    }
    assert_eq!(relay.listed(json!({})).await.1, 0);
    let shared = Setup::attached()
        .set("agent.workspace", "shared")
        .set("repos", "[{name = 'app', url = '/absent'}]");
    assert_contains(shared.start().refused(with_repo("hi", "app")).await, "share one workspace");
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    let repo = |url: &str, more: &str| format!("repos = [{{name = 'app', url = '{url}'{more}}}]");
    for (settings, cause) in [
        (repo("https://a:98765@127.0.0.1/a", ""), "repos[0].url: must have no token"),
        (repo("https://98765@127.0.0.1/a", ""), "repos[0].url: must have no token"),
        (repo("git@127.0.0.1:a", ""), "must be an https URL, or an absolute path"),
        (repo("/a", ", token_env = 'glpat-98765'"), "must be the name of a variable"),
        (repo("/a", ", agents = ['absent']"), "must be the ids of agents"),
        ("agent.repo = 'app'".to_owned(), "agent.repo: must be the name of one of [[repos]]"),
        (repo("/a", "") + "\nagent = {repo = 'app', workspace = 'w'}", "together with a workspace"),
    ] {
        let said = Setup::without_dsh().config(&settings).refusal();
        assert_contains(&said, cause);
        assert!(!said.contains("98765"), "{said}");
    }
}

#[tokio::test]
async fn without_git() {
    let setup =
        Setup::attached().set("repos", "[{name = 'app', url = '/absent'}]").env("PATH", "/absent");
    assert_contains(setup.run(&["doctor"]).1, "FAIL  git: git is not on PATH");
    let task = setup.start().send(with_repo("hi", "app")).await;
    assert_eq!(
        status_text(&task),
        "Cannot check out app: git is not on PATH; install the package git"
    );
    assert_eq!(
        (state(&task), &task["metadata"]["dshAgent"]["reason"]),
        ("FAILED", &json!("checkout"))
    );
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn each_cause_is_named_and_the_context_can_try_again() {
    let server = GitServer::start();
    let origin = server.repo();
    fs::create_dir(&origin).unwrap();
    git(&origin, "init --quiet");
    let relay = server.serve(Setup::attached()).set("limits.repo_bytes", "300000").start();
    let context = unique();
    let attempt = async |repo: Value| {
        relay.send(with_options(in_context(&context, "hi"), json!({"repo": repo}))).await
    };
    let assert_fails = async |repo: Value, cause: &str| {
        let task = attempt(repo).await;
        assert_eq!((state(&task), items(&task["artifacts"]).len()), ("FAILED", 0), "{task}");
        assert_contains(status_text(&task), cause);
        assert_nothing_is_left(&relay);
    };
    assert_fails(json!("app"), "it has no commits").await;
    let small = commit(&origin, &[("a.txt", "alpha")]);
    for (repo, cause) in [
        (
            json!({"name": "app", "ref": "absent"}),
            r#"Cannot check out app at absent: it has no branch, tag or commit "absent""#,
        ),
        (json!({"name": "app", "ref": "0".repeat(39) + "1"}), "it has no branch, tag or commit"),
        (json!("wrong-token"), "refused the login; check the token in WRONG_TOKEN"),
        (json!("no-token"), "refused the login; its entry of [[repos]] has no token_env"),
        (json!("unset-token"), "the variable UNSET_TOKEN, its token_env, is not set"),
        (json!("moved"), "redirects"),
    ] {
        assert_fails(repo, cause).await;
    }
    commit(&origin, &[("zeros", &"0".repeat(400_000))]);
    assert_fails(json!("app"), "it is larger than 300000 bytes (limits.repo_bytes)").await;
    git(&origin, "rm --quiet zeros");
    write_file(&origin, "noise", noise(400_000));
    commit(&origin, &[]);
    git(&origin, "rm --quiet noise");
    commit(&origin, &[]);
    assert_fails(json!("app"), "it is larger than 300000 bytes (limits.repo_bytes)").await;

    let task = attempt(json!({"name": "app", "ref": small})).await;
    assert_eq!(state(&task), "COMPLETED", "{task}");
    let plain = relay.send(message(&write("a.txt", "mine"))).await;
    let late = relay.send(with_options(after(&plain, "hi"), json!({"repo": "app"}))).await;
    assert_contains(status_text(&late), "has begun with other files");
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_cancel_ends_git_and_a_restart_checks_out_again() {
    let server = GitServer::start();
    commit(&server.repo(), &[("a.txt", "alpha")]);
    let mut relay = server.serve(Setup::attached()).start();
    let fetching = || {
        let found =
            std::process::Command::new("pgrep").args(["-f", &server.url("stalled")]).output();
        !found.unwrap().stdout.is_empty()
    };
    let stalled = relay.submit(with_repo("hi", "stalled")).await;
    let queued = relay.submit(with_options(after(&stalled, "hi"), json!({"repo": "app"}))).await;
    eventually("git runs", async || fetching()).await;
    assert!(relay.terminate().success());
    eventually("it has ended with the relay", async || !fetching()).await;
    relay.start_again();
    eventually("git runs again", async || fetching()).await;
    assert_eq!(state(&relay.cancel(&stalled).await), "CANCELED");
    eventually("it has ended", async || !fetching()).await;
    assert_eq!(diff_of(&relay.settled(&queued).await)["metadata"]["filesChanged"], 0);

    // One that names none does not run without it.
    let stalled = relay.submit(with_repo("hi", "stalled")).await;
    let queued = relay.submit(after(&stalled, "hi")).await;
    relay.cancel(&stalled).await;
    relay.when(&queued, |task| task["metadata"]["dshAgent"]["kind"] == "checkout").await;
    assert_eq!(items(&relay.cancel(&queued).await["artifacts"]).len(), 0);
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_task_that_its_relay_cuts_off_gets_its_diff() {
    let mut relay = with_local_repo(Setup::launching()).0.start();
    let first = relay.send(with_repo(&write("b.txt", "beta"), "app")).await;
    for is_killed in [false, true] {
        let running = relay.stream(after(&first, "@stream 100000 50")).await.answering().await;
        if is_killed {
            relay.kill()
        } else {
            assert!(relay.terminate().success())
        }
        relay.start_again();
        let task = relay.settled(&running).await;
        assert_eq!(
            (state(&task), changed_files(&relay, &task).await),
            ("FAILED", vec!["b.txt".into()])
        );
    }
    fs::remove_dir_all(relay.workspace(&first).canonicalize().unwrap()).unwrap();
    let task = relay.send(after(&first, &bash("ls"))).await;
    assert_eq!(answer(&task).trim_end(), "tool said: a.txt");
    assert_contains(&task["metadata"]["notDelivered"], "the workspace was gone");
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_diff_that_is_too_large_is_an_error_of_send() {
    let relay =
        with_local_repo(Setup::attached()).0.set("limits.presented_file_bytes", "1000").start();
    let (code, notes) =
        send_in(&relay, relay.folder(), &["--repo", "app", "--diff", "p", &bash("seq 1000 > n")]);
    assert_contains(
        &notes,
        "the diff cannot be made: it is larger than 1000 bytes (limits.presented_file_bytes)",
    );
    assert_eq!((code, fs::read(relay.folder().join("p")).unwrap()), (1, vec![]));
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn doctor_tries_each_repository() {
    let server = GitServer::start();
    commit(&server.repo(), &[]);
    let entry = |name| {
        format!(
            "{{name = '{name}', url = '{}', token_env = '{name}_TOKEN'}}",
            server.url("private")
        )
    };
    let setup = server
        .serve(Setup::attached())
        .set("repos", &format!("[{}, {}]", entry("APP"), entry("WRONG")));
    let findings = setup.run(&["doctor"]).1;
    assert_contains(&findings, "ok    repository APP");
    assert_contains(&findings, "FAIL  repository WRONG: its server refused the login");
}
