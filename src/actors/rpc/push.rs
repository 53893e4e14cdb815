//! The operations on push configs.

use super::Operations;
use crate::a2a::push::{PushConfig, PushConfigList, PushRequest};
use crate::a2a::{A2aError, Version};
use crate::domain::caller::Caller;
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;

impl Operations {
    /// `place` goes before a field's name in an error.
    pub(super) async fn check_push(
        &self,
        config: &PushConfig,
        place: &str,
    ) -> Result<(), A2aError> {
        let refused = self.pushes.notifier.check(&config.check(place)?).await;
        refused.map_err(|error| A2aError::params(format!("{place}url"), error.to_string()))
    }

    pub(super) async fn set_push(
        &self,
        caller: &Caller,
        config: PushConfig,
        version: Version,
    ) -> Result<PushConfig, A2aError> {
        let task_id = self.push_task(caller, &config.task_id).await?.task.id;
        self.check_push(&config, "").await?;
        let config = config.for_task(&task_id);
        self.pushes.set(&config, version).await?;
        // Read again, since the task may have ended before the pusher was watching it.
        self.pushes.tell(self.load(caller, &task_id).await?);
        Ok(config)
    }

    /// Without an id, as 0.3 allows, it is the first.
    pub(super) async fn get_push(
        &self,
        caller: &Caller,
        request: PushRequest,
    ) -> Result<PushConfig, A2aError> {
        let mut configs = self.push_configs(caller, &request.task_id).await?.into_iter();
        let found = configs.find(|config| request.id.is_empty() || config.id == request.id);
        found.ok_or(A2aError::PushConfigNotFound(request.id))
    }

    pub(super) async fn list_push(
        &self,
        caller: &Caller,
        request: PushRequest,
    ) -> Result<PushConfigList, A2aError> {
        let mut configs = self.push_configs(caller, &request.task_id).await?;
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

    pub(super) async fn delete_push(
        &self,
        caller: &Caller,
        request: PushRequest,
    ) -> Result<(), A2aError> {
        self.push_task(caller, &request.task_id).await?;
        if request.id.is_empty() {
            return Err(A2aError::params(
                "id",
                "is required (pushNotificationConfigId in A2A 0.3)",
            ));
        }
        Ok(self.pushes.store.delete(&request.task_id, &request.id).await?)
    }

    async fn push_configs(
        &self,
        caller: &Caller,
        task_id: &TaskId,
    ) -> Result<Vec<PushConfig>, A2aError> {
        self.push_task(caller, task_id).await?;
        Ok(self.pushes.store.configs(task_id).await?)
    }

    async fn push_task(&self, caller: &Caller, task_id: &TaskId) -> Result<TaskRecord, A2aError> {
        if task_id.is_empty() {
            return Err(A2aError::params("taskId", "is required"));
        }
        self.load_own(caller, task_id).await
    }
}
