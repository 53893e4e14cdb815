//! Sending a message: a new task, a message to an unfinished one, or a repeat.

use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::endpoint::Client;
use super::intake::Intake;
use super::live::{ATTEMPTS, LiveTasks, Mode, Updates, kept_changing};
use super::performed::Performed;
use super::placement::{Claimed, Placement};
use super::push::PushConfigs;
use super::reader::{FoundContext, TaskReader};
use super::repo::RepoIntake;
use crate::a2a::push::PushConfig;
use crate::a2a::{A2aError, Message, MessageOptions, SendRequest};
use crate::actors::audit::Audit;
use crate::actors::cluster::{Cluster, Subject};
use crate::actors::directory::Directory;
use crate::actors::pool::Homes;
use crate::actors::quota::{Quota, Work};
use crate::actors::session::{Ask, Rejection, Until};
use crate::actors::tasks::Tasks;
use crate::config::Style;
use crate::domain::agent::AgentProfile;
use crate::domain::audit::{Action, Entry};
use crate::domain::caller::Caller;
use crate::domain::context::Namespace;
use crate::domain::task::{IncomingMessage, MessageKey, NewTask, Origin, TaskRecord, reply};
use crate::dsh::DshError;
use crate::dsh::request::Request;
use crate::ids::{CallerId, ContextId};
use crate::locks::{KeyedLocks, Shared};

/// A new task waits this far into an outage, which covers a restart of dsh, and is then refused.
const RESTART_GRACE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Sender {
    pub agent: Arc<AgentProfile>,
    pub intake: Intake,
    pub repo_intake: RepoIntake,
    pub placement: Placement,
    pub reader: TaskReader,
    pub live: LiveTasks,
    pub push_configs: PushConfigs,
    pub tasks: Tasks,
    pub directory: Directory,
    pub quota: Quota,
    pub audit: Audit,
    pub homes: Arc<Homes>,
    pub cluster: Option<Cluster>,
    /// Present with `tasks.keep_content`, by caller and `messageId`. A task is then written to the remote store
    /// before `relay.db` can refuse its message as a repeat, so twins take turns.
    pub message_locks: Option<KeyedLocks<(CallerId, String)>>,
}

impl Sender {
    pub(super) async fn send(
        &self,
        caller: &Caller,
        request: SendRequest,
        streaming: bool,
        (origin, client): (Origin, &Client),
        claimed: Claimed,
    ) -> Result<Performed, A2aError> {
        let options = request.options()?;
        let answers = options.answers.unwrap_or_else(|| client.answers(Some(&request.message)));
        let origin =
            Origin { unattended: caller.unattended || options.unattended == Some(true), ..origin };
        let key = MessageKey::of_request(&request);
        let SendRequest { message, configuration, .. } = request;
        let mode = match (streaming, configuration.is_blocking()) {
            (true, _) => Mode::Stream(Until::Interrupted, answers),
            (false, false) => Mode::Now(answers),
            (false, true) => Mode::Wait(Until::Interrupted, answers),
        };
        let push = configuration.task_push_notification_config;
        let submitted = self
            .submit(caller, (message, &key, push, options), mode, (origin, client), claimed)
            .await;
        self.placement
            .settle_claim(caller, key, submitted.as_ref().map(|(record, _)| &record.task.id))
            .await;
        let (record, updates) = submitted?;
        Ok(self.live.respond(record, updates, mode, configuration.history_length))
    }

