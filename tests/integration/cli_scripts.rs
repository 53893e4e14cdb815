//! `send` and `tasks` as scripts use them.

use std::process::Command;

use rustix::process::Signal;

use crate::cli::{run, streaming};
use crate::support::*;

fn parsed(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|_| panic!("{json:?} is not JSON"))
}

#[tokio::test]
async fn send_takes_stdin_and_gives_json() {
    let relay = Setup::attached().start();
    let (code, json, _) = run(relay.command("send").args(["-", "--json"]), "\u{feff}two\nlines é");
    let task = parsed(&json);
    assert_eq!((code, answer(&task)), (0, "echo: two\nlines é".into()));
    assert_eq!(task, relay.get(&task).await);

    let (code, json, _) = run(relay.command("send").args(["@fail 400", "--json"]), "");
    assert_eq!((code, state(&parsed(&json))), (1, "FAILED"));
    let (code, answer, notes) =
        run(relay.command("send").args(["@maxtokens", "--agent", "default"]), "");
    assert_eq!((code, &*answer), (0, "cut off\n"));
    assert_contains(notes, "cut off at the model's token limit");
    let (code, answer, _) =
        run(relay.command("send").args([&colour_question(), "--unattended"]), "");
    assert!(code == 0 && answer.contains("nobody will answer"), "{answer}");
    assert_contains(
        run(relay.command("send").args(["hi", "--agent", "absent"]), "").2,
        "no such agent",
    );
}

#[tokio::test]
async fn sigterm_and_the_timeout_cancel_the_task() {
    let relay = Setup::attached().start();
    let mut send = streaming(&relay, "@stream 100000 50");
    send.signal(Signal::TERM);
    assert_eq!(send.wait().code(), Some(143));
    // The shorter is over before the relay has named the task.
    for timeout in ["1s", "1ms"] {
        let (code, json, notes) = run(
            relay.command("send").args(["@stream 100000 50", "--json", "--timeout", timeout]),
            "",
        );
        assert_eq!((code, state(&parsed(&json))), (124, "CANCELED"));
        assert_contains(notes, "--timeout");
    }
    assert_eq!(relay.listed(json!({})).await.1, 3);
    assert_eq!(relay.listed(json!({"status": "TASK_STATE_CANCELED"})).await.1, 3);
}

#[tokio::test]
async fn a_detached_task_is_listed_read_watched_and_canceled() {
    let relay = Setup::attached().start();
    let detach = |prompt: &str| {
        run(relay.command("send").args([prompt, "--detach"]), "").1.trim().to_owned()
    };
    let tasks = |arguments: &[&str], input| run(relay.command("tasks").args(arguments), input);
    let (asking, endless) = (detach(&colour_question()), detach("a\tb\n@stream 100000 50"));
    assert_eq!(tasks(&["watch", &asking], "").0, 1);
    assert_contains(tasks(&["get", &asking], "").2, "task input-required: Which colour?");
    let waiting = tasks(&["list", "--state", "input-required"], "").1;
    assert!(
        waiting.starts_with(&format!("{asking}\tinput-required\t")) && waiting.lines().count() == 1
    );

    let (code, answer, _) = tasks(&["watch", &asking], "blue\n");
    assert!(code == 0 && answer.contains("blue"), "{answer}");
    assert_eq!(tasks(&["get", &asking], "").1, answer);
    assert_eq!(tasks(&["watch", &asking], "").1, answer);
    assert_eq!(state(&parsed(&tasks(&["cancel", &endless, "--json"], "").1)), "CANCELED");

    let columns: Vec<_> = tasks(&[], "").1.lines().map(|line| line.split('\t').count()).collect();
    assert_eq!(columns, [5, 5]);
    assert_eq!(items(&parsed(&tasks(&["--json", "list", "--limit", "1"], "").1)).len(), 1);
    assert_contains(tasks(&["get", "absent"], "").2, "there is no task");
}

#[tokio::test]
async fn a_url_is_enough_whatever_config_lies_in_the_folder() {
    let (relay, folder) = (Setup::attached().start(), scratch());
    let send = |relay: &Relay, path: &str| {
        let mut command = relay.command("send");
        run(command.args(["hi", "--url", &format!("{}{path}", relay.url)]).current_dir(&folder), "")
    };
    for config in ["baseURL = 'another program'", "a2a.base_path = '/of/another/relay'"] {
        std::fs::write(folder.path().join("config.toml"), config).unwrap();
        for path in ["", "/a2a", "/a2a/", "/agents/default"] {
            let (_, answer, notes) = send(&relay, path);
            assert_eq!(answer, "echo: hi\n", "{path}: {notes}");
        }
    }
    assert_eq!(send(&Setup::attached().set("a2a.base_path", "/rpc").start(), "").1, "echo: hi\n");
    let named = run(relay.command("send").args(["hi", "--config", "absent.toml"]), "");
    assert_contains(named.2, "absent.toml");
}

#[tokio::test]
#[ignore = "needs openssl; scripts/test-all runs it"]
async fn a_certificate_error_says_so() {
    let folder = scratch();
    let request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=relay";
    assert!(
        Command::new("openssl")
            .args(request.split(' '))
            .current_dir(&folder)
            .output()
            .unwrap()
            .status
            .success()
    );
    let serve = "s_server -www -accept 127.0.0.1:0 -key key.pem -cert cert.pem";
    let mut server =
        Running(tethered("openssl").args(serve.split(' ')).current_dir(&folder).spawn().unwrap());
    let url = format!("https://{}", server.line_after("ACCEPT ").unwrap());
    let mut send = Command::new(RELAY);
    let (code, _, notes) =
        run(isolate(&mut send).args(["send", "hi", "--url", &url]).env("NO_PROXY", "*"), "");
    assert!(
        code == 1 && notes.contains("the certificate of") && !notes.contains("running"),
        "{notes}"
    );
}
