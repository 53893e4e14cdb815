//! The settings. Every key has a default, and `config.toml` in the repository shows them all.

mod agents;
mod auth;
mod check;
mod check_agents;
mod check_auth;
mod load;
mod or_empty;
mod repos;
mod rules;
mod sandbox;
mod sinks;
mod split;
mod stores;

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::secret::Secret;
pub use agents::*;
pub use auth::*;
pub use load::{ConfigError, DEFAULT_FILE, load};
pub use repos::Repo;
pub use rules::{Rule, RuleDecision};
pub use sandbox::{HostRule, MAX_LOOPBACK_HOSTS, Sandbox};
pub use sinks::*;
pub use split::{Frozen, LiveSettings, Reloadable};
pub use stores::*;

/// The settings file. A running relay holds it as [`Frozen`] and [`Reloadable`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The file that these were read from, whether or not it exists.
    #[serde(skip)]
    pub file: PathBuf,
    pub data_dir: PathBuf,
    pub server: Server,
    pub grpc: Grpc,
    pub dsh: Dsh,
    pub workers: Workers,
    pub agent: Agent,
    pub agents: Vec<Agent>,
    pub providers: Providers,
    pub repos: Vec<Repo>,
    pub a2a: A2a,
    pub tasks: Tasks,
    pub cluster: Cluster,
    pub journal: Journal,
    pub retention: Retention,
    pub mirror: Mirror,
    pub langfuse: Langfuse,
    pub otlp: Otlp,
    pub traces: Traces,
    pub limits: Limits,
    pub auth: Auth,
    pub log: Log,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub host: String,
    pub port: u16,
    pub public_url: String,
    pub allowed_origins: Vec<String>,
    pub allow_private_urls: bool,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".to_owned(),
            port: 41241,
            public_url: String::new(),
            allowed_origins: Vec::new(),
            allow_private_urls: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grpc {
    /// `None` is off.
    pub port: Option<u16>,
    pub public_url: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dsh {
    pub enabled: bool,
    pub follow: bool,
    pub command: PathBuf,
    pub install: bool,
    pub home: PathBuf,
    pub url: Secret,
    #[serde(with = "humantime_serde")]
    pub outage_timeout: Duration,
}

impl Default for Dsh {
    fn default() -> Self {
        Self {
            enabled: true,
            follow: true,
            command: PathBuf::new(),
            install: true,
            home: PathBuf::new(),
            url: Secret::default(),
            outage_timeout: Duration::from_mins(5),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workers {
    pub max: usize,
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub linger: Duration,
    #[serde(with = "humantime_serde")]
    pub hang_timeout: Duration,
    pub recent_sessions: usize,
    pub replace_after_sessions: usize,
    pub replace_above_bytes: u64,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            max: 8,
            idle_timeout: Duration::from_mins(10),
            linger: Duration::ZERO,
            hang_timeout: Duration::from_secs(45),
            recent_sessions: 32,
            replace_after_sessions: 2000,
            replace_above_bytes: 2 << 30,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct A2a {
    pub base_path: String,
    pub style: Style,
}

impl Default for A2a {
    fn default() -> Self {
        Self { base_path: "/a2a".to_owned(), style: Style::Standard }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Style {
    Standard,
    /// What clients of the dsh-a2a plugin expect.
    Plugin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub body_bytes: usize,
    pub body_memory_bytes: usize,
    pub open_streams: usize,
    pub open_webhooks: usize,
    pub live_sessions: usize,
    pub queued_tasks: usize,
    pub requests_per_minute: u32,
    pub running_tasks: usize,
    pub open_sockets: usize,
    pub socket_buffer_bytes: usize,
    pub download_bytes: usize,
    pub inline_file_bytes: usize,
    pub presented_file_bytes: usize,
    pub repo_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_bytes: 32 << 20,
            body_memory_bytes: 96 << 20,
            open_streams: 16_384,
            open_webhooks: 64,
            live_sessions: 16_384,
            queued_tasks: 100,
            requests_per_minute: 60_000,
            running_tasks: 1000,
            open_sockets: 4096,
            socket_buffer_bytes: 16 << 20,
            download_bytes: 64 << 20,
            inline_file_bytes: 256 << 10,
            presented_file_bytes: 1 << 30,
            repo_bytes: 4 << 30,
        }
    }
}

/// `None` keeps for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    #[serde(with = "or_empty")]
    pub tasks: Option<humantime_serde::Serde<Duration>>,
    #[serde(with = "or_empty")]
    pub workspaces: Option<humantime_serde::Serde<Duration>>,
    #[serde(with = "or_empty")]
    pub audit: Option<humantime_serde::Serde<Duration>>,
}

impl Retention {
    pub fn or(self, other: Self) -> Self {
        Self {
            tasks: self.tasks.or(other.tasks),
            workspaces: self.workspaces.or(other.workspaces),
            audit: self.audit.or(other.audit),
        }
    }

    /// Elsewhere 0 often means no limit, and here it would remove everything.
    pub fn has_zero(self) -> bool {
        [self.tasks, self.workspaces, self.audit].iter().flatten().any(|time| time.is_zero())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub level: String,
    pub format: LogFormat,
}

impl Default for Log {
    fn default() -> Self {
        Self { level: "info".to_owned(), format: LogFormat::Text }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}
