//! Sending a message: a new task, a message to an unfinished one, or a repeat.

use std::time::Duration;

use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{ATTEMPTS, Mode, Operations, Outlet, Performed, changing};
use crate::a2a::{A2aError, Message, SendRequest};
use crate::actors::link::Status;
use crate::actors::outbox::{Rejection, Until};
use crate::actors::session::Ask;
use crate::auth::Caller;
use crate::dsh::DshError;
use crate::task::{Context, Incoming, MessageKey, Origin, TaskRecord};

/// A new task waits this far into an outage, which covers a restart of dsh, and is then refused.
const RESTART_GRACE: Duration = Duration::from_secs(15);

impl Operations {
    pub(super) async fn send(
        &self,
        caller: &Caller,
        request: SendRequest,
        streaming: bool,
        origin: Origin,
    ) -> Result<Performed, A2aError> {
        request.check()?;
        let SendRequest { message, configuration } = request;
        let mode = match (streaming, configuration.return_immediately) {
            (true, _) => Mode::Stream(Until::Interrupted),
            (false, true) => Mode::Now,
            (false, false) => Mode::Wait(Until::Interrupted),
        };
        let (record, outlet) = self.submit(caller, message, mode, origin).await?;
        self.respond(record, outlet, mode, configuration.history_length)
    }

    async fn submit(
        &self,
        caller: &Caller,
        message: Message,
        mode: Mode,
        origin: Origin,
    ) -> Result<(TaskRecord, Outlet), A2aError> {
        let key = MessageKey::of(&message);
        let mut pieces = None;
        for _ in 0..ATTEMPTS {
            if let Some(seen) =
                self.services.tasks.store.message(&caller.name, &key.message_id).await?
            {
                if seen.digest != key.digest {
                    return Err(A2aError::params(
                        "message.messageId",
                        "was already used for another message",
                    ));
                }
                let (record, outlet) = self.watch(caller, &seen.task_id, mode).await?;
                let is_waiting = !record.task.status.state.is_active();
                return Ok((record, if is_waiting { Outlet::None } else { outlet }));
            }
            let target = self.target(caller, &message).await?;
            let pieces = match &pieces {
                Some(pieces) => pieces,
                None => pieces.insert(self.prepare(caller, &message).await?),
            };
            let incoming = Incoming {
                message: message.clone(),
                key: key.clone(),
                pieces: pieces.clone(),
                origin: origin.clone(),
            };
            let (session_id, ask) = match target {
                Some(record) => {
                    (record.context.session_id.clone(), Ask::Continue(record, Box::new(incoming)))
                }
                None => {
                    self.await_dsh().await?;
                    let context = self.context(caller, &message.context_id).await?;
                    (
                        context.session_id.clone(),
                        Ask::Start(
                            crate::task::Opening {
                                context,
                                task_id: Uuid::now_v7().to_string(),
                                tenant: String::new(),
                                continues: false,
                            },
                            incoming,
                        ),
                    )
                }
            };
            match self.ask(session_id, ask, mode).await {
                Ok(opened) => return Ok(opened),
                Err(Rejection::Error(error)) => {
                    // A twin of this message may have got in just before it.
                    let seen =
                        self.services.tasks.store.message(&caller.name, &key.message_id).await;
                    if !matches!(seen, Ok(Some(_))) {
                        return Err(error);
                    }
                }
                Err(Rejection::NotLive | Rejection::RepeatedMessage) => {}
            }
        }
        Err(changing())
    }

    /// The task that the message names, if it names one.
    async fn target(
        &self,
        caller: &Caller,
        message: &Message,
    ) -> Result<Option<TaskRecord>, A2aError> {
        if message.task_id.is_empty() {
            return Ok(None);
        }
        let record = self.load(caller, &message.task_id).await?;
        if !message.context_id.is_empty() && message.context_id != record.context.id {
            return Err(A2aError::params("message.contextId", "is not the context of that task"));
        }
        match record.task.status.state {
            state if state.is_terminal() => Err(A2aError::finished(state)),
            _ => Ok(Some(record)),
        }
    }

    async fn await_dsh(&self) -> Result<(), A2aError> {
        let dsh = &self.services.dsh;
        let grace = match &*dsh.status.borrow() {
            Status::Up(_) => return Ok(()),
            Status::Down { since, .. } => RESTART_GRACE.saturating_sub(since.elapsed()),
        };
        let _ = tokio::time::timeout(grace, dsh.connected(|_, cause| !cause.is_outage())).await;
        dsh.connection().map(drop).map_err(|cause| match cause {
            DshError::Disabled => A2aError::Unsupported(cause.to_string()),
            _ => A2aError::Unavailable(cause.to_string()),
        })
    }

    /// The caller's context of that id, made if it is new. It is stored with its first task.
    async fn context(&self, caller: &Caller, id: &str) -> Result<Context, A2aError> {
        if id.is_empty() {
            let id = Uuid::new_v4().to_string();
            return Ok(self.new_context(caller, &id, id.clone()));
        }
        let store = &self.services.tasks.store;
        if let Some(known) = store.context(&caller.name, id).await? {
            return Ok(known);
        }
        let plain = id.len() <= 100
            && id.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_');
        let session_id = if caller.is_anonymous()
            && plain
            && store.session_owner(id).await?.is_none_or(|owner| owner == caller.name)
        {
            id.to_owned()
        } else {
            // The dot keeps these apart from every id that a caller can choose.
            let digest = Sha256::digest(serde_json::json!([caller.name, id]).to_string());
            format!("a2a.{}", hex::encode(&digest[..20]))
        };
        Ok(self.new_context(caller, id, session_id))
    }

    fn new_context(&self, caller: &Caller, id: &str, session_id: String) -> Context {
        let config = &self.services.config;
        let workspace = match &config.agent.workspace {
            shared if !shared.as_os_str().is_empty() => shared.clone(),
            _ => config.data_dir.join("workspaces").join(&session_id),
        };
        Context { owner: caller.name.clone(), id: id.to_owned(), session_id, workspace }
    }
}
