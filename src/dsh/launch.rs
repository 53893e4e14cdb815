//! How an agent's dsh is started: its program, home, environment and patches.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::agent_patch::{self, PLACEHOLDER_KEY};
use super::plugin::{self, Place};
use super::process::is_own_secret;
use crate::config::{Agent, Frozen, Providers};
use crate::ids::CallerId;
use crate::sandbox::folder::CallerFolder;
use crate::sandbox::{self, Sandbox, SandboxError};

#[derive(Clone)]
pub struct Launch {
    pub agent: Agent,
    pub program: PathBuf,
    pub home: PathBuf,
    /// False for a `dsh.home` that the user named.
    pub owns_home: bool,
    /// What it gets besides the relay's own. In a sandbox, only the model proxy reads these.
    pub environment: Vec<(&'static str, String)>,
    /// The variables of the relay that it does not get.
    pub withheld: Vec<String>,
    /// Where it sends its model requests.
    pub capture: Option<plugin::Settings<'static>>,
    pub sandbox: Option<Confinement>,
    providers: Providers,
}

/// One caller's sandbox.
#[derive(Clone)]
pub struct Confinement {
    pub sandbox: Arc<Sandbox>,
    pub folder: CallerFolder,
}

impl Launch {
    /// With a sandbox it is for the anonymous caller. `environment` is added to the relay's.
    pub fn new(
        program: PathBuf,
        agent: &Agent,
        config: &Frozen,
        mut environment: Vec<(&'static str, String)>,
    ) -> Result<Self, SandboxError> {
        environment.push((PLACEHOLDER_KEY.0, PLACEHOLDER_KEY.1.to_owned()));
        let mut launch = Self {
            agent: agent.clone(),
            program,
            home: shared_home(agent, config),
            owns_home: agent.is_sandboxed() || !has_named_home(agent, config),
            environment,
            withheld: config.repos.iter().map(|repo| repo.token_env.clone()).collect(),
            capture: None,
            sandbox: None,
            providers: config.providers.clone(),
        };
        if agent.is_sandboxed() {
            let variable = |name: &str| {
                let added = launch.environment.iter().find(|(added, _)| *added == name);
                added.map(|(_, value)| value.clone()).or_else(|| std::env::var(name).ok())
            };
            let sandbox =
                Arc::new(Sandbox::new(agent, config, (&launch.program, &launch.home), &variable)?);
            launch.agent.mcp_servers = sandbox.routes.mcp_servers.clone();
            launch.providers = sandbox.routes.providers.clone();
            let folder = CallerFolder::new(&sandbox.root, &CallerId::Anonymous);
            (launch.home, launch.sandbox) =
                (folder.dsh_home(), Some(Confinement { sandbox, folder }));
        }
        Ok(launch)
    }

    /// Fails if it has a sandbox that cannot be made. Blocks.
    pub fn probe(&self, config: &Frozen) -> Result<(), SandboxError> {
        let Some(Confinement { sandbox, .. }) = &self.sandbox else { return Ok(()) };
        let probed = tempfile::tempdir_in(&config.data_dir)
            .map_err(Into::into)
            .and_then(|it| sandbox.probe(it.path()));
        probed.map_err(|problem| SandboxError { agent: self.agent.id.clone(), problem })
    }

    /// The same sandbox around another folder.
    pub fn in_folder(&self, folder: CallerFolder) -> Self {
        let sandbox = self.sandbox.clone().map(|it| Confinement { folder: folder.clone(), ..it });
        Self { home: folder.dsh_home(), sandbox, ..self.clone() }
    }

    /// The program and its arguments. It writes the patches, of which a later one wins. dsh reloads one that
    /// changes, so `folder` must be this process's alone.
    pub fn command(&self, folder: &Path) -> io::Result<Vec<OsString>> {
        let (files, seen_at) = sandbox::worker_files(folder);
        let (place, port) = match self.sandbox {
            Some(_) => (Place { folder: &files, seen_at }, sandbox::DSH_PORT),
            None => (Place::at(folder), 0),
        };
        let capture = self.capture.as_ref().map(|settings| plugin::write(place, settings));
        let own = agent_patch::write(place, &self.agent, &self.providers)?;
        let mut arguments: Vec<OsString> = vec!["--profile".into(), super::profile::NAME.into()];
        for patch in capture.transpose()?.into_iter().chain([own]).chain(self.agent.patches.clone())
        {
            arguments.extend(["--patch".into(), patch.into()]);
        }
        arguments.extend(["--no-open", "--port", &port.to_string()].map(OsString::from));
        match &self.sandbox {
            Some(Confinement { sandbox, folder: caller }) => {
                sandbox.command(caller, folder, arguments)
            }
            None => Ok([self.program.clone().into()].into_iter().chain(arguments).collect()),
        }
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
            .filter(|(name, _)| self.sandbox.is_none() && is_read_by_dsh(&name.to_string_lossy()))
            .collect();
        let patches = self.agent.patches.iter().map(|patch| std::fs::read(patch).ok());
        let inside = self.sandbox.as_ref().map(|it| it.sandbox.environment());
        let settings = json!([self.capture, patches.collect::<Vec<_>>(), inside]);
        let mut hash = Sha256::new();
        hash.update(format!("{:?}{settings}", (&self.program, &self.home, inherited)));
        hash.update(serde_json::to_vec(&(&self.agent, &self.providers)).unwrap_or_default());
        hash.update(self.withheld.join(" "));
        plugin::MODULES.iter().for_each(|module| hash.update(module.source));
        hex::encode(hash.finalize())
    }
}

/// That of the agent's dsh without a sandbox. Each agent has its own, since dsh saves the model of every
/// session there as its default.
pub fn shared_home(agent: &Agent, config: &Frozen) -> PathBuf {
    match agent.id.name() {
        Some(id) => config.data_dir.join("agents").join(id).join("dsh-home"),
        None if has_named_home(agent, config) => config.dsh.home.clone(),
        None => config.data_dir.join("dsh-home"),
    }
}

fn has_named_home(agent: &Agent, config: &Frozen) -> bool {
    agent.id.is_default() && !config.dsh.home.as_os_str().is_empty()
}
