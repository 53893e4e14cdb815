//! One agent's homes: the one that all its callers share, or with a sandbox one for each.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::join_all;

use super::home::Home;
use crate::actors::worker::switchboard::{Notices, OfferedRequest};
use crate::config::Role;
use crate::domain::agent::AgentProfile;
use crate::domain::caller::Caller;
use crate::dsh::DshError;
use crate::dsh::listing::Listed;
use crate::ids::{CallerId, SessionId};
use crate::sandbox::folder::CallerFolder;
use crate::stores::StoreError;

const LIST_PATIENCE: Duration = Duration::from_secs(5);

pub struct Homes {
    pub agent: Arc<AgentProfile>,
    /// What all its workers tell browsers.
    pub notices: Notices,
    /// The shared one, or the anonymous caller's. The agent's settings are tried in it.
    pub base: Arc<Home>,
    of_callers: Mutex<HashMap<CallerId, Arc<Home>>>,
}

/// Which sessions to list.
pub struct Wanted<'a> {
    /// `None` for all.
    pub roots: Option<&'a [SessionId]>,
    pub keep: &'a dyn Fn(&Listed) -> bool,
    pub limit: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error(transparent)]
    Dsh(#[from] DshError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Homes {
    pub(super) fn new(base: Home, notices: Notices) -> Arc<Self> {
        let (agent, base) = (base.agent.clone(), Arc::new(base));
        Arc::new(Self { agent, notices, base, of_callers: Mutex::default() })
    }

    /// Finds the callers who have a folder.
    pub(super) fn load(&self) {
        for confinement in self.base.confinement().iter() {
            for folder in CallerFolder::all(&confinement.sandbox.root) {
                self.of(&folder.caller);
            }
        }
    }

    /// Where that caller's sessions are. Nothing is made on disk until a worker starts.
    pub fn of(&self, owner: &CallerId) -> Arc<Home> {
        let Some(confinement) = self.base.confinement().filter(|it| it.folder.caller != *owner)
        else {
            return self.base.clone();
        };
        let make =
            || Arc::new(self.base.for_caller(CallerFolder::new(&confinement.sandbox.root, owner)));
        self.of_callers().entry(owner.clone()).or_insert_with(make).clone()
    }

    pub fn all(&self) -> Vec<Arc<Home>> {
        [self.base.clone()].into_iter().chain(self.of_callers().values().cloned()).collect()
    }

    /// Those with sessions that the caller may see.
    pub fn seen_by(&self, caller: &Caller) -> Vec<Arc<Home>> {
        if caller.has(Role::Admin) { self.all() } else { vec![self.of(&caller.id)] }
    }

    /// One caller's sandbox can be down without the agent being so.
    pub fn check(&self) -> Result<(), DshError> {
        self.base.check()
    }

    /// The requests that browsers may answer, in the homes that the caller sees.
    pub async fn offered(&self, caller: &Caller) -> Vec<OfferedRequest> {
        let mut all = Vec::new();
        for worker in self.seen_by(caller).iter().flat_map(|home| home.workers()) {
            all.extend(worker.switchboard.offered().await.unwrap_or_default());
        }
        all
    }

    /// What the workers of those homes list, and what was saved of any. The most recently used come first.
    /// It starts no worker.
    pub async fn sessions(
        &self,
        homes: &[Arc<Home>],
        wanted: &Wanted<'_>,
    ) -> Result<Vec<Listed>, ListError> {
        let mut found = HashMap::new();
        // Of a session that several describe, the worker that has it loaded knows best.
        let mut add = |session: Listed| {
            let rank = |it: &Listed| (it.summary.agent_available, it.summary.length());
            let id = session.summary.session_id.clone();
            if found.get(&id).is_none_or(|known| rank(known) < rank(&session)) {
                found.insert(id, session);
            }
        };
        // Among several, one sandbox that fails or stalls must not take the list from the admins.
        let listed = async |home: &Arc<Home>| match homes {
            [_] => home.listed().await,
            _ => Ok(tokio::time::timeout(LIST_PATIENCE, home.listed())
                .await
                .into_iter()
                .flatten()
                .flatten()
                .collect()),
        };
        for listed in join_all(homes.iter().map(listed)).await {
            listed?.into_iter().filter(wanted.keep).for_each(&mut add);
        }
        if self.base.parks() {
            let (mut saved, mut count) =
                (self.base.summaries.read(&self.agent.id, wanted.roots), 0);
            while count < wanted.limit
                && let Some(session) = saved.try_next().await?
            {
                if (wanted.keep)(&session) {
                    count += 1;
                    add(session);
                }
            }
        }
        let mut sessions: Vec<_> = found.into_values().collect();
        sessions.sort_by_key(|session| Reverse(session.summary.updated_at));
        sessions.truncate(wanted.limit);
        // A subagent of this list may be asked for before a switchboard has learned of it.
        self.base.directory.learn_parents(sessions.iter().map(|session| &session.summary));
        Ok(sessions)
    }

    fn of_callers(&self) -> MutexGuard<'_, HashMap<CallerId, Arc<Home>>> {
        self.of_callers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
