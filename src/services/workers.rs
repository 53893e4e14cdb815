//! Lists the workers of all nodes, and stops one.

use reqwest::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::access::Requester;
use super::peers::{PeerError, Peers};
use crate::actors::audit::Audit;
use crate::actors::cluster::Cluster;
use crate::actors::mailbox::{Stopped, to_completion};
use crate::actors::pool::{Pool, WorkerOverview};
use crate::domain::audit::Entry;

pub const WORKERS_PATH: &str = "/admin/workers";

#[derive(Clone)]
pub struct Workers {
    pub pool: Pool,
    pub audit: Audit,
    pub cluster: Option<Cluster>,
    pub peers: Peers,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerList {
    workers: Vec<WorkerOverview>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    missing_nodes: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum WorkersError {
    #[error("there is no such worker; it may have stopped already")]
    NotFound,
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

impl Workers {
    pub async fn list(&self, requester: &Requester) -> Result<WorkerList, WorkersError> {
        let (others, missing_nodes): (Vec<WorkerList>, _) =
            self.peers.gather(self.cluster.as_ref(), requester, WORKERS_PATH, &()).await;
        let mut workers = self.pool.workers().await?;
        let node = self.cluster.as_ref().map(Cluster::id).unwrap_or_default();
        workers.iter_mut().for_each(|worker| node.clone_into(&mut worker.node));
        workers.extend(others.into_iter().flat_map(|list| list.workers));
        Ok(WorkerList { workers, missing_nodes })
    }

    pub async fn stop(&self, requester: &Requester, id: Uuid) -> Result<(), WorkersError> {
        let (Self { pool, audit, .. }, entry) =
            (self.clone(), Entry::admin("stop-worker").by(&requester.caller));
        let is_here = to_completion(async move {
            let Some(worker) = pool.stop_worker(id).await? else { return Ok(false) };
            let owner = worker.caller.as_ref().map_or("", |caller| caller.as_stored());
            audit.record_durably(entry.agent(&worker.agent).with("owner", owner)).await;
            Ok::<_, Stopped>(true)
        });
        if is_here.await? { Ok(()) } else { self.stop_elsewhere(requester, id).await }
    }

    async fn stop_elsewhere(&self, requester: &Requester, id: Uuid) -> Result<(), WorkersError> {
        let mut failure = WorkersError::NotFound;
        for peer in self.cluster.iter().filter(|_| !requester.is_forwarded).flat_map(Cluster::peers)
        {
            let request =
                self.peers.request(&peer, Method::POST, &format!("{WORKERS_PATH}/{id}/stop"));
            match request.send_as(requester).await.map(|response| response.status()) {
                Ok(StatusCode::ACCEPTED) => return Ok(()),
                Ok(StatusCode::NOT_FOUND) => {}
                Ok(status) => failure = PeerError::down(&peer, status).into(),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }
}
