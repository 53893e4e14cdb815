//! Beats for this node, and asserts its claims at the start, after a release, and after Redis has
//! lost them. A context that another node holds by then is given up.

use std::collections::BTreeMap;
use std::time::Duration;

use actix::prelude::*;
use tracing::{error, info, warn};

use super::{Cluster, ClusterError, Subject};
use crate::actors::Services;
use crate::actors::pusher::Pushes;
use crate::actors::registry::{Abandon, Registry};
use crate::domain::task;
use crate::stores::NodeStore;
use crate::stores::redis::{Claim, Claims, Node, Nodes, Order};
use crate::time::Timestamp;

const BEAT_EVERY: Duration = Duration::from_secs(1);
const CLAIMS_PER_CALL: usize = 500;

pub struct Keeper {
    cluster: Cluster,
    store: NodeStore,
    services: Services,
    pushes: Pushes,
    /// Absent until sessions are started.
    registry: Option<Addr<Registry>>,
    saved: Nodes,
    last_problem: Option<String>,
}

struct Heart;

impl Actor for Heart {
    type Context = Context<Self>;
}

impl Keeper {
    /// Beats once, so that no task is picked up whose context has gone to another node.
    pub async fn join(
        cluster: Cluster,
        store: NodeStore,
        services: Services,
        pushes: Pushes,
    ) -> Self {
        let (registry, saved, last_problem) = Default::default();
        let mut keeper = Self { cluster, store, services, pushes, registry, saved, last_problem };
        keeper.beat().await;
        keeper
    }

    pub fn keep_beating(mut self, registry: Addr<Registry>) {
        self.registry = Some(registry);
        Heart::create(|ctx| {
            ctx.spawn(fut::wrap_future(async move {
                loop {
                    tokio::time::sleep(BEAT_EVERY).await;
                    self.beat().await;
                }
            }));
            Heart
        });
    }

    async fn beat(&mut self) {
        let beaten = self.cluster.call(&Order::Beat).await;
        self.cluster.state().outage = match &beaten {
            Err(ClusterError::Store(error)) => Some(error.clone()),
            _ => None,
        };
        let outcome = match beaten {
            Ok(_) => self.catch_up().await,
            Err(error) => Err(error),
        };
        let problem = outcome.err().map(|error| error.to_string());
        self.services.metrics.cluster_up.set(problem.is_none().into());
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.last_problem) {
            error!("{problem}");
            self.services.metrics.last_errors.record("cluster", problem);
        }
        self.last_problem = problem;
    }

    async fn catch_up(&mut self) -> Result<(), ClusterError> {
        let (nodes, must_rejoin) = {
            let mut state = self.cluster.state();
            let me = state.view.nodes.get(self.cluster.id()).cloned().unwrap_or_default();
            state.rejoining |= (me.epoch, me.era) != (state.view.epoch, state.view.era);
            (state.view.epoch, state.view.era) = (me.epoch, me.era);
            let timeless =
                |(id, node): (&String, &Node)| (id.clone(), Node { seen: 0, ..node.clone() });
            (state.view.nodes.iter().map(timeless).collect(), state.rejoining)
        };
        if nodes != self.saved {
            self.store.save_nodes(&nodes).await?;
            self.saved = nodes;
        }
        if must_rejoin {
            self.assert_claims().await?;
            self.cluster.state().rejoining = false;
            info!(node = self.cluster.id(), "joined the cluster");
            if let Some(publisher) = &self.services.publisher {
                publisher.refill_if_lost().await?;
            }
        }
        Ok(())
    }

    async fn assert_claims(&self) -> Result<(), ClusterError> {
        let subject = |context: &task::Context| Subject::context(&context.owner, &context.id).0;
        for contexts in self.store.contexts().await?.chunks(CLAIMS_PER_CALL) {
            let claims =
                self.assert(contexts.iter().map(|c| (subject(c), Claim::default()))).await?;
            let is_lost = |context: &&task::Context| {
                claims.get(&subject(context)).is_some_and(|claim| claim.node != self.cluster.id())
            };
            for context in contexts.iter().filter(is_lost) {
                self.give_up(context).await?;
            }
        }
        let sessions = self.store.sessions().await?.into_iter();
        let sessions = sessions.map(|id| (Subject::session(&id).0, Claim::default()));
        let messages =
            self.store.messages_since(Timestamp::now().minus(Claims::MESSAGE_LIFE)).await?;
        let messages = messages.into_iter().map(|(owner, id, seen)| {
            let (digest, task) = (Some(seen.digest), Some(seen.task_id));
            (Subject::message(&owner, &id).0, Claim { digest, task, ..Claim::default() })
        });
        for chunk in sessions.chain(messages).collect::<Vec<_>>().chunks(CLAIMS_PER_CALL) {
            self.assert(chunk.iter().cloned()).await?;
        }
        self.cluster.call(&Order::Assert { subjects: BTreeMap::new(), last: true }).await.map(drop)
    }

    async fn assert(
        &self,
        subjects: impl Iterator<Item = (String, Claim)>,
    ) -> Result<BTreeMap<String, Claim>, ClusterError> {
        self.cluster.call(&Order::Assert { subjects: subjects.collect(), last: false }).await
    }

    async fn give_up(&self, context: &task::Context) -> Result<(), ClusterError> {
        warn!(session = context.session_id.as_str(), "its context has gone to another node");
        if let Some(registry) = &self.registry {
            let _ = registry.send(Abandon(context.session_id.clone())).await;
        }
        if let Some(archiver) = &self.services.archiver {
            archiver.forget(context).await;
        }
        // The new owner fails these tasks, but their push configs are here.
        for record in self.services.tasks.store.unfinished(&context.session_id).await? {
            self.pushes.tell(record.abandoned(Timestamp::now()));
        }
        Ok(self.store.give_up(context).await?)
    }
}
