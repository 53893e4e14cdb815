//! Who is calling, and what they may do.

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::config::Token;
use crate::domain::caller::Caller;
use crate::ids::CallerId;

/// The caller who holds `presented`. Without tokens, everyone is the one unnamed caller.
pub fn identify(tokens: &[Token], presented: Option<&str>) -> Option<Caller> {
    if tokens.is_empty() {
        return Some(Caller::anonymous());
    }
    let presented = presented?;
    let holder = tokens.iter().fold(None, |found, known| {
        if same_secret(known.token.expose(), presented) { Some(known) } else { found }
    });
    holder.map(|token| Caller::new(CallerId::from_stored(&token.name), token.role))
}

/// Compares digests, so that it takes the same time at any length.
pub fn same_secret(known: &str, presented: &str) -> bool {
    Sha256::digest(known).ct_eq(&Sha256::digest(presented)).into()
}
