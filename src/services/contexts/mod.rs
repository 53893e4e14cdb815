//! What an owner can do with a context without the agent: read its workspace, upload its repository, delete it.

mod files;
mod upload;

use std::io;

use reqwest::{Method, RequestBuilder, Response};

use super::a2a::Endpoint;
use super::access::Requester;
use super::peers::{PeerError, Peers};
use crate::actors::archiver::RestoreError;
use crate::actors::audit::Audit;
use crate::actors::cluster::{Cluster, ClusterError, Peer, Subject};
use crate::actors::mailbox::to_completion;
use crate::actors::retention::Remover;
use crate::actors::tasks::Tasks;
use crate::domain::audit::{Action, Entry};
use crate::domain::context::Namespace;
use crate::ids::ContextId;
use crate::stores::StoreError;
use crate::stores::files::{FileError, path_segment};
pub use files::{FileQuery, WorkspaceFiles};
pub use upload::BundleUploads;

/// Under an agent's path.
pub const CONTEXTS_PATH: &str = "/contexts";

#[derive(Clone)]
pub struct Contexts {
    pub tasks: Tasks,
    pub files: WorkspaceFiles,
    pub uploads: BundleUploads,
    pub remover: Remover,
    pub audit: Audit,
    pub cluster: Option<Cluster>,
    pub peers: Peers,
}

/// One caller's context at one agent. Another caller's of the same id is a different one.
pub struct Target<'a> {
    pub requester: &'a Requester,
    pub endpoint: &'a Endpoint,
    pub id: ContextId,
}

pub enum Answer<T> {
    Local(T),
    /// Another node's, whatever its status.
    Remote(Response),
}

#[derive(Debug, thiserror::Error)]
pub enum ContextError {
    #[error("{0}")]
    Invalid(String),
    #[error("you have no such context at this agent")]
    NoContext,
    #[error("this context has no workspace")]
    NoWorkspace,
    #[error("this context works in a folder that is not its alone")]
    SharedWorkspace,
    #[error("the workspace has no such file or folder to read: {0}")]
    NoFile(FileError),
    #[error("the bundle is larger than {0} bytes (limits.repo_bytes)")]
    TooLarge(u64),
    #[error("{0}")]
    Busy(&'static str),
    #[error("{}", .0.0)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error(transparent)]
    Archive(#[from] RestoreError),
    #[error("not all is deleted, so repeat this: {0}")]
    Incomplete(String),
}

impl From<io::Error> for ContextError {
    fn from(error: io::Error) -> Self {
        Self::Store(error.into())
    }
}

/// From the relay's root.
pub fn context_path(agent_path: &str, id: &str) -> String {
    format!("{agent_path}{CONTEXTS_PATH}/{}", path_segment(id.as_bytes()))
}

impl Target<'_> {
    fn namespace(&self) -> Namespace {
        self.endpoint.agent.namespace(&self.requester.caller.id)
    }

    fn path(&self) -> String {
        context_path(&self.endpoint.path, &self.id)
    }
}

impl Contexts {
    pub async fn delete(&self, target: &Target<'_>) -> Result<Answer<()>, ContextError> {
        if let Some(peer) = self.holder_of(target).await? {
            return self.pass_on(&peer, target, (Method::DELETE, ""), |request| request).await;
        }
        let (remover, namespace, id) =
            (self.remover.clone(), target.namespace(), target.id.clone());
        let entry = Entry::new(Action::Delete).by(&target.requester.caller).agent(&namespace.agent);
        let (audit, entry) = (self.audit.clone(), entry.with("contextId", &id));
        to_completion(async move {
            let report = remover.delete(&namespace, &id).await;
            if report.tasks + report.contexts > 0 {
                audit.record_durably(entry).await;
            }
            match report.problems.into_iter().next() {
                Some(problem) => Err(ContextError::Incomplete(problem)),
                None if report.tasks + report.contexts == 0 => Err(ContextError::NoContext),
                None => Ok(Answer::Local(())),
            }
        })
        .await
    }

    /// The node that has it, unless that is this one.
    async fn holder_of(&self, target: &Target<'_>) -> Result<Option<Peer>, ContextError> {
        let Some(cluster) = &self.cluster else { return Ok(None) };
        match cluster.look(Subject::context(&target.namespace(), &target.id)).await {
            Ok(claim) => Ok(claim.and_then(|claim| cluster.peer(&claim.node))),
            // Nobody can be released without Redis, so what is here stays here.
            Err(_) if self.tasks.context(&target.namespace(), &target.id).await?.is_some() => {
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn pass_on<T>(
        &self,
        peer: &Peer,
        target: &Target<'_>,
        (method, below): (Method, &str),
        add: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Answer<T>, ContextError> {
        let request = self.peers.request(peer, method, &format!("{}{below}", target.path()));
        Ok(Answer::Remote(request.with(add).send_as(target.requester).await?))
    }
}
