//! `dsh-relay token`

use std::io::{self, Write};
use std::time::Duration;

use sha2::{Digest, Sha256};
use toml::{Table, Value};

use super::remote::agent_id;
use crate::config::{OIDC_PREFIX, Role, TOKEN_PREFIX};
use crate::ids::AgentId;
use crate::time::Timestamp;

#[derive(clap::Args)]
pub struct Arguments {
    /// The caller. Tokens with one name share their tasks and budgets
    #[arg(value_parser = name)]
    name: String,
    #[arg(long, value_enum, default_value_t)]
    role: Role,
    /// How long it is valid, such as 90d [default: for ever]
    #[arg(long, value_name = "DURATION", value_parser = lifetime)]
    expires: Option<Duration>,
    /// An agent that a client may use. Repeat it for more [default: all]
    #[arg(long = "agent", value_name = "ID", value_parser = agent_id)]
    agents: Vec<AgentId>,
    /// Its tasks never wait for a reply
    #[arg(long)]
    unattended: bool,
}

pub struct NewToken {
    pub secret: String,
    /// In hex.
    pub sha256: String,
}

impl NewToken {
    pub fn random() -> io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        let secret = format!("{TOKEN_PREFIX}{}", hex::encode(bytes));
        Ok(Self { sha256: hex::encode(Sha256::digest(&secret)), secret })
    }
}

/// The token is the first line, and the rest is TOML.
pub fn run(Arguments { name, role, expires, agents, unattended }: Arguments) -> io::Result<()> {
    if role != Role::Client && !agents.is_empty() {
        return Err(io::Error::other("--agent is for the role client; an admin has every agent"));
    }
    let NewToken { secret, sha256 } = NewToken::random()?;
    let agents = Value::Array(agents.into_iter().map(|id| id.as_str().into()).collect());
    let keys = [
        ("name", Some(name.into())),
        ("token_sha256", Some(sha256.into())),
        ("role", Some(role.name().into())),
        ("expires", expires.map(|lifetime| Timestamp::now().plus(lifetime).to_string().into())),
        ("agents", Some(agents).filter(|all| all.get(0).is_some())),
        ("unattended", unattended.then_some(true.into())),
    ];
    let entry: Table =
        keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
    eprintln!(
        "The token is shown only now. Add the lines below it to the settings, and send the relay SIGHUP."
    );
    write!(io::stdout(), "{secret}\n\n[[auth.tokens]]\n{entry}")
}

fn name(text: &str) -> Result<String, &'static str> {
    match text {
        _ if text.trim().is_empty() || text.contains(char::is_control) => {
            Err("a name must be one line of text")
        }
        _ if text.starts_with(OIDC_PREFIX) => {
            Err("names that begin with \"oidc:\" are those of OIDC callers")
        }
        _ => Ok(text.to_owned()),
    }
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write it like 90d or 12h"))?;
    let is_sane = lifetime <= Duration::from_hours(24 * 366 * 100);
    is_sane.then_some(lifetime).ok_or_else(|| "it must be at most 100 years".to_owned())
}
