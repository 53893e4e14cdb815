//! The settings of the journal and of what reads it. SIGHUP reloads these.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Config;
use crate::secret::Secret;

impl Config {
    /// These settings, with the tokens and the sinks of `newer`.
    pub fn with_reloadable(&self, newer: &Self) -> Self {
        let Self { journal, mirror, auth, .. } = newer.clone();
        let mut merged = Self { journal, mirror, ..self.clone() };
        merged.auth.tokens = auth.tokens;
        merged
    }

    pub fn exports_traces(&self) -> bool {
        false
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
