//! A running relay, as the commands that talk to one see it.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::a2a::Version;
use crate::config::{self, Config, ConfigError};
use crate::domain::context::is_plain_id;
use crate::ids::AgentId;
use crate::services::a2a::{AGENTS_PATH, agent_path};
use crate::services::access::Unknown;
use crate::text::root_cause;

/// The relay sends something every two seconds, once it has fetched a message's file URLs.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const UPLOAD_TIMEOUT: Duration = Duration::from_hours(2);

#[derive(clap::Args)]
pub struct Location {
    /// The relay, or one of its agents [default: server.host and server.port of the settings]
    #[arg(long, env = "DSH_RELAY_URL", global = true)]
    url: Option<Url>,
    /// One of the relay's tokens. Other users can see a flag, so prefer the variable
    #[arg(long, env = "DSH_RELAY_TOKEN", hide_env_values = true, global = true)]
    token: Option<String>,
}

impl Location {
    pub fn is_from_settings(&self) -> bool {
        self.url.is_none()
    }
}

#[derive(clap::Args)]
pub struct AgentLocation {
    /// The agent's id [default: the one that --url names, or else "default"]
    #[arg(long, value_name = "ID", value_parser = agent_id, global = true)]
    agent: Option<AgentId>,
    #[command(flatten)]
    relay: Location,
}

pub fn agent_id(text: &str) -> Result<AgentId, &'static str> {
    is_plain_id(text).then(|| AgentId::new(text)).ok_or("an id has only A-Z, a-z, 0-9, - and _")
}

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(
        "the certificate of {url} is not accepted: {cause}. For a private authority, set SSL_CERT_FILE to its certificate"
    )]
    Certificate { url: String, cause: String },
    #[error("cannot reach the relay at {url}: {cause}. Is it running? --url names another")]
    Unreachable { url: String, cause: String },
    /// With the relay's own words, if it says more than that.
    #[error("the relay needs a valid token; set DSH_RELAY_TOKEN or pass --token{0}")]
    Token(String),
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
    a2a_path: String,
    /// For a relay that has another `a2a.base_path` than we know of. It is set once that has shown.
    other_path: Option<OnceLock<String>>,
}

impl Remote {
    pub fn of_agent(
        arguments: AgentLocation,
        config_file: Option<&Path>,
    ) -> Result<Self, RemoteError> {
        let remote = Self::new(arguments.relay, config_file)?;
        Ok(match arguments.agent {
            Some(agent) => {
                Self { a2a_path: agent_path(agent.as_str()), other_path: None, ..remote }
            }
            None => remote,
        })
    }

    pub fn new(arguments: Location, config_file: Option<&Path>) -> Result<Self, RemoteError> {
        let config = match config::load(config_file) {
            // With --url, a config.toml that happens to be here may be another program's.
            Err(_) if arguments.url.is_some() && config_file.is_none() => Config::default(),
            loaded => loaded?,
        };
        let port = config.server.port;
        let (base, named_path) = match (&arguments.url, config.server.host.parse::<IpAddr>()) {
            (Some(url), _) => split_url(url, &config.a2a.base_path),
            (None, Ok(ip)) => (
                format!("http://{}", crate::app::startup::reachable(SocketAddr::new(ip, port))),
                None,
            ),
            (None, _) => (format!("http://{}:{port}", config.server.host), None),
        };
        let http = client(&base, READ_TIMEOUT)?;
        let other_path = named_path.is_none().then(OnceLock::new);
        let a2a_path = named_path.unwrap_or(config.a2a.base_path);
        Ok(Self { http, base, token: arguments.token, a2a_path, other_path })
    }

    /// Where the agent's A2A routes are.
    pub fn a2a_path(&self) -> &str {
        self.other_path.as_ref().and_then(OnceLock::get).unwrap_or(&self.a2a_path)
    }

    /// One that is right whatever `a2a.base_path` the relay has.
    pub fn agent_path(&self) -> String {
        match self.other_path {
            Some(_) => agent_path(AgentId::Default.as_str()),
            None => self.a2a_path.clone(),
        }
    }

    /// Posts to the agent's JSON-RPC.
    pub async fn call(&self, body: &impl Serialize) -> Result<Response, RemoteError> {
        let post = || {
            self.request(Method::POST, self.a2a_path()).header(Version::HEADER, "1.0").json(body)
        };
        let response = post().send().await.map_err(|error| self.unreachable(&error))?;
        let default_path = || agent_path(AgentId::Default.as_str());
        if response.status() == StatusCode::NOT_FOUND
            && self.other_path.as_ref().is_some_and(|other| other.set(default_path()).is_ok())
        {
            return self.send(post()).await;
        }
        self.check(response).await
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.request_by(&self.http, method, path)
    }

    /// For one whose body takes long to send, which counts as waiting for the answer.
    pub fn slow_request(&self, method: Method, path: &str) -> Result<RequestBuilder, RemoteError> {
        Ok(self.request_by(&client(&self.base, UPLOAD_TIMEOUT)?, method, path))
    }

    fn request_by(&self, http: &reqwest::Client, method: Method, path: &str) -> RequestBuilder {
        let request = http.request(method, format!("{}{path}", self.base));
        match &self.token {
            Some(token) => request.bearer_auth(token.trim()),
            None => request,
        }
    }

    /// Sends the request, and turns any status but success into an error.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, RemoteError> {
        self.check(request.send().await.map_err(|error| self.unreachable(&error))?).await
    }

    async fn check(&self, response: Response) -> Result<Response, RemoteError> {
        #[derive(Deserialize)]
        struct Body {
            error: Problem,
        }
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED => {
                let said = response.json::<Body>().await.ok().map(|body| body.error.message);
                let cause = said.filter(|said| *said != Unknown::Token.to_string());
                Err(RemoteError::Token(
                    cause.map(|cause| format!(" ({cause})")).unwrap_or_default(),
                ))
            }
            status => Err(RemoteError::Refused(match response.json::<Body>().await {
                Ok(body) => body.error.message,
                Err(_) => format!("{} answered {status}; is that a dsh-relay?", self.base),
            })),
        }
    }

    pub fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> RemoteError {
        match (self.base.clone(), root_cause(error)) {
            (url, cause) if cause.contains("certificate") => {
                RemoteError::Certificate { url, cause }
            }
            (url, cause) => RemoteError::Unreachable { url, cause },
        }
    }
}

fn client(base: &str, patience: Duration) -> Result<reqwest::Client, RemoteError> {
    let mut http = reqwest::Client::builder().read_timeout(patience);
    if base.starts_with("http://") {
        // A proxy from the environment would see the token, and cannot reach our loopback.
        http = http.no_proxy();
    }
    http.build().map_err(|error| RemoteError::Refused(root_cause(&error)))
}

/// The relay's own URL, and the path of an agent if the URL ends in one.
fn split_url(url: &Url, base_path: &str) -> (String, Option<String>) {
    let (whole, path) = (url.as_str().trim_end_matches('/'), url.path().trim_end_matches('/'));
    let of_agent = path.rsplit_once('/').filter(|(before, _)| before.ends_with(AGENTS_PATH));
    let of_agent = of_agent.map(|(_, id)| agent_path(id));
    let mut known = [base_path.to_owned(), config::A2a::default().base_path].into_iter();
    let named = of_agent.or_else(|| known.find(|known| path.ends_with(known)));
    (whole.strip_suffix(named.as_deref().unwrap_or_default()).unwrap_or(whole).to_owned(), named)
}
