//! Takes the model requests that the plugin in a sandboxed dsh has captured, for that sandbox's own sessions.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::scope::Scope;
use crate::actors::journal::Journal;
use crate::config::LiveSettings;
use crate::domain::journal::{Batch, webhook};
use crate::domain::trace::Masker;
use crate::json::has_too_many_values;
use crate::sandbox::MAX_MESSAGE_BYTES;
use crate::sandbox::proxy::{Capture, Refusal};

pub fn capture(scope: Scope, journal: Journal, settings: LiveSettings) -> Capture {
    Arc::new(move |body| {
        let (scope, journal, settings) =
            (scope.clone(), journal.clone(), settings.borrow().clone());
        async move {
            let wants_requests = settings.exports_traces();
            let masker = wants_requests.then(|| Masker::new(&settings).ok()).flatten();
            let mut own = Vec::new();
            for mut batch in spawn_blocking(move || parse(&body, masker))
                .await
                .map_err(Refusal::unavailable)??
            {
                let admitted =
                    scope.admits(&batch.header.id, batch.header.delegating_session()).await;
                if admitted.map_err(Refusal::unavailable)? && !batch.calls.is_empty() {
                    // The session is followed, so only its model requests are wanted.
                    (batch.events, batch.header.agent) =
                        (Vec::new(), scope.namespace.agent.clone());
                    own.push(batch);
                }
            }
            if !own.is_empty() {
                journal.append(own).await.map_err(Refusal::unavailable)?;
            }
            Ok(json!({ "wantsRequests": wants_requests }).to_string())
        }
        .boxed()
    })
}

fn parse(body: &Bytes, masker: Option<Masker>) -> Result<Vec<Batch>, Refusal> {
    let text = str::from_utf8(body).map_err(Refusal::bad_request)?;
    if text.len() > MAX_MESSAGE_BYTES || has_too_many_values(text) {
        return Err(Refusal::bad_request("the body is too large"));
    }
    webhook::parse(text, masker.as_ref()).map_err(Refusal::bad_request)
}
