//! Instructions, models, MCP servers and patches, as they reach a launched dsh.

use futures_util::future::join_all;

use crate::support::*;

const MCP_SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp/server.py");

fn provider(name: &str, url: &str, keys: &str) -> String {
    format!("[providers.{name}]\napi = 'anthropic-messages'\nbase_url = '{url}'\n{keys}\n")
}

#[tokio::test]
async fn each_model_request_shows_only_its_own_agents_settings() {
    let recorder = Recorder::start();
    let agent = |id| {
        format!(
            "[[agents]]\nid = '{id}'\nsandbox.enabled = false\nmodel = '{id}-model'\n\
             instructions = 'Speak as the {id}-persona: {{{{cwd}}}} \"$HOME\" é'\n\
             [[agents.mcp_servers]]\nname = '{id}'\ncommand = 'python3'\n\
             args = ['{MCP_SERVER}', 'lookup']\nenv.WORD = '{id}-word'\n"
        )
    };
    let keyed =
        provider("keyed", &recorder.url, "api_key_env = 'KEYED_KEY'\nmodels = ['poet-model']");
    let open =
        provider("open", &recorder.url, "models = [{ id = 'judge-model', max_tokens = 1234 }]");
    let setup =
        Setup::launching().env("DEEPSEEK_BASE_URL", &recorder.url).env("KEYED_KEY", "poets-key");
    let relay = setup.config(&[agent("poet"), agent("judge"), keyed, open].concat()).start();

    let ids = ["poet", "judge"];
    let ask = async |id| {
        let prompt = format!("for-{id}\n{}", tool(&format!("mcp__{id}__lookup"), json!({})));
        answer(&relay.agent(id).send(message(&prompt)).await)
    };
    assert_eq!(join_all(ids.map(ask)).await, ["tool said: poet-word", "tool said: judge-word"]);
    // Last, so that it would get a model that another agent had saved as dsh's default.
    assert_eq!(answer(&relay.send(message("for-default")).await), "echo: for-default");

    for (id, model, key) in [
        ("poet", "poet-model", "poets-key"),
        ("judge", "judge-model", "none"),
        ("default", "deepseek-flash", "scripted-key"),
    ] {
        let calls = recorder.calls_with(&format!("for-{id}"));
        assert!(calls.iter().any(|call| !items(&call.body["tools"]).is_empty()));
        for ModelCall { key: sent, body } in calls {
            assert_eq!((text(&body["model"]), &*sent), (model, key));
            let (whole, is_turn) = (body.to_string(), !items(&body["tools"]).is_empty());
            for owner in ids {
                let instructions = format!(r#"{owner}-persona: {{{{cwd}}}} \"$HOME\" é"#);
                for mark in [instructions, format!("mcp__{owner}__lookup\"")] {
                    assert_eq!(whole.contains(&mark), is_turn && owner == id, "{mark} for {id}");
                }
            }
            assert!(!is_turn || (body["max_tokens"] == 1234) == (id == "judge"));
        }
    }
    assert!(!relay.log().contains("WARN"), "{}", relay.log());
}

#[tokio::test]
async fn instructions_reach_the_smallest_preset_and_a_removed_provider_leaves_no_default_behind() {
    let recorder = Recorder::start();
    let agent = "agent = { provider = 'own', preset = 'minimal', instructions = 'Be brief.' }\n";
    let config = format!("{agent}{}", provider("own", &recorder.url, "models = ['small']"));
    let mut relay = Setup::launching().config(&config).start();
    assert_contains(answer(&relay.send(message("@model")).await), "model: small");
    assert_eq!(recorder.calls_with("Be brief.").len(), 1);

    relay.terminate();
    std::fs::write(relay.folder().join("config.toml"), "").unwrap();
    relay.start_again();
    assert_contains(answer(&relay.send(message("@model")).await), "model: deepseek-flash");
}

#[tokio::test]
async fn what_fails_to_load_is_a_warning_and_fails_doctor() {
    let config = "agent.patches = ['mine.yml']\nagent.mcp_servers = [{ name = 'docs', command = 'absent-program' }]";
    let setup = Setup::launching().config(config);
    let patch = "- insert: [{id: mine, name: absent-package}]\n- {id: misspelt, config: {}}";
    std::fs::write(setup.folder().join("mine.yml"), patch).unwrap();
    let causes =
        ["absent-program ENOENT", "Cannot find package 'absent-package'", "\"misspelt\" not found"];
    let has = |output: &str, mark, cause| {
        output.lines().any(|line| line.contains(mark) && line.contains(cause))
    };

    let (code, report) = setup.run(&["doctor"]);
    assert!(
        code == 1 && causes.iter().all(|cause| has(&report, "FAIL  plugins", *cause)),
        "{report}"
    );
    let relay = setup.start();
    assert_eq!(answer(&relay.send(message("hi")).await), "echo: hi");
    eventually("each is logged", async || {
        causes.iter().all(|cause| has(&relay.log(), "WARN", *cause))
    })
    .await;
    assert!(!relay.log().contains("office-to-pdf"));
}

#[tokio::test]
async fn doctor_wants_only_the_key_of_the_provider_in_use() {
    let own = provider("own", "http://127.0.0.1:1", "api_key_env = 'OWN_KEY'\nmodels = ['small']");
    let setup = Setup::launching()
        .config(&format!("agent.model = 'small'\n{own}"))
        .env("DEEPSEEK_API_KEY", "");
    assert_contains(setup.run(&["doctor"]).1, "FAIL  model key: dsh has none; set OWN_KEY");
    let (_, report) = setup.env("OWN_KEY", "k").run(&["doctor"]);
    assert_contains(&report, "ok    model key: OWN_KEY is set");
    assert!(!report.contains("DEEPSEEK") && !report.contains("plugins"), "{report}");
}

#[tokio::test]
async fn a_dsh_that_dies_at_its_start_is_quoted_without_its_stack() {
    let setup = Setup::launching().config("agent.patches = ['broken.yml']");
    std::fs::write(setup.folder().join("broken.yml"), "- id: [").unwrap();
    let output = setup.refusal();
    assert_contains(&output, "failed to parse overlay");
    assert!(output.contains("broken.yml") && !output.contains("    at "), "{output}");
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model; scripts/test-llama runs it"]
async fn on_llama_cpp() {
    let url = std::env::var("RELAY_TEST_LLAMA_URL").expect("run this through scripts/test-llama");
    let config = format!(
        "agent = {{ provider = 'llama', preset = 'minimal', unattended = true }}\n\
         providers.llama = {{ base_url = '{url}', models = [{{ id = 'small', context_window = 8192, max_tokens = 64 }}] }}"
    );
    let relay = Setup::launching().config(&config).start();
    let task = relay.agent("default").send(message("What is the capital of France?")).await;
    println!("{} {}", answer(&task), task["metadata"]);
    assert_eq!(state(&task), "COMPLETED", "{task}");
    assert!(
        !answer(&task).is_empty() && task["metadata"]["usage"]["outputTokens"].as_u64() > Some(0)
    );
}
