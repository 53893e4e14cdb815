//! Requests to URLs that callers choose.

mod address;
mod fetch;
mod guard;
mod notify;
#[cfg(test)]
mod tests;

use std::time::Duration;

use url::{Host, Url};

use crate::text::root_cause;
pub use address::is_public;
pub use fetch::Fetcher;
pub use guard::Guard;
pub use notify::Notifier;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("only http and https URLs are taken")]
    Scheme,
    #[error("the address is private, and server.allow_private_urls is not set")]
    Private,
    #[error("there are more than {MAX_REDIRECTS} redirects")]
    Redirects,
    #[error("the files of this message are over limits.download_bytes")]
    TooLarge,
    #[error("it took more than {TIMEOUT:?}")]
    Timeout,
    #[error("the server answered {0}")]
    Status(reqwest::StatusCode),
    #[error("{0}")]
    Transport(String),
    #[error(transparent)]
    Disk(#[from] std::io::Error),
}

impl From<reqwest::Error> for FetchError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            Self::Timeout
        } else {
            Self::Transport(root_cause(&error.without_url()))
        }
    }
}

/// The URL without its credentials, query and fragment, fit to be shown.
pub fn without_secrets(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

pub fn is_loopback(url: &Url) -> bool {
    url.host().is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(ip) => ip.is_loopback(),
        Host::Ipv6(ip) => ip.to_canonical().is_loopback(),
    })
}

/// Whether nobody on the network can change what it answers.
pub fn is_tamper_proof(url: &Url) -> bool {
    url.scheme() == "https" || is_loopback(url)
}
