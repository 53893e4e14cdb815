//! Who may call, and within which limits. SIGHUP reloads the tokens and OIDC.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use serde::{Deserialize, Deserializer, Serialize};
use sha2::{Digest, Sha256};

use crate::ids::{AgentId, CallerId};
use crate::secret::Secret;
use crate::time::Timestamp;

/// Begins the name of every OIDC caller, and of no token while OIDC is on.
pub const OIDC_PREFIX: &str = "oidc:";
/// Begins each token that the relay makes, so that people and secret scanners can tell what it is.
pub const TOKEN_PREFIX: &str = "dshr_";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Auth {
    pub proxy_authenticates: bool,
    pub allow_agents: bool,
    pub tokens: Vec<Token>,
    pub oidc: Oidc,
}

impl Auth {
    /// Everyone is then the anonymous caller.
    pub fn is_open(&self) -> bool {
        self.tokens.is_empty() && !self.oidc.is_on()
    }

    /// `None` for a caller whom these settings do not know. Tokens with one name share the lowest of their budgets.
    pub fn budget_of(&self, caller: &CallerId) -> Option<Budget> {
        let name = caller.name()?;
        match name.strip_prefix(OIDC_PREFIX).filter(|_| self.oidc.is_on()) {
            Some(name) => Some(*self.oidc.budgets.get(name).unwrap_or(&self.oidc.budget)),
            None => {
                let own = self.tokens.iter().filter(|token| token.name == name);
                own.map(|token| token.budget).reduce(Budget::lowest)
            }
        }
    }

    pub fn has_budgets(&self) -> bool {
        let of_tokens = self.tokens.iter().map(|token| &token.budget);
        of_tokens.chain([&self.oidc.budget]).chain(self.oidc.budgets.values()).any(Budget::is_set)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with name, and token or token_sha256")]
pub struct Token {
    pub name: String,
    #[serde(default)]
    pub token: Secret,
    /// In hex.
    #[serde(default)]
    pub token_sha256: Secret,
    #[serde(default)]
    pub role: Role,
    #[serde(default, deserialize_with = "point_in_time")]
    pub expires: Option<Timestamp>,
    /// `None` is all.
    pub agents: Option<Vec<AgentId>>,
    #[serde(default)]
    pub unattended: bool,
    #[serde(default)]
    pub limits: TokenLimits,
    #[serde(default)]
    pub budget: Budget,
}

impl Token {
    /// `None` if `token_sha256` is no such hash.
    pub fn digest(&self) -> Option<[u8; 32]> {
        match self.token.is_empty() {
            true => hex::FromHex::from_hex(self.token_sha256.expose()).ok(),
            false => Some(Sha256::digest(self.token.expose()).into()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    Client,
    Admin,
    Webhook,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Admin => "admin",
            Self::Webhook => "webhook",
        }
    }
}

/// Each takes the place of the key of `[limits]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TokenLimits {
    pub requests_per_minute: Option<NonZeroU32>,
    pub running_tasks: Option<NonZeroU32>,
}

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    pub tokens_per_task: Option<u64>,
    pub tokens_per_day: Option<u64>,
    pub usd_per_month: Option<f64>,
}

impl Budget {
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    /// Whether it has a limit on more than one task.
    pub fn counts_all_work(&self) -> bool {
        self.tokens_per_day.is_some() || self.usd_per_month.is_some()
    }

    fn lowest(self, other: Self) -> Self {
        Self {
            tokens_per_task: self.tokens_per_task.into_iter().chain(other.tokens_per_task).min(),
            tokens_per_day: self.tokens_per_day.into_iter().chain(other.tokens_per_day).min(),
            usd_per_month: self
                .usd_per_month
                .into_iter()
                .chain(other.usd_per_month)
                .reduce(f64::min),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Oidc {
    pub issuer: String,
    pub audience: String,
    pub name_claim: String,
    pub roles: Vec<RoleMapping>,
    /// Of each caller.
    pub budget: Budget,
    /// In its place, by the value of the name claim.
    pub budgets: BTreeMap<String, Budget>,
    pub allow_unsandboxed: bool,
    /// These four are for the console's sign-in.
    pub client_id: String,
    pub client_secret: Secret,
    pub scopes: Vec<String>,
    pub parameters: Option<BTreeMap<String, String>>,
}

impl Default for Oidc {
    fn default() -> Self {
        Self {
            issuer: String::new(),
            audience: String::new(),
            name_claim: "sub".to_owned(),
            roles: Vec::new(),
            budget: Budget::default(),
            budgets: BTreeMap::new(),
            allow_unsandboxed: false,
            client_id: String::new(),
            client_secret: Secret::default(),
            scopes: ["openid", "profile", "email"].map(str::to_owned).into(),
            parameters: None,
        }
    }
}

impl Oidc {
    pub fn is_on(&self) -> bool {
        !self.issuer.is_empty()
    }

    /// Whether some caller of the issuer's may use the agent in that role.
    pub fn offers(&self, agent: &AgentId, role: Role) -> bool {
        let has_agent = |it: &RoleMapping| it.agents.as_ref().is_none_or(|ids| ids.contains(agent));
        let is_mapped = self.roles.iter().any(|it| it.role == role && has_agent(it));
        self.is_on() && (is_mapped || (self.roles.is_empty() && role == Role::Client))
    }

    pub fn discovery_url(&self) -> String {
        format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'))
    }
}

/// What a token gets whose `claim` is, or lists, `value`. Without a claim it is for every token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RoleMapping {
    pub claim: String,
    pub value: String,
    pub role: Role,
    /// `None` is all.
    pub agents: Option<Vec<AgentId>>,
}

/// A date or a time, quoted or not. Without an offset it is in UTC.
fn point_in_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    let in_utc = || Some(text.parse::<DateTime>().ok()?.to_zoned(TimeZone::UTC).ok()?.timestamp());
    match text.parse::<jiff::Timestamp>().ok().or_else(in_utc) {
        None if !text.is_empty() => Err(serde::de::Error::custom(
            "expected a date or a time, such as 2027-03-01 or 2027-03-01T09:30:00Z",
        )),
        time => Ok(time.map(|time| Timestamp(time.as_millisecond()))),
    }
}