    async fn submit(
        &self,
        caller: &Caller,
        (message, key, push, options): (Message, &MessageKey, Option<PushConfig>, MessageOptions),
        mode: Mode,
        (origin, client): (Origin, &Client),
        claimed: Claimed,
    ) -> Result<(TaskRecord, Updates), A2aError> {
        if let Some(push) = &push {
            self.push_configs.check(push, "configuration.taskPushNotificationConfig.").await?;
        }
        let _lock = match &self.message_locks {
            Some(locks) => Some(locks.acquire(&(caller.id.clone(), key.message_id.clone())).await),
            None => None,
        };
        let (namespace, mut pieces) = (&self.agent.namespace(&caller.id), None);
        for _ in 0..ATTEMPTS {
            let seen = self.tasks.message(namespace, &key.message_id).await?;
            if let Some(seen) = seen.as_ref().or(claimed.seen.as_ref()) {
                if seen.digest != key.digest {
                    return Err(key.reused());
                }
                let (record, updates) = self.live.watch(caller, &seen.task_id, mode).await?;
                if let Some(push) = push {
                    self.push_configs
                        .set(caller, push.for_task(&record.task.id), origin.version)
                        .await?;
                }
                let is_waiting = !record.task.status.state.is_active();
                return Ok((record, if is_waiting { Updates::None } else { updates }));
            }
            let mut locks = Vec::new();
            let target = match message.task_id.is_empty() {
                true => match self.replied_to(namespace, &message, client).await? {
                    Some(waiting) if options.new_task == Some(true) => {
                        return Err(reply::comes_first(&waiting.task.id));
                    }
                    found => found,
                },
                false => Some(self.named_task(caller, &message, &mut locks).await?),
            };
            if target.is_none() && self.is_stray_reply(&message, client) {
                // A twin of this message may just have answered the request.
                match self.tasks.message(namespace, &key.message_id).await? {
                    Some(_) => continue,
                    None => return Err(reply::nothing_waits()),
                }
            }
            let pieces = match &pieces {
                Some(pieces) => pieces,
                None => pieces.insert(self.intake.prepare(caller, &message).await?),
            };
            let mut incoming = IncomingMessage {
                message: message.clone(),
                key: key.clone(),
                pieces: pieces.clone(),
                origin: origin.clone(),
            };
            // A message to an unfinished task adds nothing to what is running.
            let adds_work = target.as_ref().is_none_or(|record| record.run.is_none());
            let request = target.as_ref().and_then(|record| record.open_request().cloned());
            let (task_id, ask) = match target {
                Some(record) => (record.task.id.clone(), Ask::Continue(record, Box::new(incoming))),
                None => {
                    self.await_dsh(caller).await?;
                    let mut new_task = self
                        .new_task(caller, &message.context_id, claimed.moved, &mut locks)
                        .await?;
                    let pieces = &mut incoming.pieces;
                    new_task.repo = self
                        .repo_intake
                        .request(options.repo.clone(), pieces, (&new_task, client))
                        .await?;
                    (new_task.task_id.clone(), Ask::Start(new_task, incoming))
                }
            };
            let _permit = match adds_work {
                true => {
                    self.quota
                        .acquire(
                            caller,
                            &self.agent.namespace(&caller.id),
                            Work::Task(task_id.clone()),
                        )
                        .await?
                }
                false => None,
            };
            let (is_new_task, asking) = (matches!(ask, Ask::Start(..)), self.live.ask(ask, mode));
            let asked = match push.clone() {
                Some(push) => {
                    self.push_configs
                        .set_before((push.for_task(&task_id), origin.version), is_new_task, asking)
                        .await
                }
                None => asking.await,
            };
            match asked {
                Ok(opened) => {
                    self.audit
                        .record_durably(self.audit_entry(&opened.0, request, &message).by(caller))
                        .await;
                    return Ok(opened);
                }
                Err(Rejection::Error(error)) => {
                    // A twin of this message may have got in just before it.
                    let seen = self.tasks.message(namespace, &key.message_id).await;
                    if !matches!(seen, Ok(Some(_))) {
                        return Err(error);
                    }
                }
                Err(Rejection::NotLive | Rejection::RepeatedMessage) => {}
            }
        }
        Err(kept_changing())
    }

    /// `request` is the one that the task was waiting for.
    fn audit_entry(
        &self,
        record: &TaskRecord,
        request: Option<Request>,
        message: &Message,
    ) -> Entry {
        let verdict = request
            .as_ref()
            .and_then(|request| reply::read(request, message, self.agent.style).ok());
        let entry = match request.zip(verdict) {
            Some((request, verdict)) => Entry::of_verdict(&request, &verdict),
            None => Entry::new(Action::Send),
        };
        let entry =
            entry.agent(&self.agent.id).session(&record.context.session_id).task(&record.task.id);
        let entry = entry.with("messageId", &message.message_id);
        record
            .repo_request()
            .iter()
            .fold(entry, |entry, repo| entry.with("repo", &repo.to_string()))
    }

