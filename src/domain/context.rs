//! An A2A context. Its JSON is a stored format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::ids::{AgentId, CallerId, ContextId, SessionId};

/// One caller's conversation with one agent, and the dsh session behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Context {
    pub owner: CallerId,
    pub id: ContextId,
    pub session_id: SessionId,
    pub workspace: PathBuf,
    #[serde(default, skip_serializing_if = "AgentId::is_default")]
    pub agent: AgentId,
}

impl Context {
    /// Begins the id of one that only says whose its session is. No caller can choose such an id.
    pub const DETACHED: char = '\u{1}';

    pub fn is_detached(&self) -> bool {
        self.id.starts_with(Self::DETACHED)
    }

    pub fn namespace(&self) -> Namespace {
        Namespace { owner: self.owner.clone(), agent: self.agent.clone() }
    }
}

/// One caller at one agent. The ids that callers choose, of contexts and of messages, are unique within it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Namespace {
    pub owner: CallerId,
    pub agent: AgentId,
}

impl Namespace {
    /// The hash of an id of this namespace, from which stored names are made.
    pub fn digest(&self, id: &str) -> [u8; 32] {
        self.digest_of([self.owner.as_stored(), id])
    }

    /// The id of a context's session, where that cannot be the context's own. The dot keeps it apart from every
    /// id that a caller can choose.
    pub fn session_id(&self, context_id: &ContextId) -> SessionId {
        format!("a2a.{}", hex::encode(&self.digest(context_id)[..20])).into()
    }

    /// Whether one of this namespace's sessions is, or once was, that context's. A context that has moved or
    /// started afresh has a suffix.
    pub fn is_session_of(&self, context_id: &ContextId, session_id: &str) -> bool {
        let hashed = self.session_id(context_id);
        let own = Some(context_id.as_str()).filter(|id| is_plain_id(id) && *id != "a2a");
        own.into_iter().chain([hashed.as_str()]).any(|lead| {
            session_id
                .strip_prefix(lead)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }

    /// The hash of a JSON array of `parts` and the agent. The default agent is left out, as the stored
    /// format of version 1 has it.
    pub fn digest_of(&self, parts: [&str; 2]) -> [u8; 32] {
        let array = serde_json::Value::from_iter(parts.into_iter().chain(self.agent.name()));
        Sha256::digest(array.to_string()).into()
    }
}

/// That of a relay without tokens or `[[agents]]`.
impl Default for Namespace {
    fn default() -> Self {
        Self { owner: CallerId::Anonymous, agent: AgentId::Default }
    }
}

/// What an error says of an id that fails [`is_plain_id`].
pub const PLAIN_ID_RULE: &str = "must be 1 to 100 of A-Z, a-z, 0-9, - and _";

/// Whether a caller may choose `id` as the id of a dsh session, and so as the name of a folder.
pub fn is_plain_id(id: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    (1..=100).contains(&id.len()) && id.bytes().all(is_plain)
}
