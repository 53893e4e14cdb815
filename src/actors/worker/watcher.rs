//! Sees to it that the journal gets every session of a worker's dsh.
//!
//! A session that becomes active is reported, and gets an actor that follows it. What happened out of sight,
//! while the link was down or the journal took nothing, is found by a sweep of dsh's session list.
//! A sweep of a launched dsh also saves that list, and parks the sessions that are not recent.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::{Notify, mpsc};
use tracing::warn;

use super::import::{ImportError, import};
use super::link::{Link, LinkEvent, LinkStatus};
use crate::actors::cluster::{Cluster, Subject};
use crate::actors::group::ActorGroup;
use crate::actors::journal::Journal;
use crate::actors::pool::Housekeeper;
use crate::actors::tasks::Tasks;
use crate::domain::journal::Tracing;
use crate::dsh::Address;
use crate::dsh::frames::Summary;
use crate::dsh::listing::{Family, families};
use crate::dsh::request::SessionNotice;
use crate::ids::SessionId;
use crate::time::Timestamp;

/// For changes that dsh does not announce, such as a rename.
const SWEEP_EVERY: Duration = Duration::from_mins(5);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(2);
/// dsh lists an unloaded session's length as of a checkpoint, which a crash leaves behind its log. So
/// for each new link, the logs of this many of the newest sessions are read.
const DOUBTED_SESSIONS: usize = 200;
/// How many sessions are parked together.
const BATCH: usize = 64;

/// A session that is active in the dsh at that link.
#[derive(Clone)]
pub struct Observation {
    pub link: Link,
    pub address: Address,
}

/// Where a worker reports the sessions that should be followed. The reader never waits.
#[derive(Clone)]
pub struct ActiveSessions(mpsc::UnboundedSender<Observation>);

impl ActiveSessions {
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<Observation>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    pub fn report(&self, link: &Link, address: Address) {
        let _ = self.0.send(Observation { link: link.clone(), address });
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
    /// `None` for an attached dsh.
    pub housekeeper: Option<Housekeeper>,
    pub sweep_wanted: Arc<Notify>,
    /// The id of the link on which a sweep last succeeded.
    pub swept_link: Rc<RefCell<Option<String>>>,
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
            ctx.spawn(fut::wrap_future(self.clone().keep_sweeping()));
            WatcherActor { watcher: self, children: HashMap::new() }
        });
    }

    async fn keep_sweeping(self) {
        let (mut status, mut is_due) = (self.link.status(), self.swept_link.borrow().is_none());
        let mut dropped = self.journal.dropped_events();
        while status.wait_for(|status| matches!(status, LinkStatus::Up(_))).await.is_ok() {
            let mut pause = SWEEP_EVERY;
            if std::mem::replace(&mut is_due, true)
                && let Err(error) = self.sweep().await
            {
                warn!(%error, "cannot catch up with dsh");
                pause = BETWEEN_SWEEPS * 10;
            }
            tokio::time::sleep(BETWEEN_SWEEPS).await;
            tokio::select! {
                _ = status.changed() => {}
                () = self.sweep_wanted.notified() => {}
                _ = dropped.changed() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    pub async fn sweep(&self) -> Result<(), ImportError> {
        let _sweeping = match &self.housekeeper {
            Some(housekeeper) => Some(housekeeper.sweeping().await),
            None => None,
        };
        let (connection, listed_at) = (self.link.connection()?, Timestamp::now());
        let is_swept = self.swept_link.borrow().as_ref() == Some(&connection.client_id);
        let doubted = if is_swept { 0 } else { DOUBTED_SESSIONS };
        let all = families(self.link.sessions().await?);
        let (mut own, mut outcome) = (Vec::new(), Ok(()));
        // Oldest first, since dsh gets faster with each that is parked.
        for (age, family) in all.iter().enumerate().rev() {
            if self.may_read(family).await {
                own.push((age, family));
            }
        }
        if let Some(housekeeper) = &self.housekeeper {
            housekeeper.save(own.iter().map(|(_, family)| *family)).await?;
        }
        for batch in own.chunks(BATCH) {
            let mut caught_up = Vec::new();
            for (age, family) in batch {
                // It may have gone to another worker since the sweep began.
                if self.may_read(family).await {
                    let read = self.catch_up_family(family, *age < doubted).await;
                    outcome = outcome.and(read.map(|()| caught_up.push((*age, *family))));
                }
            }
            if let Some(housekeeper) = &self.housekeeper {
                caught_up.retain(|(age, _)| *age >= housekeeper.recent);
                let old: Vec<_> = caught_up.into_iter().map(|(_, family)| family).collect();
                outcome = outcome.and(housekeeper.park(&old, listed_at).await);
            }
        }
        outcome.inspect(|()| _ = self.swept_link.replace(Some(connection.client_id.clone())))
    }

    async fn may_read(&self, family: &Family) -> bool {
        let Some(housekeeper) = &self.housekeeper else { return true };
        housekeeper.may_read(&family.root).await
    }

    async fn catch_up_family(&self, family: &Family, is_doubted: bool) -> Result<(), ImportError> {
        let mut outcome = Ok(());
        for session in family.members.iter().map(|member| &member.summary) {
            let listed_length = session.length().filter(|_| session.agent_available || !is_doubted);
            match self.catch_up(session, listed_length).await {
                Err(ImportError::Dsh(error)) if !error.is_outage() => {
                    warn!(session = session.session_id.as_str(), %error, "cannot read a session");
                }
                caught_up => outcome = outcome.and(caught_up),
            }
        }
        outcome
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
                return self.watcher.sweep_wanted.notify_one();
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
            housekeeper: None,
            sweep_wanted: Arc::default(),
            swept_link: Rc::default(),
        };
        let (events, received) = mpsc::unbounded_channel();
        watcher.start_with(&stores.group, Some(into_stream(received)));
        dsh.called("session/list").await;

        events.send(LinkEvent::Down).unwrap();
        let sweeps = || dsh.state().calls.iter().filter(|call| call.0 == "session/list").count();
        until("it sweeps again", async || sweeps() == 2).await;
    }
}
