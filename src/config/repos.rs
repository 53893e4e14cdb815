//! `[[repos]]`: the repositories that callers can name.

use std::collections::HashSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use url::Url;

use super::check::require;
use super::{Agent, Config, ConfigError};
use crate::ids::AgentId;
use crate::net::is_tamper_proof;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Repo {
    pub name: String,
    pub url: String,
    /// Empty for one that needs no login.
    pub token_env: String,
    /// Empty for all.
    pub agents: Vec<AgentId>,
}

impl Repo {
    pub fn is_for(&self, agent: &AgentId) -> bool {
        self.agents.is_empty() || self.agents.contains(agent)
    }

    /// `None` for a path on this machine.
    pub fn web_url(&self) -> Option<Url> {
        Url::parse(&self.url).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
    }

    fn check(&self, place: &str, agents: &[&AgentId]) -> Result<(), ConfigError> {
        let key = |name| format!("{place}.{name}");
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_name = self.name.bytes().all(is_plain) && !self.name.trim_matches('.').is_empty();
        require(is_name, &key("name"), "must be made of A-Z, a-z, 0-9, -, _ and .")?;
        let (url, rule) = (self.web_url(), "must be an https URL, or an absolute path");
        let is_path = Path::new(self.url.trim_start_matches("file://")).is_absolute();
        require(url.as_ref().map_or(is_path, is_tamper_proof), &key("url"), rule)?;
        let has_secret = url.iter().any(|url| {
            let has_lone_user = !url.username().is_empty() && self.token_env.is_empty();
            has_lone_user || url.password().is_some() || url.query().is_some()
        });
        let rule = "must have no token, password or query; name the token's variable in token_env";
        require(!has_secret, &key("url"), rule)?;
        let is_variable = self.token_env.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        require(is_variable, &key("token_env"), "must be the name of a variable")?;
        let are_known = self.agents.iter().all(|id| agents.contains(&id));
        require(are_known, &key("agents"), "must be the ids of agents")
    }
}

impl Config {
    pub(super) fn check_repos(&self) -> Result<(), ConfigError> {
        let agents = Vec::from_iter([&self.agent].into_iter().chain(&self.agents).map(|it| &it.id));
        let mut names = HashSet::new();
        for (index, repo) in self.repos.iter().enumerate() {
            let place = format!("repos[{index}]");
            repo.check(&place, &agents)?;
            require(
                names.insert(&repo.name),
                &format!("{place}.name"),
                "is that of an earlier one",
            )?;
        }
        require(self.limits.repo_bytes > 0, "limits.repo_bytes", "must be at least 1")
    }

    pub(super) fn check_repo_of(&self, place: &str, agent: &Agent) -> Result<(), ConfigError> {
        if agent.repo.is_empty() {
            return Ok(());
        }
        let key = format!("{place}.repo");
        let is_known = self.repos.iter().any(|it| it.name == agent.repo && it.is_for(&agent.id));
        require(is_known, &key, "must be the name of one of [[repos]] that is for this agent")?;
        let rule = "cannot be set together with a workspace, which belongs to no one context";
        require(agent.workspace.as_os_str().is_empty(), &key, rule)
    }
}
