//! An agent's rules on its tool calls. SIGHUP reloads them.

use std::fmt;

use globset::{Glob, GlobMatcher};
use regex::Regex;
use serde::{Deserialize, Serialize};

/// The stricter is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleDecision {
    Allow,
    Ask,
    Deny,
}

/// It applies to a call that fits all that it names.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub struct Rule {
    pub tool: GlobMatcher,
    /// The leading words of a simple command. Empty for a rule that names none.
    pub command: Vec<String>,
    pub arguments: Option<Regex>,
    written: Written,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with decision, and tool, command or arguments")]
struct Written {
    #[serde(default)]
    tool: String,
    #[serde(default)]
    command: String,
    #[serde(default)]
    arguments: String,
    decision: RuleDecision,
    #[serde(default)]
    message: String,
}

#[derive(Debug, thiserror::Error)]
enum BadRule {
    #[error("needs tool, command or arguments; tool = \"*\" is every tool")]
    Empty,
    #[error("tool: {0}")]
    Tool(#[from] globset::Error),
    #[error("command must be a program's name and its first arguments, such as \"git push\"")]
    Command,
    #[error("arguments: {0}")]
    Arguments(#[from] regex::Error),
}

impl TryFrom<Written> for Rule {
    type Error = BadRule;

    fn try_from(written: Written) -> Result<Self, BadRule> {
        let Written { tool, command, arguments, .. } = &written;
        let tool = match (tool.as_str(), command.as_str(), arguments.as_str()) {
            ("", "", "") => return Err(BadRule::Empty),
            ("", "", _) => "*",
            ("", ..) => "bash",
            (tool, ..) => tool,
        };
        // A rule that is taken for a pattern or a shell line would match nothing, and so forbid nothing.
        let is_plain = |words: &Vec<String>| {
            words.is_empty() == command.is_empty() && !command.contains(['*', '|', '&', ';', '$'])
        };
        Ok(Self {
            tool: Glob::new(tool)?.compile_matcher(),
            command: shlex::split(command).filter(is_plain).ok_or(BadRule::Command)?,
            arguments: (!arguments.is_empty()).then(|| Regex::new(arguments)).transpose()?,
            written,
        })
    }
}

impl From<Rule> for Written {
    fn from(rule: Rule) -> Self {
        rule.written
    }
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

impl Rule {
    pub fn decision(&self) -> RuleDecision {
        self.written.decision
    }

    pub fn message(&self) -> &str {
        &self.written.message
    }
}

/// What it names, such as `command "git push"`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Written { tool, command, arguments, .. } = &self.written;
        let named = [("tool", tool), ("command", command), ("arguments", arguments)];
        let named = named.iter().filter(|(_, value)| !value.is_empty());
        let named: Vec<_> = named.map(|(key, value)| format!("{key} \"{value}\"")).collect();
        f.write_str(&named.join(", "))
    }
}
