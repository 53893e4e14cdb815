//! Sets up the servers for each file of `tests/browser`, and runs it.

use crate::support::*;

async fn the_main_path(in_firefox: &str) {
    let dsh = Dsh::start();
    let relay = Setup::attached_to(&dsh.url()).set("dsh.follow", "true").with_tokens().start();
    let mut node = scenarios("console", &relay);
    node.env("IN_FIREFOX", in_firefox);
    run_controlled(node, async |_| unreachable!()).await;
}

#[tokio::test]
#[ignore = "needs Chromium; scripts/test-all runs it"]
async fn the_main_path_in_chromium() {
    the_main_path("").await;
}

#[tokio::test]
#[ignore = "needs Firefox; scripts/test-all runs it"]
async fn the_main_path_in_firefox() {
    the_main_path("1").await;
}

#[tokio::test]
#[ignore = "needs Chromium; scripts/test-all runs it"]
async fn lists_that_change() {
    let relay = Setup::launching().with_tokens().start();
    run_controlled(scenarios("lists", &relay), async |_| unreachable!()).await;
}

#[tokio::test]
#[ignore = "needs Chromium; scripts/test-all runs it"]
async fn messages_on_their_way() {
    let mut relay = Setup::launching().with_tokens().start();
    run_controlled(scenarios("sending", &relay), async |command| match command {
        "stop the relay" => assert!(relay.terminate().success()),
        "kill the relay" => relay.kill(),
        "start the relay" => relay.start_again(),
        other => panic!("{other}"),
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Chromium and PostgreSQL; scripts/test-all runs it"]
async fn outages() {
    let settings = |ann: &str, gap_timeout: &str| {
        let token =
            |(name, role)| format!("{{name = '{name}', token = '{name}-secret', role = '{role}'}}");
        let tokens =
            [(ann, "client"), ("admin", "admin"), ("hook", "webhook")].map(token).join(",");
        format!("auth.tokens = [{tokens}]\njournal.gap_timeout = '{gap_timeout}'")
    };
    let (postgres, receiver, home) = (Postgres::start(), Receiver::start(), scratch());
    let setup =
        Setup::without_dsh().config(&settings("ann", "1h")).set("mirror.url", &postgres.url());
    let (relay, mut dsh) = (receiver.as_langfuse_of(setup).start(), None);
    run_controlled(scenarios("outages", &relay), async |command| match command {
        "start a headless dsh" => {
            let mut command = tethered(dsh_program());
            scripted(&mut command)
                .env("DSH_HOME", home.path())
                .env("DSH_RELAY_WEBHOOK_TOKEN", "hook-secret");
            command.args([
                "--profile",
                "headless",
                "--patch",
                &crate::webhooks::patch_for(&relay),
                "@stream 1000 500",
            ]);
            dsh = Some(Running(command.current_dir(&home).spawn().unwrap()));
        }
        "kill that dsh" => dsh.take().unwrap().kill(),
        "stop the database and the trace receiver" => {
            postgres.kill();
            receiver.state().fault = Some(503);
        }
        "wait for gaps no longer" => relay.reload(&settings("ann", "1s")).await,
        "remove the token of ann" => relay.reload(&settings("carl", "1s")).await,
        other => panic!("{other}"),
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Chromium, git and bubblewrap; scripts/test-all runs it"]
async fn the_views_of_a_team() {
    let setup = Setup::launching();
    let origin = setup.folder().join("origin");
    commit(
        &origin,
        &[
            ("greet.py", "def greet(name):\n    return \"Hi \" + name\n"),
            ("notes.txt", "Some notes\n"),
        ],
    );
    let settings = format!(
        r#"
        repos = [{{ name = "app", url = {origin:?}, agents = ["coder"] }}]
        traces.prices.deepseek-flash = {{ input = 300.0, output = 1200.0 }}
        auth.tokens = [
            {{ name = "ann", token = "ann-secret", budget = {{ tokens_per_day = 5000, usd_per_month = 20 }} }},
            {{ name = "bob", token = "bob-secret" }},
            {{ name = "admin", token = "admin-secret", role = "admin" }},
        ]
        [[agents]]
        id = "coder"
        description = "Changes the app, and asks before each edit."
        rules = [
            {{ tool = "edit", decision = "ask", message = "Edits need a second look." }},
            {{ command = "git mv", decision = "ask" }},
        ]"#
    );
    let relay = setup.config(&settings).start();
    let mut node = scenarios("views", &relay);
    node.env("ORIGIN", origin);
    run_controlled(node, async |_| unreachable!()).await;
}
