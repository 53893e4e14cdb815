//! Static tokens, and the commands that make them.

use std::os::unix::fs::PermissionsExt;

use super::*;

#[tokio::test]
async fn a_new_token_works_by_its_hash_until_it_expires_and_its_socket_then_closes() {
    let relay = Setup::without_dsh().config(&admin_token()).start();
    let new = |arguments: &[&str]| {
        let (code, printed) = relay.run(&[&["token"], arguments].concat());
        let (secret, lines) = printed.split_once('\n').unwrap();
        assert!(code == 0 && !lines.contains(secret), "{printed}");
        (holding(&relay, secret), lines.to_owned())
    };
    let name = "Zoë \"the\" \\ tester";
    let ((lasting, first), (brief, second)) =
        (new(&[name, "--agent", "default"]), new(&["brief", "--expires", "6s"]));
    assert_eq!(lasting.fetch("/usage").await.status(), 401);
    relay.reload(&[admin_token(), first.clone(), second].concat()).await;

    let mut socket = brief.socket().await;
    assert_eq!(json_at(&lasting, "/usage").await["you"]["name"], name);
    let hash = first.split('"').find(|text| text.len() == 64).unwrap();
    assert_eq!(holding(&relay, hash).fetch("/usage").await.status(), 401);
    assert_eq!(socket.closure().await, (1008, "the token is no longer valid".to_owned()));
    let refused = brief.fetch("/usage").await;
    assert_eq!(refused.status(), 401);
    assert_contains(refused.text().await.unwrap(), "expired at");
    assert_contains(relay.run(&["doctor"]).1, "a token of \"brief\" has expired");
    for wrong in [
        &["token", "oidc:a"][..],
        &["token", ""],
        &["token", "a", "--role", "admin", "--agent", "b"],
    ] {
        assert!(matches!(relay.run(wrong), (1 | 2, printed) if printed.is_empty()), "{wrong:?}");
    }
}

#[tokio::test]
async fn a_token_has_limits_of_its_own_and_may_be_unattended() {
    let tokens = [
        token("slow", "limits.requests_per_minute = 2"),
        token("single", "limits.running_tasks = 1"),
        token("ci", "unattended = true"),
        token("ann", ""),
    ];
    let relay = Setup::attached().config(&tokens.concat()).start();
    for (name, third) in [("slow", 429), ("ann", 200)] {
        for expected in [200, 200, third] {
            assert_eq!(relay.caller(name).fetch("/agents").await.status(), expected);
        }
    }
    let write = || message(&guarded_write(&relay.outside("guarded")));
    let waiting = relay.caller("single").send(write()).await;
    assert_contains(status_text(&waiting), "\n    {\"file_path\":");
    assert_eq!(status_data(&waiting)["arguments"]["content"], "written");
    let refused =
        relay.caller("single").post("SendMessage", json!({"message": message("more")})).await;
    assert_contains(refused.text().await.unwrap(), "has 1 tasks running");
    assert_contains(answer(&relay.caller("ci").send(write()).await), "rejected");
    relay.caller("single").cancel(&waiting).await;
}

#[tokio::test]
async fn the_admin_sees_and_cancels_the_task_of_a_caller_whose_token_is_gone() {
    let relay = Setup::attached().config(&(admin_token() + &token("ann", ""))).start();
    let task = relay.caller("ann").stream(message("@stream 100000 20")).await.answering().await;
    relay.reload(&admin_token()).await;
    let admin = relay.caller("admin");
    let line = admin.console("tasks", json!({})).await["value"]["tasks"][0].take();
    assert_eq!((&line["id"], &line["owner"]), (&task["id"], &json!("ann")));
    let cancel = admin.request(
        reqwest::Method::POST,
        &format!("/console/api/cancel?id={}&owner=ann", text(&task["id"])),
    );
    assert_eq!(state(&cancel.send().await.unwrap().json().await.unwrap()), "CANCELED");
    let entry = &audited(&relay, "action=cancel").await[0];
    assert_eq!((&entry["caller"], &entry["detail"]["owner"]), (&json!("admin"), &json!("ann")));
}

#[tokio::test]
#[ignore = "starts a dsh of its own; scripts/test-all runs it"]
async fn a_token_that_loses_an_agent_loses_its_sessions_there() {
    let relay = Setup::attached().with_second_agent().config(&token("ann", "")).start();
    let ann = relay.caller("ann");
    let (old, mut socket) = (ann.send(message("before")).await, ann.socket().await);
    relay.reload(&token("ann", "agents = ['second']")).await;
    assert_eq!(socket.closure().await.0, 1008);

    assert_eq!(json_at(&ann, "/agents").await["agents"].as_array().unwrap().len(), 1);
    let prompt = json!({"request": prompt_request(text(&old["contextId"]), "again")});
    assert_eq!(ann.try_call("session/prompt", prompt).await["error"]["code"], "session/not-found");
    assert_eq!(ann.console("tasks", json!({})).await["value"]["total"], 0);
    let new = ann.create().await;
    assert_eq!(
        (ann.sessions().await, ann.agent("second").sessions().await),
        (vec![new.clone()], vec![new])
    );
    let listed = ann.console("sessions", json!({"limit": 10})).await;
    assert!(!listed.to_string().contains(text(&old["contextId"])), "{listed}");
}

#[test]
fn init_overwrites_nothing_and_stores_no_token() {
    let setup = Setup::bare();
    let (code, printed) = setup.run(&["init"]);
    let path = setup.folder().join("config.toml");
    let written = std::fs::read_to_string(&path).unwrap();
    assert_eq!((code, printed.matches("dshr_").count(), written.contains("dshr_")), (0, 2, false));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(setup.run(&["init"]), (1, String::new()));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), written);
    assert_eq!(setup.run(&["hook", "--url", "http://127.0.0.1:9"]).0, 0, "the file is not valid");
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn the_file_of_init_serves_a_team_also_with_all_that_it_suggests() {
    let setup = Setup::launching();
    let printed = setup.run(&["init"]).1;
    let mut relay = setup.start();
    let [admin, client] =
        [1, 3].map(|word| holding(&relay, printed.split_whitespace().nth(word).unwrap()));
    assert_eq!(relay.fetch("/agents").await.status(), 401);
    assert_eq!(client.shell("echo $USER").await.trim(), "tool said: agent");
    assert_eq!(items(&json_at(&client, "/usage").await["you"]["budgets"]).len(), 2);
    assert_eq!(json_at(&admin, "/admin/usage").await["rows"][0]["caller"], "client");

    let written = std::fs::read_to_string(relay.folder().join("config.toml")).unwrap();
    let suggested: Vec<_> = written
        .lines()
        .skip(2)
        .map(|line| {
            line.strip_prefix("# ").filter(|it| !it.starts_with("dsh-relay")).unwrap_or(line)
        })
        .collect();
    let suggested = suggested.join("\n").replace("https://login.example.com", "http://127.0.0.1:9");
    relay.reload(&suggested).await;
    assert_contains(relay.log(), "reloaded the settings");

    // Its worker would linger.
    let worker = relay.dsh_pid();
    relay.terminate();
    rustix::process::kill_process_group(
        rustix::process::Pid::from_raw(worker as i32).unwrap(),
        rustix::process::Signal::KILL,
    )
    .unwrap();
}
