//! What the relay and `doctor` say when a sandbox cannot be made.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;

/// With a `PATH` that has only those programs of the host.
fn with_only(programs: &[&str]) -> Setup {
    let setup = Setup::launching().config("[[agents]]\nid = 'a'");
    let bin = setup.folder().join("bin");
    fs::create_dir(&bin).unwrap();
    for program in programs {
        std::os::unix::fs::symlink(which::which(program).unwrap(), bin.join(program)).unwrap();
    }
    setup.env("PATH", bin.to_str().unwrap())
}

#[tokio::test]
async fn without_bubblewrap_the_relay_does_not_start() {
    let setup = with_only(&[]);
    let advice =
        if cfg!(target_os = "linux") { "install the package bubblewrap" } else { "needs Linux" };
    assert_contains(setup.refusal(), advice);
    let attached = Setup::attached_to("http://127.0.0.1:9").set("agent.sandbox.enabled", "true");
    assert_contains(attached.refusal(), "remove dsh.url");
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn without_user_namespaces_it_says_what_to_change_and_so_does_doctor() {
    let setup = with_only(&["setpriv"]);
    let bwrap = setup.folder().join("bin/bwrap");
    fs::write(
        &bwrap,
        "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1",
    )
    .unwrap();
    fs::set_permissions(bwrap, PermissionsExt::from_mode(0o755)).unwrap();
    let (code, said) = setup.run(&["doctor"]);
    assert_eq!(code, 1);
    for said in [said, setup.refusal()] {
        assert_contains(&said, "agent a: cannot set up the sandbox");
        assert_contains(&said, "No permissions to create new namespace");
        assert_contains(&said, "docs/sandbox.md");
    }
}

#[tokio::test]
#[ignore = "needs bubblewrap; scripts/test-all runs it"]
async fn paths_that_cannot_be_shown_are_named_and_the_relays_own_stay_hidden() {
    for (keys, named) in [
        ("sandbox.read_only = ['missing']", "sandbox.read_only"),
        ("workspace = '.'", "is inside the agent's workspace"),
    ] {
        assert_contains(Setup::sandboxed().config(&format!("[agent]\n{keys}")).refusal(), named);
    }
    let setup = Setup::sandboxed()
        .config("agent.sandbox = { read_only = ['.'], env = { GREETING = 'a b' } }");
    fs::set_permissions(setup.folder(), PermissionsExt::from_mode(0o755)).unwrap();
    fs::write(setup.folder().join("shown"), "shown").unwrap();
    let (code, said) = setup.run(&["doctor"]);
    assert!(code == 0 && said.contains("ok    caller's sandbox: dsh runs inside one"), "{said}");
    let relay = setup.start();
    let look = "cd ../../..; echo $GREETING $(cat shown config.toml 2>/dev/null) $(ls data); touch new 2>/dev/null && echo written; true";
    assert_eq!(relay.shell(look).await.trim(), "tool said: a b shown dsh-home workspaces");
}
