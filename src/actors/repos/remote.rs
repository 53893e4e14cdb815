//! Where a repository is fetched from, and what git may do to get there.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode_str;
use tokio::process::Command;
use url::Url;

use super::RepoError;
use crate::config::Repo;
use crate::git::{self, Git, GitError};
use crate::net::{Guard, without_secrets};

const SETTINGS: [(&str, &str); 8] = [
    // A redirect would take the token elsewhere, and pass the address guard by.
    ("http.followRedirects", "false"),
    ("http.lowSpeedLimit", "1000"),
    ("http.lowSpeedTime", "60"),
    // So that the store stays quick to measure and to copy.
    ("fetch.unpackLimit", "1"),
    // A context's commit must stay after a forced push.
    ("gc.pruneExpire", "never"),
    ("gc.autoDetach", "false"),
    ("maintenance.autoDetach", "false"),
    // The sandboxes' user reads it, whatever the umask.
    ("core.sharedRepository", "0644"),
];
/// git's settings for the variables that the relay's other requests follow.
const AUTHORITIES: [(&str, &str); 2] =
    [("SSL_CERT_FILE", "http.sslCAInfo"), ("SSL_CERT_DIR", "http.sslCAPath")];
const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];
/// GitHub wants this one for some tokens, and GitLab and Gitea take any.
const USER: &str = "x-access-token";

#[derive(Default)]
pub struct Remote {
    location: OsString,
    /// What the workspace gets as its origin.
    pub origin: Option<String>,
    protocol: &'static str,
    settings: Vec<(String, String)>,
    uses_proxy: bool,
    /// Kept out of errors, since a server may repeat them.
    secrets: Vec<String>,
    login_advice: String,
}

impl Remote {
    pub fn configured(repo: &Repo) -> Result<Self, RepoError> {
        let Some(url) = repo.web_url() else { return Ok(Self::file(repo.url.clone().into())) };
        let location = without_secrets(&url);
        let mut remote = Self {
            location: location.clone().into(),
            origin: Some(location),
            protocol: "https:http",
            uses_proxy: true,
            login_advice: "its entry of [[repos]] has no token_env".to_owned(),
            ..Self::default()
        };
        if !repo.token_env.is_empty() {
            let token = std::env::var(&repo.token_env).unwrap_or_default().trim().to_owned();
            if token.is_empty() {
                return Err(RepoError::NoToken(repo.token_env.clone()));
            }
            let user = Some(url.username()).filter(|user| !user.is_empty()).unwrap_or(USER);
            let login = STANDARD
                .encode(format!("{}:{token}", percent_decode_str(user).decode_utf8_lossy()));
            remote
                .settings
                .push(("http.extraHeader".into(), format!("Authorization: Basic {login}")));
            remote.secrets = vec![login, token];
            remote.login_advice = format!("check the token in {}", repo.token_env);
        }
        Ok(remote)
    }

    /// git connects only to the addresses that the guard has seen.
    pub async fn of_caller(url: &Url, guard: Guard) -> Result<Self, RepoError> {
        let written = |address: &IpAddr| match address {
            IpAddr::V4(address) => address.to_string(),
            IpAddr::V6(address) => format!("[{address}]"),
        };
        let addresses =
            Vec::from_iter(guard.addresses_of(url).await?.iter().map(written)).join(",");
        let port = url.port_or_known_default().unwrap_or_default();
        Ok(Self {
            location: url.as_str().into(),
            origin: Some(url.to_string()),
            protocol: "https",
            settings: vec![("http.curloptResolve".into(), format!("*:{port}:{addresses}"))],
            login_advice: "it does not exist, or is private and so needs an entry in [[repos]]"
                .into(),
            ..Self::default()
        })
    }

    /// A bundle, or a repository on this machine.
    pub fn file(path: PathBuf) -> Self {
        Self { location: path.into(), protocol: "file", ..Self::default() }
    }

    pub fn command(&self, git: &Git) -> Command {
        let fixed = SETTINGS.map(|(key, value)| (key.to_owned(), value.to_owned()));
        let of_variable = |(name, key): (_, &str)| Some((key.into(), std::env::var(name).ok()?));
        let authorities = AUTHORITIES.into_iter().filter_map(of_variable);
        let settings =
            Vec::from_iter(fixed.into_iter().chain(authorities).chain(self.settings.clone()));
        let mut command = git::isolate(git.command(), &settings);
        let passed = PROXY_VARIABLES.into_iter().filter(|_| self.uses_proxy).chain(["PATH"]);
        command.envs(passed.filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.env("GIT_ALLOW_PROTOCOL", self.protocol);
        command
    }

    /// The last options of a command, and the repository.
    pub fn arguments(&self) -> Vec<OsString> {
        // An admin has named it, so it may be another user's.
        let of_anyone = "--upload-pack=git -c 'safe.directory=*' upload-pack";
        let options = (self.protocol == "file").then_some(of_anyone).into_iter().chain(["--"]);
        options.map(Into::into).chain([self.location.clone()]).collect()
    }

    pub fn explain(&self, error: GitError) -> RepoError {
        let GitError::Failed(said) = error else { return error.into() };
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| said.contains(phrase));
        if says(&["could not read Username", "Authentication failed", "returned error: 403"]) {
            RepoError::Login(self.login_advice.clone())
        } else if says(&["returned error: 30"]) {
            RepoError::Redirect
        } else {
            GitError::Failed(self.secrets.iter().fold(said, |said, it| said.replace(it, "…")))
                .into()
        }
    }
}

/// Whether its server answers, and takes its token.
pub async fn check(git: &Git, repo: &Repo) -> Result<(), RepoError> {
    let remote = Remote::configured(repo)?;
    let mut command = remote.command(git);
    command.arg("ls-remote").args(remote.arguments()).arg("HEAD");
    git::bytes(&mut command).await.map(drop).map_err(|error| remote.explain(error))
}
