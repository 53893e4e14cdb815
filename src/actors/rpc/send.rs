//! Sending a message: a new task, a message to an unfinished one, or a repeat.

use std::time::Duration;

use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{ATTEMPTS, Claimed, Mode, Operations, Outlet, Performed, changing};
use crate::a2a::push::PushConfig;
use crate::a2a::{A2aError, Message, SendRequest, Version};
use crate::actors::cluster::{Cluster, Subject};
use crate::actors::link::Status;
use crate::actors::outbox::{Rejection, Until};
use crate::actors::session::Ask;
use crate::domain::caller::Caller;
use crate::domain::task::{
    Context, IncomingMessage, MessageKey, NewTask, Origin, TaskRecord, is_plain_id,
};
use crate::dsh::DshError;
use crate::ids::{CallerId, ContextId, SessionId};
use crate::stores::StoreError;

/// A new task waits this far into an outage, which covers a restart of dsh, and is then refused.
const RESTART_GRACE: Duration = Duration::from_secs(15);

impl Operations {
    pub(super) async fn send(
        &self,
        caller: &Caller,
        request: SendRequest,
        streaming: bool,
        origin: Origin,
        claimed: Claimed,
    ) -> Result<Performed, A2aError> {
        request.check()?;
        let SendRequest { message, configuration, .. } = request;
        let mode = match (streaming, configuration.return_immediately) {
            (true, _) => Mode::Stream(Until::Interrupted),
            (false, true) => Mode::Now,
            (false, false) => Mode::Wait(Until::Interrupted),
        };
        let key = MessageKey::of(&message);
        let push = configuration.task_push_notification_config;
        let submitted = self.submit(caller, (message, &key, push), mode, origin, claimed).await;
        self.settle_claim(caller, key, submitted.as_ref().map(|(record, _)| &record.task.id)).await;
        let (record, outlet) = submitted?;
        self.respond(record, outlet, mode, configuration.history_length)
    }

    async fn submit(
        &self,
        caller: &Caller,
        (message, key, push): (Message, &MessageKey, Option<PushConfig>),
        mode: Mode,
        origin: Origin,
        claimed: Claimed,
    ) -> Result<(TaskRecord, Outlet), A2aError> {
        if let Some(push) = &push {
            self.check_push(push, "configuration.taskPushNotificationConfig.").await?;
        }
        let mut pieces = None;
        for _ in 0..ATTEMPTS {
            let seen = self.services.tasks.store.message(&caller.id, &key.message_id).await?;
            if let Some(seen) = seen.as_ref().or(claimed.seen.as_ref()) {
                if seen.digest != key.digest {
                    return Err(key.reused());
                }
                let (record, outlet) = self.watch(caller, &seen.task_id, mode).await?;
                if let Some(push) = push {
                    self.set_push(caller, push.for_task(&record.task.id), origin.version).await?;
                }
                let is_waiting = !record.task.status.state.is_active();
                return Ok((record, if is_waiting { Outlet::None } else { outlet }));
            }
            let target = self.target(caller, &message).await?;
            let pieces = match &pieces {
                Some(pieces) => pieces,
                None => pieces.insert(self.prepare(caller, &message).await?),
            };
            let incoming = IncomingMessage {
                message: message.clone(),
                key: key.clone(),
                pieces: pieces.clone(),
                origin: origin.clone(),
            };
            // A message to an unfinished task adds nothing to what is running.
            let adds_work = target.as_ref().is_none_or(|record| record.run.is_none());
            let (task_id, session_id, ask) = match target {
                Some(record) => {
                    let (task_id, session_id) =
                        (record.task.id.clone(), record.context.session_id.clone());
                    (task_id, session_id, Ask::Continue(record, Box::new(incoming)))
                }
                None => {
                    self.await_dsh().await?;
                    let opening = self.opening(caller, &message.context_id, claimed.moved).await?;
                    let (task_id, session_id) =
                        (opening.task_id.clone(), opening.context.session_id.clone());
                    (task_id, session_id, Ask::Start(opening, incoming))
                }
            };
            let _entering = match adds_work {
                true => self.quota.enter(caller, &task_id, &self.services).await?,
                false => None,
            };
            let push = push.clone().map(|push| (push.for_task(&task_id), origin.version));
            match self.ask_with_push(session_id, ask, mode, push).await {
                Ok(opened) => return Ok(opened),
                Err(Rejection::Error(error)) => {
                    // A twin of this message may have got in just before it.
                    let seen = self.services.tasks.store.message(&caller.id, &key.message_id).await;
                    if !matches!(seen, Ok(Some(_))) {
                        return Err(error);
                    }
                }
                Err(Rejection::NotLive | Rejection::RepeatedMessage) => {}
            }
        }
        Err(changing())
    }

