//! Which sessions a sandboxed dsh may speak of: its caller's at its agent, and their subagents.
//!
//! Whatever it says of another is dropped where it enters the relay, so nothing behind that has to doubt an id.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hashlink::LruCache;
use tracing::debug;
use uuid::Uuid;

use crate::actors::cluster::{Cluster, Subject};
use crate::actors::directory::Directory;
use crate::actors::journal::Journal;
use crate::domain::context::Namespace;
use crate::dsh::DshError;
use crate::dsh::bounds::check_summary;
use crate::dsh::listing::Listed;
use crate::ids::SessionId;
use crate::sandbox::{MAX_NOTICE_BYTES, Meter};

const KNOWN_SESSIONS: usize = 4096;
/// What a read of `relay.db` and a new row in it count towards the sandbox's rate.
const LOOKUP_COST: usize = 16 << 10;
const SUBAGENT_COST: usize = 256 << 10;

#[derive(Clone)]
pub struct Scope {
    pub namespace: Namespace,
    pub meter: Meter,
    directory: Directory,
    journal: Journal,
    cluster: Option<Cluster>,
    /// A session never changes its owner.
    known: Arc<Mutex<LruCache<SessionId, ()>>>,
}

impl Scope {
    pub fn new(
        namespace: Namespace,
        meter: Meter,
        directory: Directory,
        journal: Journal,
        cluster: Option<Cluster>,
    ) -> Self {
        let known = Arc::new(Mutex::new(LruCache::new(KNOWN_SESSIONS)));
        Self { namespace, meter, directory, journal, cluster, known }
    }

    /// `parent` is the session that dsh says has delegated to it. A new subagent becomes the caller's here.
    pub async fn admits(
        &self,
        id: &SessionId,
        parent: Option<&SessionId>,
    ) -> Result<bool, DshError> {
        let is_admitted = match parent {
            None => self.owns(id).await?,
            Some(parent) => {
                self.owns(parent).await? && (self.owns(id).await? || self.claim(id, parent).await?)
            }
        };
        if !is_admitted {
            let Namespace { owner, agent } = &self.namespace;
            debug!(%agent, caller = owner.as_stored(), "a sandbox spoke of a session that is not its own");
        }
        Ok(is_admitted)
    }

    pub async fn screen(&self, mut listed: Vec<Listed>) -> Result<Vec<Listed>, DshError> {
        let mut seen = HashSet::new();
        listed.retain(|Listed { summary, json, .. }| {
            json.get().len() <= MAX_NOTICE_BYTES
                && check_summary(summary).is_ok()
                && seen.insert(summary.session_id.clone())
        });
        // A parent has to be admitted before its subagents.
        let (mut admitted, mut is_growing) = (Vec::new(), true);
        while std::mem::take(&mut is_growing) {
            for session in std::mem::take(&mut listed) {
                let (id, parent) =
                    (&session.summary.session_id, session.summary.delegating_session());
                if self.owns(&session.root).await? && self.admits(id, parent).await? {
                    is_growing |= parent.is_some();
                    admitted.push(session);
                } else if parent.is_some() {
                    listed.push(session);
                }
            }
        }
        Ok(admitted)
    }

    async fn owns(&self, id: &SessionId) -> Result<bool, DshError> {
        if self.known().get(id).is_some() {
            return Ok(true);
        }
        self.meter.charge(LOOKUP_COST).await;
        let audience = self.directory.audience(id).await?;
        let is_own = audience.owner.as_ref() == Some(&self.namespace.owner)
            && audience.agent.as_ref() == Some(&self.namespace.agent);
        if is_own {
            self.known().insert(id.clone(), ());
        }
        Ok(is_own)
    }

    /// Only an id that nothing has used, here or on another node.
    async fn claim(&self, id: &SessionId, parent: &SessionId) -> Result<bool, DshError> {
        // As dsh makes them. Others can be foreseen, or differ from a used one only in what a database ignores.
        if Uuid::try_parse(id).ok().is_none_or(|uuid| uuid.hyphenated().to_string() != id.as_str())
        {
            return Ok(false);
        }
        self.meter.charge(SUBAGENT_COST).await;
        let failed = |error: &dyn std::error::Error| DshError::Store(error.to_string());
        let mut is_free = self.directory.root_of(id).await? == *id
            && self.directory.owner_of(id).await?.is_none()
            && !self.directory.was_removed(id).await?
            && self.journal.length(id).await.map_err(|error| failed(&error))?.is_none();
        if let Some(cluster) = self.cluster.as_ref().filter(|_| is_free) {
            let holders = cluster.take_all([Subject::session(id)]).await;
            is_free = holders.map_err(|error| failed(&error))?.is_empty();
        }
        if is_free {
            self.directory.learn_parent(id, parent);
        }
        // Also if it is not free: another of this sandbox's messages may have claimed it meanwhile.
        self.owns(id).await
    }

    fn known(&self) -> MutexGuard<'_, LruCache<SessionId, ()>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
