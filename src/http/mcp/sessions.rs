//! The sessions of MCP's revisions up to 2025-11-25. One carries a client's cancels and its answers to
//! elicitations, and no conversation. It is its caller's alone, and lives on the node that its id names.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use tokio_util::sync::CancellationToken;

use crate::a2a::A2aError;
use crate::actors::cluster::{Cluster, Peer};
use crate::http::Api;
use crate::ids::CallerId;
use crate::services::peers::Peers;

/// Of one that has no open stream.
const IDLE_TIMEOUT: Duration = Duration::from_mins(30);

pub struct Sessions {
    /// Each session holds its manager, so one without sessions goes.
    managers: Mutex<HashMap<CallerId, Weak<LocalSessionManager>>>,
    /// For each caller.
    limit: usize,
    cluster: Option<Cluster>,
    pub peers: Peers,
    pub stopping: CancellationToken,
}

impl Sessions {
    pub fn new(api: &Api, stopping: CancellationToken) -> Self {
        Self {
            managers: Mutex::default(),
            limit: api.config.limits.open_sockets,
            cluster: api.cluster.clone(),
            peers: api.peers.clone(),
            stopping,
        }
    }

    /// For one more session.
    pub async fn check_room(&self, caller: &CallerId) -> Result<(), A2aError> {
        let (manager, limit) = (self.manager_of(caller), self.limit);
        if manager.sessions.read().await.len() >= limit {
            let problem = format!("this caller has {limit} MCP sessions (limits.open_sockets)");
            return Err(A2aError::Busy(problem));
        }
        Ok(())
    }

    pub fn manager_of(&self, caller: &CallerId) -> Arc<LocalSessionManager> {
        let mut managers = self.managers.lock().unwrap_or_else(PoisonError::into_inner);
        managers.get(caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            let mut manager = LocalSessionManager::default();
            manager.session_config.keep_alive = Some(IDLE_TIMEOUT);
            let manager = Arc::new(manager);
            managers.retain(|_, manager| manager.strong_count() > 0);
            managers.insert(caller.clone(), Arc::downgrade(&manager));
            manager
        })
    }

    pub fn public_id(&self, own: &str) -> String {
        self.cluster
            .as_ref()
            .map_or_else(|| own.to_owned(), |cluster| format!("{}.{own}", cluster.id()))
    }

    pub fn own_part(public_id: &str) -> &str {
        public_id.split_once('.').map_or(public_id, |(_, own)| own)
    }

    /// `None` for this one.
    pub fn node_of(&self, public_id: &str) -> Option<Peer> {
        self.cluster.as_ref()?.peer(public_id.split_once('.')?.0)
    }
}
