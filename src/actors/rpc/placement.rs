//! In a cluster, finds the node that an operation must be carried out on.

use super::Operations;
use crate::a2a::push::{PushConfig, PushRequest};
use crate::a2a::{A2aError, Message, Operation};
use crate::actors::cluster::{Cluster, ClusterError, Peer, Subject};
use crate::domain::caller::Caller;
use crate::domain::task::MessageKey;
use crate::ids::{CallerId, ContextId, TaskId};
use crate::stores::SeenMessage;
use crate::stores::redis::Claim;

pub enum Place {
    Here(Claimed),
    There(Owner),
}

/// What the cluster knows about a message, and this node may not.
#[derive(Default)]
pub struct Claimed {
    pub seen: Option<SeenMessage>,
    /// Its context comes from a node that was released.
    pub moved: bool,
}

pub struct Owner {
    pub peer: Peer,
    /// Present if the store can answer in the place of an owner that is down.
    pub fallback: Option<Claimed>,
}

impl Place {
    /// For what only the owner's disk has.
    pub fn without_fallback(self) -> Self {
        match self {
            Self::There(owner) => Self::There(Owner { fallback: None, ..owner }),
            here => here,
        }
    }

    fn on(peer: Option<Peer>, is_optional: bool) -> Self {
        let fallback = is_optional.then(Claimed::default);
        peer.map_or(Self::Here(Claimed::default()), |peer| Self::There(Owner { peer, fallback }))
    }
}

impl Operations {
    pub async fn place(&self, caller: &Caller, operation: &Operation) -> Result<Place, A2aError> {
        let Some(cluster) = &self.services.cluster else { return Ok(Place::on(None, false)) };
        match operation {
            Operation::Send(request) | Operation::SendStreaming(request) => {
                request.check()?;
                self.place_message(cluster, caller, &request.message).await
            }
            Operation::Get(request) => self.place_task(caller, &request.id, false).await,
            Operation::Cancel(request) | Operation::Subscribe(request) => {
                self.place_task(caller, &request.id, true).await
            }
            Operation::SetPush(PushConfig { task_id, .. })
            | Operation::GetPush(PushRequest { task_id, .. })
            | Operation::ListPush(PushRequest { task_id, .. })
            | Operation::DeletePush(PushRequest { task_id, .. }) => {
                self.place_task(caller, task_id, true).await.map(Place::without_fallback)
            }
            Operation::List(_) | Operation::ExtendedCard => Ok(Place::on(None, false)),
        }
    }

    /// Without `needs_owner`, the task's last stored state will do.
    pub async fn place_task(
        &self,
        caller: &Caller,
        task_id: &TaskId,
        needs_owner: bool,
    ) -> Result<Place, A2aError> {
        let Some(cluster) = self.services.cluster.as_ref().filter(|_| !task_id.is_empty()) else {
            return Ok(Place::on(None, false));
        };
        if let Some(record) = self.services.tasks.get(task_id).await? {
            let is_over = record.task.status.state.is_terminal();
            return match record.context.owner == caller.id && needs_owner && !is_over {
                true => self.place_context(cluster, &caller.id, &record.context.id).await,
                false => Ok(Place::on(None, false)),
            };
        }
        let maker = cluster.maker_of(task_id);
        let (owner, task) = match self.find_remote(caller, task_id).await {
            Ok(Some((owner, remote))) => (owner, remote.task),
            Err(error) if maker.is_none() => return Err(error.into()),
            _ => return Ok(Place::on(maker, false)),
        };
        if task.status.state.is_terminal() || *owner != caller.id {
            return Ok(Place::on(maker, true));
        }
        if needs_owner {
            return self.place_context(cluster, owner, &task.context_id).await;
        }
        let claim = cluster.look(Subject::context(owner, &task.context_id)).await;
        Ok(Place::on(claim.map_or(maker, |claim| cluster.peer(&claim?.node)), true))
    }

    async fn place_context(
        &self,
        cluster: &Cluster,
        owner: &CallerId,
        context_id: &ContextId,
    ) -> Result<Place, A2aError> {
        match cluster.take(Subject::context(owner, context_id), Claim::default()).await {
            Ok(Claim { node, moved, .. }) => Ok(match cluster.peer(&node) {
                None => Place::Here(Claimed { seen: None, moved }),
                peer => Place::on(peer, false),
            }),
            // Nobody can be released without Redis, so what is here stays here.
            Err(ClusterError::Store(_))
                if self.services.tasks.store.context(owner, context_id).await?.is_some() =>
            {
                Ok(Place::on(None, false))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn place_message(
        &self,
        cluster: &Cluster,
        caller: &Caller,
        message: &Message,
    ) -> Result<Place, A2aError> {
        let key = MessageKey::of(message);
        if let Some(seen) = self.services.tasks.store.message(&caller.id, &key.message_id).await? {
            return self.place_repeat(caller, &key, seen).await;
        }
        let place = match (message.task_id.as_str(), message.context_id.as_str()) {
            ("", "") => Place::on(None, false),
            ("", _) => self.place_context(cluster, &caller.id, &message.context_id).await?,
            _ => self.place_task(caller, &message.task_id, true).await?,
        };
        if let Place::There(_) = place {
            return Ok(place);
        }
        // A repeat names the same task or context, so it comes to this node without the claim too.
        let is_anchored = !message.task_id.is_empty() || !message.context_id.is_empty();
        let wanted = Claim { digest: Some(key.digest.clone()), ..Claim::default() };
        match cluster.take(Subject::message(&caller.id, &key.message_id), wanted).await {
            Ok(Claim { digest: Some(digest), task: Some(task_id), .. }) => {
                self.place_repeat(caller, &key, SeenMessage { task_id, digest }).await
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

    async fn place_repeat(
        &self,
        caller: &Caller,
        key: &MessageKey,
        seen: SeenMessage,
    ) -> Result<Place, A2aError> {
        if seen.digest != key.digest {
            return Err(key.reused());
        }
        let mut place = self.place_task(caller, &seen.task_id, true).await?;
        if let Place::Here(claimed) | Place::There(Owner { fallback: Some(claimed), .. }) =
            &mut place
        {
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
        let Some(cluster) = &self.services.cluster else { return };
        let subject = Subject::message(&caller.id, &key.message_id);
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
