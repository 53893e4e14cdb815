//! The A2A operations, whatever the binding. A binding turns its request into an [`Operation`], and
//! [`Performed`] into its response. In a cluster, that is also how it gets the answer of another node.

mod endpoint;
mod forward;
mod intake;
mod live;
mod performed;
mod placement;
mod push;
mod reader;
mod repo;
mod send;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::access::Requester;
use super::body_memory::Reservation;
use crate::a2a::{A2aError, Content, Operation};
use crate::actors::rpc::Operations;
use crate::domain::audit::{Action, Entry};
use crate::domain::task::Origin;
use crate::ids::AgentId;
pub use endpoint::{AGENTS_PATH, Client, Endpoint, agent_path};
pub use forward::{BY_REFERENCE, Forwarder};
pub use intake::Intake;
pub use live::LiveTasks;
pub use performed::{Batch, OpenStream, Performed, cut_off};
pub use placement::Placement;
use placement::{Claimed, Place};
pub use push::PushConfigs;
pub use reader::TaskReader;
pub use repo::RepoIntake;
pub use send::Sender;

/// How long another node has for a read that the store can answer too.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// An operation, with who asks for it and what else its request says.
pub struct Call {
    pub requester: Requester,
    pub operation: Operation,
    pub origin: Origin,
    pub client: Client,
    /// Of its body.
    pub memory: Reservation,
}

/// The operations of one agent.
#[derive(Clone)]
pub struct A2aService {
    pub placement: Placement,
    pub forwarder: Forwarder,
    pub reader: TaskReader,
    pub live: LiveTasks,
    pub sender: Sender,
    pub push_configs: PushConfigs,
}

/// Those of every agent.
#[derive(Clone)]
pub struct A2aServices(pub Arc<BTreeMap<AgentId, A2aService>>);

impl A2aServices {
    pub fn of(&self, agent: &AgentId) -> Result<&A2aService, A2aError> {
        self.0.get(agent).ok_or_else(|| A2aError::no_agent(agent))
    }
}

impl Operations for A2aServices {
    type Request = Call;
    type Response = Result<Performed, A2aError>;

    async fn perform(&self, call: Call) -> Self::Response {
        self.of(&call.client.endpoint.agent.id)?.perform(call).await
    }
}

impl A2aService {
    async fn perform(&self, mut call: Call) -> Result<Performed, A2aError> {
        call.requester.caller.tenant = call.operation.tenant().to_owned();
        if let Operation::Send(request) | Operation::SendStreaming(request) = &mut call.operation {
            request.check()?;
            call.memory.give_back(Box::pin(self.sender.intake.store_files(request)).await?);
            // Their servers are senders too, and may be slow.
            if request.message.parts.iter().any(|part| matches!(part.content, Content::Url(_))) {
                call.memory = Reservation::default();
            }
        }
        let claimed =
            match self.placement.of_operation(&call.requester.caller, &call.operation).await? {
                Place::Here(claimed) => claimed,
                Place::There { peer, fallback } => {
                    let forwarding = Box::pin(self.forwarder.forward(&peer, &call));
                    let Some(claimed) = fallback else { return forwarding.await? };
                    match timeout(READ_TIMEOUT, forwarding).await {
                        Ok(Ok(performed)) => return performed,
                        _ => claimed,
                    }
                }
            };
        self.perform_here(call, claimed).await
    }

    async fn perform_here(&self, call: Call, claimed: Claimed) -> Result<Performed, A2aError> {
        let Call { requester: Requester { ref caller, .. }, operation, origin, ref client, .. } =
            call;
        let Self { reader, live, sender, push_configs, .. } = self;
        match operation {
            // Boxed, so that a read does not carry their size.
            Operation::Send(request) => {
                Box::pin(sender.send(caller, request, false, (origin, client), claimed)).await
            }
            Operation::SendStreaming(request) => {
                Box::pin(sender.send(caller, request, true, (origin, client), claimed)).await
            }
            Operation::Get(request) => live.get(caller, request).await,
            Operation::List(request) => reader
                .list(caller, request, client.endpoint.inline_bytes)
                .await
                .map(Performed::List),
            Operation::Cancel(request) => live.cancel(caller, &request.id).await,
            Operation::Subscribe(request) => {
                live.subscribe(caller, &request.id, client.answers(None)).await
            }
            Operation::SetPush(config) => {
                push_configs.set(caller, config, origin.version).await.map(Performed::PushConfig)
            }
            Operation::GetPush(request) => {
                push_configs.get(caller, request).await.map(Performed::PushConfig)
            }
            Operation::ListPush(request) => {
                push_configs.list(caller, request).await.map(Performed::PushConfigs)
            }
            Operation::DeletePush(request) => {
                let entry = Entry::new(Action::Delete)
                    .by(caller)
                    .agent(&reader.agent.id)
                    .task(&request.task_id);
                let entry = entry.with("pushConfig", &request.id);
                push_configs.delete(caller, request).await?;
                live.audit.record_durably(entry).await;
                Ok(Performed::Nothing)
            }
            Operation::ExtendedCard => Ok(Performed::ExtendedCard),
        }
    }
}
