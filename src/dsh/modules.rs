//! dsh unpacks 83 MB of native modules before it serves. For sandboxes that is done once, by a dsh that no
//! caller has touched, and all of them get the result read-only.

use std::fs;

use super::launch::Launch;
use super::process::{LaunchError, Process};
use crate::ids::CallerId;
use crate::sandbox::folder::CallerFolder;
use crate::sandbox::unpacked_modules;

/// Does nothing without a sandbox, or if it has been done.
pub async fn unpack_for_sandboxes(launch: &Launch) -> Result<(), LaunchError> {
    let shared = launch.sandbox.as_ref().map(|it| &it.sandbox.modules).filter(|it| !it.exists());
    let Some((shared, parent)) = shared.and_then(|it| Some((it, it.parent()?))) else {
        return Ok(());
    };
    fs::create_dir_all(parent)?;
    let scratch = tempfile::tempdir_in(parent)?;
    let mut plain = launch.in_folder(CallerFolder::new(scratch.path(), &CallerId::Anonymous));
    (plain.agent.mcp_servers, plain.agent.patches, plain.capture) = Default::default();
    let mut process = Process::spawn(&plain, scratch.path(), false).await?;
    process.url().await?;
    process.stop().await;
    Ok(fs::rename(unpacked_modules(scratch.path()), shared)?)
}
