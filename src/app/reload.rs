//! SIGHUP: takes the callers, the budgets, the rules and the sinks' settings from the file again.

use std::path::Path;
use std::sync::Arc;

use tokio::sync::watch;
use tracing::{error, info, warn};

use super::startup::{self, StartError};
use crate::config::{self, Config, Reloadable};
use crate::domain::audit::Entry;

/// `initial` is the file as it was at the start, before `--demo` changed anything. Returns what the audit log is to say.
pub fn reload(
    file: Option<&Path>,
    initial: &Config,
    settings: &watch::Sender<Arc<Reloadable>>,
) -> Entry {
    let was_open = settings.borrow().auth.is_open();
    let loaded = match load(file, initial, was_open) {
        Ok(loaded) => loaded,
        Err(error) => {
            error!("keeping the old settings: {error}");
            return Entry::admin("reload").with("outcome", "refused");
        }
    };
    let (frozen, mut reloadable) = loaded.split();
    if initial.clone().split().0 != frozen {
        warn!(
            "only callers, budgets, rules and the sinks' settings are reloaded; the other changes need a restart"
        );
    }
    // An agent that the file no longer has runs on, and must not do so without its rules.
    for (agent, rules) in &settings.borrow().rules {
        reloadable.rules.entry(agent.clone()).or_insert_with(|| rules.clone());
    }
    settings.send_replace(Arc::new(reloadable));
    info!("reloaded the settings");
    Entry::admin("reload").with("outcome", "done")
}

fn load(file: Option<&Path>, initial: &Config, was_open: bool) -> Result<Config, StartError> {
    let loaded = config::load(file)?;
    // A file that an editor has only half written must not open the relay to everyone.
    if loaded.auth.is_open() && !was_open {
        return Err(StartError::TokensRemoved);
    }
    initial.check_reload(&loaded)?;
    startup::check_sinks(&loaded)?;
    Ok(loaded)
}
