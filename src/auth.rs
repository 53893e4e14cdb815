//! Who is calling, and what they may do.

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::config::{Role, Token};

#[derive(Clone, Debug)]
pub struct Caller {
    /// Owns tasks and contexts. Empty for the one caller of a relay without tokens.
    pub name: String,
    pub role: Role,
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

/// The configured tokens, kept as digests so that comparing takes the same time at any length.
pub struct Tokens(Vec<([u8; 32], Caller)>);

impl Tokens {
    pub fn new(tokens: &[Token]) -> Self {
        let entry = |token: &Token| {
            (digest(token.token.expose()), Caller { name: token.name.clone(), role: token.role })
        };
        Self(tokens.iter().map(entry).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn identify(&self, presented: Option<&str>) -> Option<Caller> {
        if self.is_empty() {
            return Some(Caller { name: String::new(), role: Role::Admin });
        }
        let presented = digest(presented?);
        let mut found = None;
        for (known, caller) in &self.0 {
            if known.ct_eq(&presented).into() {
                found = Some(caller);
            }
        }
        found.cloned()
    }
}

fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}