    /// The task whose request a message without a `taskId` answers. As a new task, the message would queue
    /// behind that request. In the plugin style it would supersede that task, so nothing waits.
    async fn replied_to(
        &self,
        namespace: &Namespace,
        message: &Message,
        client: &Client,
    ) -> Result<Option<TaskRecord>, A2aError> {
        if message.context_id.is_empty() || self.agent.style == Style::Plugin {
            return Ok(None);
        }
        let Some(context) = self.tasks.context(namespace, &message.context_id).await? else {
            return Ok(None);
        };
        let is_replied_to = |record: &TaskRecord| {
            record.open_request().is_some_and(|request| {
                !client.endpoint.is_base
                    || reply::is_unmistakable(&record.task.id, request, message)
            })
        };
        Ok(self
            .tasks
            .unfinished_as_stored(&context.session_id)
            .await?
            .into_iter()
            .find(is_replied_to))
    }

    /// Whether a message that answers no request was meant to. At `a2a.base_path` any data is a prompt.
    fn is_stray_reply(&self, message: &Message, client: &Client) -> bool {
        !client.endpoint.is_base
            && self.agent.style == Style::Standard
            && !message.context_id.is_empty()
            && reply::has_reply_data(message)
    }

    async fn named_task(
        &self,
        caller: &Caller,
        message: &Message,
        locks: &mut Vec<Shared>,
    ) -> Result<TaskRecord, A2aError> {
        let record;
        (record, *locks) = self.reader.hold(caller, &message.task_id).await?;
        if !message.context_id.is_empty() && message.context_id != record.context.id {
            return Err(A2aError::params("message.contextId", "is not the context of that task"));
        }
        match record.task.status.state {
            state if state.is_terminal() => Err(A2aError::finished(state)),
            _ => Ok(record),
        }
    }

    async fn await_dsh(&self, caller: &Caller) -> Result<(), A2aError> {
        let is_final = |lasted, cause: &DshError| lasted >= RESTART_GRACE || !cause.is_outage();
        self.homes.of(&caller.id).recovered(is_final).await.map_err(|cause| match cause {
            DshError::Disabled => A2aError::Unsupported(cause.to_string()),
            _ => A2aError::Unavailable(cause.to_string()),
        })
    }

    async fn new_task(
        &self,
        caller: &Caller,
        context_id: &ContextId,
        moved: bool,
        locks: &mut Vec<Shared>,
    ) -> Result<NewTask, A2aError> {
        let FoundContext { context, is_known, starts_afresh } = if context_id.is_empty() {
            let id = Uuid::new_v4().to_string();
            let context =
                self.agent.new_context(&caller.id, &id.as_str().into(), id.clone().into());
            FoundContext { context, is_known: false, starts_afresh: false }
        } else {
            let (found, lock) = self.reader.hold_context(&caller.id, context_id, moved).await?;
            locks.push(lock);
            found
        };
        if is_known && self.directory.is_deleted(&context.session_id).await? {
            let problem = "this conversation was deleted; send a message without its contextId";
            return Err(A2aError::Unsupported(problem.to_owned()));
        }
        let cluster = self.cluster.as_ref();
        if let Some(cluster) = cluster.filter(|_| !is_known) {
            let session = Subject::session(&context.session_id);
            cluster
                .take_all([Subject::context(&context.namespace(), &context.id), session])
                .await?;
        }
        let task_id =
            cluster.map_or_else(|| Uuid::now_v7().to_string(), Cluster::new_task_id).into();
        Ok(NewTask {
            context,
            task_id,
            tenant: caller.tenant.clone(),
            continues: is_known || moved || starts_afresh,
            repo: None,
        })
    }
}
