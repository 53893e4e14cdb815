//! In a cluster, finds the node that an operation must be carried out on.

use super::reader::TaskReader;
use crate::a2a::push::{PushConfig, PushRequest};
use crate::a2a::{A2aError, Operation, SendRequest};
use crate::actors::cluster::{Cluster, ClusterError, Peer, Subject};
use crate::actors::tasks::Tasks;
use crate::domain::caller::Caller;
use crate::domain::task::MessageKey;
use crate::ids::{CallerId, ContextId, TaskId};
use crate::stores::SeenMessage;
use crate::stores::redis::Claim;

#[derive(Clone)]
pub struct Placement {
    pub cluster: Option<Cluster>,
    pub tasks: Tasks,
    pub reader: TaskReader,
}

pub(super) enum Place {
    Here(Claimed),
    /// `fallback` is present if the store can answer in the place of an owner that is down.
    There {
        peer: Peer,
        fallback: Option<Claimed>,
    },
}

/// What the cluster knows about a message, and this node may not.
#[derive(Default)]
pub(super) struct Claimed {
    pub seen: Option<SeenMessage>,
    /// Its context comes from a node that was released.
    pub moved: bool,
}

impl Place {
    /// For what only the owner's disk has.
    fn without_fallback(self) -> Self {
        match self {
            Self::There { peer, .. } => Self::There { peer, fallback: None },
            here => here,
        }
    }

    fn here() -> Self {
        Self::Here(Claimed::default())
    }

    fn on(peer: Option<Peer>, is_optional: bool) -> Self {
        let fallback = is_optional.then(Claimed::default);
        peer.map_or(Self::here(), |peer| Self::There { peer, fallback })
    }
}

impl Placement {
    /// The node that has the task on its disk, unless that is this one.
    pub async fn holder_of(
        &self,
        caller: &Caller,
        task_id: &TaskId,
    ) -> Result<Option<Peer>, A2aError> {
        Ok(match self.of_task(caller, task_id, true).await? {
            Place::There { peer, .. } => Some(peer),
            Place::Here(_) => None,
        })
    }

    pub(super) async fn of_operation(
        &self,
        caller: &Caller,
        operation: &Operation,
    ) -> Result<Place, A2aError> {
        let Some(cluster) = &self.cluster else { return Ok(Place::here()) };
        match operation {
            Operation::Send(request) | Operation::SendStreaming(request) => {
                self.of_message(cluster, caller, request).await
            }
            Operation::Get(request) => self.of_task(caller, &request.id, false).await,
            Operation::Cancel(request) | Operation::Subscribe(request) => {
                self.of_task(caller, &request.id, true).await
            }
            Operation::SetPush(PushConfig { task_id, .. })
            | Operation::GetPush(PushRequest { task_id, .. })
            | Operation::ListPush(PushRequest { task_id, .. })
            | Operation::DeletePush(PushRequest { task_id, .. }) => {
                self.of_task(caller, task_id, true).await.map(Place::without_fallback)
            }
            Operation::List(_) | Operation::ExtendedCard => Ok(Place::here()),
        }
    }

    /// Without `needs_owner`, the task's last stored state will do.
    async fn of_task(
        &self,
        caller: &Caller,
        task_id: &TaskId,
        needs_owner: bool,
    ) -> Result<Place, A2aError> {
        let Some(cluster) = self.cluster.as_ref().filter(|_| !task_id.is_empty()) else {
            return Ok(Place::here());
        };
        if let Some(record) = self.tasks.get(task_id).await? {
            let is_over = record.task.status.state.is_terminal();
            return match record.context.namespace() == self.reader.agent.namespace(&caller.id)
                && needs_owner
                && !is_over
            {
                true => self.of_context(cluster, &caller.id, &record.context.id).await,
                false => Ok(Place::here()),
            };
        }
        // Its maker may have joined since the last beat. Any answer of Redis renews the view.
        if !cluster.has_made(task_id) && cluster.maker_of(task_id).is_none() {
            let _ = cluster.confirm().await;
        }
        let maker = cluster.maker_of(task_id);
        let (owner, task) = match self.reader.find_remote(caller, task_id).await {
            Ok(Some((owner, remote))) => (owner, remote.task),
            Err(error) if maker.is_none() => return Err(error.into()),
            _ => return Ok(Place::on(maker, false)),
        };
        if task.status.state.is_terminal() || *owner != caller.id {
            return Ok(Place::on(maker, true));
        }
        if needs_owner {
            return self.of_context(cluster, owner, &task.context_id).await;
        }
        let claim = cluster
            .look(Subject::context(&self.reader.agent.namespace(owner), &task.context_id))
            .await;
        Ok(Place::on(claim.map_or(maker, |claim| cluster.peer(&claim?.node)), true))
    }

