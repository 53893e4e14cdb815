//! dsh unpacks 81 MB of native modules for its first session. For sandboxes that is done once, by a dsh that no
//! caller has touched, and all of them get the result read-only.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::actors::worker::WorkerError;
use crate::config;
use crate::dsh::launch::{Confinement, Launch};
use crate::dsh::process::Process;
use crate::dsh::sign_in::{Endpoint, sign_in};
use crate::ids::CallerId;
use crate::sandbox::folder::CallerFolder;
use crate::sandbox::unpacked_modules;

const POLL: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_mins(1);

/// Does nothing without a sandbox, or if it has been done.
pub async fn unpack_for_sandboxes(launch: &Launch) -> Result<(), WorkerError> {
    let shared = launch.sandbox.as_ref().map(|it| &it.sandbox.modules).filter(|it| !it.exists());
    let Some((shared, parent)) = shared.and_then(|it| Some((it, it.parent()?))) else {
        return Ok(());
    };
    fs::create_dir_all(parent)?;
    let scratch = tempfile::tempdir_in(parent)?;
    let mut plain = launch.in_folder(CallerFolder::new(scratch.path(), &CallerId::Anonymous));
    (plain.agent.mcp_servers, plain.agent.patches, plain.capture) = Default::default();
    // The agent's limits are for what callers do.
    if let Some(Confinement { sandbox, .. }) = &mut plain.sandbox {
        let sandbox = Arc::make_mut(sandbox);
        sandbox.settings =
            config::Sandbox { env: sandbox.settings.env.clone(), ..Default::default() };
        sandbox.keeps_modules = true;
    }
    let mut process = Process::spawn(&plain, scratch.path(), false).await?;
    let client = sign_in(&Endpoint::launched(process.url().await?, &process)).await?;
    client.create_session(&"modules".into(), "/tmp".as_ref(), "").await?;
    let unpacked = unpacked_modules(scratch.path());
    // dsh needs them only when it writes the session's log, some time after it has answered.
    let completing = async {
        while !is_complete(&unpacked) {
            sleep(POLL).await;
        }
    };
    let waited = timeout(PATIENCE, completing).await;
    process.stop().await;
    if waited.is_err() || !is_complete(&unpacked) {
        warn!("dsh has not unpacked its modules, so each sandbox will do that at each start");
        return Ok(());
    }
    Ok(fs::rename(unpacked, shared)?)
}

/// `plugin/modules.mjs` marks each that is whole.
fn is_complete(folder: &Path) -> bool {
    let modules: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().collect();
    !modules.is_empty() && modules.iter().all(|module| module.path().join(".complete").exists())
}
