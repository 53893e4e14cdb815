//! The official clients of gRPC, MCP and OpenAI's API, LiteLLM, and MCP's conformance tool.

use std::path::Path;
use std::process::{Command, Output};

use super::*;

/// Runs a script of `tests` with its connections held to loopback.
fn run(interpreter: &Path, script: &str, arguments: &[&str]) -> Output {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    let mut command = Command::new(interpreter);
    command.arg(folder.join(script)).args(arguments).env("NO_PROXY", "*");
    command.env("PYTHONPATH", folder.join("frameworks")).env("PYTHONDONTWRITEBYTECODE", "1");
    command.output().unwrap()
}

#[track_caller]
fn assert_passed(output: Output) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && output.stdout == b"passed\n", "{errors}");
}

#[tokio::test]
#[ignore = "needs PyPI a2a-sdk and grpcio; scripts/test-all runs it"]
async fn grpc_has_health_and_reflection_and_the_official_schema() {
    let relay = Setup::attached().with_tokens().set("grpc.port", "0").start();
    let client = relay.over("GRPC").await;
    assert_passed(run(&python("a2a-1"), "clients/python_grpc.py", &[&client.grpc().address]));
}

/// Each script ends by canceling a call.
async fn assert_mcp_client_passes(interpreter: &Path, script: &str, choice: &str) {
    let relay = Setup::attached().with_tokens().start();
    let (url, path) = (format!("{}/mcp", relay.url), relay.outside("guarded"));
    let prompts = [guarded_write(&path), colour_question()];
    assert_passed(run(interpreter, script, &[&url, choice, &prompts[0], &prompts[1]]));
    assert!(path.exists());
    let canceled = json!({"status": "TASK_STATE_CANCELED"});
    assert_eq!(relay.caller("ann").listed(canceled).await.1, 1);
}

#[tokio::test]
#[ignore = "needs PyPI mcp; scripts/test-all runs it"]
async fn mcp_in_python() {
    for revision in [MCP_CURRENT, MCP_WITH_SESSIONS] {
        assert_mcp_client_passes(&python("mcp"), "mcp/client.py", revision).await;
    }
}

#[tokio::test]
#[ignore = "needs npm @modelcontextprotocol/client and sdk; scripts/test-all runs it"]
async fn mcp_in_typescript() {
    for choice in [MCP_CURRENT, MCP_WITH_SESSIONS, "sdk"] {
        assert_mcp_client_passes(Path::new("node"), "mcp/client.mjs", choice).await;
    }
}

#[test]
#[ignore = "needs PyPI litellm and openai; scripts/test-all runs it"]
fn chats_of_openai_and_litellm() {
    let relay = Setup::attached().with_tokens().start();
    let url = format!("{}/v1", relay.url);
    let paths = ["a", "b", "c", "d"].map(|name| relay.outside(name));
    let prompts = json!(paths.each_ref().map(|path| guarded_write(path))).to_string();
    assert_passed(run(&python("litellm"), "clients/chat.py", &[&url, &prompts]));
    assert!(paths.iter().all(|path| path.exists()));
}

/// The scenarios that need none of the tools, prompts and resources of the tool's own example server.
const SCENARIOS: [(&str, &[&str]); 2] = [
    (MCP_WITH_SESSIONS, &["server-initialize", "server-session-lifecycle", "ping"]),
    (MCP_CURRENT, &["server-stateless", "caching", "http-header-validation"]),
];
const IN_BOTH: [&str; 3] =
    ["tools-list", "server-sse-multiple-streams", "dns-rebinding-protection"];
/// The checks in those scenarios that do need them.
const OF_THE_EXAMPLE: [&str; 7] = [
    "sep-2549-prompts-list-caching-hints",
    "sep-2549-resources-list-caching-hints",
    "sep-2549-resources-templates-list-caching-hints",
    "sep-2575-http-server-no-independent-requests-on-stream",
    "sep-2575-missing-capability-http-400",
    "sep-2575-server-no-log-without-loglevel",
    "sep-2575-server-rejects-undeclared-capability",
];

#[test]
#[ignore = "needs npm @modelcontextprotocol/conformance; scripts/test-all runs it"]
fn mcp_conformance() {
    let relay = Setup::attached().start();
    let (url, mut failed) = (format!("{}/mcp", relay.url), Vec::new());
    for (revision, own) in SCENARIOS {
        for scenario in own.iter().chain(&IN_BOTH) {
            let results = scratch();
            let folder = results.path().to_str().unwrap();
            let arguments = [
                "server",
                "--url",
                &url,
                "--spec-version",
                revision,
                "--scenario",
                scenario,
                "-o",
                folder,
            ];
            let output = run(Path::new("node"), "mcp/conformance.mjs", &arguments);
            let file =
                files_below(results.path()).into_iter().find(|it| it.ends_with("checks.json"));
            let checks = std::fs::read(file.unwrap_or_else(|| panic!("{output:?}"))).unwrap();
            let checks: Vec<Value> = serde_json::from_slice(&checks).unwrap();
            assert!(checks.iter().any(|check| check["status"] == "SUCCESS"), "{scenario}");
            failed.extend(checks.into_iter().filter(|check| check["status"] == "FAILURE"));
        }
    }
    failed.retain(|check| !OF_THE_EXAMPLE.contains(&text(&check["id"])));
    assert_eq!(failed, [] as [Value; 0]);
}
