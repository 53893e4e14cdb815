//! Gets a cookie from dsh and keeps it, since the cookie outlives the token that bought it.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tracing::warn;
use url::Url;

use super::process::Process;
use super::{Client, DshError};
use crate::config::Frozen;
use crate::sandbox::control::Control;
use crate::secret::Secret;

/// A running dsh.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// As dsh printed it, token included.
    pub url: Secret,
    pub cookie_file: Option<PathBuf>,
    /// For one in a sandbox, where the URL's address means nothing outside.
    pub sandbox: Option<Arc<Control>>,
}

impl Endpoint {
    /// The dsh of `dsh.url`.
    pub fn attached(config: &Frozen) -> Self {
        let cookie_file = Some(config.data_dir.join("dsh-cookie"));
        Self { url: config.dsh.url.clone(), cookie_file, sandbox: None }
    }

    pub fn launched(url: Secret, process: &Process) -> Self {
        Self { url, cookie_file: None, sandbox: process.control.clone() }
    }
}

/// Returns a client that is signed in to a dsh of the supported protocol.
pub async fn sign_in(endpoint: &Endpoint) -> Result<Client, DshError> {
    let url = Url::parse(endpoint.url.expose())
        .map_err(|error| DshError::Protocol(format!("its URL is not valid: {error}")))?;
    let client = Client::new(&url, endpoint.sandbox.clone())?;
    let origin = url.origin().ascii_serialization();
    let file = endpoint.cookie_file.as_deref();
    if let Some(cookie) = file.and_then(|file| read_cookie(file, &origin)) {
        let client = client.with_cookie(&cookie)?;
        match client.check_protocol().await {
            Err(DshError::SignIn(_)) => {}
            checked => return checked.map(|()| client),
        }
    }
    let cookie = client.fetch_cookie(url).await?;
    let client = client.with_cookie(&cookie)?;
    client.check_protocol().await?;
    if let Some(Err(error)) = file.map(|file| write_cookie(file, &origin, &cookie)) {
        warn!(%error, "cannot keep dsh's cookie, so a restart of dsh will need a new dsh.url");
    }
    Ok(client)
}

/// The origin is kept with the cookie so that it is never sent to another server.
fn read_cookie(file: &Path, origin: &str) -> Option<Secret> {
    let text = std::fs::read_to_string(file).ok()?;
    let (kept_for, cookie) = text.split_once('\n')?;
    (kept_for == origin).then(|| Secret::new(cookie.trim()))
}

fn write_cookie(file: &Path, origin: &str, cookie: &Secret) -> std::io::Result<()> {
    let mut options = std::fs::File::options();
    let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(file)?;
    writeln!(file, "{origin}\n{}", cookie.expose())?;
    file.sync_all()
}
