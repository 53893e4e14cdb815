//! Who is calling, and what they may do.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::config::{Role, Token};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    /// Owns tasks and contexts. Empty for the one caller of a relay without tokens.
    pub name: String,
    pub role: Role,
    /// As the request names it. It proves nothing, and only picks a scope in Redis or GCS.
    #[serde(skip)]
    pub tenant: String,
}

impl Caller {
    pub fn is_anonymous(&self) -> bool {
        self.name.is_empty()
    }

    pub fn has(&self, needed: Role) -> bool {
        self.is_anonymous()
            || self.role == needed
            || (self.role, needed) == (Role::Admin, Role::Client)
    }
}

/// The caller who holds `presented`. Without tokens, everyone is the one unnamed caller.
pub fn identify(tokens: &[Token], presented: Option<&str>) -> Option<Caller> {
    if tokens.is_empty() {
        return Some(Caller { name: String::new(), role: Role::Admin, tenant: String::new() });
    }
    let presented = presented?;
    let holder = tokens.iter().fold(None, |found, known| {
        if same_secret(known.token.expose(), presented) { Some(known) } else { found }
    });
    holder.map(|token| Caller { name: token.name.clone(), role: token.role, tenant: String::new() })
}

/// Compares digests, so that it takes the same time at any length.
pub fn same_secret(known: &str, presented: &str) -> bool {
    Sha256::digest(known).ct_eq(&Sha256::digest(presented)).into()
}
