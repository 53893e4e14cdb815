//! Runs git on a workspace. For a sandboxed agent that is inside a sandbox too, since the agent may swap a folder
//! for a link to the host's files while git reads it.

use std::ffi::OsString;
use std::path::Path;

use tokio::process::Command;

use crate::actors::pool::Home;
use crate::git::{self, Git};
use crate::sandbox::Shown;

/// git gives up at a single one that is larger, where it might otherwise take all memory.
pub const LARGEST_ALLOCATION: &str = "2g";

const SETTINGS: [(&str, &str); 6] = [
    ("checkout.workers", "0"),
    ("core.fsmonitor", "false"),
    ("core.fsync", "none"),
    ("core.hooksPath", "/dev/null"),
    ("core.quotePath", "true"),
    ("core.safecrlf", "false"),
];

pub struct Script<'a> {
    pub git: &'a Git,
    pub home: &'a Home,
    pub git_dir: &'a Path,
    pub work_tree: &'a Path,
    /// What a sandbox needs to have for those two.
    pub shown: Vec<Shown>,
}

impl Script<'_> {
    /// One shell runs all the steps, since a sandbox takes longer to make than most of them do. `text` must be a
    /// constant: pass values in variables. It has git as `$GIT`.
    pub fn command(&self, text: &'static str) -> Command {
        let sandbox = self.home.sandbox().map(|it| it.for_tool(&self.shown)).unwrap_or_default();
        let mut words = sandbox.into_iter().chain(["/bin/sh", "-ec"].map(OsString::from));
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).arg(format!("cd \"$GIT_WORK_TREE\"\n{text}"));
        let settings = SETTINGS.map(|(key, value)| (key.to_owned(), value.to_owned()));
        let mut command = git::isolate(command, &settings);
        command.env("GIT", &self.git.program).env("GIT_ALLOC_LIMIT", LARGEST_ALLOCATION);
        command.env("GIT_DIR", self.git_dir).env("GIT_WORK_TREE", self.work_tree);
        command
    }

    /// For a workspace that the agent has had. Here git finds no program, not even itself, which it would run in
    /// a nested repository with that one's settings.
    pub fn command_without_programs(&self, text: &'static str) -> Command {
        let mut command = self.command(text);
        command.env("PATH", "/dev/null").env("GIT_EXEC_PATH", "/dev/null");
        command
    }
}
