//! Finds a task's file, on this node or on the one that has it.

use std::fs::File;
use std::io;

use futures_util::TryStreamExt;
use reqwest::Method;
use reqwest::header::HeaderMap;
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

use super::a2a::{A2aService, A2aServices, Endpoint};
use super::access::Requester;
use super::console::{self, Conversations, Target};
use super::gateway::{GatewayError, RemoteGateways};
use super::peers::{PeerError, Peers};
use crate::a2a::{A2aError, StoredFile};
use crate::ids::TaskId;
use crate::stores::files::{self, FileStore};

#[derive(Clone)]
pub struct Downloads {
    pub files: FileStore,
    pub is_clustered: bool,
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
    /// False for a file that has been taken from the disk.
    pub fn may_have(&self, requester: &Requester, file: &StoredFile) -> bool {
        (self.is_clustered && !requester.is_forwarded) || self.files.path(&file.sha256).exists()
    }

    /// For a task that the requester has been given.
    pub async fn content(
        &self,
        requester: &Requester,
        endpoint: &Endpoint,
        task_id: TaskId,
        file: &StoredFile,
    ) -> io::Result<Box<dyn AsyncRead + Send + Unpin>> {
        if let Ok(local) = self.files.read(file).await {
            return Ok(Box::new(local));
        }
        let place = (task_id, file.sha256.to_string(), "file".to_owned());
        match self
            .of_task(requester, endpoint, place, HeaderMap::new())
            .await
            .map_err(io::Error::other)?
        {
            Download::Local(file, _) => Ok(Box::new(tokio::fs::File::from_std(file))),
            Download::Remote(response) => {
                let failed = |error: reqwest::Error| io::Error::other(error.without_url());
                let chunks = response.error_for_status().map_err(failed)?.bytes_stream();
                Ok(Box::new(StreamReader::new(Box::pin(chunks.map_err(failed)))))
            }
        }
    }

    /// `id` is that of its artifact, or its hash.
    pub async fn of_task(
        &self,
        requester: &Requester,
        endpoint: &Endpoint,
        (task_id, id, name): (TaskId, String, String),
        conditions: HeaderMap,
    ) -> Result<Download, DownloadError> {
        let A2aService { placement, reader, .. } = self.a2a.of(&endpoint.agent.id)?;
        if let Some(peer) = placement.holder_of(&requester.caller, &task_id).await? {
            let path = format!("{}{}", endpoint.path, files::url_path(&task_id, &id, &name));
            let request = self
                .peers
                .request(&peer, Method::GET, &path)
                .with(|request| request.headers(conditions));
            return Ok(Download::Remote(request.send_as(requester).await?));
        }
        let record = reader.load(&requester.caller, &task_id).await?;
        Ok(Download::Local(self.files.of_task(&record, &id).await.ok_or_else(no_such_file)?, name))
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
