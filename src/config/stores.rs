//! The settings of the task stores, of workspace archives, and of a cluster.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::secret::Secret;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tasks {
    pub store: StoreKind,
    pub keep_content: bool,
    pub redis: Redis,
    pub gcs: Gcs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StoreKind {
    #[default]
    Sqlite,
    Memory,
    Redis,
    Gcs,
}

impl StoreKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sqlite => "SQLite",
            Self::Memory => "Memory",
            Self::Redis => "Redis",
            Self::Gcs => "Google Cloud Storage",
        }
    }

    pub fn is_remote(self) -> bool {
        matches!(self, Self::Redis | Self::Gcs)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Redis {
    pub url: Secret,
    pub key_prefix: String,
    pub ttl_seconds: u32,
}

impl Default for Redis {
    fn default() -> Self {
        Self { url: Secret::default(), key_prefix: "a2a".to_owned(), ttl_seconds: 86_400 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gcs {
    pub bucket: String,
    pub prefix: String,
    pub key_file: PathBuf,
    /// Never implied, since looking for these may contact the cloud's metadata address.
    pub application_default: bool,
    pub endpoint: String,
    pub archive_workspace: bool,
    pub archive_history: bool,
    pub archive_max_bytes: u64,
    pub archive_exclude: Vec<String>,
}

impl Default for Gcs {
    fn default() -> Self {
        Self {
            bucket: String::new(),
            prefix: "tasks".to_owned(),
            key_file: PathBuf::new(),
            application_default: false,
            endpoint: String::new(),
            archive_workspace: false,
            archive_history: true,
            archive_max_bytes: 1 << 30,
            archive_exclude: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    pub redis_url: Secret,
    pub key_prefix: String,
    pub advertise_url: String,
    pub secret: Secret,
}

impl Default for Cluster {
    fn default() -> Self {
        let (redis_url, advertise_url, secret) = Default::default();
        Self { redis_url, key_prefix: "dsh-relay".to_owned(), advertise_url, secret }
    }
}

impl Cluster {
    pub fn is_on(&self) -> bool {
        !self.redis_url.is_empty()
    }
}
