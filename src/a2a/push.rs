//! Where and how a caller wants to be notified of a task.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use url::Url;

use super::A2aError;
use super::protojson::{integer, or_default};
use crate::ids::TaskId;
use crate::secret::Secret;

const MAX_FIELD_BYTES: usize = 8192;

/// Its JSON is also a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a push config object")]
pub struct PushConfig {
    #[serde(deserialize_with = "or_default")]
    pub id: String,
    #[serde(alias = "task_id", deserialize_with = "or_default")]
    pub task_id: TaskId,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub tenant: String,
    #[serde(deserialize_with = "or_default")]
    pub url: Secret,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Secret::is_empty")]
    pub token: Secret,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication: Option<Authentication>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, expecting = "an object with scheme and credentials")]
pub struct Authentication {
    #[serde(deserialize_with = "or_default")]
    pub scheme: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Secret::is_empty")]
    pub credentials: Secret,
}

impl PushConfig {
    /// `place` goes before a field's name in an error.
    pub fn check(&self, place: &str) -> Result<Url, A2aError> {
        let refuse = |field, problem: &str| A2aError::params(format!("{place}{field}"), problem);
        let Authentication { scheme, credentials } =
            self.authentication.clone().unwrap_or_default();
        for (field, value) in [
            ("id", &*self.id),
            ("url", self.url.expose()),
            ("token", self.token.expose()),
            ("authentication.scheme", &scheme),
            ("authentication.credentials", credentials.expose()),
        ] {
            if value.len() > MAX_FIELD_BYTES || value.contains(char::is_control) {
                let rule =
                    format!("must be at most {MAX_FIELD_BYTES} bytes, without control characters");
                return Err(refuse(field, &rule));
            }
        }
        if self.authentication.is_some() && (scheme.is_empty() || scheme.contains(' ')) {
            return Err(refuse("authentication.scheme", "must be one word, such as Bearer"));
        }
        Url::parse(self.url.expose())
            .map_err(|error| refuse("url", &format!("is not valid: {error}")))
    }

    /// A missing id is made from the URL, so that a config that is sent again replaces itself.
    pub fn for_task(mut self, task_id: &TaskId) -> Self {
        if self.id.is_empty() {
            self.id = hex::encode(&Sha256::digest(self.url.expose())[..16]);
        }
        Self { task_id: task_id.clone(), ..self }
    }

    /// The value of the `Authorization` header.
    pub fn authorization(&self) -> Option<String> {
        let Authentication { scheme, credentials } = self.authentication.as_ref()?;
        (!credentials.is_empty()).then(|| format!("{scheme} {}", credentials.expose()))
    }
}

/// The parameters of get, list and delete.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object with taskId")]
pub struct PushRequest {
    #[serde(alias = "task_id", deserialize_with = "or_default")]
    pub task_id: TaskId,
    #[serde(deserialize_with = "or_default")]
    pub id: String,
    #[serde(deserialize_with = "or_default")]
    pub tenant: String,
    #[serde(alias = "page_size", deserialize_with = "integer")]
    pub page_size: Option<i64>,
    #[serde(alias = "page_token", deserialize_with = "or_default")]
    pub page_token: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PushConfigList {
    pub configs: Vec<PushConfig>,
    pub next_page_token: String,
}
