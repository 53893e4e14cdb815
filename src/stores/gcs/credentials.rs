//! Access tokens, from the one source that the settings name.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gcp_auth::{CustomServiceAccount, Token, TokenProvider};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio_tungstenite::tungstenite::http::Uri;

use super::GcsError;
use crate::config::Gcs;
use crate::stores::StoreError;
use crate::text::root_cause;

const SCOPE: &str = "https://www.googleapis.com/auth/devstorage.read_write";
const TIMEOUT: Duration = Duration::from_secs(10);
const KEY_FILE: &str = "tasks.gcs.key_file";
const APPLICATION_DEFAULT: &str = "tasks.gcs.application_default";

pub struct Credentials {
    setting: &'static str,
    /// Empty until application default credentials have been found. It stays locked while a token
    /// is fetched, or every waiting request would fetch one of its own.
    provider: Mutex<Option<Arc<dyn TokenProvider>>>,
}

impl Credentials {
    /// `None` for an endpoint that needs none.
    pub fn choose(settings: &Gcs) -> Result<Option<Self>, StoreError> {
        let path = &settings.key_file;
        if path.as_os_str().is_empty() {
            let lazy = || Self { setting: APPLICATION_DEFAULT, provider: Mutex::new(None) };
            return Ok(settings.application_default.then(lazy));
        }
        let account = read_key(path)
            .map_err(|problem| StoreError(format!("{KEY_FILE}: {}: {problem}", path.display())))?;
        Ok(Some(Self { setting: KEY_FILE, provider: Mutex::new(Some(Arc::new(account))) }))
    }

    pub async fn token(&self) -> Result<Arc<Token>, GcsError> {
        let problem = match tokio::time::timeout(TIMEOUT, self.fetch()).await {
            Ok(Ok(token)) => return Ok(token),
            Ok(Err(error)) => describe(&error),
            Err(_) => "no answer came in time".to_owned(),
        };
        Err(GcsError::NoToken { setting: self.setting, problem })
    }

    async fn fetch(&self) -> Result<Arc<Token>, gcp_auth::Error> {
        let mut slot = self.provider.lock().await;
        let provider = match &mut *slot {
            Some(provider) => provider,
            empty => empty.insert(gcp_auth::provider().await?),
        };
        provider.token(&[SCOPE]).await
    }
}

fn read_key(path: &Path) -> Result<CustomServiceAccount, String> {
    #[derive(Deserialize)]
    struct Key {
        token_uri: String,
    }
    let json = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    // gcp_auth would panic on a token_uri that is not a URI.
    if !serde_json::from_str(&json).is_ok_and(|key: Key| key.token_uri.parse::<Uri>().is_ok()) {
        return Err("it is not a service account's JSON key with a token_uri".to_owned());
    }
    CustomServiceAccount::from_json(&json).map_err(|error| describe(&error))
}

fn describe(error: &gcp_auth::Error) -> String {
    match error {
        // A parser's complaint may quote the key or the token.
        gcp_auth::Error::Json(what, _) => (*what).to_owned(),
        gcp_auth::Error::Other(what, _) if what.contains("key") => (*what).to_owned(),
        other => root_cause(other),
    }
}
