//! The official A2A clients. Their scenarios are in `tests/clients`.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

fn python(environment: &str) -> PathBuf {
    let tools = std::env::var_os("RELAY_TEST_TOOLS").expect("run this through scripts/test-all");
    Path::new(&tools).join(environment).join("bin/python")
}

fn assert_passes(interpreter: &Path, script: &str) {
    let relay = Setup::attached().start();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients").join(script);
    let output = Command::new(interpreter)
        .arg(script)
        .arg(&relay.url)
        .env("NO_PROXY", "*")
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stdout == b"passed\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
#[ignore = "needs PyPI a2a-sdk 1.3; scripts/test-all runs it"]
fn python_1() {
    assert_passes(&python("a2a-1"), "python_1.py");
}

#[test]
#[ignore = "needs PyPI a2a-sdk 0.3; scripts/test-all runs it"]
fn python_0_3() {
    assert_passes(&python("a2a-03"), "python_03.py");
}

#[test]
#[ignore = "needs npm @a2a-js/sdk 1.3; scripts/test-all runs it"]
fn javascript_1() {
    assert_passes(Path::new("node"), "js_1.mjs");
}

#[test]
#[ignore = "needs npm @a2a-js/sdk 0.3; scripts/test-all runs it"]
fn javascript_0_3() {
    assert_passes(Path::new("node"), "js_03.mjs");
}
