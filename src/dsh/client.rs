//! Calls to dsh's HTTP API.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use reqwest::header::{CONTENT_TYPE, COOKIE, HeaderMap, HeaderValue, SET_COOKIE};
use reqwest::{RequestBuilder, StatusCode};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::event::Goal;
use super::frames::{LogEnd, Page, Record};
use super::listing::{Listed, SessionList};
use super::request::Verdict;
use super::socket::{self, Socket};
use super::{Address, DshError, Outcome, Refusal, ServerResponse};
use crate::a2a::FileContent;
use crate::ids::SessionId;
use crate::json::{has_more_values, mend_surrogates};
use crate::offload::if_large;
use crate::sandbox::control::Control;
use crate::sandbox::{MAX_MESSAGE_BYTES, MAX_MESSAGE_VALUES};
use crate::secret::Secret;
use crate::text::root_cause;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub const UPLOAD: &str = "session/uploadFileBinary";
const PROMPT: &str = "session/prompt";
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub enum PromptBlock {
    Text { text: Arc<str> },
    Image { media_type: String, data: FileContent },
    File { receipt_id: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PromptMode {
    Queue,
    Steer,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PromptRequest {
    pub session_id: SessionId,
    pub request_id: String,
    pub mode: PromptMode,
    pub content: Vec<PromptBlock>,
}

impl PromptRequest {
    /// The body for [`Client::prompt`].
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(&envelope(PROMPT, json!({ "request": self }))).unwrap_or_default()
    }
}

fn envelope(method: &str, args: Value) -> Value {
    let mut body = json!({ "type": "client-request", "rpcId": "relay", "method": method });
    // The macro would copy them.
    body["payload"]["args"] = args;
    body
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Model {
    pub provider: String,
    pub model: String,
}

#[derive(Deserialize)]
struct Named {
    id: String,
}

#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::Client,
    /// Without a query or a closing slash.
    base: String,
    cookie: HeaderValue,
    sandbox: Option<Arc<Control>>,
}

impl Client {
    pub(super) fn new(url: &Url, sandbox: Option<Arc<Control>>) -> Result<Self, DshError> {
        let base = url.origin().ascii_serialization() + url.path().trim_end_matches('/');
        // A proxy from the environment would be handed the cookie. Node closes an idle connection
        // after 5 s, and a call that races with that is lost.
        let mut http = reqwest::Client::builder();
        if let Some(control) = &sandbox {
            http = http.unix_socket(control.path()).tls_certs_only([]);
        }
        let http = http
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .pool_idle_timeout(Duration::from_secs(2))
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(CALL_TIMEOUT)
            .build()
            .map_err(|error| DshError::Unreachable {
                origin: base.clone(),
                cause: root_cause(&error),
            })?;
        Ok(Self { http, base, cookie: HeaderValue::from_static(""), sandbox })
    }

    pub(super) fn with_cookie(&self, cookie: &Secret) -> Result<Self, DshError> {
        let mut cookie = HeaderValue::from_str(cookie.expose())
            .map_err(|_| DshError::SignIn(self.base.clone()))?;
        cookie.set_sensitive(true);
        Ok(Self { cookie, ..self.clone() })
    }

    pub(super) async fn fetch_cookie(&self, url_with_token: Url) -> Result<Secret, DshError> {
        let response = self.send(self.http.get(url_with_token).timeout(CONNECT_TIMEOUT)).await?;
        let cookies = response.headers().get_all(SET_COOKIE).iter();
        let pairs: Vec<_> = cookies.filter_map(|c| c.to_str().ok()?.split(';').next()).collect();
        if pairs.is_empty() {
            let status = response.status();
            return Err(DshError::Protocol(format!("signing in gave {status} and no cookie")));
        }
        Ok(Secret::new(pairs.join("; ")))
    }

    /// dsh does not report its version, but it checks method and argument names exactly.
    pub(super) async fn check_protocol(&self) -> Result<(), DshError> {
        match self.page(&Address::session(&"dsh-relay.protocol-check".into()), 0, 1).await {
            Err(error) if error.is_not_found() => Ok(()),
            Err(DshError::Refused(refusal)) => Err(DshError::Protocol(refusal.to_string())),
            other => other.map(drop),
        }
    }

    pub async fn open_socket(&self) -> Result<Socket, DshError> {
        let headers = HeaderMap::from_iter([(COOKIE, self.cookie.clone())]);
        let dialed = match &self.sandbox {
            Some(control) => socket::dial_into(control, &self.base, headers).await,
            None => socket::dial(&self.base, headers).await,
        };
        dialed.map_err(|cause| self.lost(cause))
    }

    pub async fn create_session(
        &self,
        id: &SessionId,
        cwd: &Path,
        preset: &str,
    ) -> Result<(), DshError> {
        let mut request = json!({ "sessionId": id, "cwd": cwd.to_string_lossy() });
        if !preset.is_empty() {
            request["agentPreset"] = preset.into();
        }
        self.request("session/create", request).await
    }

    pub async fn select_model(
        &self,
        session_id: &SessionId,
        model: &Model,
    ) -> Result<(), DshError> {
        let request =
            json!({ "sessionId": session_id, "provider": model.provider, "model": model.model });
        self.request("session/selectModel", request).await
    }

    pub async fn prompt(
        &self,
        add_body: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<(), DshError> {
        let request = add_body(self.post(PROMPT).header(CONTENT_TYPE, "application/json"));
        let response: ServerResponse = self.read(PROMPT, request).await?;
        response.result.into_value::<IgnoredAny>(PROMPT).map(drop)
    }

    /// Returns the receipt that a prompt names the file by.
    pub async fn upload(
        &self,
        session_id: &SessionId,
        name: &str,
        bytes: reqwest::Body,
    ) -> Result<String, DshError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Receipt {
            receipt_id: String,
        }
        let outcome: Outcome = self.send_file(session_id, name, bytes).await?;
        outcome.into_value(UPLOAD).map(|receipt: Receipt| receipt.receipt_id)
    }

    /// Returns dsh's whole answer, whether it took the file or not.
    pub async fn send_file<T: DeserializeOwned + Send + 'static>(
        &self,
        session_id: &SessionId,
        name: &str,
        bytes: reqwest::Body,
    ) -> Result<T, DshError> {
        let request =
            self.post(UPLOAD).query(&[("sessionId", session_id.as_str()), ("name", name)]);
        self.read(UPLOAD, request.header(CONTENT_TYPE, "application/octet-stream").body(bytes))
            .await
    }

    pub async fn cancel_turn(&self, session_id: &SessionId) -> Result<(), DshError> {
        self.request("session/cancel", json!({ "sessionId": session_id })).await
    }

    pub async fn remove_queued(
        &self,
        session_id: &SessionId,
        item_id: &str,
    ) -> Result<(), DshError> {
        let request =
            json!({ "sessionId": session_id, "itemId": item_id, "action": { "kind": "remove" } });
        self.request("session/updateQueue", request).await
    }

    pub async fn interrupt_child(
        &self,
        parent: &SessionId,
        child: &SessionId,
    ) -> Result<(), DshError> {
        let args =
            json!({ "parentSessionId": parent, "childSessionId": child, "mode": "continuable" });
        self.command("subagents/interruptByParent", args).await
    }

    pub async fn kill_job(&self, session_id: &SessionId, job_id: &str) -> Result<(), DshError> {
        self.request("job/kill", json!({ "sessionId": session_id, "jobId": job_id })).await
    }

    pub async fn goal(&self, session_id: &SessionId) -> Result<Option<Goal>, DshError> {
        self.call("goals/get", json!({ "agentId": session_id })).await
    }

    pub async fn pause_goal(
        &self,
        session_id: &SessionId,
        id: &str,
        revision: u64,
    ) -> Result<(), DshError> {
        let args = json!({ "agentId": session_id, "ref": { "id": id, "revision": revision } });
        self.command("goals/pause", args).await
    }

    /// The only way that the relay settles a request: `next` would fail it when no UI is open.
    pub async fn answer(
        &self,
        client_id: &str,
        event_id: &str,
        value: &Verdict,
    ) -> Result<(), DshError> {
        let outcome = json!({ "kind": "result", "value": value });
        let args = json!({ "clientId": client_id, "eventId": event_id, "outcome": outcome });
        self.command("$events/result", args).await
    }

    /// The events of up to `messages` messages, ending with `through_seq`.
    pub async fn page(
        &self,
        address: &Address,
        through_seq: u64,
        messages: u32,
    ) -> Result<Vec<Record>, DshError> {
        let request =
            json!({ "address": address, "throughSeq": through_seq, "maxMessages": messages });
        let page: Page = self.call("session/page", json!({ "request": request })).await?;
        // Whoever pages backwards would otherwise never get to the start.
        match page.records.last() {
            Some(last) if last.event.seq == through_seq => Ok(page.records),
            _ => Err(DshError::Protocol(format!("session/page did not end at {through_seq}"))),
        }
    }

    /// Most recently used first. A sandbox may list any id, so a worker's are asked of its link.
    pub async fn sessions(&self) -> Result<Vec<Listed>, DshError> {
        let list = || self.call::<SessionList>("session/list", json!({ "_request": {} }));
        // dsh gives up on its list if a folder goes while it reads, as when sessions are being parked.
        let is_torn = |error: &DshError| error.to_string().contains("ENOENT");
        let attempts =
            ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(40);
        Ok(list.retry(attempts).when(is_torn).await?.read())
    }

    /// The sessions that a schedule will wake.
    pub async fn scheduled(&self) -> Result<Vec<SessionId>, DshError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Schedule {
            session_id: SessionId,
            status: String,
        }
        let all: Vec<Schedule> = self.call("schedule/catalog", json!({})).await?;
        Ok(all.into_iter().filter(|it| it.status == "active").map(|it| it.session_id).collect())
    }

    /// Does not wake the agent.
    pub async fn has_session(&self, session_id: &SessionId) -> Result<bool, DshError> {
        let args = json!({ "request": { "sessionId": session_id } });
        match self.call::<Option<IgnoredAny>>("session/projections", args).await {
            Err(error) if error.is_not_found() => Ok(false),
            found => Ok(found?.is_some()),
        }
    }

    /// `None` for an empty log. Does not wake the agent.
    pub async fn last_seq(&self, session_id: &SessionId) -> Result<Option<u64>, DshError> {
        let args = json!({ "request": { "sessionId": session_id } });
        let end: Option<LogEnd> = self.call("session/projections", args).await?;
        let seq = end.and_then(|end| end.as_of_seq).ok_or_else(|| Refusal {
            code: "session/unreadable".to_owned(),
            message: "it is in an older format; open it in dsh once".to_owned(),
        })?;
        Ok(seq.try_into().ok())
    }

    pub async fn has_credential(&self, name: &str) -> Result<bool, DshError> {
        let described: Value = self.call("credentials/describe", json!({ "refs": [name] })).await?;
        Ok(described[name]["configured"] == true)
    }

    pub async fn presets(&self) -> Result<Vec<String>, DshError> {
        #[derive(Deserialize)]
        struct Presets {
            presets: Vec<Named>,
        }
        let list: Presets = self.call("agentPresets/list", json!({})).await?;
        Ok(list.presets.into_iter().map(|preset| preset.id).collect())
    }

    /// Every model that dsh offers, its default first.
    pub async fn models(&self) -> Result<Vec<Model>, DshError> {
        #[derive(Deserialize)]
        struct Catalog {
            default: Option<Model>,
            groups: Vec<Group>,
        }
        #[derive(Deserialize)]
        struct Group {
            id: String,
            models: Vec<Named>,
        }
        let catalog: Catalog = self.call("session/modelCatalog", json!({})).await?;
        let mut models = Vec::new();
        for Group { id: provider, models: named } in catalog.groups {
            models.extend(
                named.into_iter().map(|m| Model { provider: provider.clone(), model: m.id }),
            );
        }
        models.sort_by_key(|model| Some(model) != catalog.default.as_ref());
        Ok(models)
    }

    async fn request(&self, method: &str, request: Value) -> Result<(), DshError> {
        self.command(method, json!({ "request": request })).await
    }

    async fn command(&self, method: &str, args: Value) -> Result<(), DshError> {
        self.call::<IgnoredAny>(method, args).await.map(drop)
    }

    pub async fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        method: &str,
        args: Value,
    ) -> Result<T, DshError> {
        let (outcome, method) = (self.exchange(method, args).await?, method.to_owned());
        if_large(outcome.size(), move || outcome.into_value(&method)).await
    }

    /// Returns dsh's result as it is, whether that is a value or a refusal.
    pub async fn exchange(&self, method: &str, args: Value) -> Result<Outcome, DshError> {
        let request = self.post(method).json(&envelope(method, args));
        self.read(method, request).await.map(|response: ServerResponse| response.result)
    }

    pub(super) fn post(&self, method: &str) -> RequestBuilder {
        self.http.post(format!("{}/api/{method}", self.base)).header(COOKIE, &self.cookie)
    }

    pub(super) async fn read<T: DeserializeOwned + Send + 'static>(
        &self,
        method: &str,
        request: RequestBuilder,
    ) -> Result<T, DshError> {
        let response = self.send(request).await?;
        let status = response.status();
        let text = self.text(response).await?;
        let parsed =
            if_large(text.len(), move || serde_json::from_str(&mend_surrogates(&text))).await;
        parsed.map_err(|error| match status {
            StatusCode::OK => DshError::Protocol(format!("{method}: {error}")),
            _ => DshError::Protocol(format!("{method} gave {status}")),
        })
    }

    pub(super) async fn text(&self, mut response: reqwest::Response) -> Result<String, DshError> {
        let broken = |error: reqwest::Error| self.unreachable(&error.without_url());
        let Some(control) = &self.sandbox else { return response.text().await.map_err(broken) };
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            control.meter.charge(chunk.len()).await;
            body.extend(chunk);
            if body.len() > MAX_MESSAGE_BYTES {
                return Err(DshError::Protocol(format!(
                    "an answer has more than {} MiB",
                    MAX_MESSAGE_BYTES >> 20
                )));
            }
        }
        let text = String::from_utf8_lossy(&body).into_owned();
        check_values(&text).map(|()| text)
    }

    pub(super) async fn send(
        &self,
        request: RequestBuilder,
    ) -> Result<reqwest::Response, DshError> {
        let response =
            request.send().await.map_err(|error| self.unreachable(&error.without_url()))?;
        match response.status().as_u16() {
            401 => Err(DshError::SignIn(self.base.clone())),
            403 => Err(DshError::UntrustedHost(self.base.clone())),
            502..=504 => Err(self.lost(response.status().to_string())),
            _ => Ok(response),
        }
    }

    pub fn lost(&self, cause: impl Into<String>) -> DshError {
        DshError::Unreachable { origin: self.base.clone(), cause: cause.into() }
    }

    pub(super) fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> DshError {
        self.lost(root_cause(error))
    }
}

/// For a frame or an answer of a sandbox.
pub fn check_values(text: &str) -> Result<(), DshError> {
    match has_more_values(text, MAX_MESSAGE_VALUES) {
        true => Err(DshError::Protocol(format!(
            "it sent more than {MAX_MESSAGE_VALUES} JSON values at once"
        ))),
        false => Ok(()),
    }
}
