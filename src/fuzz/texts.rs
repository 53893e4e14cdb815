//! Cases for what a model writes: shell lines, which rules judge, and Markdown, which the console shows.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::json;

use super::mutate::{pick, spoil_text};
use crate::config::{Agent, RuleDecision};
use crate::domain::rules;
use crate::domain::transcript::markdown::render;

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let rules =
        "rules = [{command = 'git push', decision = 'deny'}, {command = 'ls', decision = 'allow'}]";
    toml::from_str(rules).unwrap()
});

fn any_of(rng: &mut Rng, pieces: &[&str], separators: &[&str]) -> Vec<u8> {
    let piece = |_| [*pick(rng, pieces), *pick(rng, separators)].concat();
    let text = String::from_iter((0..3).map(piece));
    if rng.bool() { spoil_text(rng, &text) } else { text }.into()
}

pub fn any_shell_line(rng: &mut Rng) -> Vec<u8> {
    let commands = [
        "ls -l",
        "X=1 'git'  push",
        "bash -c \"git \\\"push\\\"\"",
        "echo $(ls) `ls` > é",
        "sudo -u a ls",
        "cat <<E\n$(ls)\nE\n:",
        "for a in b; do $a; done",
        "eval $'ls\\x20a'",
        "find . -exec ls {} \\;",
    ];
    any_of(rng, &commands, &["; ", "\n", " && : ; ", " | : &"])
}

/// Says whether it was denied.
pub fn shell_line(_: &mut Rng, input: &[u8]) -> bool {
    let arguments = json!({"command": String::from_utf8_lossy(input)});
    let finding = rules::find(&AGENT.rules, "bash", Some(&arguments));
    finding.is_some_and(|finding| finding.decision == RuleDecision::Deny)
}

pub fn any_markdown(rng: &mut Rng) -> Vec<u8> {
    let blocks = [
        "# *a* `b`",
        "[a](https://a.example/?b)",
        "[a](javascript:b)",
        "![a](https://a.example/b.png)",
        "<script>a</script>",
        "<img src=a onerror=b>",
        "|a|\n|-|\n|b|",
        "- [x] a\n  > b",
        "```sh\n<a>\n```",
    ];
    any_of(rng, &blocks, &["\n\n", "\n", " "])
}

/// Says whether it has a link.
pub fn markdown(_: &mut Rng, input: &[u8]) -> bool {
    let html = render(&String::from_utf8_lossy(input));
    // In text and in the values of attributes, `<` is escaped.
    for tag in ["<script", "<img", "<iframe", "<style", "<a href=\"javascript:"] {
        assert!(!html.contains(tag), "{html}");
    }
    html.contains("<a href")
}
