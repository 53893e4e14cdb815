//! SIGHUP: takes the tokens and the sinks' settings from the file again.

use std::path::Path;
use std::sync::Arc;

use tokio::sync::watch;
use tracing::{error, info, warn};

use super::startup::{self, StartError};
use crate::config::{self, Config, Reloadable};

/// `initial` is the file as it was at the start, before `--demo` changed anything.
pub fn reload(file: Option<&Path>, initial: &Config, settings: &watch::Sender<Arc<Reloadable>>) {
    let had_tokens = !settings.borrow().tokens.is_empty();
    let loaded = match load(file, had_tokens) {
        Ok(loaded) => loaded,
        Err(error) => return error!("keeping the old settings: {error}"),
    };
    let (frozen, reloadable) = loaded.split();
    if initial.clone().split().0 != frozen {
        warn!("only tokens and the sinks' settings are reloaded; the other changes need a restart");
    }
    settings.send_replace(Arc::new(reloadable));
    info!("reloaded the settings");
}

fn load(file: Option<&Path>, had_tokens: bool) -> Result<Config, StartError> {
    let loaded = config::load(file)?;
    // A file that an editor has only half written must not open the relay to everyone.
    if loaded.auth.tokens.is_empty() && had_tokens {
        return Err(StartError::TokensRemoved);
    }
    startup::check_sinks(&loaded)?;
    Ok(loaded)
}
