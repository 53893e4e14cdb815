//! Access tokens, from the one source that the settings name.
//!
//! gcp_auth's own search goes on past a file that it cannot use, and so may sign in as someone else.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gcp_auth::{
    ConfigDefaultCredentials, CustomServiceAccount, GCloudAuthorizedUser, MetadataServiceAccount,
    Token, TokenProvider,
};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio_tungstenite::tungstenite::http::Uri;
use tracing::info;

use super::GcsError;
use crate::config::Gcs;
use crate::offload::blocking;
use crate::stores::StoreError;
use crate::text::{self, excerpt, root_cause};

const SCOPE: &str = "https://www.googleapis.com/auth/devstorage.read_write";
const TIMEOUT: Duration = Duration::from_secs(10);
const KEY_FILE: &str = "tasks.gcs.key_file";
const APPLICATION_DEFAULT: &str = "tasks.gcs.application_default";
const FILE_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
const GCLOUD_FILE: &str = "application_default_credentials.json";

type Provider = Arc<dyn TokenProvider>;

pub struct Credentials {
    setting: &'static str,
    /// It stays locked while a token is fetched, or every waiting request would fetch one of its own.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Once one has given a token, no other is tried.
    source: Option<Source>,
    provider: Option<Provider>,
}

#[derive(Clone, Debug)]
enum Source {
    Key(PathBuf),
    /// That of `gcloud auth application-default login`.
    UserFile,
    MetadataServer,
    Gcloud,
}

#[derive(Deserialize)]
struct CredentialFile {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    token_uri: String,
}

impl Credentials {
    /// `None` for an endpoint that needs none.
    pub fn choose(settings: &Gcs) -> Result<Option<Self>, StoreError> {
        let path = &settings.key_file;
        if path.as_os_str().is_empty() {
            let lazy = || Self { setting: APPLICATION_DEFAULT, state: Mutex::default() };
            return Ok(settings.application_default.then(lazy));
        }
        let provider =
            read_key(path).map_err(|problem| StoreError(format!("{KEY_FILE}: {problem}")))?;
        let state = State { source: Some(Source::Key(path.clone())), provider: Some(provider) };
        Ok(Some(Self { setting: KEY_FILE, state: state.into() }))
    }

    pub async fn token(&self) -> Result<Arc<Token>, GcsError> {
        let fetched = tokio::time::timeout(TIMEOUT, self.fetch()).await;
        let fetched = fetched.unwrap_or_else(|_| Err(unreachable("no answer came in time")));
        fetched.map_err(|problem| GcsError::NoToken { setting: self.setting, problem })
    }

    /// After GCS has refused it. A key is read again, so one that was replaced needs no restart.
    pub async fn drop_token(&self) {
        self.state.lock().await.provider = None;
    }

    async fn fetch(&self) -> Result<Arc<Token>, String> {
        let mut state = self.state.lock().await;
        let provider = match (state.provider.clone(), state.source.clone()) {
            (Some(provider), _) => provider,
            (None, Some(source)) => source.open().await?,
            (None, None) => {
                let (source, provider) = find_default().await?;
                info!(?source, "found application default credentials");
                state.source = Some(source);
                provider
            }
        };
        state.provider = Some(provider.clone());
        let fetching = async move { provider.token(&[SCOPE]).await };
        match state.source {
            Some(Source::Gcloud) => on_another_thread(fetching).await,
            _ => fetching.await,
        }
        .map_err(describe)
    }
}

impl Source {
    async fn open(&self) -> Result<Provider, String> {
        Ok(match self {
            Self::Key(path) => read_key(path)?,
            Self::UserFile => Arc::new(ConfigDefaultCredentials::new().await.map_err(describe)?),
            Self::MetadataServer => {
                Arc::new(MetadataServiceAccount::new().await.map_err(describe)?)
            }
            Self::Gcloud => {
                Arc::new(on_another_thread(GCloudAuthorizedUser::new()).await.map_err(describe)?)
            }
        })
    }
}

/// In the order of Google's libraries, and then `gcloud` if there is no metadata server.
async fn find_default() -> Result<(Source, Provider), String> {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let usual = dirs::home_dir().unwrap_or_default().join(".config/gcloud");
    let folder = variable("CLOUDSDK_CONFIG").filter(|folder| folder.join(GCLOUD_FILE).exists());
    let folder = folder.unwrap_or(usual.clone());
    let (name, path) = match variable(FILE_VARIABLE) {
        Some(path) => (FILE_VARIABLE, path),
        None if folder.join(GCLOUD_FILE).exists() => (GCLOUD_FILE, folder.join(GCLOUD_FILE)),
        None => return find_without_a_file().await,
    };
    // gcp_auth reads a user's file only in its usual place.
    let is_users =
        read(&path).is_ok_and(|(file, _)| file.kind.as_deref() == Some("authorized_user"));
    let source = if is_users && path == usual.join(GCLOUD_FILE) {
        Source::UserFile
    } else {
        Source::Key(path)
    };
    let provider = source.open().await.map_err(|problem| format!("{name}: {problem}"))?;
    Ok((source, provider))
}

async fn find_without_a_file() -> Result<(Source, Provider), String> {
    match MetadataServiceAccount::new().await {
        Ok(account) => Ok((Source::MetadataServer, Arc::new(account))),
        Err(gcp_auth::Error::Other(..)) => match Source::Gcloud.open().await {
            Ok(user) => Ok((Source::Gcloud, user)),
            Err(problem) => {
                Err(format!("there is no credential file or metadata server, and {problem}"))
            }
        },
        Err(error) => Err(format!("the metadata server: {}", describe(error))),
    }
}

/// gcp_auth runs `gcloud` and blocks until it ends.
async fn on_another_thread<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Handle::current();
    blocking(move || runtime.block_on(work)).await
}

/// No problem repeats the path, where people paste the key itself.
fn read(path: &Path) -> Result<(CredentialFile, String), String> {
    let bytes = std::fs::read(path).map_err(|error| format!("its file cannot be read: {error}"))?;
    let json = text::decode(&bytes).unwrap_or_default().into_owned();
    let file = serde_json::from_str(&json).map_err(|_| "its file is not a JSON object")?;
    Ok((file, json))
}

fn read_key(path: &Path) -> Result<Provider, String> {
    let (CredentialFile { kind, token_uri }, json) = read(path)?;
    if let Some(kind) = kind.filter(|kind| kind != "service_account") {
        let kind = excerpt(&kind, 40);
        return Err(format!(
            "its file is of the type {kind}, which the relay cannot use here; give it a service account's key"
        ));
    }
    // gcp_auth would panic on a token_uri that is not a URI.
    if token_uri.parse::<Uri>().is_err() {
        return Err("its file is not a service account's JSON key with a token_uri".to_owned());
    }
    Ok(Arc::new(CustomServiceAccount::from_json(&json).map_err(describe)?))
}

fn describe(error: gcp_auth::Error) -> String {
    match &error {
        // A parser's complaint may quote the key or the token.
        gcp_auth::Error::Json(what, _) => (*what).to_owned(),
        gcp_auth::Error::Other(what, _) if what.contains("key") => (*what).to_owned(),
        gcp_auth::Error::Other(..) => unreachable(&root_cause(&error)),
        other => other.to_string(),
    }
}

fn unreachable(cause: &str) -> String {
    let has_proxy = ["HTTPS_PROXY", "https_proxy"].iter().any(|it| std::env::var_os(it).is_some());
    let advice = "; requests for a token do not use HTTPS_PROXY, so allow them a direct connection";
    format!("{cause}{}", if has_proxy { advice } else { "" })
}
