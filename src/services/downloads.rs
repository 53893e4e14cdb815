//! Finds a presented file, on this node or on the one that has it.

use std::fs::File;
use std::sync::Arc;

use reqwest::Method;
use reqwest::header::HeaderMap;

use super::a2a::{A2aService, A2aServices, Endpoint};
use super::access::Requester;
use super::console::{self, Conversations, Target};
use super::gateway::{GatewayError, RemoteGateways};
use super::peers::{PeerError, Peers};
use crate::a2a::A2aError;
use crate::ids::TaskId;
use crate::stores::files::{self, PresentedFiles};

#[derive(Clone)]
pub struct Downloads {
    pub files: Arc<PresentedFiles>,
    pub a2a: A2aServices,
    pub conversations: Conversations,
    pub remote: RemoteGateways,
    pub peers: Peers,
}

pub enum Download {
    /// With its name.
    Local(File, String),
    /// Another node's answer, whatever its status.
    Remote(reqwest::Response),
}

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Unavailable(String),
}

impl From<A2aError> for DownloadError {
    fn from(error: A2aError) -> Self {
        match error {
            A2aError::TaskNotFound(_) => no_such_file(),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<GatewayError> for DownloadError {
    fn from(error: GatewayError) -> Self {
        match error {
            GatewayError::Unavailable(_) => Self::Unavailable(error.to_string()),
            _ => Self::NotFound(error.to_string()),
        }
    }
}

impl From<PeerError> for DownloadError {
    fn from(error: PeerError) -> Self {
        A2aError::from(error).into()
    }
}

/// `conditions` are the request's headers that ask for a range or a version, which another node needs.
impl Downloads {
    /// The copy of a file that was too large to travel inside its task.
    pub async fn of_task(
        &self,
        requester: &Requester,
        endpoint: &Endpoint,
        (task_id, artifact_id, name): (TaskId, String, String),
        conditions: HeaderMap,
    ) -> Result<Download, DownloadError> {
        let A2aService { placement, reader, .. } = self.a2a.of(&endpoint.agent.id)?;
        if let Some(peer) = placement.holder_of(&requester.caller, &task_id).await? {
            let path =
                format!("{}{}", endpoint.path, files::url_path(&task_id, &artifact_id, &name));
            let request = self
                .peers
                .request(&peer, Method::GET, &path)
                .with(|request| request.headers(conditions));
            return Ok(Download::Remote(request.send_as(requester).await?));
        }
        reader.load(&requester.caller, &task_id).await?;
        Ok(Download::Local(
            self.files.open(&task_id, &artifact_id).await.ok_or_else(no_such_file)?,
            name,
        ))
    }

    /// One of the files that the event at `seq` presented, as it is now.
    pub async fn of_event(
        &self,
        requester: &Requester,
        target: &Target,
        (seq, index): (u64, usize),
        conditions: HeaderMap,
    ) -> Result<Download, DownloadError> {
        if let Some(peer) = self.remote.owner_of(target.claimed_session()).await? {
            let request =
                self.peers.request(&peer, Method::GET, &format!("{}/api/file", console::PATH));
            let request = request.with(|request| {
                request
                    .query(target)
                    .query(&[("seq", seq), ("index", index as u64)])
                    .headers(conditions)
            });
            return Ok(Download::Remote(request.send_as(requester).await?));
        }
        let (name, file) =
            self.conversations.presented_file(&requester.caller, target, seq, index).await?;
        Ok(Download::Local(file, name))
    }
}

fn no_such_file() -> DownloadError {
    DownloadError::NotFound("there is no such file".to_owned())
}
