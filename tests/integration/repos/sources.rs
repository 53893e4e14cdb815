//! Where a repository comes from: `[[repos]]`, a caller's URL, or a bundle.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::Method;

use super::*;

fn bundle_of(origin: &Path, refs: &str) -> Vec<u8> {
    git(origin, &format!("bundle create --quiet .git/bundle {refs}"));
    fs::read(origin.join(".git/bundle")).unwrap()
}

async fn assert_the_token_stays_outside(setup: Setup, more_places: &str) {
    let server = GitServer::start();
    commit(&server.repo(), &[("a.txt", "alpha\n")]);
    let relay = server.serve(setup).set("log.level", "debug").start();
    let first = relay.send(with_repo(&bash("cat a.txt; git remote get-url origin"), "app")).await;
    assert_eq!(answer(&first).trim_end(), format!("tool said: alpha\n{}", server.url("private")));

    // In two halves, so that the conversation does not have it.
    let login = STANDARD.encode(format!("x-access-token:{GIT_TOKEN}"));
    let halves = [GIT_TOKEN, &login]
        .map(|secret| format!("-e '{}''{}'", &secret[..8], &secret[8..]))
        .join(" ");
    let search = format!(
        "env > env.txt; git config -l > config.txt; grep -rlsF {halves} . {more_places}; echo searched"
    );
    let task = relay.send_and_allow(after(&first, &with_full_access(&search))).await;
    assert_eq!(answer(&task).trim_end(), "tool said: searched");
    let failed = relay.send(with_repo("hi", "indiscreet")).await;
    assert_contains(status_text(&failed), "no use for … or …");
    for file in
        files_below(relay.folder()).iter().filter(|it| !it.to_string_lossy().contains("/runtime/"))
    {
        let bytes = fs::read(file).unwrap_or_default();
        assert!(
            [GIT_TOKEN, &login]
                .iter()
                .all(|it| memchr::memmem::find(&bytes, it.as_bytes()).is_none()),
            "{file:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_private_one_is_checked_out_and_its_token_is_nowhere() {
    assert_the_token_stays_outside(Setup::launching(), "").await;
}

#[tokio::test]
#[ignore = "needs git and bubblewrap; scripts/test-all runs it"]
async fn nor_anywhere_that_a_sandbox_can_look() {
    let places =
        "/proc/[0-9]*/environ /proc/[0-9]*/cmdline /etc /tmp /sandbox/home /sandbox/worker ../..";
    assert_the_token_stays_outside(Setup::sandboxed(), places).await;
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_configured_one_is_fetched_once_and_is_always_current() {
    let server = GitServer::start();
    let origin = server.repo();
    write_file(&origin, "noise", noise(1_000_000));
    let tagged = commit(&origin, &[]);
    git(&origin, "tag -a v1 -m release");
    let relay = server.serve(Setup::attached()).set("agent.repo", "app").start();
    let checked_out = async |reference: &str| {
        let task = relay.send(with_repo("hi", json!({"name": "app", "ref": reference}))).await;
        assert_eq!(state(&task), "COMPLETED", "{task}");
        let head = git(&relay.workspace(&task), "rev-parse HEAD");
        assert_eq!(task["metadata"]["repo"]["commit"], head);
        (head, git(&relay.workspace(&task), "branch --show-current"))
    };
    let (first, others) = tokio::join!(relay.send(message("hi")), checked_out("v1"));
    assert_eq!(
        (&first["metadata"]["repo"]["commit"], others),
        (&json!(tagged), (tagged.clone(), String::new()))
    );

    let newer = commit(&origin, &[("b.txt", "b")]);
    assert_eq!(checked_out("").await, (newer.clone(), "main".into()));
    git(&origin, "checkout --quiet -b fix/größe");
    let branch = commit(&origin, &[("c.txt", "c")]);
    git(&origin, "checkout --quiet --detach");
    let proposed = commit(&origin, &[("d.txt", "d")]);
    git(&origin, "update-ref refs/pull/7/head HEAD");
    git(&origin, "checkout --quiet main");
    assert_eq!(checked_out("fix/größe").await, (branch, "fix/größe".into()));
    for (reference, id) in [
        (&proposed[..], &proposed),
        ("refs/pull/7/head", &proposed),
        ("pull/7/head", &proposed),
        (&newer[..10], &newer),
    ] {
        assert_eq!(checked_out(reference).await, (id.clone(), String::new()));
    }
    assert!((1_000_000..1_100_000).contains(&server.bytes_sent()), "{}", server.bytes_sent());

    // The context stays where it began.
    let again = relay.send(with_options(after(&first, "hi"), json!({"repo": "app"}))).await;
    assert_eq!(diff_of(&again)["metadata"]["baseCommit"], tagged);
    let other = relay.send(with_options(after(&first, "hi"), json!({"repo": {"ref": "v1"}}))).await;
    assert_contains(
        status_text(&other),
        "this context has begun with app; send it without a contextId",
    );
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_callers_url_passes_the_guard_and_gets_no_credential() {
    let server = GitServer::start();
    let head = commit(&server.repo(), &[("a.txt", "alpha\n")]);
    let guarded = server.serve(Setup::attached()).start();
    let by_address = server.url("public").replace("localhost", "127.0.0.1");
    assert_contains(guarded.refused(with_repo("hi", by_address)).await, "the address is private");
    assert_contains(
        status_text(&guarded.send(with_repo("hi", server.url("public"))).await),
        "the address is private",
    );
    assert_eq!(server.bytes_sent(), 0);

    let setup = server.serve(Setup::attached()).set("server.allow_private_urls", "true");
    write_file(setup.folder(), ".netrc", format!("machine localhost login a password {GIT_TOKEN}"));
    let home = setup.folder().to_str().unwrap().to_owned();
    let relay = setup.env("HOME", &home).start();
    let task = relay.send(with_repo(&write("b.txt", "beta"), server.url("public"))).await;
    assert_eq!(
        (&task["metadata"]["repo"]["commit"], changed_files(&relay, &task).await),
        (&json!(head), vec!["b.txt".into()])
    );
    for (kind, cause) in [("private", "needs an entry in [[repos]]"), ("moved", "redirects")] {
        assert_contains(status_text(&relay.send(with_repo("hi", server.url(kind))).await), cause);
    }
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_bundle_is_the_repository_unless_its_caller_may_expect_a_file() {
    let (relay, origin) = (Setup::attached().start(), scratch());
    git(origin.path(), "init --quiet --object-format=sha256 --initial-branch=trunk");
    let head = commit(origin.path(), &[("a.txt", "alpha\n")]);
    let (bundle, agent) = (bundle_of(origin.path(), "trunk"), relay.agent("default"));
    let prompt = bash("git branch --show-current; git remote; echo beta >> a.txt");
    let asked = attach(with_repo(&prompt, json!({"bundle": true})), &bundle);
    for task in [agent.send(attach(message(&prompt), &bundle)).await, relay.send(asked).await] {
        assert_eq!(
            (answer(&task).trim_end(), &task["metadata"]["repo"]["commit"]),
            ("tool said: trunk", &json!(head))
        );
        assert_eq!(patched(&relay, &task, origin.path()).await, tree_hash(&relay.workspace(&task)));
    }
    let plain = relay.send(attach(message("hi"), &bundle)).await;
    write_file(&relay.workspace(&plain), "mine", "");
    let later = agent.send(attach(after(&plain, "hi"), &bundle)).await;
    assert_eq!([&plain, &later].map(|task| items(&task["artifacts"]).len()), [1, 1]);

    let twice = attach(attach(message("hi"), &bundle), &bundle);
    assert_contains(agent.refused(twice).await, "several git bundles");
    assert_contains(
        agent.refused(with_parts(json!([file_part(&bundle)]))).await,
        "nothing for the agent to do",
    );
    commit(origin.path(), &[("b.txt", "b")]);
    let (partial, cut) = (bundle_of(origin.path(), "HEAD~1..trunk"), &bundle[..bundle.len() - 30]);
    for (bytes, cause) in [(&partial[..], "prerequisite"), (cut, "index-pack")] {
        let task = agent.send(attach(message("hi"), bytes)).await;
        assert_contains(status_text(&task), cause);
        assert!(!status_text(&task).contains("scratch-"), "{task}");
        let again = agent.send(attach(after(&task, "hi"), &bundle)).await;
        assert_eq!(again["metadata"]["repo"]["commit"], head);
    }
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn an_upload_is_for_one_context_of_one_caller() {
    let (mut relay, origin) =
        (Setup::attached().with_tokens().set("limits.repo_bytes", "100000").start(), scratch());
    commit(origin.path(), &[("a.txt", "alpha\n")]);
    let (bundle, id) = (bundle_of(origin.path(), "HEAD"), unique());
    let put = async |client: &A2a, id: &str, body: Vec<u8>| {
        let response = client
            .request(Method::PUT, &format!("/a2a/contexts/{id}/bundle"))
            .body(body)
            .send()
            .await
            .unwrap();
        format!("{} {}", response.status().as_u16(), response.text().await.unwrap())
    };
    let ann = relay.caller("ann");
    assert_contains(put(&ann, &id, b"gitdir: /".into()).await, "not a git bundle");
    assert_contains(put(&ann, &id, vec![0; 100_001]).await, "limits.repo_bytes");
    assert_eq!(put(&ann, &id, bundle.clone()).await, "204 ");
    relay.kill();
    relay.start_again();
    let (ann, asking) = (relay.caller("ann"), || {
        with_options(in_context(&id, &bash("cat a.txt")), json!({"repo": {"bundle": true}}))
    });
    assert_contains(relay.caller("bob").refused(asking()).await, "none was uploaded");
    assert_contains(answer(&ann.send(asking()).await), "alpha");
    let uploads = relay.folder().join("data/repos/uploads");
    assert_eq!(files_below(&uploads).len(), 0);

    let large = [&bundle[..], &[0; 99_000]].concat();
    for _ in 0..5 {
        assert_eq!(put(&ann, &unique(), large.clone()).await, "204 ");
    }
    assert_contains(put(&ann, &unique(), bundle.clone()).await, "too many of your uploads wait");
    for file in files_below(&uploads) {
        fs::File::open(file).unwrap().set_modified(std::time::SystemTime::now()).unwrap();
    }
    assert_eq!(
        (put(&ann, &unique(), bundle).await, files_below(&uploads).len()),
        ("204 ".into(), 1)
    );
    relay.erase("caller=ann").await;
    assert_eq!(files_below(&relay.folder().join("data/repos")).len(), 0);
}

#[tokio::test]
#[ignore = "needs git; scripts/test-all runs it"]
async fn a_gateway_session_begins_in_a_checkout_whose_changes_only_its_owner_and_admins_see() {
    let relay = with_local_repo(Setup::attached().with_tokens()).0.start();
    let ann = relay.caller("ann");
    for (repo, cause) in
        [(json!("other"), "args.request.repo"), (json!({"name": "app", "ref": "nope"}), "nope")]
    {
        let refused = ann.try_call("session/create", json!({"request": {"repo": repo}})).await;
        assert_contains(refused.to_string(), cause);
    }
    assert_eq!(ann.sessions().await, [""; 0]);

    let created = ann.call("session/create", json!({"repo": "app"})).await;
    let id = text(&created["sessionId"]);
    let task = ann.send(in_context(id, &write("b.txt", "beta\n"))).await;
    assert_eq!(changed_files(&ann, &task).await, ["b.txt"]);
    let changes = format!("/console/api/changes?sessionId={id}");
    let shown = relay.caller("admin").fetch(&changes).await.bytes().await.unwrap();
    assert!(shown.ends_with(&ann.patch_of(&task).await));
    assert_eq!(relay.caller("bob").fetch(&changes).await.status(), 404);
}
