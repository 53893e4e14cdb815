//! Who is calling, and what they may see.

use serde::{Deserialize, Serialize};

use crate::config::{Role, Token, TokenLimits};
use crate::ids::{AgentId, CallerId};

/// Whoever makes a request. Its JSON travels between the nodes of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    #[serde(rename = "name")]
    pub id: CallerId,
    pub role: Role,
    /// `None` is all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agents: Option<Vec<AgentId>>,
    /// None of its tasks waits for a reply.
    #[serde(default)]
    pub unattended: bool,
    #[serde(default)]
    pub limits: TokenLimits,
    /// The admin who acts in this caller's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acting_admin: Option<CallerId>,
    /// The A2A `tenant` of the request. It proves nothing, and only picks a scope in Redis or GCS.
    #[serde(skip)]
    pub tenant: String,
}

impl Caller {
    pub fn new(id: CallerId, role: Role) -> Self {
        let (agents, unattended, limits, acting_admin, tenant) = Default::default();
        Self { id, role, agents, unattended, limits, acting_admin, tenant }
    }

    pub fn holder_of(token: &Token) -> Self {
        let Token { name, role, agents, unattended, limits, .. } = token.clone();
        Self { agents, unattended, limits, ..Self::new(CallerId::Named(name.into()), role) }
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

    pub fn may_use(&self, agent: &AgentId) -> bool {
        self.agents.as_ref().is_none_or(|agents| agents.contains(agent))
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
            && self.agent.as_ref().is_none_or(|agent| caller.may_use(agent))
            && !self.hidden_from.contains(&caller.id)
    }
}
