//! SIGHUP, `dsh-relay doctor` and `dsh-relay completions`.

use crate::support::*;

fn token(name: &str) -> String {
    format!("[[auth.tokens]]\nname = 'ann'\ntoken = '{name}-secret'\nrole = 'admin'\n")
}

#[tokio::test]
async fn sighup_reloads_tokens_and_sinks_and_drops_no_stream() {
    let relay = Setup::attached().config(&token("old")).start();
    let accepts = async |name| relay.caller(name).fetch("/metrics").await.status() == 200;
    let waiting = relay.caller("old").send(message(&colour_question())).await;
    let subscriber = relay.caller("old").subscribe(&waiting).await;

    relay.reload(&format!("mirror.url = 'file:moved.db'\n{}", token("admin"))).await;
    assert!(accepts("admin").await && !accepts("old").await);
    for (bad, says) in [
        ("[server]\nprot = 1", "server.prot"),
        ("", "no tokens"),
        (&format!("mirror.url = 'x'\n{}", token("old")), "mirror.url"),
    ] {
        relay.reload(bad).await;
        assert_contains(relay.log().rsplit("keeping the old settings").next().unwrap(), says);
        assert!(accepts("admin").await && !accepts("old").await);
    }
    relay.caller("admin").send(to(&waiting, "blue")).await;
    assert_eq!(subscriber.end().await.states(), ["WORKING", "COMPLETED"]);

    relay.caught_up("mirror").await;
    let mut moved =
        Database::connect(&format!("sqlite:{}", relay.folder().join("moved.db").display())).await;
    eventually("it has the whole conversation", async || {
        moved.contents(text(&waiting["contextId"]), "model").await.len() == 2
    })
    .await;
}

#[tokio::test]
async fn a_first_token_that_came_by_sighup_cannot_be_taken_away_by_one() {
    let relay = Setup::without_dsh().start();
    relay.reload(&token("admin")).await;
    relay.reload("").await;
    assert_eq!(relay.fetch("/metrics").await.status(), 401);
}

#[tokio::test]
async fn doctor_names_what_fails_and_how_to_mend_it() {
    assert_eq!(Setup::without_dsh().run(&["doctor"]).0, 0);
    let (_, report) = Setup::attached().run(&["doctor"]);
    for line in ["ok    dsh: speaks", "ok    model key", " sandbox: ", "ok    mirror: connected"] {
        assert_contains(&report, line);
    }
    let setup = Setup::launching().env("DEEPSEEK_API_KEY", "").set("agent.model", "gpt");
    let (code, report) =
        setup.set("mirror.url", "postgres://u:hunter2@127.0.0.1:1/d").run(&["doctor"]);
    for line in [
        "FAIL  model key: dsh has none; set DEEPSEEK_API_KEY",
        "FAIL  agent",
        "FAIL  mirror: cannot connect",
    ] {
        assert_contains(&report, line);
    }
    assert!(code == 1 && !report.contains("hunter2"));
    assert_contains(
        Setup::attached_to("http://127.0.0.1:1/").run(&["doctor"]).1,
        "FAIL  dsh: cannot reach",
    );
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let (code, script) = Setup::bare().run(&["completions", "bash"]);
    assert_eq!(code, 0);
    let complete = |line: &str| {
        let ask = "COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); read -ra entry < <(complete -p dsh-relay)
            ${entry[-2]} dsh-relay ${COMP_WORDS[-1]} ${COMP_WORDS[-2]}; echo ${COMPREPLY[@]}";
        let mut bash = std::process::Command::new("bash");
        crate::cli::run(bash.args(["-s", line]), &format!("{script}\n{ask}")).1
    };
    assert_eq!(complete("dsh-relay s"), "send scripted-model\n");
    assert_eq!(complete("dsh-relay send --rep"), "--repo\n");
    assert_eq!(complete("dsh-relay tasks ca"), "cancel\n");
}