    /// The config is stored first, so that it hears of every state. A refusal takes a new one back.
    async fn ask_with_push(
        &self,
        session_id: SessionId,
        ask: Ask,
        mode: Mode,
        push: Option<(PushConfig, Version)>,
    ) -> Result<(TaskRecord, Outlet), Rejection> {
        let Some((config, version)) = push else { return self.ask(session_id, ask, mode).await };
        let known = self.pushes.store.configs(&config.task_id).await;
        let known = known.map_err(|error| Rejection::Error(error.into()))?;
        self.pushes.set(&config, version).await.map_err(Rejection::Error)?;
        let is_new_task = matches!(ask, Ask::Start(..));
        let asked = self.ask(session_id, ask, mode).await;
        if asked.is_err() && !known.iter().any(|known| known.id == config.id) {
            let _ = self.pushes.store.delete(&config.task_id, &config.id).await;
            if is_new_task {
                self.pushes.unwatch(config.task_id);
            }
        }
        asked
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
        let record = self.load_own(caller, &message.task_id).await?;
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

    async fn opening(
        &self,
        caller: &Caller,
        context_id: &ContextId,
        moved: bool,
    ) -> Result<NewTask, A2aError> {
        let (context, is_known) = match context_id.as_str() {
            "" => {
                let id = Uuid::new_v4().to_string();
                (self.new_context(&caller.id, &id.as_str().into(), id.clone().into()), false)
            }
            _ => self.context(&caller.id, context_id, moved).await?,
        };
        if is_known && self.services.directory.store.is_deleted(&context.session_id).await? {
            let problem = "this conversation was deleted; send a message without its contextId";
            return Err(A2aError::Unsupported(problem.to_owned()));
        }
        let cluster = self.services.cluster.as_ref();
        if let Some(cluster) = cluster.filter(|_| !is_known) {
            let session = Subject::session(&context.session_id);
            cluster.take_all([Subject::context(&caller.id, &context.id), session]).await?;
        }
        let task_id =
            cluster.map_or_else(|| Uuid::now_v7().to_string(), Cluster::new_task_id).into();
        Ok(NewTask {
            context,
            task_id,
            tenant: caller.tenant.clone(),
            continues: is_known || moved,
        })
    }

    /// The owner's context of that id, and whether it is known. A new one is stored with its first task.
    pub(super) async fn context(
        &self,
        owner: &CallerId,
        id: &ContextId,
        moved: bool,
    ) -> Result<(Context, bool), StoreError> {
        let store = &self.services.tasks.store;
        if let Some(known) = store.context(owner, id).await? {
            return Ok((known, true));
        }
        let mut session_id = if *owner == CallerId::Anonymous
            && is_plain_id(id)
            && store.session_owner(&id.as_str().into()).await?.is_none_or(|known| known == *owner)
        {
            SessionId::from(id.as_str())
        } else {
            // The dot keeps these apart from every id that a caller can choose.
            let digest = Sha256::digest(serde_json::json!([owner, id]).to_string());
            format!("a2a.{}", hex::encode(&digest[..20])).into()
        };
        // A context that has moved starts a session of its own, so that none exists twice. The
        // context is read again since a twin's first task may have stored both meanwhile.
        if let Some(cluster) = &self.services.cluster
            && (moved || store.session_owner(&session_id).await?.is_some())
        {
            if let Some(known) = store.context(owner, id).await? {
                return Ok((known, true));
            }
            session_id = format!("{session_id}.{}", cluster.tenure()).into();
        }
        Ok((self.new_context(owner, id, session_id), false))
    }

    pub fn new_context(&self, owner: &CallerId, id: &ContextId, session_id: SessionId) -> Context {
        let workspace = self.services.agent.workspace_of(&session_id);
        Context { owner: owner.clone(), id: id.to_owned(), session_id, workspace }
    }
}
