//! The URLs of the agents, and the defaults that depend on the URL and on the client.

use std::sync::Arc;

use crate::a2a::{Answers, Message};
use crate::domain::agent::AgentProfile;

/// What the path of each agent begins with.
pub const AGENTS_PATH: &str = "/agents";

pub fn agent_path(id: &str) -> String {
    format!("{AGENTS_PATH}/{id}")
}

/// One URL at which one agent speaks A2A.
pub struct Endpoint {
    pub agent: Arc<AgentProfile>,
    pub path: String,
    /// It is `a2a.base_path`, whose defaults stay as its clients know them.
    pub is_base: bool,
    /// A file that a caller has sent is shown as a URL if it is larger.
    pub inline_bytes: u64,
}

impl Endpoint {
    /// `/agents/ID`
    pub fn of(agent: Arc<AgentProfile>) -> Arc<Self> {
        Arc::new(Self {
            path: agent_path(agent.id.as_str()),
            inline_bytes: agent.inline_file_bytes,
            agent,
            is_base: false,
        })
    }

    pub fn base(agent: Arc<AgentProfile>, path: String) -> Arc<Self> {
        Arc::new(Self { agent, path, is_base: true, inline_bytes: u64::MAX })
    }
}

/// The calling program, and where it has called.
#[derive(Clone)]
pub struct Client {
    pub endpoint: Arc<Endpoint>,
    pub user_agent: String,
}

impl Client {
    /// For a request that does not choose.
    pub(super) fn answers(&self, message: Option<&Message>) -> Answers {
        match self.endpoint.agent.answers {
            _ if self.misreads_deltas(message) => Answers::Whole,
            Some(configured) => configured,
            None if self.endpoint.is_base => Answers::Deltas,
            None => Answers::Whole,
        }
    }

    /// `docs/frameworks.md` has this table.
    fn misreads_deltas(&self, message: Option<&Message>) -> bool {
        let mut parts = message.iter().flat_map(|message| &message.parts);
        // Google's ADK keeps only the last chunk.
        parts.any(|part| part.metadata.get("is_user_input").is_some_and(|flag| flag == true))
            // LiteLLM joins thoughts and withdrawn text into the answer.
            || self.user_agent.starts_with("litellm/")
    }
}
