//! Takes dsh's events by webhook into the journal of each session's node.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use reqwest::Method;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde::{Deserialize, Serialize};

use super::access::Requester;
use super::peers::{PeerError, Peers};
use crate::actors::cluster::{Cluster, ClusterError, Peer, Subject};
use crate::actors::journal::{AppendError, Journal};
use crate::config::LiveSettings;
use crate::domain::journal::Batch;
use crate::ids::SessionId;

pub const PATH: &str = "/webhooks/dsh";

#[derive(Clone)]
pub struct Webhooks {
    pub journal: Journal,
    pub cluster: Option<Cluster>,
    pub peers: Peers,
    pub settings: LiveSettings,
}

#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    #[error(transparent)]
    Journal(#[from] AppendError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error("node {0}, which owns a session of this batch, answered {1}")]
    NotTaken(String, u16),
}

/// A webhook's body as it came, for other nodes. Its batches have been masked for this node's exporters.
pub struct OriginalBody {
    pub bytes: Bytes,
    pub is_gzipped: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Receipt {
    received: usize,
    new: usize,
    /// Whether the plugin is to capture model requests.
    wants_requests: bool,
    /// The sessions to send again from their start, since a compaction needs the whole log.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    resend: Vec<SessionId>,
}

impl Webhooks {
    /// In a cluster each owner gets the whole body, and keeps its own sessions of it.
    pub async fn take(
        &self,
        requester: &Requester,
        mut batches: Vec<Batch>,
        body: &OriginalBody,
    ) -> Result<Receipt, WebhookError> {
        let session = |batch: &Batch| Subject::session(&batch.header.id);
        let owners = match &self.cluster {
            Some(cluster) => cluster.take_all(batches.iter().map(session)).await?,
            None => BTreeMap::new(),
        };
        let posted = count_events(&batches);
        batches.retain(|batch| owners.is_empty() || !owners.contains_key(&session(batch)));
        let mut receipt = self.store(batches).await?;
        if requester.is_forwarded {
            return Ok(receipt);
        }
        for peer in owners.into_values().collect::<BTreeSet<Peer>>() {
            let theirs = self.forward(&peer, requester, body).await?;
            receipt.received += theirs.received;
            receipt.new += theirs.new;
            receipt.resend.extend(theirs.resend);
        }
        if receipt.received == posted { Ok(receipt) } else { Err(PeerError::Moved.into()) }
    }

    /// For the launched dsh. It is followed, so only its model requests are wanted.
    pub async fn take_requests(&self, mut batches: Vec<Batch>) -> Result<Receipt, WebhookError> {
        batches.iter_mut().for_each(|batch| batch.events.clear());
        self.store(batches).await
    }

    async fn forward(
        &self,
        peer: &Peer,
        requester: &Requester,
        body: &OriginalBody,
    ) -> Result<Receipt, WebhookError> {
        let encoding = if body.is_gzipped { "gzip" } else { "identity" };
        let request = self.peers.request(peer, Method::POST, PATH).with(|request| {
            request
                .header(CONTENT_TYPE, "application/json")
                .header(CONTENT_ENCODING, encoding)
                .body(body.bytes.clone())
        });
        let response = request.send_as(requester).await?;
        let status = response.status();
        let receipt = response.json().await.ok().filter(|_| status.is_success());
        receipt.ok_or_else(|| WebhookError::NotTaken(peer.id.clone(), status.as_u16()))
    }

    async fn store(&self, batches: Vec<Batch>) -> Result<Receipt, WebhookError> {
        let received = count_events(&batches);
        let with_events = batches.iter().filter(|batch| !batch.events.is_empty());
        let headers: Vec<_> = with_events.map(|batch| batch.header.clone()).collect();
        let new = self.journal.append(batches).await?;
        let mut resend = Vec::new();
        for header in headers {
            // The events are on disk, so a failure here is no reason to refuse them.
            if self.journal.was_trimmed(&header).await.unwrap_or(false) {
                resend.push(header.id);
            }
        }
        Ok(Receipt {
            received,
            new,
            wants_requests: self.settings.borrow().exports_traces(),
            resend,
        })
    }
}

fn count_events(batches: &[Batch]) -> usize {
    batches.iter().map(|batch| batch.events.len()).sum()
}
