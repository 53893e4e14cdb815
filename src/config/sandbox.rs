//! `[agent.sandbox]`, and the rules on it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use url::Host;

use super::check::require;
use super::{Agent, Config, ConfigError};
use crate::secret::Secret;

/// Each loopback address among them is a socket, and the kernel hands over 253 at a time.
pub const MAX_LOOPBACK_HOSTS: usize = 200;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    /// See [`Agent::is_sandboxed`].
    pub enabled: Option<bool>,
    pub allow_hosts: Vec<HostRule>,
    pub read_only: Vec<PathBuf>,
    pub env: BTreeMap<String, Secret>,
    pub memory_bytes: u64,
    pub processes: u64,
    pub disk_bytes: u64,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self {
            enabled: None,
            allow_hosts: Vec::new(),
            read_only: Vec::new(),
            env: BTreeMap::new(),
            memory_bytes: 8 << 30,
            processes: 1024,
            disk_bytes: 64 << 30,
        }
    }
}

impl Agent {
    pub fn is_sandboxed(&self) -> bool {
        self.sandbox.enabled.unwrap_or(!self.id.is_default())
    }
}

/// An entry of `allow_hosts`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostRule {
    host: Host,
    /// It stands for every name that ends in a dot and `host`.
    is_wildcard: bool,
    /// `None` for 80 and 443.
    port: Option<u16>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "expected a name or an address with an optional port, such as \"pypi.org\", \"*.example.com\" \
     or \"10.0.0.5:5432\", and no scheme or path"
)]
pub struct BadHostRule;

impl HostRule {
    pub fn covers(&self, host: &Host, port: u16) -> bool {
        let is_host = match (&self.host, host) {
            (Host::Domain(parent), Host::Domain(name)) if self.is_wildcard => {
                name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
            }
            (listed, host) => listed == host,
        };
        is_host && self.port.map_or(matches!(port, 80 | 443), |listed| listed == port)
    }

    /// `None` unless it is an address with a port.
    pub fn address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.ip()?, self.port?))
    }

    fn ip(&self) -> Option<IpAddr> {
        match self.host {
            Host::Ipv4(ip) => Some(ip.into()),
            Host::Ipv6(ip) => Some(ip.into()),
            Host::Domain(_) => None,
        }
    }
}

impl TryFrom<String> for HostRule {
    type Error = BadHostRule;

    fn try_from(text: String) -> Result<Self, BadHostRule> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| BadHostRule)?)),
            None => (&*text, None),
        };
        let (host, is_wildcard) = host.strip_prefix("*.").map_or((host, false), |it| (it, true));
        let host = Host::parse(host.trim_end_matches('.')).map_err(|_| BadHostRule)?;
        let is_sound = match &host {
            Host::Domain(name) => !name.contains(['*', ',']) && !name.starts_with('.'),
            Host::Ipv4(_) | Host::Ipv6(_) => !is_wildcard,
        };
        (is_sound && port != Some(0)).then_some(Self { host, is_wildcard, port }).ok_or(BadHostRule)
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_wildcard { "*." } else { "" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl From<HostRule> for String {
    fn from(rule: HostRule) -> Self {
        rule.to_string()
    }
}

impl Config {
    /// `place` is how errors name the agent.
    pub(super) fn check_sandbox(&self, place: &str, agent: &Agent) -> Result<(), ConfigError> {
        let (sandbox, key) = (&agent.sandbox, |name| format!("{place}.sandbox.{name}"));
        if !agent.is_sandboxed() {
            // Someone who lists hosts or sets a limit believes that it holds.
            let is_unused = Sandbox { enabled: None, ..sandbox.clone() } == Sandbox::default();
            let rule =
                "must be set to true for the other keys of sandbox to hold, or else to false";
            return require(is_unused || sandbox.enabled.is_some(), &key("enabled"), rule);
        }
        require(
            !agent.id.is_default() || self.dsh.url.is_empty(),
            &key("enabled"),
            "needs a dsh that the relay launches, and dsh.url attaches to a running one; remove \
             dsh.url, and set dsh.home to that dsh's home to keep its conversations",
        )?;
        for (name, limit) in [
            ("memory_bytes", sandbox.memory_bytes),
            ("processes", sandbox.processes),
            ("disk_bytes", sandbox.disk_bytes),
        ] {
            require(limit > 0, &key(name), "must be more than 0")?;
        }
        for rule in sandbox.allow_hosts.iter().filter(|rule| rule.port.is_none()) {
            let problem =
                format!("{rule} is a private address, so it needs a port: \"{rule}:443\"");
            require(rule.ip().is_none_or(crate::net::is_public), &key("allow_hosts"), &problem)?;
        }
        let rule = format!("must have at most {MAX_LOOPBACK_HOSTS} loopback addresses");
        require(
            sandbox.loopback_hosts().count() <= MAX_LOOPBACK_HOSTS,
            &key("allow_hosts"),
            &rule,
        )?;
        let is_variable = |(name, value): (&String, &Secret)| {
            !name.is_empty() && !name.contains(['=', '\0']) && !value.expose().contains('\0')
        };
        let rule = "has a name or a value that a variable cannot have";
        require(sandbox.env.iter().all(is_variable), &key("env"), rule)?;
        let rule = "must name the folders to show, and cannot show all of the host";
        let is_part = |path: &PathBuf| path.parent().is_some();
        require(sandbox.read_only.iter().all(is_part), &key("read_only"), rule)
    }
}

impl Sandbox {
    /// Programs reach these without asking a proxy.
    pub fn loopback_hosts(&self) -> impl Iterator<Item = SocketAddr> {
        self.allow_hosts.iter().filter_map(HostRule::address).filter(|it| it.ip().is_loopback())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_covers_its_own_names_and_ports_only() {
        for (rule, host, port, is_covered) in [
            ("PyPI.org.", "pypi.org", 443, true),
            ("pypi.org", "pypi.org", 80, true),
            ("pypi.org", "pypi.org", 22, false),
            ("pypi.org", "files.pypi.org", 443, false),
            ("*.example.com", "a.b.example.com", 443, true),
            ("*.example.com", "example.com", 443, false),
            ("*.example.com", "badexample.com", 443, false),
            ("db.example.com:5432", "db.example.com", 5432, true),
            ("db.example.com:5432", "db.example.com", 443, false),
            ("bücher.example", "xn--bcher-kva.example", 443, true),
            ("127.0.0.1:81", "2130706433", 81, true),
            ("[::1]:81", "[0::1]", 81, true),
        ] {
            let rule = HostRule::try_from(rule.to_owned()).unwrap();
            assert_eq!(rule.covers(&Host::parse(host).unwrap(), port), is_covered, "{rule} {host}");
            assert_eq!(HostRule::try_from(rule.to_string()).unwrap(), rule);
        }
    }

    #[test]
    fn what_is_no_host_is_refused() {
        for text in
            ["", "*", "https://a.org", "a.org/simple", "a.*.org", "a.org:0", "a b", "::1", ".a.org"]
        {
            assert!(HostRule::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
