use serde_json::json;

use super::*;
use RuleDecision::{Allow, Ask, Deny};

fn rules(list: &str) -> Vec<Rule> {
    toml::from_str::<crate::config::Agent>(&format!("rules = [{list}]")).unwrap().rules
}

fn of_line(rules: &[Rule], line: &str) -> Option<RuleDecision> {
    let arguments = json!({ "command": line, "description": "git push" });
    find(rules, "bash", Some(&arguments)).map(|finding| finding.decision)
}

fn assert_all(rules: &[Rule], expected: Option<RuleDecision>, lines: &[&str]) {
    let wrong: Vec<_> = lines
        .iter()
        .map(|line| (line, of_line(rules, line)))
        .filter(|it| it.1 != expected)
        .collect();
    assert_eq!(wrong, [], "expected {expected:?}");
}

fn no_push() -> Vec<Rule> {
    rules("{ command = 'git push', decision = 'deny' }")
}

#[test]
fn a_command_is_found_wherever_and_however_it_is_written() {
    let lines = [
        "git push",
        "a && git push",
        "$(git push)",
        "'git'  push",
        "X=1 /usr/bin/git push",
        "bash -c 'git push'",
        "git push origin \"$BRANCH\" 2>&1 | tail -1",
        "echo \"done: `git push`\"",
        "X=$(git push)",
        "g\\it \"pu\"sh",
        "git \\\n  push",
        "a\r\n(cd x; git push) &",
        "if a; then for b in c; do ! git push; done; fi",
        "f() { git push; }",
        "diff <(git push) b",
        "cat <<END\n$(git push)\nEND",
        "cat <<END | git push\ntext\nEND",
        "git >log push",
        ">log git push",
        "echo ${A:-$(git push)}",
        "/bin/sh -euo pipefail -c \"bash -lc 'git push'\"",
        "eval git 'push'",
        "sudo -u me env A=1 timeout 5 git push",
        "time nohup sh -c 'git push'",
        "find . -name .git -execdir git push \\;",
        "timeout 60 find . -exec env X=1 git push \\;",
        "trap 'git push' EXIT",
    ];
    assert_all(&no_push(), Some(Deny), &lines);
}

#[test]
fn text_that_only_mentions_it_is_no_match() {
    let lines = [
        "echo 'git push'",
        "echo git push",
        "git pushy",
        "git",
        "git commit -m 'git push' # git push",
        "git log $RANGE -- *.rs",
        "legit push",
        "cat >notes.md <<'END'\ngit push, or `git push`, or $(git push)\nEND",
        "bash build.sh git push",
        "bash -c 'echo \"$1\"' 'git push'",
        "timeout 5 cat $FILE",
        "command -v git push",
        "export A=1 B=\"$C\"; [ -f a ] && echo $((1 + 2))",
        "find . -name '*.rs' -exec wc -l {} +",
        "",
    ];
    assert_all(&no_push(), None, &lines);
}

#[test]
fn a_line_that_cannot_be_told_is_asked_about() {
    let (long, deep) = ("a ".repeat(70_000), format!("{}a", "eval ".repeat(40)));
    let lines = [
        "echo 'unclosed",
        "if a; then",
        "$GIT push",
        "git $(echo push)",
        "git pu?h",
        "git {push,}",
        "git $'\\x70ush'",
        "gi\\\nt push",
        "echo 'git push' | sh",
        "bash <<END\ngit push\nEND",
        "cat <<END\n`git push`\nEND",
        "bash -c \"$SCRIPT\"",
        "sudo $COMMAND",
        "sudo -u me $GIT push",
        "echo push | xargs git",
        &"sudo ".repeat(20_000),
        &long,
        &deep,
    ];
    assert_all(&no_push(), Some(Ask), &lines);
    assert_eq!(find(&no_push(), "bash", None).unwrap().decision, Ask);
    assert_eq!(find(&no_push(), "write", None), None);
    assert_eq!(of_line(&rules("{ tool = 'write', decision = 'deny' }"), "echo 'unclosed"), None);
}

#[test]
fn a_long_or_deeply_nested_line_is_read_without_recursion() {
    let nested = format!("{}git push{}", "echo $(".repeat(10_000), ")".repeat(10_000));
    let long = format!("{}git push", "cp 'a b' \"$c\" >d 2>&1;\n".repeat(5000));
    assert_all(&no_push(), Some(Deny), &[&nested, &long]);
}

