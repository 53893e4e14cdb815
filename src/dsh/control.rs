//! Calls to the routes that the relay's plugins add to a dsh that it launches.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use reqwest::{Body, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::json;
use tokio_util::io::ReaderStream;

use super::{Client, DshError, Refusal};
use crate::ids::SessionId;
use crate::time::Timestamp;

/// For a history with all its uploads.
const TRANSFER_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// Those that are loaded, by their root.
    pub sessions: HashMap<SessionId, Activity>,
    /// Those that a schedule will wake.
    pub scheduled: HashSet<SessionId>,
    /// How many times it has loaded a session.
    pub loads: usize,
    pub memory_bytes: u64,
}

/// What a session and its subagents are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    Quiet,
    Turn,
    /// A job runs, or a goal is armed.
    Background,
}

#[derive(Debug, Deserialize)]
pub struct Unloaded {
    /// Those that are still loaded.
    pub kept: HashSet<SessionId>,
    pub scheduled: HashSet<SessionId>,
}

impl Client {
    pub async fn status(&self) -> Result<Status, DshError> {
        self.read("dsh-relay/status", self.post("dsh-relay/status").json(&json!({}))).await
    }

    /// Unloads those of the sessions that are not busy, and have had no event since that time.
    pub async fn unload(
        &self,
        session_ids: &[SessionId],
        quiet_since: Option<Timestamp>,
    ) -> Result<Unloaded, DshError> {
        let args = json!({ "sessionIds": session_ids, "quietSince": quiet_since.map(|it| it.0) });
        self.read("dsh-relay/unload", self.post("dsh-relay/unload").json(&args)).await
    }

    /// Unloads them whatever they are doing, and deletes their schedules.
    pub async fn end_sessions(&self, session_ids: &[SessionId]) -> Result<Unloaded, DshError> {
        let args = json!({ "sessionIds": session_ids, "quietSince": null, "ends": true });
        self.read("dsh-relay/unload", self.post("dsh-relay/unload").json(&args)).await
    }

    /// `places` name the events whose presented files are safe.
    pub async fn confirm_files(
        &self,
        session_id: &SessionId,
        places: &[String],
    ) -> Result<(), DshError> {
        let request = self
            .post("dsh-relay/copied")
            .json(&json!({ "sessionId": session_id, "places": places }));
        self.read::<serde::de::IgnoredAny>("dsh-relay/copied", request).await.map(drop)
    }

    /// The finished turns of a loaded session, with its uploads.
    pub async fn export_history(
        &self,
        session_id: &SessionId,
    ) -> Result<impl Stream<Item = Result<Bytes, DshError>>, DshError> {
        let request = self.post("dsh-relay/export").query(&[("sessionId", session_id)]);
        let bytes = self.transfer(request).await?.bytes_stream();
        Ok(bytes.map_err(|error| self.unreachable(&error.without_url())))
    }

    /// Makes a session that goes on from an exported one.
    pub async fn import_history(
        &self,
        session_id: &SessionId,
        cwd: &Path,
        history: tokio::fs::File,
    ) -> Result<(), DshError> {
        let query = [("sessionId", session_id.as_str()), ("cwd", &cwd.to_string_lossy())];
        let body = Body::wrap_stream(ReaderStream::new(history));
        self.transfer(self.post("dsh-relay/import").query(&query).body(body)).await.map(drop)
    }

    async fn transfer(&self, request: RequestBuilder) -> Result<Response, DshError> {
        let response = self.send(request.timeout(TRANSFER_TIMEOUT)).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let code = response.status().to_string();
        Err(Refusal { code, message: self.text(response).await.unwrap_or_default() }.into())
    }
}
