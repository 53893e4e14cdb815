//! Takes sessions away from a launched dsh: to be parked, or to go on at its successor.

use std::sync::Arc;
use std::time::Duration;

use tracing::debug;

use super::actor::Command;
use super::home::Home;
use crate::actors::mailbox::ask;
use crate::actors::worker::import::ImportError;
use crate::actors::worker::link::Link;
use crate::config::Workers;
use crate::dsh::listing::Family;
use crate::ids::{SessionId, WorkerId};
use crate::stores::StoreError;
use crate::time::Timestamp;

/// dsh's list has a session's last event by then, and its title has been written.
const QUIET: Duration = Duration::from_secs(2);

/// What a sweep of a launched dsh does besides filling the journal.
#[derive(Clone)]
pub struct Housekeeper {
    home: Arc<Home>,
    link: Link,
    /// `workers.recent_sessions`
    pub recent: usize,
}

/// Sessions whose leases wait until this is dropped.
pub struct Moving {
    home: Arc<Home>,
    /// `None` for all of them.
    worker: Option<WorkerId>,
    pub(super) sessions: Vec<SessionId>,
    /// Those that the worker may still have loaded.
    pub(super) kept: Vec<SessionId>,
}

impl Housekeeper {
    pub(super) fn new(home: Arc<Home>, link: Link, settings: &Workers) -> Self {
        Self { home, link, recent: settings.recent_sessions }
    }

    /// Hold it for a sweep.
    pub async fn sweeping(&self) -> impl Sized {
        self.home.sweeps.read().await
    }

    /// False for a session that another worker has.
    pub async fn may_read(&self, root: &SessionId) -> bool {
        let question = |reply| Command::MayRead(self.link.worker, root.clone(), reply);
        ask(&self.home.pool, question).await.unwrap_or(false)
    }

    pub async fn save(&self, families: impl Iterator<Item = &Family>) -> Result<(), StoreError> {
        let sessions: Vec<_> = families.flat_map(|family| &family.members).collect();
        if self.home.parks() && !sessions.is_empty() {
            self.home.summaries.save(&self.home.agent.id, &sessions).await?;
        }
        Ok(())
    }

    /// Unloads and parks those that have not been used since they were listed. The journal must have them.
    pub async fn park(
        &self,
        families: &[&Family],
        listed_at: Timestamp,
    ) -> Result<(), ImportError> {
        // A subagent whose parent is missing would be parked under an id that nobody asks for.
        let is_whole = |it: &&&Family| it.members.iter().any(|it| !it.summary.is_subagent());
        let roots = families.iter().filter(is_whole).map(|family| family.root.clone()).collect();
        let home = &self.home;
        let reserved = ask(&home.pool, |reply| Command::Reserve(self.link.worker, roots, reply));
        let Some(mut moving) = reserved.await.ok().filter(|it| !it.sessions.is_empty()) else {
            return Ok(());
        };
        let client = &self.link.connection()?.client;
        let unloaded = client.unload(&moving.sessions, Some(listed_at.minus(QUIET))).await?;
        moving.kept.retain(|root| unloaded.kept.contains(root));
        if !home.parks() {
            return Ok(());
        }
        let mut parked = Vec::new();
        for Family { root, members } in families {
            let is_needed = |id| unloaded.kept.contains(id) || unloaded.scheduled.contains(id);
            let members: Vec<_> = members.iter().map(|it| it.summary.session_id.clone()).collect();
            if moving.sessions.contains(root) && !members.iter().any(is_needed) {
                parked.push((root.clone(), members.clone(), home.moves.acquire(root).await));
            }
        }
        let parking = home.with_parking(move |parking| {
            let (projects, mut count) = (parking.projects()?, 0);
            parking.trim_cache(&projects)?;
            for (root, members, _lock) in parked {
                count += u64::from(parking.park(&root, &members, &projects)?);
            }
            Ok(count)
        });
        let count = parking.await.map_err(|error| StoreError(format!("cannot park: {error}")))?;
        home.metrics.sessions_parked.inc_by(count);
        Ok(())
    }
}

/// Has a superseded worker unload a session that the pool has set aside, unless it is busy.
pub(super) async fn hand_over(link: Link, mut moving: Moving) {
    match async { link.connection()?.client.unload(&moving.sessions, None).await }.await {
        Ok(unloaded) => moving.kept.retain(|id| unloaded.kept.contains(id)),
        Err(error) => debug!(%error, "a superseded worker keeps a session"),
    }
}

impl Moving {
    pub(super) fn new(
        home: &Arc<Home>,
        worker: Option<WorkerId>,
        sessions: Vec<SessionId>,
    ) -> Self {
        Self { home: home.clone(), worker, kept: sessions.clone(), sessions }
    }
}

impl Drop for Moving {
    fn drop(&mut self) {
        let (sessions, kept) = (std::mem::take(&mut self.sessions), std::mem::take(&mut self.kept));
        let (home, worker) = (self.home.id.clone(), self.worker);
        self.home.pool.do_send(Command::Moved { home, worker, sessions, kept });
    }
}
