//! Finds or starts the actor of each session, and retires the idle ones.
//!
//! Every command passes through here. So the registry knows whether a session that called itself idle
//! has been sent anything since, and retiring one loses nothing.

mod actor;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use actix::prelude::*;
use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};

use super::group::ActorGroup;
use super::mailbox::ask;
use super::session::{self, Ask, Delivery, Idle, Listener, Rejection, Until};
use super::worker::Observation;
use crate::a2a::A2aError;
use crate::domain::context::Namespace;
use crate::domain::task::TaskRecord;
use crate::ids::SessionId;
use crate::metrics::Metrics;
use actor::{Command, RegistryActor};

/// The handle on the registry.
#[derive(Clone)]
pub struct Registry {
    actor: Addr<RegistryActor>,
}

impl Registry {
    /// `start_session` starts the actor of a session, which reports to that address when it is idle.
    /// It gives `None` for an agent that the relay does not have.
    pub fn start(
        group: &ActorGroup,
        limit: usize,
        metrics: Arc<Metrics>,
        start_session: impl Fn(
            &Namespace,
            SessionId,
            Recipient<Idle>,
        ) -> Option<Recipient<session::Command>>
        + 'static,
    ) -> Self {
        Self {
            actor: group
                .start("registry", |_| RegistryActor::new(limit, metrics, Box::new(start_session))),
        }
    }

    /// Picks up the tasks of the `unfinished` sessions, and from now on follows the `active` ones.
    pub fn resume(
        &self,
        unfinished: Vec<(Namespace, SessionId)>,
        active: mpsc::UnboundedReceiver<Observation>,
    ) {
        self.actor.do_send(Command::Resume { unfinished, active });
    }

    /// Returns the task as it is when `delivery` begins to get its updates.
    pub async fn ask(
        &self,
        request: Ask,
        delivery: Option<Delivery>,
        until: Until,
    ) -> Result<Arc<TaskRecord>, Rejection> {
        let context = request.context();
        let (namespace, session_id) = (context.namespace(), context.session_id.clone());
        let command =
            |opened| session::Command::Ask(Box::new(request), Listener { opened, delivery, until });
        let answer =
            ask(&self.actor, |opened| Command::Route(namespace, session_id, command(opened))).await;
        answer.map_err(|_| {
            Rejection::Error(A2aError::Unavailable("the session was restarted".to_owned()))
        })?
    }

    /// Has the session followed. If there is no room for that, a later sweep reads it.
    pub fn observe(&self, observation: Observation) {
        self.actor.do_send(Command::Observe(observation));
    }

    /// The session's context has gone to another node. Returns once the session will write no more.
    ///
    /// With a `namespace`, a session that is not live is started first, so that it stops a turn from before a restart.
    pub async fn abandon(&self, session_id: &SessionId, namespace: Option<Namespace>) {
        let _ =
            ask(&self.actor, |done| Command::Abandon(session_id.clone(), namespace, done)).await;
    }

    /// The relay is stopping. Returns once every session has written its state and ended its streams.
    pub async fn halt(&self) {
        let halting: Result<Vec<oneshot::Receiver<()>>, _> = ask(&self.actor, Command::Halt).await;
        join_all(halting.unwrap_or_default()).await;
    }
}

#[cfg(test)]
crate::testing::can_panic!(Registry, actor: RegistryActor);
