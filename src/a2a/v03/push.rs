//! Push configs in A2A 0.3.

use serde::{Deserialize, Serialize};

use crate::a2a::protojson::or_default;
use crate::a2a::push as v1;
use crate::ids::TaskId;
use crate::secret::Secret;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with taskId and pushNotificationConfig")]
pub struct TaskPushConfig {
    task_id: TaskId,
    push_notification_config: PushConfig,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a push config object")]
pub struct PushConfig {
    #[serde(default, deserialize_with = "or_default")]
    id: String,
    url: Secret,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Secret::is_empty")]
    token: Secret,
    #[serde(skip_serializing_if = "Option::is_none")]
    authentication: Option<Authentication>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with schemes and credentials")]
struct Authentication {
    schemes: Vec<String>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Secret::is_empty")]
    credentials: Secret,
}

impl From<PushConfig> for v1::PushConfig {
    fn from(PushConfig { id, url, token, authentication }: PushConfig) -> Self {
        let authentication = authentication.and_then(|Authentication { schemes, credentials }| {
            Some(v1::Authentication { scheme: schemes.into_iter().next()?, credentials })
        });
        Self { id, url, token, authentication, ..Self::default() }
    }
}

impl From<TaskPushConfig> for v1::PushConfig {
    fn from(config: TaskPushConfig) -> Self {
        Self { task_id: config.task_id, ..config.push_notification_config.into() }
    }
}

impl From<v1::PushConfig> for TaskPushConfig {
    fn from(
        v1::PushConfig { id, task_id, url, token, authentication, .. }: v1::PushConfig,
    ) -> Self {
        let authentication = authentication.map(|given| Authentication {
            schemes: vec![given.scheme],
            credentials: given.credentials,
        });
        Self { task_id, push_notification_config: PushConfig { id, url, token, authentication } }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object with the task's id")]
pub struct PushRequest {
    /// Of the task.
    id: TaskId,
    push_notification_config_id: Option<String>,
}

impl From<PushRequest> for v1::PushRequest {
    fn from(request: PushRequest) -> Self {
        let id = request.push_notification_config_id.unwrap_or_default();
        Self { task_id: request.id, id, ..Self::default() }
    }
}
