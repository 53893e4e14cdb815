//! Keeps an HTTP client off the addresses that are not allowed, at every hop.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use reqwest::StatusCode;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use url::{Host, Url};

use super::address::is_public;
use super::{FetchError, MAX_REDIRECTS, TIMEOUT};

#[derive(Clone, Copy)]
pub struct Guard {
    pub allows: fn(IpAddr) -> bool,
}

impl Guard {
    pub fn new(allow_private: bool) -> Self {
        Self { allows: if allow_private { |_| true } else { is_public } }
    }

    /// Check a URL before giving it to this client.
    pub fn client(self, follows: fn(StatusCode) -> bool) -> reqwest::Result<reqwest::Client> {
        let redirects = Policy::custom(move |hop| match self.check(hop.url()) {
            Err(refused) => hop.error(refused),
            Ok(()) if hop.previous().len() > MAX_REDIRECTS => hop.error(FetchError::Redirects),
            Ok(()) if follows(hop.status()) => hop.follow(),
            Ok(()) => hop.stop(),
        });
        // A proxy would resolve names out of our sight.
        reqwest::Client::builder()
            .no_proxy()
            .dns_resolver(Arc::new(self))
            .redirect(redirects)
            .referer(false)
            .user_agent(concat!("dsh-relay/", env!("CARGO_PKG_VERSION")))
            .timeout(TIMEOUT)
            .build()
    }

    /// Covers literal addresses, which never reach the resolver.
    pub fn check(self, url: &Url) -> Result<(), FetchError> {
        match url.host() {
            _ if !matches!(url.scheme(), "http" | "https") => Err(FetchError::Scheme),
            Some(Host::Ipv4(address)) if !(self.allows)(address.into()) => Err(FetchError::Private),
            Some(Host::Ipv6(address)) if !(self.allows)(address.into()) => Err(FetchError::Private),
            _ => Ok(()),
        }
    }

    /// For another program, which must then connect to no other.
    pub async fn addresses_of(self, url: &Url) -> Result<Vec<IpAddr>, FetchError> {
        self.check(url)?;
        let found =
            self.look_up(url.host_str().unwrap_or_default().trim_matches(['[', ']'])).await?;
        Ok(found.iter().map(SocketAddr::ip).collect())
    }

    async fn look_up(self, host: &str) -> Result<Vec<SocketAddr>, FetchError> {
        let found = tokio::net::lookup_host((host, 0)).await;
        let found =
            Vec::from_iter(found.map_err(|error| FetchError::Transport(error.to_string()))?);
        match found.iter().all(|address| (self.allows)(address.ip())) {
            true => Ok(found),
            false => Err(FetchError::Private),
        }
    }
}

/// Checking the very addresses that are then connected to leaves no room for DNS rebinding.
impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = *self;
        Box::pin(
            async move { Ok(Box::new(guard.look_up(name.as_str()).await?.into_iter()) as Addrs) },
        )
    }
}
