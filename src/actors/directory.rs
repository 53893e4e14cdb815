//! Whose each session is, and which are running. A subagent belongs to the owner of its root.
//!
//! Parents are learned from dsh alone, since a webhook can claim any.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::config::Role;
use crate::domain::caller::{Audience, Caller};
use crate::domain::task::prompt::session_references;
use crate::dsh::frames::Summary;
use crate::ids::{CallerId, SessionId};
use crate::stores::{SessionStore, StoreError, TaskStore};

/// dsh reports that a prompted session is running well within this.
const TURN_START: Duration = Duration::from_secs(5);
/// Far more than dsh allows. It keeps a loop of parents from hanging the relay.
const MAX_DEPTH: usize = 64;

#[derive(Clone)]
pub struct Directory {
    pub store: SessionStore,
    tasks: Arc<dyn TaskStore>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    parents: HashMap<SessionId, SessionId>,
    running: HashSet<SessionId>,
    /// The sessions with a turn that a browser began: by whom, and when.
    turns: HashMap<SessionId, (CallerId, Instant)>,
}

impl Directory {
    pub fn new(store: SessionStore, tasks: Arc<dyn TaskStore>) -> Self {
        Self { store, tasks, state: Arc::default() }
    }

    pub async fn audience(&self, session_id: &SessionId) -> Result<Audience, StoreError> {
        let root = self.root_of(session_id);
        let (owner, hidden_from) = (self.tasks.session_owner(&root), self.store.hidden_from(&root));
        Ok(Audience { owner: owner.await?, hidden_from: hidden_from.await? })
    }

    /// Says of any session whether the caller may see it.
    pub async fn filter_for(
        &self,
        caller: &Caller,
    ) -> Result<impl Fn(&SessionId) -> bool + use<>, StoreError> {
        let own: Option<HashSet<_>> = match caller.has(Role::Admin) {
            true => None,
            false => Some(self.tasks.sessions_of(&caller.id).await?.into_iter().collect()),
        };
        let hidden: HashSet<_> =
            self.store.hidden_sessions(&caller.id).await?.into_iter().collect();
        let directory = self.clone();
        Ok(move |session_id: &SessionId| {
            let root = directory.root_of(session_id);
            own.as_ref().is_none_or(|own| own.contains(&root)) && !hidden.contains(&root)
        })
    }

    /// dsh pastes a session that a prompt names into the conversation, with no tool call and no approval.
    pub async fn may_refer(&self, caller: &Caller, text: &str) -> Result<bool, StoreError> {
        for session_id in session_references(text).into_iter().collect::<HashSet<_>>() {
            if !self.audience(&session_id).await?.includes(caller) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn root_of(&self, session_id: &SessionId) -> SessionId {
        self.state().lineage(session_id).last().unwrap_or(session_id).to_owned()
    }

    /// The session's subagents at every depth, each with its parent.
    pub fn descendants(&self, session_id: &SessionId) -> Vec<(SessionId, SessionId)> {
        let state = self.state();
        let is_below = |(_, parent): &(&SessionId, &SessionId)| {
            state.lineage(parent).any(|id| id == session_id)
        };
        state
            .parents
            .iter()
            .filter(is_below)
            .map(|(child, parent)| (child.clone(), parent.clone()))
            .collect()
    }

    pub fn learn(&self, session: &Summary) {
        if let Some(parent) = session.parent_session_id.as_ref().filter(|_| session.is_subagent()) {
            self.state().parents.insert(session.session_id.clone(), parent.clone());
        }
    }

    pub fn is_running(&self, session_id: &SessionId) -> bool {
        self.state().running.contains(session_id)
    }

    pub fn set_running(&self, session_id: &SessionId, is_running: bool) {
        let mut state = self.state();
        if is_running {
            state.running.insert(session_id.clone());
        } else {
            state.running.remove(session_id);
            state.turns.remove(session_id);
        }
    }

    /// For a new link, before dsh's list is read.
    pub fn forget_running(&self) {
        self.state().running.clear();
    }

    pub fn note_turn(&self, session_id: &SessionId, caller: &Caller) {
        self.state().turns.insert(session_id.clone(), (caller.id.clone(), Instant::now()));
    }

    pub fn has_browser_turn(&self, session_id: &SessionId) -> bool {
        self.state().turns.contains_key(session_id)
    }

    /// How many turns that the caller began through the gateway are running.
    pub fn turns_of(&self, caller: &CallerId) -> usize {
        let State { running, turns, .. } = &mut *self.state();
        turns.retain(|id, (_, began)| running.contains(id) || began.elapsed() < TURN_START);
        turns.values().filter(|(by, _)| by == caller).count()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// The session, its parent, and so on.
    fn lineage<'a>(&'a self, session_id: &'a SessionId) -> impl Iterator<Item = &'a SessionId> {
        std::iter::successors(Some(session_id), |id| self.parents.get(*id)).take(MAX_DEPTH)
    }
}
