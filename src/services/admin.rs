//! What an admin can do to the journal and the mirror.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::Stream;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::access::Requester;
use super::peers::{PeerError, Peers};
use crate::actors::audit::Audit;
use crate::actors::cluster::{Cluster, ClusterError, Peer};
use crate::actors::journal::{AppendError, Journal};
use crate::actors::mailbox::to_completion;
use crate::actors::mirror::Mirror;
use crate::actors::pool::{Home, Homes, LeaseRequest, ListError, Pool, Purpose, Wanted};
use crate::actors::tasks::Tasks;
use crate::actors::worker::import::import;
use crate::config::LiveSettings;
use crate::domain::audit::Entry;
use crate::domain::journal::{SetAside, Tracing};
use crate::dsh::DshError;
use crate::dsh::listing::Listed;
use crate::ids::{CallerId, SessionId};
use crate::stores::{JournalError, MirrorError};

const SET_ASIDE_SHOWN: u32 = 1000;
const BROUGHT_BACK_TOGETHER: usize = 64;

#[derive(Clone)]
pub struct Admin {
    pub pool: Pool,
    pub tasks: Tasks,
    pub journal: Journal,
    pub mirror: Mirror,
    pub cluster: Option<Cluster>,
    pub peers: Peers,
    pub settings: LiveSettings,
    pub audit: Audit,
}

/// All but the first pass with time.
#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("no trace exporter is configured")]
    NoExporter,
    #[error(transparent)]
    Dsh(#[from] DshError),
    #[error(transparent)]
    List(#[from] ListError),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error(transparent)]
    Append(#[from] AppendError),
    #[error("the mirror failed: {0}")]
    Mirror(#[from] MirrorError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Peer(#[from] PeerError),
    /// In the words of the session's own node.
    #[error("{0}")]
    Owner(String),
}

/// One session's line of a backfill.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BackfillProgress {
    pub done: usize,
    pub total: usize,
    pub session_id: SessionId,
    pub new_events: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archived {
    /// Absent if there was nothing to archive.
    history_id: Option<String>,
}

impl Admin {
    /// Reads every session of every agent's dsh into the journal. It stops when the stream is dropped, and can be run again.
    pub async fn backfill(
        &self,
        requester: &Requester,
        traces: bool,
    ) -> Result<impl Stream<Item = BackfillProgress> + use<>, AdminError> {
        if traces && !self.settings.borrow().exports_traces() {
            return Err(AdminError::NoExporter);
        }
        self.audit.record_durably(Entry::admin("backfill").by(&requester.caller)).await;
        let (journal, mut sessions) = (self.journal.clone(), Vec::new());
        for homes in self.pool.all() {
            for home in homes.all() {
                let owned = match &home.id.caller {
                    Some(owner) => {
                        Some(self.tasks.sessions_of(owner, None).await.map_err(ListError::from)?)
                    }
                    None => None,
                };
                let listed = all_sessions(homes, &home, owned.as_deref()).await?.into_iter();
                sessions.extend(listed.map(|session| (home.clone(), session.summary)));
            }
        }
        Ok(async_stream::stream! {
            let total = sessions.len();
            for (index, (home, session)) in sessions.into_iter().rev().enumerate() {
                let tracing = match (traces, session.running) {
                    (true, _) => Tracing::All,
                    // Following would trace these, and must not lose them to a backfill that came first.
                    (false, true) => Tracing::Recent,
                    (false, false) => Tracing::Never,
                };
                let imported = async {
                    let worker = home.lease(reading(&session.session_id)).await?;
                    import(&worker.link, &journal, &session, tracing).await
                };
                let imported = imported.await;
                yield BackfillProgress {
                    done: index + 1,
                    total,
                    session_id: session.session_id,
                    error: imported.as_ref().err().map(ToString::to_string),
                    new_events: imported.unwrap_or(0),
                };
            }
        })
    }

    /// Archives a session's rows in the mirror. Only the session's own node can wait for its latest events.
    pub async fn archive(
        &self,
        requester: &Requester,
        session_id: &SessionId,
    ) -> Result<Archived, AdminError> {
        if let Some(cluster) = &self.cluster
            && let Some(peer) = cluster.owner_of(session_id).await?
        {
            return self.archive_on(&peer, requester, session_id).await;
        }
        self.journal.flush().await?;
        let entry = Entry::admin("archive").by(&requester.caller).session(session_id);
        let (admin, session_id) = (self.clone(), session_id.clone());
        to_completion(async move {
            let history_id = admin.mirror.archive(&session_id).await?;
            admin.audit.record_durably(entry).await;
            Ok(Archived { history_id })
        })
        .await
    }

    async fn archive_on(
        &self,
        peer: &Peer,
        requester: &Requester,
        session_id: &SessionId,
    ) -> Result<Archived, AdminError> {
        let path = format!(
            "/admin/sessions/{}/archive",
            utf8_percent_encode(session_id, NON_ALPHANUMERIC)
        );
        let response = self.peers.request(peer, Method::POST, &path).send_as(requester).await?;
        let unreadable = |error| PeerError::failed(peer, error);
        if response.status().is_success() {
            return Ok(response.json().await.map_err(unreadable)?);
        }
        let refusal: Value = response.json().await.map_err(unreadable)?;
        Err(AdminError::Owner(refusal["error"]["message"].as_str().unwrap_or_default().to_owned()))
    }

    /// Newest first.
    pub async fn set_aside(&self) -> Result<Vec<SetAside>, AdminError> {
        Ok(self.journal.list_set_aside(SET_ASIDE_SHOWN).await?)
    }
}

/// Parked sessions that `relay.db` does not know, as after its loss, are brought back to be listed.
/// `roots` are the contexts of a sandbox's caller.
async fn all_sessions(
    homes: &Homes,
    home: &Arc<Home>,
    roots: Option<&[SessionId]>,
) -> Result<Vec<Listed>, AdminError> {
    if roots.is_some_and(<[_]>::is_empty) {
        return Ok(Vec::new());
    }
    let only = std::slice::from_ref(home);
    let everything = Wanted { roots, keep: &|_| true, limit: usize::MAX };
    // Only a running dsh knows them all.
    let worker = home.lease(reading(&SessionId::default())).await?;
    let mut sessions = homes.sessions(only, &everything).await?;
    drop(worker);
    let known: HashSet<_> = sessions.iter().map(|session| session.root.clone()).collect();
    let mut unknown = home.parked_roots().await?;
    unknown.retain(|root| !known.contains(root) && roots.is_none_or(|own| own.contains(root)));
    for roots in unknown.chunks(BROUGHT_BACK_TOGETHER) {
        let mut leases = Vec::new();
        for root in roots {
            leases.push(home.lease(reading(root)).await?);
        }
        let keep = |session: &Listed| roots.contains(&session.root);
        sessions.extend(
            homes.sessions(only, &Wanted { roots: Some(roots), keep: &keep, ..everything }).await?,
        );
    }
    Ok(sessions)
}

fn reading(session_id: &SessionId) -> LeaseRequest {
    LeaseRequest::new(Purpose::Call, &CallerId::Anonymous, session_id)
}
