//! The official A2A clients. Their scenarios are in `tests/clients`.

use std::path::Path;
use std::process::Command;

use crate::support::*;

fn assert_passes(interpreter: &Path, script: &str, binding: &str) {
    let setup = Setup::attached().set("server.allow_private_urls", "true").set("grpc.port", "0");
    let (relay, inbox) = (setup.start(), Inbox::start());
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients").join(script);
    let output = Command::new(interpreter)
        .arg(script)
        .args([&relay.url, &inbox.url, binding])
        .env("NO_PROXY", "*")
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stdout == b"passed\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(!inbox.taken("/").is_empty());
}

#[test]
#[ignore = "needs PyPI a2a-sdk 1.3; scripts/test-all runs it"]
fn python_1() {
    assert_passes(&python("a2a-1"), "python_1.py", "JSONRPC");
}

#[test]
#[ignore = "needs PyPI a2a-sdk 1.3; scripts/test-all runs it"]
fn python_1_over_rest() {
    assert_passes(&python("a2a-1"), "python_1.py", "HTTP+JSON");
}

#[test]
#[ignore = "needs PyPI a2a-sdk 1.3; scripts/test-all runs it"]
fn python_1_over_grpc() {
    assert_passes(&python("a2a-1"), "python_1.py", "GRPC");
}

#[test]
#[ignore = "needs PyPI a2a-sdk 0.3; scripts/test-all runs it"]
fn python_0_3() {
    assert_passes(&python("a2a-03"), "python_03.py", "JSONRPC");
}

#[test]
#[ignore = "needs npm @a2a-js/sdk 1.3; scripts/test-all runs it"]
fn javascript_1() {
    assert_passes(Path::new("node"), "js_1.mjs", "JSONRPC");
}

#[test]
#[ignore = "needs npm @a2a-js/sdk 1.3; scripts/test-all runs it"]
fn javascript_1_over_rest() {
    assert_passes(Path::new("node"), "js_1.mjs", "HTTP+JSON");
}

#[test]
#[ignore = "needs npm @a2a-js/sdk 0.3; scripts/test-all runs it"]
fn javascript_0_3() {
    assert_passes(Path::new("node"), "js_03.mjs", "JSONRPC");
}
