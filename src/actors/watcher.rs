//! Sees to it that the journal gets every session of the connected dsh.
//!
//! A session that becomes active gets an actor, which follows it. What happened out of sight, while
//! the link was down or the journal took nothing, is found by a sweep of dsh's session list.

use std::collections::HashMap;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::mpsc;
use tracing::warn;

use super::Services;
use super::cluster::Subject;
use super::import::{ImportError, import};
use super::link::Status;
use super::registry::{Observe, Registry};
use crate::domain::journal::Tracing;
use crate::dsh::Address;
use crate::dsh::frames::Summary;
use crate::dsh::request::Activity;
use crate::ids::SessionId;

/// For changes that dsh does not announce, such as a rename.
const SWEEP_EVERY: Duration = Duration::from_mins(5);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(2);
/// dsh lists an unloaded session's length as of a checkpoint, which a crash leaves behind its log. So
/// for each new link, the logs of this many of the newest sessions are read.
const DOUBTED_SESSIONS: usize = 200;

pub struct Watcher {
    services: Services,
    registry: Addr<Registry>,
    /// The loaded subagents. News of a session names only its id, and a child is followed by address.
    children: HashMap<SessionId, Address>,
}

impl Watcher {
    pub fn start(services: Services, registry: Addr<Registry>) {
        Self::create(|ctx| {
            let (sender, mut activity) = mpsc::unbounded_channel();
            services.dsh.watch_activity(sender);
            ctx.add_stream(futures_util::stream::poll_fn(move |context| {
                activity.poll_recv(context)
            }));
            ctx.spawn(fut::wrap_future(keep_sweeping(services.clone(), registry.clone())));
            Self { services, registry, children: HashMap::new() }
        });
    }
}

impl Actor for Watcher {
    type Context = Context<Self>;
}

impl StreamHandler<Activity> for Watcher {
    fn handle(&mut self, activity: Activity, _: &mut Context<Self>) {
        let address = match activity {
            Activity::Loaded(session) if session.is_subagent() => {
                self.children.insert(session.session_id.clone(), session.address());
                session.address()
            }
            Activity::Loaded(session) => session.address(),
            Activity::Changed(id) => {
                self.children.get(&id).cloned().unwrap_or_else(|| Address::session(&id))
            }
            Activity::Unloaded(id) => return drop(self.children.remove(&id)),
        };
        if !self.services.config.dsh.follow {
            return;
        }
        // So that another node passes this session's webhooks on, and no second journal gets it.
        if let Some(cluster) = self.services.cluster.clone() {
            let session = Subject::session(address.session_id());
            actix::spawn(async move { cluster.take_all([session]).await });
        }
        self.registry.do_send(Observe(address));
    }
}

async fn keep_sweeping(services: Services, registry: Addr<Registry>) {
    let (mut status, mut swept_link) = (services.dsh.status.clone(), String::new());
    while status.wait_for(|status| matches!(status, Status::Up(_))).await.is_ok() {
        let swept = sweep(&services, &registry, &mut swept_link)
            .await
            .inspect_err(|error| warn!(%error, "cannot catch up with dsh"));
        tokio::time::sleep(BETWEEN_SWEEPS).await;
        tokio::select! {
            _ = status.changed() => {}
            () = services.journal.dropped.notified() => {}
            () = tokio::time::sleep(if swept.is_ok() { SWEEP_EVERY } else { BETWEEN_SWEEPS * 10 }) => {}
        }
    }
}

/// `swept_link` is the id of the link on which a sweep last succeeded.
async fn sweep(
    services: &Services,
    registry: &Addr<Registry>,
    swept_link: &mut String,
) -> Result<(), ImportError> {
    let (link, mut outcome) = (services.dsh.connection()?, Ok(()));
    let doubted = if link.client_id == *swept_link { 0 } else { DOUBTED_SESSIONS };
    // Oldest first, so that parents tend to come before their children.
    for (age, session) in link.client.sessions().await?.iter().enumerate().rev() {
        let listed_length = session.length().filter(|_| session.agent_available || age >= doubted);
        match catch_up(services, registry, session, listed_length).await {
            Err(ImportError::Dsh(error)) if !error.is_outage() => {
                warn!(session = session.session_id.as_str(), %error, "cannot read a session");
            }
            caught_up => outcome = outcome.and(caught_up),
        }
    }
    outcome.inspect(|()| swept_link.clone_from(&link.client_id))
}

async fn catch_up(
    services: &Services,
    registry: &Addr<Registry>,
    session: &Summary,
    listed_length: Option<u64>,
) -> Result<(), ImportError> {
    let journal = &services.journal.store;
    let length = journal.length(&session.session_id).await?;
    // Sessions that have not been used since before the journal are left to `backfill`.
    let is_recent = session.running || session.updated_at >= journal.created_at.0;
    let has_tasks = async || {
        matches!(services.tasks.store.session_owner(&session.session_id).await, Ok(Some(_)))
    };
    if length.is_none() && !(is_recent && (services.config.dsh.follow || has_tasks().await)) {
        return Ok(());
    }
    if session.running {
        registry.do_send(Observe(session.address()));
    }
    if length.is_none() || length != listed_length {
        import(services, session, Tracing::Recent).await?;
    }
    Ok(())
}
