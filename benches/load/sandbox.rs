//! What the sandbox and its proxies cost, with the real dsh: in CPU, and in the delay of a delta.

use crate::pairs::{Load, ROUNDS, compare_cpu, short_tasks};
use crate::support::*;
use crate::table::{self, figure, quantile};
use crate::timing::{delays_of_one_answer, timing_model};

fn loads() -> impl Iterator<Item = Load> {
    short_tasks().into_iter().chain([
        ("One answer at a time, a delta every 20 ms", 1, 1, "@stream 500 20".into()),
        ("Eight at a time, a delta every 20 ms", 8, 8, "@stream 300 20".into()),
        ("Answers of 20,000 deltas without a pause", 2, 1, "@stream 20000".into()),
    ])
}

/// Both are of `[[agents]]`, so that their dsh has the same plugins.
fn relays(model: &str) -> [Relay; 2] {
    [false, true].map(|is_sandboxed| {
        let agents =
            format!("[{{id = 'a', answers = 'deltas', sandbox.enabled = {is_sandboxed}}}]");
        let setup = Setup::attached().set("dsh.command", dsh_program().to_str().unwrap());
        setup.set("agents", &agents).env("DEEPSEEK_BASE_URL", model).start()
    })
}

pub async fn run() {
    let both = relays(scripted_model_url());
    compare_cpu(&both, |relay| relay.agent("a"), loads()).await;
    drop(both);

    let (both, mut delays) = (relays(&timing_model()), [Vec::new(), Vec::new()]);
    for round in 0..=ROUNDS {
        for (relay, all) in both.iter().zip(&mut delays) {
            all.extend(
                delays_of_one_answer(&relay.agent("a")).await.into_iter().filter(|_| round > 0),
            );
        }
    }
    table::head(["ms from the model to the client", "Without", "With", "Added"]);
    for (name, share) in [("A delta, median", 0.5), ("A delta, p99", 0.99)] {
        let [without, with] = delays.clone().map(|all| quantile(all, share));
        table::row(name, [figure(without), figure(with), format!("{:+.2}", with - without)]);
    }
}
