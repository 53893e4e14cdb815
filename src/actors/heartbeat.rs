//! Beats for this node of a cluster, and asserts its claims at the start, after a release, and after Redis
//! has lost them. A context that another node holds by then is given up.

use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tracing::{error, info, warn};

use super::cluster::{Cluster, ClusterError, Subject};
use super::group::ActorGroup;
use super::pusher::Pusher;
use super::registry::Registry;
use super::session::TaskStorage;
use crate::domain::task::{self, TaskRecord};
use crate::ids::TaskId;
use crate::metrics::Metrics;
use crate::stores::NodeStore;
use crate::stores::redis::{Claim, Claims, Node, Nodes};
use crate::time::Timestamp;

const BEAT_EVERY: Duration = Duration::from_secs(1);
const CLAIMS_PER_CALL: usize = 500;

/// What a beat works with.
#[derive(Clone)]
pub struct Heartbeat {
    pub cluster: Cluster,
    pub store: NodeStore,
    pub storage: Arc<TaskStorage>,
    pub registry: Registry,
    pub pusher: Pusher,
    pub metrics: Arc<Metrics>,
}

impl Heartbeat {
    /// Returns after the first beat, so that no task is picked up whose context has gone to another node.
    pub async fn start(self, group: &ActorGroup) {
        let first = self.clone().beat(Nodes::new()).await;
        group.start("heartbeat", |ctx| {
            let mut actor =
                HeartbeatActor { heartbeat: self, saved: Nodes::new(), last_problem: None };
            actor.take_outcome(first, ctx);
            actor
        });
    }

    /// Returns the nodes as they are now saved.
    async fn beat(self, saved: Nodes) -> Result<Nodes, ClusterError> {
        let must_rejoin = self.cluster.beat().await?;
        let timeless = |(id, node, _)| (id, Node { seen: 0, ..node });
        let nodes: Nodes = self.cluster.nodes().into_iter().map(timeless).collect();
        if nodes != saved {
            self.store.save_nodes(&nodes).await?;
        }
        if must_rejoin {
            self.assert_claims().await?;
            self.cluster.rejoin().await?;
            info!(node = self.cluster.id(), "joined the cluster");
            if let Some(publisher) = &self.storage.publisher {
                publisher.refill_if_lost().await?;
            }
        }
        Ok(nodes)
    }

    async fn assert_claims(&self) -> Result<(), ClusterError> {
        let subject = |context: &task::Context| Subject::context(&context.namespace(), &context.id);
        for contexts in self.store.contexts().await?.chunks(CLAIMS_PER_CALL) {
            let lost = self
                .cluster
                .assert(contexts.iter().map(|context| (subject(context), Claim::default())))
                .await?;
            for context in contexts.iter().filter(|context| lost.contains(&subject(context))) {
                let unfinished = self.storage.tasks.unfinished(&context.session_id).await?;
                self.give_up(context, &unfinished).await?;
            }
        }
        let sessions = self.store.sessions().await?.into_iter();
        let sessions = sessions.map(|id| (Subject::session(&id), Claim::default()));
        let messages =
            self.store.messages_since(Timestamp::now().minus(Claims::MESSAGE_LIFE)).await?;
        let messages = messages.into_iter().map(|(namespace, id, seen)| {
            let (digest, task) = (Some(seen.digest), Some(seen.task_id));
            (Subject::message(&namespace, &id), Claim { digest, task, ..Claim::default() })
        });
        for chunk in sessions.chain(messages).collect::<Vec<_>>().chunks(CLAIMS_PER_CALL) {
            let lost = self.cluster.assert(chunk.iter().cloned()).await?;
            let repeated = chunk.iter().filter(|(subject, _)| lost.contains(subject));
            for task_id in repeated.filter_map(|(_, claim)| claim.task.as_ref()) {
                self.give_up_repeated(task_id).await?;
            }
        }
        Ok(())
    }

    /// A caller that never heard of this task has sent its message to another node, which runs it. The context that
    /// the message began here has nothing else.
    async fn give_up_repeated(&self, task_id: &TaskId) -> Result<(), ClusterError> {
        let Some(record) = self.storage.tasks.get(task_id).await? else { return Ok(()) };
        let unfinished = self.storage.tasks.unfinished(&record.context.session_id).await?;
        match record.begins_context() && unfinished.len() == 1 {
            true => self.give_up(&record.context, &unfinished).await,
            false => Ok(()),
        }
    }

    async fn give_up(
        &self,
        context: &task::Context,
        unfinished: &[TaskRecord],
    ) -> Result<(), ClusterError> {
        warn!(session = context.session_id.as_str(), "its context has gone to another node");
        let may_run = !unfinished.is_empty();
        self.registry.abandon(&context.session_id, may_run.then(|| context.namespace())).await;
        if let Some(archiver) = &self.storage.archiver {
            archiver.forget(context).await;
        }
        // The new owner fails these tasks, but their push configs are here. They are read anew, because the session
        // may have written until now.
        for record in self.storage.tasks.unfinished_as_stored(&context.session_id).await? {
            self.pusher.notify(record.abandoned(Timestamp::now()));
        }
        Ok(self.store.give_up(context).await?)
    }
}

struct HeartbeatActor {
    heartbeat: Heartbeat,
    saved: Nodes,
    last_problem: Option<String>,
}

impl Actor for HeartbeatActor {
    type Context = Context<Self>;
}

impl HeartbeatActor {
    fn take_outcome(&mut self, outcome: Result<Nodes, ClusterError>, ctx: &mut Context<Self>) {
        let problem = outcome.map(|nodes| self.saved = nodes).err().map(|error| error.to_string());
        let metrics = &self.heartbeat.metrics;
        metrics.cluster_up.set(problem.is_none().into());
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.last_problem) {
            error!("{problem}");
            metrics.last_errors.record("cluster", problem);
        }
        self.last_problem = problem;
        ctx.run_later(BEAT_EVERY, |actor, ctx| {
            let beating = actor.heartbeat.clone().beat(actor.saved.clone());
            ctx.spawn(
                beating
                    .into_actor(actor)
                    .map(|outcome, actor, ctx| actor.take_outcome(outcome, ctx)),
            );
        });
    }
}
