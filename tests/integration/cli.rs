//! `dsh-relay send`

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::support::*;

/// The exit code, stdout and stderr.
pub fn run(command: &mut Command, input: &str) -> (i32, String, String) {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

/// Returns once the answer has begun to arrive.
pub fn streaming(relay: &Relay, prompt: &str) -> Running {
    let mut child = relay
        .command("send")
        .arg(prompt)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut first = [0; 3];
    child.stdout.as_mut().unwrap().read_exact(&mut first).unwrap();
    assert_eq!(&first, b"w0 ");
    Running(child)
}

#[tokio::test]
async fn the_answer_goes_to_stdout_and_the_context_can_be_continued() {
    for style in ["standard", "plugin"] {
        let relay = Setup::attached().set("a2a.style", style).start();
        let (code, answer, notes) = run(relay.command("send").arg("@count"), "");
        assert_eq!((code, &*answer), (0, "prompts seen: 1\n"));
        let context = notes.trim().strip_prefix("context: ").unwrap();
        assert_eq!(
            run(relay.command("send").args(["@count", "--context", context]), "").1,
            "prompts seen: 2\n"
        );
        assert_eq!(
            run(relay.command("send").args(["@flaky", "--no-stream"]), "").1,
            "second try\n"
        );
    }
}

#[tokio::test]
async fn failures_are_named_and_exit_non_zero() {
    let mut relay = Setup::attached().with_tokens().start();
    let fails = |command: &mut Command, says| {
        let (code, _, notes) = run(command, "");
        assert_eq!(code, 1);
        assert_contains(notes, says);
    };
    fails(relay.command("send").arg("hi"), "DSH_RELAY_TOKEN");
    fails(
        relay.command("send").arg("@fail 400").env("DSH_RELAY_TOKEN", "ann-secret"),
        "task failed: scripted 400",
    );
    fails(relay.command("send").args([" ", "--token", "ann-secret"]), "blank");
    fails(relay.command("send").args(["hi", "--file", "absent.txt"]), "absent.txt: No such file");
    relay.kill();
    fails(relay.command("send").arg("hi"), "cannot reach the relay");
}

#[tokio::test]
async fn it_asks_for_approvals_and_answers() {
    let relay = Setup::attached().start();
    let path = relay.folder().join("guarded");
    let prompt = format!("{}\n{}", guarded_write(&path), colour_question());
    let (code, _, notes) = run(relay.command("send").arg(&prompt), "");
    assert_eq!((code, path.exists()), (1, false));
    assert_contains(notes, "task canceled");

    let (code, answer, notes) = run(relay.command("send").arg(&prompt), "perhaps\ny\nblue\n");
    assert_eq!((code, path.exists(), notes.matches("Allow? [y/n]").count()), (0, true, 2));
    assert_contains(answer, r#""selected":["blue"]"#);
}

#[tokio::test]
async fn it_attaches_files_and_saves_presented_ones_without_overwriting() {
    let relay = Setup::attached().set("limits.inline_file_bytes", "5").start();
    fs::write(relay.folder().join("a.txt"), "mine").unwrap();
    assert_contains(run(relay.command("send").args(["look", "--file", "a.txt"]), "").1, "a.txt");

    let write = |name, content| tool("write", json!({"file_path": name, "content": content}));
    let present = tool("present", json!({"files": [{"path": "a.txt"}, {"path": "b.txt"}]}));
    let prompt = [write("a.txt", "small"), write("b.txt", "rather large"), present].join("\n");
    assert_eq!(run(relay.command("send").arg(prompt), "").0, 0);
    let read = |name| fs::read_to_string(relay.folder().join(name)).unwrap();
    assert_eq!([read("a.txt"), read("a-2.txt"), read("b.txt")], ["mine", "small", "rather large"]);
}

#[tokio::test]
async fn ctrl_c_cancels_the_task() {
    let relay = Setup::attached().start();
    let mut send = streaming(&relay, "@stream 100000 50");
    send.signal(Signal::INT);
    assert_eq!(send.wait().code(), Some(130));
    assert_eq!(state(&relay.result("ListTasks", json!({})).await["tasks"][0]), "CANCELED");
}

#[tokio::test]
async fn it_rides_out_a_restart_of_the_relay() {
    let mut relay = Setup::attached().start();
    let mut send = streaming(&relay, "@stream 100 30");
    relay.kill();
    relay.start_again();
    let mut rest = String::new();
    send.0.stdout.take().unwrap().read_to_string(&mut rest).unwrap();
    assert_eq!((format!("w0 {rest}"), send.wait().code()), (numbered(100) + "\n", Some(0)));
}
