//! How an agent's dsh is started: its program, home, environment and patches.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::agent_patch::{self, PLACEHOLDER_KEY};
use super::plugin;
use super::process::is_own_secret;
use crate::config::{Agent, Frozen, Providers};

#[derive(Clone)]
pub struct Launch {
    pub agent: Agent,
    pub program: PathBuf,
    pub home: PathBuf,
    /// False for a `dsh.home` that the user named.
    pub owns_home: bool,
    pub environment: Vec<(&'static str, String)>,
    /// Where it sends its model requests.
    pub capture: Option<plugin::Settings<'static>>,
    providers: Providers,
}

impl Launch {
    /// Each agent has a home of its own, since dsh saves the model of every session there as its default.
    pub fn new(program: PathBuf, agent: &Agent, config: &Frozen) -> Self {
        let owns_home = !agent.id.is_default() || config.dsh.home.as_os_str().is_empty();
        let home = match agent.id.name() {
            Some(id) => config.data_dir.join("agents").join(id).join("dsh-home"),
            None if owns_home => config.data_dir.join("dsh-home"),
            None => config.dsh.home.clone(),
        };
        Self {
            agent: agent.clone(),
            program,
            home,
            owns_home,
            environment: vec![(PLACEHOLDER_KEY.0, PLACEHOLDER_KEY.1.to_owned())],
            capture: None,
            providers: config.providers.clone(),
        }
    }

    /// Returns all its patches, of which a later one wins. dsh reloads one that changes, so `folder` must
    /// be this process's alone.
    pub fn write_patches(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let capture = self.capture.as_ref().map(|settings| plugin::write(folder, settings));
        let own = agent_patch::write(folder, &self.agent, &self.providers)?;
        Ok(capture
            .transpose()?
            .into_iter()
            .chain([own])
            .chain(self.agent.patches.clone())
            .collect())
    }

    /// Changes with whatever a running dsh would have to be restarted for.
    pub fn fingerprint(&self) -> String {
        let is_read_by_dsh = |name: &str| {
            name.starts_with("DEEPSEEK_")
                || (name.starts_with("DSH_") && !is_own_secret(name))
                || name.to_uppercase().ends_with("_PROXY")
                || name == "PATH"
                || self.providers.values().any(|provider| provider.api_key_env == name)
        };
        let inherited: BTreeMap<_, _> = std::env::vars_os()
            .filter(|(name, _)| is_read_by_dsh(&name.to_string_lossy()))
            .collect();
        let patches = self.agent.patches.iter().map(|patch| std::fs::read(patch).ok());
        let settings = json!([self.capture, patches.collect::<Vec<_>>()]);
        let mut hash = Sha256::new();
        hash.update(format!("{:?}{settings}", (&self.program, &self.home, inherited)));
        hash.update(serde_json::to_vec(&(&self.agent, &self.providers)).unwrap_or_default());
        plugin::MODULES.iter().for_each(|module| hash.update(module.source));
        hex::encode(hash.finalize())
    }
}
