//! Downloads a file part's URL, within limits, and never from an address that is not allowed.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::CONTENT_TYPE;
use reqwest::redirect::Policy;
use url::{Host, Url};

use super::address::is_public;
use crate::text::root_cause;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("only http and https URLs are fetched")]
    Scheme,
    #[error("the address is private, and server.allow_private_urls is not set")]
    Private,
    #[error("there are more than {MAX_REDIRECTS} redirects")]
    Redirects,
    #[error("the files of this message are over limits.download_bytes")]
    TooLarge,
    #[error("the download took more than {TIMEOUT:?}")]
    Timeout,
    #[error("the server answered {0}")]
    Status(reqwest::StatusCode),
    #[error("{0}")]
    Transport(String),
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

#[derive(Debug)]
pub struct Download {
    pub bytes: Bytes,
    pub media_type: String,
}

#[derive(Clone, Copy)]
struct Guard {
    allows: fn(IpAddr) -> bool,
}

impl Guard {
    /// Covers literal addresses, which never reach the resolver.
    fn check(self, url: &Url) -> Result<(), FetchError> {
        match url.host() {
            _ if !matches!(url.scheme(), "http" | "https") => Err(FetchError::Scheme),
            Some(Host::Ipv4(address)) if !(self.allows)(address.into()) => Err(FetchError::Private),
            Some(Host::Ipv6(address)) if !(self.allows)(address.into()) => Err(FetchError::Private),
            _ => Ok(()),
        }
    }
}

/// Checking the very addresses that are then connected to leaves no room for DNS rebinding.
impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let allows = self.allows;
        Box::pin(async move {
            let found: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            if !found.iter().all(|address| allows(address.ip())) {
                return Err(FetchError::Private.into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

#[derive(Clone)]
pub struct Fetcher {
    http: reqwest::Client,
    guard: Guard,
}

impl Fetcher {
    pub fn new(allow_private: bool) -> reqwest::Result<Self> {
        Self::guarded(Guard { allows: if allow_private { |_| true } else { is_public } })
    }

    fn guarded(guard: Guard) -> reqwest::Result<Self> {
        let redirects = Policy::custom(move |hop| match guard.check(hop.url()) {
            Err(refused) => hop.error(refused),
            Ok(()) if hop.previous().len() > MAX_REDIRECTS => hop.error(FetchError::Redirects),
            Ok(()) => hop.follow(),
        });
        // A proxy would resolve names out of our sight.
        let http = reqwest::Client::builder()
            .no_proxy()
            .dns_resolver(Arc::new(guard))
            .redirect(redirects)
            .referer(false)
            .user_agent(concat!("dsh-relay/", env!("CARGO_PKG_VERSION")))
            .timeout(TIMEOUT)
            .build()?;
        Ok(Self { http, guard })
    }

    pub async fn fetch(&self, url: &Url, max_bytes: usize) -> Result<Download, FetchError> {
        self.guard.check(url)?;
        let mut response = self.http.get(url.clone()).send().await?;
        if !response.status().is_success() {
            return Err(FetchError::Status(response.status()));
        }
        if response.content_length().is_some_and(|length| length > max_bytes as u64) {
            return Err(FetchError::TooLarge);
        }
        let declared = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let media_type =
            declared.and_then(|value| value.split(';').next()).unwrap_or("").to_owned();
        let mut bytes = BytesMut::new();
        while let Some(chunk) = response.chunk().await? {
            if bytes.len() + chunk.len() > max_bytes {
                return Err(FetchError::TooLarge);
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(Download { bytes: bytes.freeze(), media_type })
    }
}

/// The URL without its credentials, query and fragment, fit to be shown.
pub fn without_secrets(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};

    use super::*;

    /// Redirects to whatever follows the `?`, and otherwise serves five bytes.
    fn redirector() -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let respond = async |request: HttpRequest| match request.query_string() {
            "" => HttpResponse::Ok().body("bytes"),
            target => HttpResponse::Found().insert_header(("location", target)).finish(),
        };
        let server = HttpServer::new(move || App::new().default_service(web::to(respond)));
        actix::spawn(server.workers(1).disable_signals().listen(listener).unwrap().run());
        port
    }

    async fn outcome(fetcher: &Fetcher, url: &str, max_bytes: usize) -> String {
        match fetcher.fetch(&url.parse().unwrap(), max_bytes).await {
            Ok(download) => String::from_utf8(download.bytes.into()).unwrap(),
            Err(error) => error.to_string(),
        }
    }

    #[actix::test]
    async fn every_hop_is_checked() {
        let port = redirector();
        // One loopback address plays the public internet, and the others the private network.
        let fetcher = Fetcher::guarded(Guard { allows: |ip| ip == Ipv4Addr::LOCALHOST }).unwrap();
        let here = format!("http://127.0.0.1:{port}/");
        assert_eq!(outcome(&fetcher, &format!("{here}?{here}"), 5).await, "bytes");
        for private in ["127.0.0.2", "[::1]", "0x7f000002"] {
            let url = format!("{here}?http://{private}:{port}/");
            assert!(outcome(&fetcher, &url, 5).await.contains("is private"), "{private}");
        }
        assert_eq!(outcome(&fetcher, &format!("{here}{}", "?/".repeat(5)), 5).await, "bytes");
        assert!(
            outcome(&fetcher, &format!("{here}{}", "?/".repeat(6)), 5).await.contains("redirects")
        );
        assert!(outcome(&fetcher, &here, 4).await.contains("download_bytes"));
    }

    #[actix::test]
    async fn a_name_is_judged_by_what_it_resolves_to() {
        let url = format!("http://localhost:{}/", redirector());
        assert!(outcome(&Fetcher::new(false).unwrap(), &url, 5).await.contains("is private"));
        assert_eq!(outcome(&Fetcher::new(true).unwrap(), &url, 5).await, "bytes");
    }
}
