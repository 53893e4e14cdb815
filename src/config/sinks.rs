//! The settings of the journal and of what reads it. SIGHUP reloads these.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Config;
use crate::secret::Secret;

impl Config {
    /// Langfuse's own variables fill the keys that are empty.
    pub(super) fn take_langfuse_variables(&mut self, variable: impl Fn(&str) -> Option<String>) {
        let variable = |name| {
            variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let Self { langfuse, traces, .. } = self;
        for (key, name) in [
            (&mut langfuse.public_key, "LANGFUSE_PUBLIC_KEY"),
            (&mut langfuse.secret_key, "LANGFUSE_SECRET_KEY"),
        ] {
            if key.is_empty() {
                *key = Secret::new(variable(name).unwrap_or_default());
            }
        }
        let base_url = variable("LANGFUSE_BASE_URL").or(variable("LANGFUSE_HOST"));
        for (key, value) in [
            (&mut langfuse.base_url, base_url.or(Some("https://cloud.langfuse.com".to_owned()))),
            (&mut traces.user_id, variable("LANGFUSE_USER_ID")),
            (&mut traces.environment, variable("LANGFUSE_TRACING_ENVIRONMENT")),
            (&mut traces.release, variable("LANGFUSE_RELEASE")),
        ] {
            if key.is_empty() {
                *key = value.unwrap_or_default();
            }
        }
        langfuse.enabled &= !variable("LANGFUSE_TRACING_ENABLED")
            .is_some_and(|value| value == "0" || value.eq_ignore_ascii_case("false"));
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Journal {
    #[serde(with = "humantime_serde")]
    pub retain: Duration,
    #[serde(with = "humantime_serde")]
    pub gap_timeout: Duration,
    pub max_bytes: u64,
}

impl Default for Journal {
    fn default() -> Self {
        Self {
            retain: Duration::from_hours(30 * 24),
            gap_timeout: Duration::from_mins(10),
            max_bytes: 20 << 30,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mirror {
    pub enabled: bool,
    pub url: Secret,
}

impl Default for Mirror {
    fn default() -> Self {
        Self { enabled: true, url: Secret::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Langfuse {
    pub enabled: bool,
    pub public_key: Secret,
    pub secret_key: Secret,
    pub base_url: String,
}

impl Default for Langfuse {
    fn default() -> Self {
        Self {
            enabled: true,
            public_key: Secret::default(),
            secret_key: Secret::default(),
            base_url: String::new(),
        }
    }
}

impl Langfuse {
    pub fn is_on(&self) -> bool {
        self.enabled && !self.public_key.is_empty() && !self.secret_key.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Otlp {
    pub endpoint: String,
    pub headers: BTreeMap<String, Secret>,
}

impl Otlp {
    /// An endpoint without a path gets the usual one.
    pub fn traces_url(&self) -> String {
        let bare = url::Url::parse(&self.endpoint).ok().filter(|url| url.path() == "/");
        bare.and_then(|url| url.join("v1/traces").ok())
            .map_or_else(|| self.endpoint.clone(), String::from)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traces {
    pub trace_name: String,
    pub capture_content: bool,
    pub max_payload_bytes: usize,
    pub redact_fields: Vec<String>,
    pub tags: Vec<String>,
    pub user_id: String,
    pub environment: String,
    pub release: String,
    #[serde(with = "humantime_serde")]
    pub abandon_after: Duration,
    /// By model.
    pub prices: BTreeMap<String, Price>,
}

impl Default for Traces {
    fn default() -> Self {
        Self {
            trace_name: "dsh-turn".to_owned(),
            capture_content: true,
            max_payload_bytes: 256 << 10,
            redact_fields: Vec::new(),
            tags: Vec::new(),
            user_id: String::new(),
            environment: String::new(),
            release: String::new(),
            // Longer than an approval may wait.
            abandon_after: Duration::from_hours(25),
            prices: BTreeMap::new(),
        }
    }
}

/// For a million tokens. Cached input costs as much as other input unless it has a price.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    pub cache_read: Option<f64>,
    pub cache_write: Option<f64>,
}

impl Price {
    pub fn of_cache_read(&self) -> f64 {
        self.cache_read.unwrap_or(self.input)
    }

    pub fn of_cache_write(&self) -> f64 {
        self.cache_write.unwrap_or(self.input)
    }
}
