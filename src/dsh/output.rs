//! What is worth keeping of the lines that dsh prints.

use std::collections::VecDeque;
use std::sync::LazyLock;

use regex::Regex;
use tracing::{debug, warn};

use crate::ids::AgentId;
use crate::sandbox::init::{LIMIT_PREFIX, Limit};
use crate::text::excerpt;

/// With this, the relay's plugin marks a line as a problem.
pub const PROBLEM_PREFIX: &str = "dsh-relay problem: ";
/// Parts of dsh's UI that its wheel lacks. They fail at every start, and the relay needs neither.
const ALWAYS_FAILING: [&str; 2] = ["workspace-controller", "office-to-pdf"];
const KEPT_LINES: usize = 24;

pub struct Output {
    pub agent: AgentId,
    /// Without stack frames, which would push the error itself out.
    recent: VecDeque<String>,
    /// The first few plugins and MCP servers that have failed.
    pub problems: Vec<String>,
    /// The one that its sandbox says it was stopped for.
    pub limit: Option<Limit>,
    follows_problem: bool,
}

impl Output {
    pub fn new(agent: AgentId) -> Self {
        Self {
            agent,
            recent: VecDeque::new(),
            problems: Vec::new(),
            limit: None,
            follows_problem: false,
        }
    }

    pub fn take(&mut self, line: &str) {
        static TOKEN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"token=\S+").expect("a valid pattern"));
        let line = excerpt(&TOKEN.replace_all(line, "token=[secret]"), 500).into_owned();
        debug!(target: "dsh", "{line}");
        if line.trim().is_empty() || line.starts_with(' ') && line.trim_start().starts_with("at ") {
            return;
        }
        self.limit = line.strip_prefix(LIMIT_PREFIX).and_then(Limit::of_key);
        let is_known = ALWAYS_FAILING.iter().any(|name| line.contains(name));
        let problem = self.problem_in(&line).filter(|_| !is_known);
        self.follows_problem = problem.is_some();
        if let Some(problem) = problem {
            warn!(agent = %self.agent, "dsh: {problem}");
            if self.problems.len() < KEPT_LINES
                && !self.problems.iter().any(|known| known == problem)
            {
                self.problems.push(problem.to_owned());
            }
        }
        if !is_known {
            self.recent.drain(..self.recent.len().saturating_sub(KEPT_LINES - 1));
            self.recent.push_back(line);
        }
    }

    fn problem_in<'a>(&self, line: &'a str) -> Option<&'a str> {
        // "ID (PACKAGE): why", under "N entries did not activate".
        static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^\S+ \(\S+\): (failed to|pending \(|\w*Error\b)").expect("a valid pattern")
        });
        // Each wrong key of a plugin's config has a line of its own.
        let is_detail = self.follows_problem && line.starts_with("  - ");
        line.strip_prefix(PROBLEM_PREFIX).or((is_detail || ENTRY.is_match(line)).then_some(line))
    }

    pub fn recent(&mut self) -> String {
        self.recent.make_contiguous().join("\n")
    }
}