#[test]
fn a_line_is_allowed_only_if_all_of_it_is() {
    let rules = rules(
        "{ command = 'git status', decision = 'allow' }, { command = 'ls', decision = 'allow' }",
    );
    assert_all(
        &rules,
        Some(Allow),
        &["git status -s", "ls $HOME && 'git' status 2>/dev/null", "ls 2>&1"],
    );
    let lines = [
        "git status; rm -r .",
        "ls $(rm -r .)",
        "ls >~/.bashrc",
        "LD_PRELOAD=a.so ls",
        "./ls",
        "git $A",
        "bash -c ls",
        "for PATH in .; do ls; done",
        "",
    ];
    assert_all(&rules, None, &lines);
    assert_all(&rules, Some(Ask), &["ls 'unclosed"]);
}

#[test]
fn an_allowed_command_may_have_a_wrapper_and_is_not_allowed_for_its_description() {
    let rules = rules(
        "{ command = 'sudo apt-get update', decision = 'allow' }, { command = 'find', decision = 'allow' },
         { command = 'git', arguments = 'push', decision = 'allow' }",
    );
    assert_all(&rules, Some(Allow), &["sudo apt-get update -q", "find . -name a", "git push"]);
    assert_all(&rules, None, &["sudo rm a", "sudo git push", "find . -exec rm {} +", "git clean"]);
}

#[test]
fn deny_beats_ask_which_beats_allow_in_any_order() {
    let mut rules = rules(
        "{ tool = 'bash', decision = 'allow' }, { command = 'git', decision = 'ask' },
         { command = 'git push', arguments = '--force', decision = 'deny', message = 'No.' }",
    );
    for _ in 0..2 {
        let found = ["ls", "git push", "git push --force"].map(|line| of_line(&rules, line));
        assert_eq!(found, [Some(Allow), Some(Ask), Some(Deny)]);
        rules.reverse();
    }
    let finding = find(&rules, "bash", Some(&json!({ "command": "git push --force" }))).unwrap();
    assert_eq!(
        [finding.rule, finding.message],
        ["command \"git push\", arguments \"--force\"", "No."]
    );
}

#[test]
fn a_pattern_is_tried_on_each_text_and_on_the_json() {
    let rules = rules(
        r#"{ arguments = '\.env$', decision = 'deny' }, { tool = 'mcp__db__*', arguments = '"dry":false', decision = 'ask' }"#,
    );
    let of = |tool, arguments| find(&rules, tool, Some(&arguments)).map(|finding| finding.decision);
    assert_eq!(of("read", json!({ "files": [{ "path": "app/.env" }] })), Some(Deny));
    assert_eq!(of("read", json!({ "path": ".env.example" })), None);
    assert_eq!(of("mcp__db__drop", json!({ "dry": false })), Some(Ask));
    assert_eq!(of("mcp__docs__drop", json!({ "dry": false })), None);
}

#[test]
fn rules_approvals_and_unattended_decide_together() {
    use Approvals as A;
    use DecidedBy::{Approvals as Setting, Rule as ByRule, Unattended};
    for (rule, dsh_asks, approvals, unattended, expected) in [
        (None, false, A::Reject, true, Ruling::Allow(Setting)),
        (None, true, A::Ask, false, Ruling::Ask),
        (None, true, A::Ask, true, Ruling::Deny(Unattended)),
        (None, true, A::Allow, true, Ruling::Allow(Setting)),
        (None, true, A::Reject, false, Ruling::Deny(Setting)),
        (Some(Allow), true, A::Reject, true, Ruling::Allow(ByRule)),
        (Some(Ask), false, A::Allow, false, Ruling::Ask),
        (Some(Ask), true, A::Allow, true, Ruling::Deny(Unattended)),
        (Some(Ask), false, A::Reject, false, Ruling::Deny(Setting)),
        (Some(Deny), true, A::Allow, false, Ruling::Deny(ByRule)),
    ] {
        let situation = Situation { rule, dsh_asks, approvals, unattended };
        assert_eq!(decide(situation), expected, "{situation:?}");
    }
}
