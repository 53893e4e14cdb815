//! Works out which dsh each agent is to use, and how one that it launches is started.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use tracing::warn;

use super::startup::{self, StartError};
use crate::actors::pool::DshSource;
use crate::config::{Agent, Config, Frozen};
use crate::demo;
use crate::dsh::launch::Launch;
use crate::dsh::sign_in::Endpoint;
use crate::dsh::{agent_patch, install, plugin};
use crate::sandbox;
use crate::secret::Secret;
use crate::services::webhooks;

pub fn enter_demo(config: &mut Config) -> Result<(), StartError> {
    if !config.dsh.url.is_empty() || !config.dsh.enabled {
        return Err(StartError::DemoAttached);
    }
    if !config.mirror.url.is_empty() || config.clone().split().1.exports_traces() {
        warn!("demo: its conversations go to the configured mirror.url and trace exporter too");
    }
    // Otherwise the script would be handed real callers' contexts.
    if config.tasks.store.is_remote() || config.tasks.gcs.archive_workspace {
        warn!("demo: it uses no Redis, GCS or cluster");
        (config.tasks, config.cluster) = Default::default();
    }
    config.data_dir.push("demo");
    config.dsh.home = PathBuf::new();
    // The script ends with the relay.
    config.workers.linger = Default::default();
    for agent in [&mut config.agent].into_iter().chain(&mut config.agents) {
        agent.description.push_str(" (demo: the model is scripted)");
        // The script stands in for DeepSeek alone.
        if config.providers.contains_key(&agent.provider) {
            (agent.provider, agent.model) = Default::default();
        }
    }
    config.providers.clear();
    warn!(
        "demo: dsh is real, but its model is a script, not an AI. Try: dsh-relay send '@stream 40 50'"
    );
    Ok(())
}

/// One for each agent. This may block while it installs dsh, so call it before any actor is started.
pub fn dsh_sources(
    config: &Frozen,
    runtime: &Path,
    is_demo: bool,
    relay: SocketAddr,
    token: &Secret,
) -> Result<Vec<DshSource>, StartError> {
    const TOKEN_VARIABLE: &str = "DSH_CAPTURE_TOKEN";
    if !config.dsh.enabled {
        return Ok(vec![DshSource::Disabled]);
    }
    let attached =
        (!config.dsh.url.is_empty()).then(|| DshSource::Attached(Endpoint::attached(config)));
    let mut sources = Vec::from_iter(attached);
    let launched: Vec<_> = config.all_agents().skip(sources.len()).collect();
    if launched.is_empty() {
        return Ok(sources);
    }
    let program = install::locate(&config.dsh, runtime)?;
    let mut environment = vec![(TOKEN_VARIABLE, token.expose().to_owned())];
    if is_demo {
        environment.extend(demo::environment(&demo::start_model()?));
    }
    // Also without an exporter, since SIGHUP can add one. The plugin asks before it captures.
    let settings = plugin::Settings {
        url: format!("http://{}{}", startup::reachable(relay), webhooks::PATH),
        token_env: TOKEN_VARIABLE,
        events: false,
    };
    for agent in launched {
        if !is_demo {
            warn_without_key(agent, config);
        }
        let mut launch = Launch::new(program.clone(), agent, config, environment.clone())?;
        launch.probe(config)?;
        let url = if agent.is_sandboxed() { sandbox::capture_url() } else { settings.url.clone() };
        launch.capture = Some(plugin::Settings { url, ..settings.clone() });
        sources.push(DshSource::Launched(Box::new(launch)));
    }
    Ok(sources)
}

fn warn_without_key(agent: &Agent, config: &Frozen) {
    let variable = agent_patch::key_variable(&agent.provider, &config.providers);
    if let Some(variable) = variable.filter(|variable| std::env::var_os(variable).is_none()) {
        let unless = if agent.is_sandboxed() { "" } else { " unless dsh has a stored key" };
        warn!(agent = %agent.id, "{variable} is not set, so tasks fail{unless}; --demo needs none");
    }
}
