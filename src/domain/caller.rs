//! Who is calling, and what they may see.

use serde::{Deserialize, Serialize};

use crate::config::Role;
use crate::ids::{AgentId, CallerId};

/// Whoever makes a request. Its JSON travels between the nodes of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    #[serde(rename = "name")]
    pub id: CallerId,
    pub role: Role,
    /// The A2A `tenant` of the request. It proves nothing, and only picks a scope in Redis or GCS.
    #[serde(skip)]
    pub tenant: String,
}

impl Caller {
    pub fn new(id: CallerId, role: Role) -> Self {
        Self { id, role, tenant: String::new() }
    }

    /// The one caller of a relay without tokens, who has every role.
    pub fn anonymous() -> Self {
        Self::new(CallerId::Anonymous, Role::Admin)
    }

    pub fn is_anonymous(&self) -> bool {
        self.id == CallerId::Anonymous
    }

    pub fn has(&self, needed: Role) -> bool {
        self.is_anonymous()
            || self.role == needed
            || (self.role, needed) == (Role::Admin, Role::Client)
    }
}

/// The callers who may see one session: its owner and the admins, unless they have deleted it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Audience {
    pub owner: Option<CallerId>,
    /// Known for a session that has an owner.
    pub agent: Option<AgentId>,
    pub hidden_from: Vec<CallerId>,
}

impl Audience {
    pub fn includes(&self, caller: &Caller) -> bool {
        (caller.has(Role::Admin) || self.owner.as_ref() == Some(&caller.id))
            && !self.hidden_from.contains(&caller.id)
    }
}
