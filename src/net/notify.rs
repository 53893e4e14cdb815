//! Posts a push notification, never to an address that is not allowed.

use reqwest::RequestBuilder;
use reqwest::dns::Resolve;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};
use url::Url;

use super::FetchError;
use super::guard::Guard;
use crate::a2a::push::PushConfig;

const TOKEN_HEADER: &str = "X-A2A-Notification-Token";

#[derive(Clone)]
pub struct Notifier {
    http: reqwest::Client,
    guard: Guard,
}

impl Notifier {
    pub fn new(allow_private: bool) -> reqwest::Result<Self> {
        Self::guarded(Guard::new(allow_private))
    }

    pub(super) fn guarded(guard: Guard) -> reqwest::Result<Self> {
        // The other redirects turn a POST into a GET, whose success would mean nothing.
        Ok(Self { http: guard.client(|status| matches!(status.as_u16(), 307 | 308))?, guard })
    }

    /// Refuses at once what [`Self::post`] would refuse. A name that does not resolve now may later.
    pub async fn check(&self, url: &Url) -> Result<(), FetchError> {
        self.guard.check(url)?;
        let Some(name) = url.domain().and_then(|name| name.parse().ok()) else { return Ok(()) };
        match self.guard.resolve(name).await {
            Err(error) if error.is::<FetchError>() => Err(FetchError::Private),
            _ => Ok(()),
        }
    }

    pub async fn post(
        &self,
        config: &PushConfig,
        media_type: &str,
        add_body: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<(), FetchError> {
        let url = Url::parse(config.url.expose()).map_err(|_| FetchError::Scheme)?;
        self.guard.check(&url)?;
        let mut request = add_body(self.http.post(url).header(CONTENT_TYPE, media_type));
        if let Some(authorization) = config.authorization() {
            request = request.header(AUTHORIZATION, authorization);
        }
        if !config.token.is_empty() {
            request = request.header(TOKEN_HEADER, config.token.expose());
        }
        match request.send().await?.status() {
            status if status.is_success() => Ok(()),
            status => Err(FetchError::Status(status)),
        }
    }
}
