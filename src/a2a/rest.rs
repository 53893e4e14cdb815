//! The HTTP+JSON binding's requests. Path, query and body make up the params of JSON-RPC.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::operation::check_shape;
use super::{A2aError, Metadata, Method, Operation, Version};
use crate::text::excerpt;

const CONFIGS: &str = "pushNotificationConfigs";

pub struct Route {
    method: Method,
    from_path: Metadata,
}

impl Route {
    /// `path` follows the interface's URL, and is still percent-encoded.
    pub fn find(verb: &str, path: &str) -> Result<Self, A2aError> {
        let segments: Vec<_> = path.trim_matches('/').split('/').collect();
        let with_tenant = || {
            let (tenant, rest) = segments.split_first()?;
            Some(Self::exactly(verb, rest)?.with("tenant", tenant))
        };
        Self::exactly(verb, &segments).or_else(with_tenant).ok_or_else(|| {
            A2aError::MethodNotFound(format!(
                "there is no operation {verb} /{}",
                excerpt(path, 100)
            ))
        })
    }

    fn exactly(verb: &str, segments: &[&str]) -> Option<Self> {
        let route = |method| Self { method, from_path: Metadata::new() };
        let of_config = |method, task, id| route(method).with("taskId", task).with("id", id);
        Some(match (verb, segments) {
            ("POST", ["message:send"]) => route(Method::Send),
            ("POST", ["message:stream"]) => route(Method::SendStreaming),
            ("GET", ["tasks"]) => route(Method::List),
            ("GET", ["extendedAgentCard"]) => route(Method::ExtendedCard),
            (_, ["tasks", last]) => match (verb, last.rsplit_once(':')) {
                ("POST", Some((id, "cancel"))) => route(Method::Cancel).with("id", id),
                ("GET" | "POST", Some((id, "subscribe"))) => {
                    route(Method::Subscribe).with("id", id)
                }
                ("GET", _) => route(Method::Get).with("id", last),
                _ => return None,
            },
            ("POST", ["tasks", task, CONFIGS]) => route(Method::SetPush).with("taskId", task),
            ("GET", ["tasks", task, CONFIGS]) => route(Method::ListPush).with("taskId", task),
            ("GET", ["tasks", task, CONFIGS, id]) => of_config(Method::GetPush, task, id),
            ("DELETE", ["tasks", task, CONFIGS, id]) => of_config(Method::DeletePush, task, id),
            _ => return None,
        })
    }

    fn with(mut self, key: &str, segment: &str) -> Self {
        self.from_path
            .insert(key.to_owned(), percent_decode_str(segment).decode_utf8_lossy().into());
        self
    }

    /// The path wins over the body, and the body over the query.
    pub fn operation(self, query: &str, body: &str) -> Result<Operation, A2aError> {
        let mut params = Metadata::new();
        for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let is_flag = matches!(&*key, "includeArtifacts" | "include_artifacts");
            let flag = value.to_lowercase().parse::<bool>().ok().filter(|_| is_flag);
            if !value.is_empty() {
                params.insert(key.into_owned(), flag.map_or_else(|| value.into(), Value::Bool));
            }
        }
        if !body.trim().is_empty() {
            check_shape(body)?;
            let not_object = |_| A2aError::InvalidRequest("the body must be a JSON object".into());
            params.extend(serde_json::from_str::<Metadata>(body).map_err(not_object)?);
        }
        if self.from_path.contains_key("taskId") {
            params.remove("task_id");
        }
        params.extend(self.from_path);
        Operation::decode(self.method, Version::V1, Value::Object(params))
    }
}
