//! An A2A context. Its JSON is a stored format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::ids::{CallerId, ContextId, SessionId};

/// One caller's conversation, and the dsh session behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Context {
    pub owner: CallerId,
    pub id: ContextId,
    pub session_id: SessionId,
    pub workspace: PathBuf,
}

/// Whether a caller may choose `id` as the id of a dsh session, and so as the name of a folder.
pub fn is_plain_id(id: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    (1..=100).contains(&id.len()) && id.bytes().all(is_plain)
}
