//! Works out which dsh the relay is to use, and how one that it launches is started.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use tracing::warn;

use super::startup::{self, StartError};
use crate::actors::worker::DshSource;
use crate::config::{Config, Frozen};
use crate::demo;
use crate::dsh::process::Launch;
use crate::dsh::sign_in::Endpoint;
use crate::dsh::{install, plugin};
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
    config.agent.description.push_str(" (demo: the model is scripted)");
    warn!(
        "demo: dsh is real, but its model is a script, not an AI. Try: dsh-relay send '@stream 40 50'"
    );
    Ok(())
}

/// This may block while it installs dsh, so call it before any actor is started.
pub fn dsh_source(
    config: &Frozen,
    runtime: &Path,
    is_demo: bool,
    mut relay: SocketAddr,
    token: &Secret,
) -> Result<DshSource, StartError> {
    const TOKEN_VARIABLE: &str = "DSH_CAPTURE_TOKEN";
    if !config.dsh.enabled {
        return Ok(DshSource::Disabled);
    }
    if !config.dsh.url.is_empty() {
        return Ok(DshSource::Attached(Endpoint::attached(config)));
    }
    let mut launch = Launch::new(install::locate(&config.dsh, runtime)?, config);
    if is_demo {
        launch.environment = demo::environment(&demo::start_model()?);
    } else if std::env::var_os("DEEPSEEK_API_KEY").is_none() {
        warn!(
            "DEEPSEEK_API_KEY is not set, so tasks fail unless dsh has a stored key; --demo needs none"
        );
    }
    relay.set_ip(startup::reachable(relay.ip()));
    // Also without an exporter, since SIGHUP can add one. The plugin asks before it captures.
    let settings = plugin::Settings {
        url: format!("http://{relay}{}", webhooks::PATH),
        token_env: TOKEN_VARIABLE,
        events: false,
    };
    launch.patch = Some(plugin::write(&config.data_dir.join("plugin"), &settings)?);
    launch.environment.push((TOKEN_VARIABLE, token.expose().to_owned()));
    Ok(DshSource::Launched(launch))
}
