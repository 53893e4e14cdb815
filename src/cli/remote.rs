//! A running relay, as the commands that talk to one see it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response};
use serde::Deserialize;
use url::Url;

use crate::config::Config;
use crate::text::root_cause;

/// The relay sends something every two seconds, once it has fetched a message's file URLs.
const READ_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Location {
    /// The relay [default: server.host and server.port of the settings]
    #[arg(long, env = "DSH_RELAY_URL")]
    url: Option<Url>,
    /// One of the relay's tokens. Other users can see a flag, so prefer the variable
    #[arg(long, env = "DSH_RELAY_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("cannot reach the relay at {url}: {cause}. Is it running? --url names another")]
    Unreachable { url: String, cause: String },
    #[error("the relay needs a valid token; set DSH_RELAY_TOKEN or pass --token")]
    Token,
    #[error("{0}")]
    Refused(String),
}

/// The part that the relay's two forms of error have in common.
#[derive(Deserialize)]
pub struct Problem {
    pub message: String,
}

pub struct Remote {
    http: reqwest::Client,
    base: String,
    token: Option<String>,
    pub a2a_path: String,
}

impl Remote {
    pub fn new(arguments: Location, config: &Config) -> Result<Self, RemoteError> {
        let port = config.server.port;
        let base = match (arguments.url, config.server.host.parse::<IpAddr>()) {
            (Some(url), _) => url.as_str().trim_end_matches('/').to_owned(),
            (None, Ok(ip)) => {
                format!("http://{}", SocketAddr::new(crate::app::startup::reachable(ip), port))
            }
            (None, _) => format!("http://{}:{port}", config.server.host),
        };
        let mut http = reqwest::Client::builder().read_timeout(READ_TIMEOUT);
        if base.starts_with("http://") {
            // A proxy from the environment would see the token, and cannot reach our loopback.
            http = http.no_proxy();
        }
        let http = http.build().map_err(|error| RemoteError::Refused(root_cause(&error)))?;
        Ok(Self { http, base, token: arguments.token, a2a_path: config.a2a.base_path.clone() })
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.base));
        match &self.token {
            Some(token) => request.bearer_auth(token.trim()),
            None => request,
        }
    }

    /// Sends the request, and turns any status but success into an error.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, RemoteError> {
        #[derive(Deserialize)]
        struct Body {
            error: Problem,
        }
        let response = request.send().await.map_err(|error| self.unreachable(&error))?;
        match response.status() {
            status if status.is_success() => Ok(response),
            reqwest::StatusCode::UNAUTHORIZED => Err(RemoteError::Token),
            status => Err(RemoteError::Refused(match response.json::<Body>().await {
                Ok(body) => body.error.message,
                Err(_) => format!("{} answered {status}; is that a dsh-relay?", self.base),
            })),
        }
    }

    pub fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> RemoteError {
        RemoteError::Unreachable { url: self.base.clone(), cause: root_cause(error) }
    }
}
