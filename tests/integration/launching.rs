//! Starting and stopping: the relay, and the dsh that it finds, installs or attaches to.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::*;

fn script(path: &Path, body: &str) {
    fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

fn path_with(folder: &Path) -> String {
    format!("{}:{}", folder.display(), std::env::var("PATH").unwrap())
}

#[tokio::test]
async fn the_demo_installs_dsh_once_and_keeps_its_data_apart() {
    let bin = scratch();
    script(&bin.path().join("dsh"), "echo 0.1.2");
    let setup = Setup::bare()
        .argument("--demo")
        .env("PATH", &path_with(bin.path()))
        .env("PIP_NO_INDEX", "1");
    let setup = setup.env("PIP_FIND_LINKS", INSTALLATION.join("wheels").to_str().unwrap());
    // The demo must bring its own model.
    let mut relay = setup.env("DEEPSEEK_BASE_URL", "http://127.0.0.1:9").start();
    assert_eq!(answer(&relay.send(message("hello")).await), "echo: hello");
    for expected in
        ["passing over the dsh on PATH", "Successfully installed", "its model is a script"]
    {
        assert_contains(relay.log(), expected);
    }
    assert_contains(
        relay.fetch("/.well-known/agent-card.json").await.text().await.unwrap(),
        "scripted",
    );
    let data = relay.folder().join("data");
    assert!(data.join("demo/relay.db").exists() && !data.join("relay.db").exists());

    assert!(relay.terminate().success());
    relay.start_again();
    assert_eq!(relay.log().matches("installing dsh").count(), 1);
}

#[tokio::test]
async fn the_dsh_that_a_wheel_has_put_beside_the_relay_is_found() {
    let setup = Setup::bare().set("dsh.install", "false");
    fs::hard_link(RELAY, setup.folder().join("dsh-relay")).unwrap();
    std::os::unix::fs::symlink(dsh_program(), setup.folder().join("dsh")).unwrap();
    let relay = setup.under(r#"shift; exec ./dsh-relay "$@""#).start();
    assert_eq!(answer(&relay.send(message("hello")).await), "echo: hello");
}

#[tokio::test]
async fn a_launched_dsh_gets_no_secrets_and_dies_with_a_killed_relay() {
    let bin = scratch();
    let seen = bin.path().join("environment");
    script(
        &bin.path().join("dsh"),
        &format!("env >> '{}'; exec '{}' \"$@\"", seen.display(), dsh_program().display()),
    );
    let setup =
        Setup::bare().with_tokens().env("PATH", &path_with(bin.path())).set("dsh.install", "false");
    let mut relay =
        setup.env("LANGFUSE_SECRET_KEY", "langfuse-secret").env("RUST_LOG", "debug").start();
    let environment = fs::read_to_string(seen).unwrap();
    assert_contains(&environment, "DEEPSEEK_API_KEY=scripted");
    assert!(!environment.contains("-secret"), "{environment}");
    assert_contains(relay.log(), "/?token=[secret]");

    let dsh = relay.dsh_pid();
    assert!(is_alive(dsh));
    relay.kill();
    eventually("dsh is gone", async || !is_alive(dsh)).await;
}

#[tokio::test]
async fn each_reason_not_to_start_is_named() {
    let (empty, bin) = (scratch(), scratch());
    let no_programs = || Setup::bare().env("PATH", empty.path().to_str().unwrap());
    script(&bin.path().join("broken"), "echo 'no such profile' >&2; exit 3");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken_port = taken.local_addr().unwrap().port().to_string();
    let running = Setup::attached().start();
    for (setup, says) in [
        (no_programs(), "apt install python3-venv"),
        (no_programs().set("dsh.install", "false"), "dsh.install is false"),
        (Setup::bare().set("dsh.command", "./absent"), "cannot run dsh.command"),
        (
            Setup::bare().set("dsh.command", bin.path().join("broken").to_str().unwrap()),
            "no such profile",
        ),
        (
            Setup::attached_to("http://127.0.0.1:1/?token=t"),
            "cannot reach dsh at http://127.0.0.1:1: Connection refused",
        ),
        (Setup::attached().argument("--demo"), "cannot be used with dsh.url"),
        (Setup::attached().set("server.port", &taken_port), "Address already in use"),
        (
            Setup::attached().set("data_dir", running.folder().join("data").to_str().unwrap()),
            "another dsh-relay",
        ),
        (Setup::attached().config("[server]\nprot = 1"), "config.toml: server.prot: unknown field"),
        (
            Setup::attached().config("[tasks]\nstore = 'paper'"),
            "tasks.store: unknown variant `paper`",
        ),
        (Setup::attached().argument("--config=absent.toml"), "cannot read absent.toml"),
        (Setup::attached().set("agent.job_timeout", "soon"), "agent.job_timeout"),
        (Setup::attached().set("agent.preset", "fancy"), "it offers standard, ptc"),
        (Setup::attached().set("agent.model", "gpt"), "deepseek-official/deepseek-flash"),
    ] {
        assert_contains(setup.refusal(), says);
    }
}

/// A mock, since no other release of dsh is at hand: it signs anyone in and knows no method.
#[tokio::test]
async fn a_dsh_of_another_protocol_gets_an_error_with_the_supported_version() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/?token=t", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().map_while(Result::ok) {
            let mut request = [0; 4096];
            let signs_in = socket.read(&mut request).is_ok() && request.starts_with(b"GET");
            let head = if signs_in { "303 See Other\r\nSet-Cookie: a=b" } else { "404 Not Found" };
            let _ =
                write!(socket, "HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
        }
    });
    assert_contains(Setup::attached_to(&url).refusal(), "dsh 0.2.1-rc.2, the supported version");
}

#[tokio::test]
async fn a_dsh_that_was_killed_while_it_made_its_profile_starts_again() {
    let setup = Setup::launching();
    let profile = setup.folder().join("data/dsh-home/profiles/web");
    fs::create_dir_all(&profile).unwrap();
    let files = ["package.json", "cordis.patch.yml"].map(|name| profile.join(name));
    files.iter().for_each(|file| fs::write(file, "").unwrap());
    let mut relay = setup.start();
    assert_eq!(answer(&relay.send(message("hi")).await), "echo: hi");

    let edited = fs::read_to_string(&files[1]).unwrap() + "# mine\n";
    relay.kill();
    fs::write(&files[1], &edited).unwrap();
    relay.start_again();
    assert_eq!(fs::read_to_string(&files[1]).unwrap(), edited);
}
