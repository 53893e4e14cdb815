//! What it costs, with the real dsh, to check each tool call against rules and each model call against budgets.

use crate::pairs::{compare_cpu, short_tasks};
use crate::support::*;

const TOKEN: &str = "[[auth.tokens]]\nname = 'admin'\ntoken = 'admin-secret'\nrole = 'admin'\n";
const CHECKS: &str = "budget = { tokens_per_task = 1_000_000, tokens_per_day = 1_000_000_000 }
[[agent.rules]]\ncommand = 'git push'\ndecision = 'deny'\n";

pub async fn run() {
    let both =
        ["", CHECKS].map(|checks| Setup::launching().config(&format!("{TOKEN}{checks}")).start());
    compare_cpu(&both, |relay| relay.caller("admin"), short_tasks()).await;
}