    async fn of_context(
        &self,
        cluster: &Cluster,
        owner: &CallerId,
        context_id: &ContextId,
    ) -> Result<Place, A2aError> {
        let namespace = &self.reader.agent.namespace(owner);
        match cluster.take(Subject::context(namespace, context_id), Claim::default()).await {
            Ok(Claim { node, moved, .. }) => Ok(match cluster.peer(&node) {
                None => Place::Here(Claimed { seen: None, moved }),
                peer => Place::on(peer, false),
            }),
            // Nobody can be released without Redis, so what is here stays here.
            Err(ClusterError::Store(_))
                if self.tasks.context(namespace, context_id).await?.is_some() =>
            {
                Ok(Place::here())
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn of_message(
        &self,
        cluster: &Cluster,
        caller: &Caller,
        request @ SendRequest { message, .. }: &SendRequest,
    ) -> Result<Place, A2aError> {
        let (key, namespace) =
            (MessageKey::of_request(request), &self.reader.agent.namespace(&caller.id));
        if let Some(seen) = self.tasks.message(namespace, &key.message_id).await? {
            return self.of_repeat(caller, &key, seen).await;
        }
        let place = match (message.task_id.as_str(), message.context_id.as_str()) {
            ("", "") => Place::here(),
            ("", _) => self.of_context(cluster, &caller.id, &message.context_id).await?,
            _ => self.of_task(caller, &message.task_id, true).await?,
        };
        if let Place::There { .. } = place {
            return Ok(place);
        }
        // A repeat names the same task or context, so it comes to this node without the claim too.
        let is_anchored = !message.task_id.is_empty() || !message.context_id.is_empty();
        let wanted = Claim { digest: Some(key.digest.clone()), ..Claim::default() };
        match cluster.take(Subject::message(namespace, &key.message_id), wanted).await {
            Ok(Claim { digest: Some(digest), task: Some(task_id), .. }) => {
                self.of_repeat(caller, &key, SeenMessage { task_id, digest }).await
            }
            Ok(claim) => match cluster.peer(&claim.node) {
                None => Ok(place),
                Some(_) if claim.digest.as_ref() != Some(&key.digest) => Err(key.reused()),
                peer => Ok(Place::on(peer, false)),
            },
            Err(_) if is_anchored => Ok(place),
            Err(error) => Err(error.into()),
        }
    }

    async fn of_repeat(
        &self,
        caller: &Caller,
        key: &MessageKey,
        seen: SeenMessage,
    ) -> Result<Place, A2aError> {
        if seen.digest != key.digest {
            return Err(key.reused());
        }
        let mut place = self.of_task(caller, &seen.task_id, true).await?;
        if let Place::Here(claimed) | Place::There { fallback: Some(claimed), .. } = &mut place {
            claimed.seen = Some(seen);
        }
        Ok(place)
    }

    /// Tells the cluster what became of a message. Without that it still finds this node.
    pub(super) async fn settle_claim(
        &self,
        caller: &Caller,
        key: MessageKey,
        outcome: Result<&TaskId, &A2aError>,
    ) {
        let Some(cluster) = &self.cluster else { return };
        let subject = Subject::message(&self.reader.agent.namespace(&caller.id), &key.message_id);
        match outcome {
            Ok(task_id) => {
                let (digest, task) = (Some(key.digest), Some(task_id.clone()));
                drop(cluster.take(subject, Claim { digest, task, ..Claim::default() }).await);
            }
            // A twin of it may be getting in.
            Err(A2aError::Busy(_) | A2aError::Unavailable(_)) => {}
            Err(_) => drop(cluster.withdraw(subject).await),
        }
    }
}
