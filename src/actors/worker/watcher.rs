//! Sees to it that the journal gets every session of a worker's dsh.
//!
//! A session that becomes active is reported, and gets an actor that follows it. What happened out of sight,
//! while the link was down or the journal took nothing, is found by a sweep of dsh's session list.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::{Notify, mpsc};
use tracing::warn;

use super::import::{ImportError, import};
use super::link::{Link, LinkEvent, LinkStatus};
use crate::actors::cluster::{Cluster, Subject};
use crate::actors::group::ActorGroup;
use crate::actors::journal::Journal;
use crate::actors::tasks::Tasks;
use crate::domain::journal::Tracing;
use crate::dsh::Address;
use crate::dsh::frames::Summary;
use crate::dsh::request::SessionNotice;
use crate::ids::{AgentId, SessionId};

/// For changes that dsh does not announce, such as a rename.
const SWEEP_EVERY: Duration = Duration::from_mins(5);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(2);
/// dsh lists an unloaded session's length as of a checkpoint, which a crash leaves behind its log. So
/// for each new link, the logs of this many of the newest sessions are read.
const DOUBTED_SESSIONS: usize = 200;

/// Where a worker reports the sessions that should be followed. The reader never waits.
#[derive(Clone)]
pub struct ActiveSessions(mpsc::UnboundedSender<(AgentId, Address)>);

impl ActiveSessions {
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<(AgentId, Address)>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    pub fn report(&self, link: &Link, session: Address) {
        let _ = self.0.send((link.agent.clone(), session));
    }
}

#[derive(Clone)]
pub struct Watcher {
    pub link: Link,
    pub journal: Journal,
    pub tasks: Tasks,
    pub cluster: Option<Cluster>,
    pub active: ActiveSessions,
    /// Also the sessions that have no tasks.
    pub follows_all: bool,
}

impl Watcher {
    pub fn start(self, group: &ActorGroup) {
        let events = self.follows_all.then(|| self.link.events());
        self.start_with(group, events);
    }

    fn start_with(
        self,
        group: &ActorGroup,
        events: Option<impl Stream<Item = LinkEvent> + 'static>,
    ) {
        group.start("watcher", |ctx| {
            if let Some(events) = events {
                ctx.add_stream(events);
            }
            let missed_events = Rc::new(Notify::new());
            ctx.spawn(fut::wrap_future(self.clone().keep_sweeping(missed_events.clone())));
            WatcherActor { watcher: self, children: HashMap::new(), missed_events }
        });
    }

    async fn keep_sweeping(self, missed_events: Rc<Notify>) {
        let (mut status, mut swept_link) = (self.link.status(), String::new());
        while status.wait_for(|status| matches!(status, LinkStatus::Up(_))).await.is_ok() {
            let swept = self
                .sweep(&mut swept_link)
                .await
                .inspect_err(|error| warn!(%error, "cannot catch up with dsh"));
            tokio::time::sleep(BETWEEN_SWEEPS).await;
            tokio::select! {
                _ = status.changed() => {}
                () = missed_events.notified() => {}
                () = self.journal.dropped_events() => {}
                () = tokio::time::sleep(if swept.is_ok() { SWEEP_EVERY } else { BETWEEN_SWEEPS * 10 }) => {}
            }
        }
    }

    /// `swept_link` is the id of the link on which a sweep last succeeded.
    async fn sweep(&self, swept_link: &mut String) -> Result<(), ImportError> {
        let (connection, mut outcome) = (self.link.connection()?, Ok(()));
        let doubted = if connection.client_id == *swept_link { 0 } else { DOUBTED_SESSIONS };
        // Oldest first, so that parents tend to come before their children.
        for (age, session) in connection.client.sessions().await?.iter().enumerate().rev() {
            let listed_length =
                session.length().filter(|_| session.agent_available || age >= doubted);
            match self.catch_up(session, listed_length).await {
                Err(ImportError::Dsh(error)) if !error.is_outage() => {
                    warn!(session = session.session_id.as_str(), %error, "cannot read a session");
                }
                caught_up => outcome = outcome.and(caught_up),
            }
        }
        outcome.inspect(|()| swept_link.clone_from(&connection.client_id))
    }

    async fn catch_up(
        &self,
        session: &Summary,
        listed_length: Option<u64>,
    ) -> Result<(), ImportError> {
        let length = self.journal.length(&session.session_id).await?;
        // Sessions that have not been used since before the journal are left to `backfill`.
        let is_recent = session.running || session.updated_at >= self.journal.created_at().0;
        let has_tasks =
            async || matches!(self.tasks.session_owner(&session.session_id).await, Ok(Some(_)));
        if length.is_none() && !(is_recent && (self.follows_all || has_tasks().await)) {
            return Ok(());
        }
        if session.running {
            self.active.report(&self.link, session.address());
        }
        if length.is_none() || length != listed_length {
            import(&self.link, &self.journal, session, Tracing::Recent).await?;
        }
        Ok(())
    }
}

struct WatcherActor {
    watcher: Watcher,
    /// The loaded subagents. A notice names a session only by its id, and a child is followed by address.
    children: HashMap<SessionId, Address>,
    /// Asks for a sweep.
    missed_events: Rc<Notify>,
}

impl Actor for WatcherActor {
    type Context = Context<Self>;
}

impl StreamHandler<LinkEvent> for WatcherActor {
    fn handle(&mut self, event: LinkEvent, ctx: &mut Context<Self>) {
        let notice = match event {
            LinkEvent::Session(notice, _) => notice,
            // The link is in fact up, so this reader has fallen behind.
            LinkEvent::Down if self.watcher.link.connection().is_ok() => {
                return self.missed_events.notify_one();
            }
            _ => return,
        };
        let address = match notice {
            SessionNotice::Added(session) if session.agent_available => {
                if session.is_subagent() {
                    self.children.insert(session.session_id.clone(), session.address());
                }
                session.address()
            }
            SessionNotice::Status { session_id, is_running: true } => self
                .children
                .get(&session_id)
                .cloned()
                .unwrap_or_else(|| Address::session(&session_id)),
            SessionNotice::Removed(session_id) => return drop(self.children.remove(&session_id)),
            _ => return,
        };
        // So that another node passes this session's webhooks on, and no second journal gets it.
        if let Some(cluster) = self.watcher.cluster.clone() {
            let session = Subject::session(address.session_id());
            ctx.spawn(fut::wrap_future(async move { drop(cluster.take_all([session]).await) }));
        }
        self.watcher.active.report(&self.watcher.link, address);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::actors::mailbox::into_stream;
    use crate::testing::{MockDsh, Stores, until};

    #[actix::test]
    async fn a_watcher_that_fell_behind_the_link_sweeps_again() {
        let (dsh, stores) = (MockDsh::start(), Stores::open().await);
        let watcher = Watcher {
            link: dsh.link(&stores.group, stores.metrics.clone()).await,
            journal: stores.journal.clone(),
            tasks: stores.tasks.clone(),
            cluster: None,
            active: ActiveSessions::channel().0,
            follows_all: true,
        };
        let (events, received) = mpsc::unbounded_channel();
        watcher.start_with(&stores.group, Some(into_stream(received)));
        dsh.called("session/list").await;

        events.send(LinkEvent::Down).unwrap();
        let sweeps = || dsh.state().calls.iter().filter(|call| call.0 == "session/list").count();
        until("it sweeps again", async || sweeps() == 2).await;
    }
}
