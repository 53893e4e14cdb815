//! The real agent frameworks, with their default settings. Their callers are in `tests/frameworks`.

use std::path::Path;
use std::process::Command;

use crate::support::*;

const AGENT: &str = "/agents/default";
const ROOT_CARD: &str = "/.well-known/agent-card.json";

/// A framework, by the name of its virtual environment, and a relay for it.
struct Framework {
    name: &'static str,
    relay: Relay,
}

impl Framework {
    fn new(name: &'static str) -> Self {
        Self { name, relay: Setup::attached().start() }
    }

    fn python(&self, arguments: &[&str]) -> String {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frameworks");
        let mut command = Command::new(python(self.name));
        command.arg("-B").args(arguments).env("PYTHONPATH", &folder).current_dir(&folder);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Checks the answers to four prompts and a failure. Returns those to `conversation`.
    fn check(&self, path: &str, mode: &str, conversation: &[&str]) -> Vec<String> {
        let search = tool("glob", json!({"pattern": "*.absent"}));
        let prompts = json!([
            ["@stream 5 20"],
            ["@think"],
            ["@flaky"],
            [search],
            ["@fail 400"],
            conversation
        ]);
        let (script, url) = (format!("call_{}.py", self.name), format!("{}{path}", self.relay.url));
        let printed = self.python(&[&script, &url, &prompts.to_string(), mode]);
        let mut answers: Vec<Vec<String>> = serde_json::from_str(&printed).unwrap();
        let expected = [&*numbered(5), "thought done", "second try", "tool said: No files found"];
        assert_eq!(answers[..4].concat(), expected, "at {path} {mode}");
        assert_contains(&answers[4][0], "scripted 400");
        answers.remove(5)
    }

    fn check_with_question(&self, path: &str, mode: &str) {
        let answers = self.check(path, mode, &[&colour_question(), "blue"]);
        assert_contains(&answers[0], "Which colour?");
        assert_contains(&answers[1], r#""selected":["blue"]"#);
    }

    /// With a repository, each task has a diff beside its answer: first an empty one, and then a patch.
    fn check_with_repo(&self, mode: &str) {
        let origin = scratch();
        commit(origin.path(), &[("a.txt", "alpha\n")]);
        let repos = format!("[{{name = 'app', url = {:?}}}]", origin.path());
        let relay = Setup::attached().set("repos", &repos).set("agent.repo", "app").start();
        let edit = tool(
            "bash",
            json!({"command": "echo beta > a.txt; printf edited", "description": "d"}),
        );
        let (script, url) = (format!("call_{}.py", self.name), format!("{}{AGENT}", relay.url));
        let printed =
            self.python(&[&script, &url, &json!([["@stream 5"], [edit]]).to_string(), mode]);
        let answers: Vec<Vec<String>> = serde_json::from_str(&printed).unwrap();
        assert_eq!(answers.concat(), [&*numbered(5), "tool said: edited"], "{mode}");
    }

    /// Runs the first example under that heading of `docs/frameworks.md`.
    fn check_example(&self, heading: &str) {
        let (_, section) = include_str!("../../docs/frameworks.md")
            .split_once(&format!("## {heading}\n"))
            .unwrap();
        let code = section.split_once("```python\n").unwrap().1.split_once("```").unwrap().0;
        let printed =
            self.python(&["-c", &code.replace("http://127.0.0.1:41241", &self.relay.url)]);
        assert!(printed.contains("echo: ") && printed.trim_end().ends_with("Hello"), "{printed}");
    }
}

#[test]
#[ignore = "needs PyPI google-adk; scripts/test-all runs it"]
fn google_adk() {
    let adk = Framework::new("adk");
    for path in [AGENT, ROOT_CARD, "/a2a"] {
        adk.check_with_question(path, "");
    }
    adk.check_with_repo("");
    adk.check_example("Google ADK");
}

#[test]
#[ignore = "needs PyPI strands-agents; scripts/test-all runs it"]
fn strands() {
    let strands = Framework::new("strands");
    strands.check(AGENT, "", &[]);
    strands.check_with_repo("");
    strands.check_example("Strands");
}

#[test]
#[ignore = "needs PyPI litellm; scripts/test-all runs it"]
fn litellm() {
    let litellm = Framework::new("litellm");
    // It posts to the URL that it is given, and reads no card.
    for path in [AGENT, "", "/a2a"] {
        litellm.check(path, "", &[]);
        litellm.check(path, "stream", &[]);
    }
    litellm.check_with_repo("");
    litellm.check_with_repo("stream");
    litellm.check_example("LiteLLM");
}

#[test]
#[ignore = "needs PyPI agent-framework-a2a; scripts/test-all runs it"]
fn microsoft_agent_framework() {
    let microsoft = Framework::new("microsoft");
    microsoft.check_with_question(AGENT, "");
    microsoft.check_with_question(AGENT, "stream");
    microsoft.check_with_repo("");
    microsoft.check_with_repo("stream");
    microsoft.check_example("Microsoft Agent Framework");
}
