//! The operations on push configs.

use super::reader::TaskReader;
use crate::a2a::push::{PushConfig, PushConfigList, PushRequest};
use crate::a2a::{A2aError, Version};
use crate::actors::pusher::Pusher;
use crate::actors::session::Rejection;
use crate::domain::caller::Caller;
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;

#[derive(Clone)]
pub struct PushConfigs {
    pub reader: TaskReader,
    pub pusher: Pusher,
}

impl PushConfigs {
    /// Stores the config of a message before the message, so that it is notified of every state. If `sending`
    /// fails, a config that was new is taken back.
    pub(super) async fn set_before<T>(
        &self,
        (config, version): (PushConfig, Version),
        is_new_task: bool,
        sending: impl Future<Output = Result<T, Rejection>>,
    ) -> Result<T, Rejection> {
        let known = self.pusher.configs(&config.task_id).await;
        let known = known.map_err(|error| Rejection::Error(error.into()))?;
        self.pusher.set(&config, version).await.map_err(Rejection::Error)?;
        let sent = sending.await;
        if sent.is_err() && !known.iter().any(|known| known.id == config.id) {
            let _ = self.pusher.delete(&config.task_id, &config.id).await;
            if is_new_task {
                self.pusher.unwatch(config.task_id);
            }
        }
        sent
    }

    /// `place` goes before a field's name in an error.
    pub(super) async fn check(&self, config: &PushConfig, place: &str) -> Result<(), A2aError> {
        let refused = self.pusher.check_url(&config.check(place)?).await;
        refused.map_err(|error| A2aError::params(format!("{place}url"), error.to_string()))
    }

    pub(super) async fn set(
        &self,
        caller: &Caller,
        config: PushConfig,
        version: Version,
    ) -> Result<PushConfig, A2aError> {
        let task_id = self.task(caller, &config.task_id).await?.task.id;
        self.check(&config, "").await?;
        let config = config.for_task(&task_id);
        self.pusher.set(&config, version).await?;
        // Read again, since the task may have ended before the pusher was watching it.
        self.pusher.notify(self.reader.load(caller, &task_id).await?);
        Ok(config)
    }

    /// Without an id, as 0.3 allows, it is the first.
    pub(super) async fn get(
        &self,
        caller: &Caller,
        request: PushRequest,
    ) -> Result<PushConfig, A2aError> {
        let mut configs = self.configs(caller, &request.task_id).await?.into_iter();
        let found = configs.find(|config| request.id.is_empty() || config.id == request.id);
        found.ok_or(A2aError::PushConfigNotFound(request.id))
    }

    pub(super) async fn list(
        &self,
        caller: &Caller,
        request: PushRequest,
    ) -> Result<PushConfigList, A2aError> {
        let mut configs = self.configs(caller, &request.task_id).await?;
        if !request.page_token.is_empty() {
            let start = configs.iter().position(|config| config.id == request.page_token);
            configs.drain(
                ..start.ok_or_else(|| A2aError::params("pageToken", "is not a nextPageToken"))?,
            );
        }
        let size = match request.page_size.unwrap_or(0) {
            ..0 => return Err(A2aError::params("pageSize", "must not be negative")),
            0 => configs.len(),
            size => size as usize,
        };
        let next_page_token = configs.get(size).map(|next| next.id.clone()).unwrap_or_default();
        configs.truncate(size);
        Ok(PushConfigList { configs, next_page_token })
    }

    pub(super) async fn delete(
        &self,
        caller: &Caller,
        request: PushRequest,
    ) -> Result<(), A2aError> {
        self.task(caller, &request.task_id).await?;
        if request.id.is_empty() {
            return Err(A2aError::params(
                "id",
                "is required (pushNotificationConfigId in A2A 0.3)",
            ));
        }
        Ok(self.pusher.delete(&request.task_id, &request.id).await?)
    }

    async fn configs(
        &self,
        caller: &Caller,
        task_id: &TaskId,
    ) -> Result<Vec<PushConfig>, A2aError> {
        self.task(caller, task_id).await?;
        Ok(self.pusher.configs(task_id).await?)
    }

    async fn task(&self, caller: &Caller, task_id: &TaskId) -> Result<TaskRecord, A2aError> {
        if task_id.is_empty() {
            return Err(A2aError::params("taskId", "is required"));
        }
        self.reader.load_own(caller, task_id).await
    }
}
