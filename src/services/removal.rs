//! `prune` and `erase`, which an admin asks of every node.

use std::time::Duration;

use futures_util::future::join_all;
use humantime_serde::Serde;
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::access::Requester;
use super::peers::{PeerError, Peers};
use crate::actors::audit::Audit;
use crate::actors::cluster::{Cluster, Peer};
use crate::actors::retention::{Erasure, Remover, Report, Round};
use crate::config::Retention;
use crate::domain::audit::Entry;

pub const PRUNE_PATH: &str = "/admin/prune";
pub const ERASE_PATH: &str = "/admin/erase";

#[derive(Clone)]
pub struct Removal {
    pub remover: Remover,
    pub audit: Audit,
    pub cluster: Option<Cluster>,
    pub peers: Peers,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Pruning {
    pub dry_run: bool,
    /// Each of these takes the place of its setting, this once.
    pub tasks: Option<Serde<Duration>>,
    pub workspaces: Option<Serde<Duration>>,
    pub audit: Option<Serde<Duration>>,
}

impl Pruning {
    pub fn retention(self) -> Retention {
        Retention { tasks: self.tasks, workspaces: self.workspaces, audit: self.audit }
    }
}

impl Removal {
    pub async fn prune(&self, requester: &Requester, pruning: Pruning) -> Report {
        if !pruning.dry_run {
            self.note(Entry::admin("prune"), requester).await;
        }
        let mut report = self.of_others(requester, PRUNE_PATH, &pruning).await;
        let round = if pruning.dry_run { Round::DryRun } else { Round::Asked };
        report.add(self.remover.prune(round, pruning.retention()).await);
        report
    }

    pub async fn erase(&self, requester: &Requester, erasure: &Erasure) -> Report {
        let entry = Entry::admin("erase").with("owner", erasure.caller.as_stored());
        let entry = erasure.agent.iter().fold(entry, Entry::agent);
        self.note(
            entry.with("contextId", erasure.context_id.as_deref().unwrap_or_default()),
            requester,
        )
        .await;
        let mut report = self.of_others(requester, ERASE_PATH, erasure).await;
        report.add(self.remover.erase(erasure).await);
        report
    }

    async fn note(&self, entry: Entry, requester: &Requester) {
        if !requester.is_forwarded {
            self.audit.record_durably(entry.by(&requester.caller)).await;
        }
    }

    async fn of_others(&self, requester: &Requester, path: &str, query: &impl Serialize) -> Report {
        let ask = async |peer: &Peer| {
            let request = self.peers.request(peer, Method::POST, path).with(|it| it.query(query));
            let response = request.send_as(requester).await?;
            let report = async { response.error_for_status()?.json().await };
            report.await.map_err(|error| PeerError::failed(peer, error))
        };
        let peers = self
            .cluster
            .as_ref()
            .filter(|_| !requester.is_forwarded)
            .map(Cluster::peers)
            .unwrap_or_default();
        let mut all = Report::default();
        for (peer, answer) in peers.iter().zip(join_all(peers.iter().map(ask)).await) {
            match answer {
                Ok(report) => all.add(report),
                Err(PeerError::Down(_, cause)) => {
                    all.add_problem(format!("node {} has not done it: {cause}", peer.id))
                }
                Err(error) => all.add_problem(error.to_string()),
            }
        }
        all
    }
}
