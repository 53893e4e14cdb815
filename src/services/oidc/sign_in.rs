//! The console's sign-in, by authorization code with PKCE.
//!
//! The page keeps the verifier and the tokens. The relay redeems the code for it, so the issuer need not allow the
//! console's origin, and a client secret stays out of the browser.

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use url::{Url, form_urlencoded};

use super::issuer::{Issuer, IssuerError};
use super::token::TokenError;
use crate::config::{LiveSettings, Oidc};
use crate::text::excerpt;

/// Anyone can make the relay call the issuer. They take turns, since one person could use up a rate.
const GRANTS_AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct SignIn {
    issuer: Issuer,
    settings: LiveSettings,
    places: Arc<Semaphore>,
}

#[derive(Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum Grant {
    Code { code: String, verifier: String, redirect_uri: String },
    Refresh { refresh_token: String },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tokens {
    token: String,
    refresh_token: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum SignInError {
    #[error("the console has no sign-in by OIDC (auth.oidc.client_id)")]
    Off,
    #[error("too many sign-ins are waiting for the issuer")]
    TooFast,
    #[error(transparent)]
    Issuer(#[from] IssuerError),
    #[error("the issuer publishes no {0}")]
    Endpoint(&'static str),
    #[error("the issuer refuses the sign-in: {0}")]
    Refused(String),
    #[error("the issuer's token is of no use here, since {0}")]
    Token(#[from] TokenError),
}

impl SignIn {
    pub fn new(issuer: Issuer, settings: LiveSettings) -> Self {
        Self { issuer, settings, places: Arc::new(Semaphore::new(GRANTS_AT_ONCE)) }
    }

    pub fn is_on(&self) -> bool {
        self.oidc().is_ok()
    }

    /// The page adds its own address, a state and the challenge.
    pub async fn authorization_url(&self) -> Result<Url, SignInError> {
        let oidc = self.oidc()?;
        let endpoint = self.issuer.published(&oidc).await?.authorization_endpoint.clone();
        let endpoint = endpoint.filter(crate::net::is_tamper_proof);
        let mut url = endpoint.ok_or(SignInError::Endpoint("authorization_endpoint"))?;
        url.query_pairs_mut()
            .extend_pairs([
                ("response_type", "code"),
                ("client_id", &oidc.client_id),
                ("scope", &oidc.scopes.join(" ")),
            ])
            .extend_pairs(parameters(&oidc));
        Ok(url)
    }

    pub async fn redeem(&self, grant: Grant) -> Result<Tokens, SignInError> {
        #[derive(Default, Deserialize)]
        struct Answer {
            access_token: Option<String>,
            id_token: Option<String>,
            refresh_token: Option<String>,
            error: Option<String>,
        }
        let oidc = self.oidc()?;
        let _place =
            timeout(PATIENCE, self.places.acquire()).await.map_err(|_| SignInError::TooFast)?;
        let url = self.issuer.published(&oidc).await?.token_endpoint.clone();
        let url = url.ok_or(SignInError::Endpoint("token_endpoint"))?;
        let (status, answer) = self
            .issuer
            .call(&url, |client| {
                let request = client
                    .post(url.clone())
                    .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
                let encoded = |text: &str| {
                    String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()))
                };
                match oidc.client_secret.expose() {
                    "" => request,
                    secret => request.basic_auth(encoded(&oidc.client_id), Some(encoded(secret))),
                }
                .body(form(&grant, &oidc))
            })
            .await?;
        if status.is_server_error() {
            return Err(IssuerError::new(&url, format!("answers {status}")).into());
        }
        let Answer { access_token, id_token, refresh_token, error } =
            serde_json::from_value(answer).unwrap_or_default();
        // With the client's id as the audience, the access token may be for the issuer's own use.
        let token =
            if oidc.audience == oidc.client_id { id_token.or(access_token) } else { access_token };
        let refused =
            || SignInError::Refused(excerpt(&error.unwrap_or(status.to_string()), 100).into());
        let token = token.ok_or_else(refused)?;
        self.issuer.verify(&token, &oidc).await?;
        Ok(Tokens { token, refresh_token })
    }

    fn oidc(&self) -> Result<Oidc, SignInError> {
        Some(self.settings.borrow().auth.oidc.clone())
            .filter(|oidc| !oidc.client_id.is_empty())
            .ok_or(SignInError::Off)
    }
}

/// By default, an audience that is a web URL or a URN is asked for as RFC 8707 says.
fn parameters(oidc: &Oidc) -> Vec<(String, String)> {
    let is_resource = Url::parse(&oidc.audience)
        .is_ok_and(|url| matches!(url.scheme(), "http" | "https" | "urn"));
    match &oidc.parameters {
        Some(chosen) => Vec::from_iter(chosen.clone()),
        None => Vec::from_iter(is_resource.then(|| ("resource".to_owned(), oidc.audience.clone()))),
    }
}

fn form(grant: &Grant, oidc: &Oidc) -> String {
    let mut form = form_urlencoded::Serializer::new(String::new());
    match grant {
        Grant::Code { code, verifier, redirect_uri } => {
            form.append_pair("grant_type", "authorization_code").extend_pairs([
                ("code", code),
                ("code_verifier", verifier),
                ("redirect_uri", redirect_uri),
            ])
        }
        Grant::Refresh { refresh_token } => form
            .append_pair("grant_type", "refresh_token")
            .append_pair("refresh_token", refresh_token),
    };
    let resource = parameters(oidc).into_iter().filter(|(name, _)| name == "resource");
    // A client with a secret is named in the header.
    let client = oidc.client_secret.is_empty().then_some(("client_id", &oidc.client_id));
    form.extend_pairs(client).extend_pairs(resource).finish()
}
