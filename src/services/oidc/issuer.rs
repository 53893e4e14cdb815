//! What the issuer publishes: its endpoints and its keys. The last that was read stands until another is, also
//! over a restart.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use jsonwebtoken::jwk::Jwk;
use reqwest::{Client, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;
use url::Url;

use crate::config::{LiveSettings, Oidc};
use crate::net::{is_loopback, is_tamper_proof, without_secrets};
use crate::text::{excerpt, root_cause};

const FILE: &str = "oidc-keys.json";
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// A key that the issuer has withdrawn is taken for no longer.
const READ_EVERY: Duration = Duration::from_mins(5);
const RETRY_AFTER: Duration = Duration::from_secs(15);
/// Tokens with unknown keys cause a read, and anyone can send those.
const LEAST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, thiserror::Error)]
#[error("the OIDC issuer at {url} {problem}")]
pub struct IssuerError {
    url: String,
    problem: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Published {
    pub issuer: String,
    pub authorization_endpoint: Option<Url>,
    pub token_endpoint: Option<Url>,
    jwks_uri: Url,
    #[serde(default)]
    pub keys: Vec<Jwk>,
}

#[derive(Clone)]
pub struct Issuer {
    known: Arc<RwLock<Option<Arc<Published>>>>,
    last_read: Arc<Mutex<Option<Read>>>,
    file: PathBuf,
    /// Each is made when it is first needed, since that reads the system's certificates.
    direct: Arc<OnceCell<Client>>,
    /// It honours the host's proxy variables.
    outward: Arc<OnceCell<Client>>,
}

struct Read {
    began: Instant,
    result: Result<Arc<Published>, IssuerError>,
}

impl IssuerError {
    pub(super) fn new(url: &Url, problem: impl ToString) -> Self {
        Self { url: without_secrets(url), problem: problem.to_string() }
    }
}

impl Issuer {
    pub fn new(data_dir: &Path) -> Self {
        let file = data_dir.join(FILE);
        let known = std::fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let (last_read, direct, outward) = Default::default();
        Self { known: Arc::new(RwLock::new(known)), last_read, file, direct, outward }
    }

    pub async fn keep_current(self, mut settings: LiveSettings) {
        loop {
            let oidc = settings.borrow_and_update().auth.oidc.clone();
            let mut pause = READ_EVERY;
            if oidc.is_on()
                && let Err(error) = self.read_again(&oidc).await
            {
                warn!("{error}; tokens are checked with the keys that were last read, if any");
                pause = RETRY_AFTER;
            }
            tokio::select! {
                Ok(()) = settings.changed() => {}
                () = sleep(pause) => {}
            }
        }
    }

    pub fn known(&self, oidc: &Oidc) -> Option<Arc<Published>> {
        self.known
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
            .filter(|known| known.issuer == oidc.issuer)
    }

    pub async fn published(&self, oidc: &Oidc) -> Result<Arc<Published>, IssuerError> {
        match self.known(oidc) {
            Some(known) => Ok(known),
            None => self.read_again(oidc).await,
        }
    }

    /// All who ask during one read share the next.
    pub async fn read_again(&self, oidc: &Oidc) -> Result<Arc<Published>, IssuerError> {
        let (asked, issuer, oidc) = (Instant::now(), self.clone(), oidc.clone());
        let mut last = self.last_read.clone().lock_owned().await;
        if let Some(read) = last.as_ref().filter(|read| read.began >= asked) {
            return read.result.clone();
        }
        // By itself, so that a caller who hangs up does not undo the pause.
        let reading = tokio::spawn(async move {
            sleep_until(last.as_ref().map_or(asked, |read| read.began + LEAST_PAUSE)).await;
            let (began, result) = (Instant::now(), issuer.read(&oidc).await.map(Arc::new));
            if let Ok(published) = &result {
                issuer.keep(published.clone()).await;
            }
            last.insert(Read { began, result }).result.clone()
        });
        reading.await.map_err(|error| IssuerError {
            url: "its address".into(),
            problem: error.to_string(),
        })?
    }

    pub async fn read(&self, oidc: &Oidc) -> Result<Published, IssuerError> {
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<Value>,
        }
        let url = oidc.discovery_url();
        let url =
            Url::parse(&url).map_err(|error| IssuerError { url, problem: error.to_string() })?;
        let published: Published = self.get(&url).await?;
        if published.issuer != oidc.issuer {
            let problem = format!(
                "calls itself {:?}, so auth.oidc.issuer must be exactly that",
                excerpt(&published.issuer, 200)
            );
            return Err(IssuerError::new(&url, problem));
        }
        // A key of a kind that is unknown here must not hide the others.
        let KeySet { keys } = self.get(&published.jwks_uri).await?;
        let keys = keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).collect();
        Ok(Published { keys, ..published })
    }

    async fn keep(&self, published: Arc<Published>) {
        let (file, json) =
            (self.file.clone(), serde_json::to_string(&published).unwrap_or_default());
        *self.known.write().unwrap_or_else(PoisonError::into_inner) = Some(published);
        if let Ok(Err(error)) =
            tokio::task::spawn_blocking(move || crate::atomic::replace(&file, &json, 0o600)).await
        {
            warn!(%error, "cannot save the OIDC issuer's keys");
        }
    }

    async fn get<T: DeserializeOwned>(&self, url: &Url) -> Result<T, IssuerError> {
        match self.call(url, |client| client.get(url.clone())).await? {
            (StatusCode::OK, json) => serde_json::from_value(json).map_err(|error| {
                IssuerError::new(url, format!("gives an answer that cannot be used: {error}"))
            }),
            (status, _) => Err(IssuerError::new(url, format!("answers {status}"))),
        }
    }

    /// An answer that is not JSON is null.
    pub(super) async fn call(
        &self,
        url: &Url,
        request: impl FnOnce(&Client) -> RequestBuilder,
    ) -> Result<(StatusCode, Value), IssuerError> {
        if !is_tamper_proof(url) {
            return Err(IssuerError::new(url, "is not https"));
        }
        let unreachable = |cause| IssuerError::new(url, format!("cannot be reached: {cause}"));
        let sent = async { request(self.client(url).await?).send().await }.await;
        let response = sent.map_err(|error| unreachable(root_cause(&error.without_url())))?;
        let status = response.status();
        let body = Limited::new(reqwest::Body::from(response), MAX_ANSWER_BYTES).collect().await;
        let body = body.map_err(|error| unreachable(root_cause(&*error)))?.to_bytes();
        Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
    }

    async fn client(&self, url: &Url) -> reqwest::Result<&Client> {
        let new = Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none());
        let (known, new) =
            if is_loopback(url) { (&self.direct, new.no_proxy()) } else { (&self.outward, new) };
        known.get_or_try_init(async || new.build()).await
    }
}
