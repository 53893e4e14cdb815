//! Tool rules: which of an agent's rules applies to a call, and what becomes of the call.

mod shell;
#[cfg(test)]
mod tests;

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{Approvals, Rule, RuleDecision};
use crate::json::strings_in;
use shell::{Line, Word};

/// The rule that decides a call. Callers see its JSON in an approval, and tasks store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub decision: RuleDecision,
    /// What the rule names.
    pub rule: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.message.is_empty() { "" } else { ": " };
        write!(f, "the operator's rule on {}{colon}{}", self.rule, self.message)
    }
}

/// All that [`decide`] goes by.
#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub rule: Option<RuleDecision>,
    /// dsh itself wants an approval, as for a command with full access.
    pub dsh_asks: bool,
    pub approvals: Approvals,
    /// Nobody can be asked.
    pub unattended: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ruling {
    Allow(DecidedBy),
    Ask,
    Deny(DecidedBy),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecidedBy {
    Rule,
    Approvals,
    Unattended,
    /// Nobody answered in time.
    Timeout,
}

impl DecidedBy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rule => "rule",
            Self::Approvals => "approvals",
            Self::Unattended => "unattended",
            Self::Timeout => "timeout",
        }
    }
}

/// Decides a call before it runs, and again whenever dsh wants it approved.
pub fn decide(Situation { rule, dsh_asks, approvals, unattended }: Situation) -> Ruling {
    match (rule, approvals) {
        (Some(RuleDecision::Deny), _) => Ruling::Deny(DecidedBy::Rule),
        (Some(RuleDecision::Allow), _) => Ruling::Allow(DecidedBy::Rule),
        (None, _) if !dsh_asks => Ruling::Allow(DecidedBy::Approvals),
        (None, Approvals::Allow) => Ruling::Allow(DecidedBy::Approvals),
        (_, Approvals::Reject) => Ruling::Deny(DecidedBy::Approvals),
        _ if unattended => Ruling::Deny(DecidedBy::Unattended),
        _ => Ruling::Ask,
    }
}

/// How well a call fits a rule. The lower of two is how well it fits both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    No,
    /// It cannot be told before the call runs.
    Perhaps,
    Yes,
}

/// The strictest rule that applies. `arguments` is `None` if they were too large to be sent.
pub fn find(rules: &[Rule], tool: &str, arguments: Option<&Value>) -> Option<Finding> {
    let line = LazyCell::new(|| shell::parse(arguments?.get("command")?.as_str()?));
    let is_shell_call = arguments.is_none_or(|it| it.get("command").is_some());
    let for_tool = rules.iter().filter(|rule| rule.tool.is_match(tool));
    let fitting: Vec<_> = for_tool.map(|rule| (rule, fit_of_arguments(rule, arguments))).collect();
    let judge = |&(rule, by_arguments): &(&Rule, Fit)| {
        let by_command = match (rule.command.as_slice(), rule.decision()) {
            ([], _) => Fit::Yes,
            _ if by_arguments == Fit::No || !is_shell_call => Fit::No,
            _ if line.is_none() => Fit::Perhaps,
            (_, RuleDecision::Allow) if line.iter().any(|line| is_allowed(line, &fitting)) => {
                Fit::Yes
            }
            (_, RuleDecision::Allow) => Fit::No,
            (words, _) => {
                let commands =
                    line.iter().flat_map(|line| line.commands.iter().chain(&line.wrapped));
                commands.map(|command| begins_with(command, words)).max().unwrap_or(Fit::No)
            }
        };
        let (decision, message) = match by_arguments.min(by_command) {
            Fit::No => return None,
            Fit::Perhaps => (
                RuleDecision::Ask,
                "this call cannot be read well enough to tell whether the rule applies",
            ),
            Fit::Yes => (rule.decision(), rule.message()),
        };
        Some(Finding { decision, rule: rule.to_string(), message: message.to_owned() })
    };
    fitting.iter().filter_map(judge).min_by_key(|finding| Reverse(finding.decision))
}

fn fit_of_arguments(rule: &Rule, arguments: Option<&Value>) -> Fit {
    match (&rule.arguments, arguments) {
        (None, _) => Fit::Yes,
        (Some(_), None) => Fit::Perhaps,
        (Some(pattern), Some(arguments)) => {
            // What the model says about a command must not get it allowed.
            let line = arguments.get("command").filter(|_| rule.decision() == RuleDecision::Allow);
            let arguments = line.unwrap_or(arguments);
            let is_in_text = strings_in(arguments).into_iter().any(|text| pattern.is_match(text));
            if is_in_text || pattern.is_match(&arguments.to_string()) { Fit::Yes } else { Fit::No }
        }
    }
}

/// A program matches in any folder.
fn begins_with(command: &[Word], words: &[String]) -> Fit {
    for (index, wanted) in words.iter().enumerate() {
        match command.get(index) {
            Some(Word::Known(word)) if word == wanted => {}
            Some(Word::Known(path))
                if index == 0 && shell::program(path) == shell::program(wanted) => {}
            Some(Word::Unknown) => return Fit::Perhaps,
            _ => return Fit::No,
        }
    }
    Fit::Yes
}

/// Allowing one command must not allow what stands beside it, so every one needs a rule, to the letter.
fn is_allowed(line: &Line, rules: &[(&Rule, Fit)]) -> bool {
    let allows = |command: &[Word], (rule, fit): &(&Rule, Fit)| {
        let words: Vec<_> = rule.command.iter().cloned().map(Word::Known).collect();
        rule.decision() == RuleDecision::Allow && *fit == Fit::Yes && command.starts_with(&words)
    };
    line.is_only_commands
        && !line.commands.is_empty()
        && line.commands.iter().all(|command| rules.iter().any(|rule| allows(command, rule)))
}
