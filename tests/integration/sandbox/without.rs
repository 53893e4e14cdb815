//! A relay without sandboxes.

use super::*;

#[tokio::test]
#[ignore = "needs bubblewrap and curl; scripts/test-all runs it"]
async fn without_tokens_an_agents_commands_cannot_call_the_relay_unless_a_setting_lets_them() {
    for (is_allowed, status) in [("false", "403"), ("true", "200")] {
        let relay = Setup::launching().set("auth.allow_agents", is_allowed).start();
        let curl =
            format!("curl -s --noproxy '*' -o /dev/null -w '%{{http_code}} ' {}/agents", relay.url);
        let command = format!("{curl}; env -i {curl}; (env -i setsid {curl} &); sleep 1");
        let task = relay
            .send(message(&tool("bash", json!({"command": command, "description": "d"}))))
            .await;
        let expected = format!("tool said: {status} {status} {status}");
        assert_eq!(
            (answer(&task).trim(), relay.shell(&command).await.trim()),
            (&*expected, &*expected)
        );

        // Also while one of the agent's commands runs.
        let running = relay
            .submit(message(&tool(
                "bash",
                json!({"command": "touch begun; sleep 60", "description": "d"}),
            )))
            .await;
        eventually("it runs", async || relay.workspace(&running).join("begun").exists()).await;
        assert_eq!(
            std::process::Command::new("sh").args(["-c", &curl]).output().unwrap().stdout,
            b"200 "
        );
    }
}

#[tokio::test]
async fn several_callers_without_a_sandbox_are_warned_of() {
    let (warning, setup) =
        ("3 callers share an agent without a sandbox (default)", Setup::attached().with_tokens());
    assert_contains(setup.run(&["doctor"]).1, &format!("warn  callers: {warning}"));
    assert_contains(setup.start().log(), warning);
    let one = Setup::attached()
        .set("auth.tokens", "[{name = 'ann', token = 'a'}, {name = 'ann', token = 'b'}]");
    assert!(!one.start().log().contains("without a sandbox"));
    let oidc = "{issuer = 'http://127.0.0.1:9', audience = 'a', allow_unsandboxed = true}";
    assert_contains(Setup::attached().set("auth.oidc", oidc).start().log(), "the callers share");
}
