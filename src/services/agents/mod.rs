//! The agents as every binding calls them: which a caller may use, and a client for each.

mod client;
mod following;

use std::net::IpAddr;
use std::sync::Arc;

use super::a2a::{A2aServices, Endpoint};
use super::access::{Access, Denied, Purpose, Requester};
use super::downloads::Downloads;
use crate::actors::rpc::A2aRpc;
use crate::config::Role;
use crate::domain::caller::Caller;
use crate::text::excerpt;
pub use client::AgentClient;
pub use following::{Following, Standing, Step, TaskFile};

/// Each thread that serves requests has its own.
#[derive(Clone)]
pub struct Agents {
    /// `/agents/ID` of each, the default one first.
    pub endpoints: Vec<Arc<Endpoint>>,
    pub rpc: A2aRpc<A2aServices>,
    pub downloads: Arc<Downloads>,
    pub access: Access,
}

/// Who has sent a request, and what its headers say.
#[derive(Clone)]
pub struct RequestHead {
    pub requester: Requester,
    pub user_agent: String,
    pub traceparent: Option<String>,
    pub baggage: String,
    pub address: Option<IpAddr>,
}

#[derive(Debug, thiserror::Error)]
pub enum NoAgent {
    #[error("there is no agent {wanted:?}; this caller may use: {offered}")]
    Unknown { wanted: String, offered: String },
    #[error(transparent)]
    Denied(#[from] Denied),
}

impl Agents {
    pub fn offered_to(&self, caller: &Caller) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.endpoints.iter().filter(|endpoint| caller.may_use(&endpoint.agent.id))
    }

    pub fn find(&self, caller: &Caller, id: &str) -> Result<&Arc<Endpoint>, NoAgent> {
        self.endpoints.iter().find(|endpoint| endpoint.agent.id.as_str() == id).ok_or_else(|| {
            let offered: Vec<_> = self.offered_to(caller).map(|it| it.agent.id.as_str()).collect();
            NoAgent::Unknown { wanted: excerpt(id, 100).into(), offered: offered.join(", ") }
        })
    }

    /// For a route that is not one agent's own. A refusal is audited under `route`.
    pub fn admit(
        &self,
        head: RequestHead,
        endpoint: &Arc<Endpoint>,
        route: &str,
    ) -> Result<AgentClient, Denied> {
        let purpose = Purpose {
            role: Role::Client,
            agent: Some(&endpoint.agent.id),
            route: Box::new(|| route.to_owned()),
            address: head.address,
        };
        self.access.authorize(&head.requester.caller, &purpose)?;
        Ok(self.client(head, endpoint))
    }

    /// The caller must be known to have the right to that agent.
    pub fn client(&self, head: RequestHead, endpoint: &Arc<Endpoint>) -> AgentClient {
        let (rpc, downloads) = (self.rpc.clone(), self.downloads.clone());
        AgentClient { head, endpoint: endpoint.clone(), rpc, downloads }
    }
}
