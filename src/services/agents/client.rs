//! One caller's operations on one agent.

use std::io;
use std::sync::Arc;

use serde_json::json;
use tokio::io::AsyncRead;
use uuid::Uuid;

use super::{Following, RequestHead};
use crate::a2a::{
    A2aError, Answers, Message, MessageOptions, OPTIONS_KEY, Operation, RepoOption, Role,
    SendRequest, StoredFile, Task, TaskRequest, Version,
};
use crate::actors::rpc::A2aRpc;
use crate::domain::task::Origin;
use crate::domain::trace::{is_in_langfuse, parse_traceparent};
use crate::ids::TaskId;
use crate::services::a2a::{A2aServices, Call, Client, Endpoint, Performed};
use crate::services::body_memory::Reservation;
use crate::services::downloads::Downloads;
use crate::stores::files::url_path;
use crate::text::file_name;

pub struct AgentClient {
    pub head: RequestHead,
    pub endpoint: Arc<Endpoint>,
    pub(super) rpc: A2aRpc<A2aServices>,
    pub(super) downloads: Arc<Downloads>,
}

impl AgentClient {
    /// `memory` is that of the body which the operation was read from.
    pub async fn perform(
        &self,
        operation: Operation,
        version: Version,
        memory: Reservation,
    ) -> Result<Performed, A2aError> {
        let RequestHead { requester, user_agent, traceparent, baggage, .. } = self.head.clone();
        let origin = Origin {
            base_url: self.base_url(),
            is_in_langfuse: traceparent.as_ref().is_some_and(|it| is_in_langfuse(it, &baggage)),
            traceparent: traceparent.filter(|value| parse_traceparent(value).is_some()),
            version: requester.original_version.unwrap_or(version),
            unattended: false,
        };
        let client = Client { endpoint: self.endpoint.clone(), user_agent };
        self.rpc.perform(Call { requester, operation, origin, client, memory }).await?
    }

    /// Sends it as a new message of the user's. Only one that names its task can be a reply.
    pub async fn send(
        &self,
        message: Message,
        repo: Option<RepoOption>,
        memory: Reservation,
    ) -> Result<Following, A2aError> {
        let (answers, new_task) = (Some(Answers::Deltas), Some(true));
        let options = MessageOptions { answers, unattended: None, repo, new_task };
        let request = SendRequest {
            message: Message {
                message_id: Uuid::new_v4().to_string(),
                role: Role::User,
                ..message
            },
            configuration: Default::default(),
            tenant: String::new(),
            metadata: json!({ OPTIONS_KEY: options }),
            digest: String::new(),
        };
        Following::of(self.perform(Operation::SendStreaming(request), Version::V1, memory).await?)
            .await
    }

    /// The task as it is now, with nothing more to come.
    pub async fn get(&self, task_id: &TaskId) -> Result<Following, A2aError> {
        self.about(Operation::Get, task_id).await
    }

    pub async fn cancel(&self, task_id: &TaskId) -> Result<Following, A2aError> {
        self.about(Operation::Cancel, task_id).await
    }

    /// Goes on with a task as [`Self::get`] has given it.
    pub async fn follow(&self, known: Following) -> Result<Following, A2aError> {
        let Task { id, status, .. } = &known.task;
        if !status.state.is_active() {
            return Ok(known);
        }
        match self.about(Operation::Subscribe, id).await {
            Err(error) if error.reason() == "UNSUPPORTED_OPERATION" => self.get(id).await,
            following => following,
        }
    }

    async fn about(
        &self,
        operation: fn(TaskRequest) -> Operation,
        task_id: &TaskId,
    ) -> Result<Following, A2aError> {
        let request = TaskRequest { id: task_id.clone(), ..TaskRequest::default() };
        Following::of(self.perform(operation(request), Version::V1, Reservation::default()).await?)
            .await
    }

    /// A file that is lost must not take its task, and every page with that task, with it. So it is a URL too.
    pub fn is_inline(&self, file: &StoredFile) -> bool {
        file.is_inline_up_to(self.endpoint.inline_bytes)
            && self.downloads.may_have(&self.head.requester, file)
    }

    pub fn url_of(&self, task_id: &TaskId, file: &StoredFile, name: &str) -> String {
        let path = || url_path(task_id, &file.sha256.to_string(), &file_name(name));
        file.url.clone().unwrap_or_else(|| format!("{}{}", self.base_url(), path()))
    }

    pub async fn open(
        &self,
        task_id: TaskId,
        file: &StoredFile,
    ) -> io::Result<Box<dyn AsyncRead + Send + Unpin>> {
        self.downloads.content(&self.head.requester, &self.endpoint, task_id, file).await
    }

    fn base_url(&self) -> String {
        format!("{}{}", self.head.requester.url, self.endpoint.path)
    }
}
