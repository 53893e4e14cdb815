//! Making and deleting a session.

use std::cmp::Reverse;
use std::sync::Arc;

use serde_json::json;
use tracing::warn;
use uuid::Uuid;

use super::call::NewSession;
use super::error::GatewayError;
use super::local::LocalGateway;
use crate::a2a::A2aError;
use crate::actors::cluster::Subject;
use crate::actors::mailbox::{Stopped, to_completion};
use crate::actors::pool::{Home, LeaseRequest, Purpose};
use crate::actors::repos::CheckoutNews;
use crate::actors::session::{Ask, Rejection, Until};
use crate::config::Role;
use crate::domain::audit::{Action, Entry};
use crate::domain::caller::Caller;
use crate::domain::context::PLAIN_ID_RULE;
use crate::domain::repo::{RepoRequest, Source};
use crate::domain::task::{CheckoutOrder, Context, is_plain_id};
use crate::dsh::{Client, DshError, Outcome};
use crate::ids::SessionId;

impl LocalGateway {
    /// A repeat gives the same session, where dsh would make another once the first has been used.
    pub(super) async fn create(
        &self,
        caller: &Caller,
        new: NewSession,
    ) -> Result<Outcome, GatewayError> {
        let home = self.agents_of(caller).next().ok_or_else(GatewayError::no_agent)?.of(&caller.id);
        home.check()?;
        let id = new.session_id.unwrap_or_else(|| format!("session-{}", Uuid::new_v4()).into());
        let _held = self.directory.hold(&id).await;
        let audience = self.directory.audience(&id).await?;
        if audience.agent.as_ref().is_some_and(|agent| *agent != home.agent.id)
            || self.directory.was_removed(&id).await?
        {
            return Err(GatewayError::Taken(id));
        }
        // An admin may repeat another's call, and that session is in its owner's sandbox.
        let home = if audience.owner.is_some() && audience.includes(caller) {
            self.home_for(&audience)?
        } else {
            home
        };
        let repo = new.repo.map(|option| RepoRequest::new(option, None, &home.agent)).transpose();
        let repo = repo
            .map_err(|problem| GatewayError::BadRequest(format!("args.request.repo {problem}")))?;
        let lease = || home.lease(LeaseRequest::new(Purpose::Call, &caller.id, &id));
        let mut worker = lease().await?;
        let is_in_dsh = worker.link.connection()?.client.has_session(&id).await?;
        match (is_in_dsh, audience.includes(caller)) {
            (true, true) => return Ok(Outcome::of(json!({ "sessionId": id }))),
            (true, false) => return Err(GatewayError::Taken(id)),
            (false, _) => {}
        }
        let mut context = worker.agent.new_context(&caller.id, &id.as_str().into(), id.clone());
        let mut default_repo = home.agent.default_repo.clone();
        if let Some(cwd) = new
            .cwd
            .filter(|_| caller.has(Role::Admin) && home.id.caller.is_none() && repo.is_none())
        {
            (context.workspace, default_repo) = (cwd.into(), None);
        }
        // A session of the caller's that dsh lacks is one whose making was cut short.
        if audience.owner.as_ref() != Some(&caller.id) || !audience.includes(caller) {
            self.claim(&context).await?;
        }
        if repo.is_some() || default_repo.is_some() {
            // A checkout can take minutes, for which others may need the worker's place.
            drop(worker);
            self.check_out(caller, &home, &context, (repo, default_repo)).await?;
            worker = lease().await?;
        }
        let client = &worker.link.connection()?.client;
        // dsh would make it too, but not the link by which the host knows it.
        if home.id.caller.is_some() {
            home.make_workspace(&context.workspace).await;
        }
        let mut request = json!({ "sessionId": id, "cwd": context.workspace.to_string_lossy() });
        let preset = Some(worker.agent.preset.clone()).filter(|preset| !preset.is_empty());
        if let Some(preset) = preset.or(new.agent_preset) {
            request["agentPreset"] = preset.into();
        }
        let created = client.exchange("session/create", json!({ "request": request })).await?;
        if let Some(model) = worker.model.as_ref().filter(|_| created.ok) {
            client.select_model(&id, model).await?;
        }
        Ok(created)
    }

    async fn check_out(
        &self,
        caller: &Caller,
        home: &Arc<Home>,
        context: &Context,
        (asked, default): (Option<RepoRequest>, Option<String>),
    ) -> Result<(), GatewayError> {
        if let Some(repo) = &asked {
            self.note(
                Entry::new(Action::Send).with("repo", &repo.to_string()),
                caller,
                &context.session_id,
            )
            .await;
        }
        let order = CheckoutOrder {
            // No task makes it, and one that comes later must not take it for its own.
            task_id: Uuid::new_v4().to_string().into(),
            context: context.clone(),
            asked,
            default: default
                .map(|name| RepoRequest { source: Source::Name(name), reference: None }),
        };
        let mut news = self.repos.check_out(home.clone(), order.into());
        loop {
            if let CheckoutNews::Done(done) = news.recv().await.ok_or(Stopped)? {
                return done.map(drop).map_err(GatewayError::BadRequest);
            }
        }
    }

    /// Stores the owner before dsh learns of the session.
    async fn claim(&self, context: &Context) -> Result<(), GatewayError> {
        let Self { cluster, directory, journal, tasks, .. } = self;
        let id = &context.session_id;
        if !is_plain_id(id) {
            let rule = format!("args.request.sessionId {PLAIN_ID_RULE}");
            return Err(GatewayError::BadRequest(rule));
        }
        // The rows and traces of another dsh's session would become the caller's, and a session with the id of
        // a subagent its parent's owner's.
        let mut is_free =
            journal.length(id).await?.is_none() && directory.root_of(id).await? == *id;
        if let Some(cluster) = cluster.as_ref().filter(|_| is_free) {
            let subjects =
                [Subject::session(id), Subject::context(&context.namespace(), &context.id)];
            // A released node's session keeps its id, and comes back with the node.
            let was_released =
                cluster.look(Subject::session(id)).await?.is_some_and(|claim| claim.moved);
            is_free = !was_released && cluster.take_all(subjects).await?.is_empty();
        }
        if !is_free || !tasks.add_context(context).await? {
            return Err(GatewayError::Taken(id.clone()));
        }
        Ok(directory.mark_as_gateways(id).await?)
    }

    /// dsh keeps the session, so all that can be done is to stop it and to hide it. That goes on to its end
    /// even if the caller hangs up.
    pub(super) async fn delete(
        &self,
        caller: &Caller,
        session_id: SessionId,
    ) -> Result<Outcome, GatewayError> {
        let (gateway, caller) = (self.clone(), caller.clone());
        to_completion(async move { gateway.stop_and_hide(&caller, &session_id).await }).await?;
        Ok(Outcome::of(json!({ "accepted": true })))
    }

    /// It is hidden only once it is stopped, so that a delete that fails can be repeated.
    async fn stop_and_hide(
        &self,
        caller: &Caller,
        session_id: &SessionId,
    ) -> Result<(), GatewayError> {
        let audience = self.require(caller, session_id).await?;
        if self.directory.root_of(session_id).await? != *session_id {
            return Err(GatewayError::BadRequest("a subagent is deleted with its session".into()));
        }
        let worker = self.worker_of(caller, session_id).await?;
        let client = &worker.link.connection()?.client;
        if audience.owner.is_none() && !client.has_session(session_id).await? {
            return Err(GatewayError::NotFound(session_id.clone()));
        }
        self.stop(client, session_id).await?;
        let children =
            self.directory.descendants(session_id).await?.into_iter().map(|child| child.id);
        let callers: Vec<_> = audience.owner.iter().chain([&caller.id]).cloned().collect();
        self.directory
            .delete(&children.chain([session_id.clone()]).collect::<Vec<_>>(), &callers)
            .await?;
        self.note(Entry::new(Action::Delete), caller, session_id).await;
        self.home_for(&audience)?.notices.announce_removal(session_id, audience);
        // For what began before it was hidden. The switchboard stops any turn that begins later.
        if let Err(error) = self.stop(client, session_id).await {
            warn!(session = session_id.as_str(), %error, "cannot stop a deleted session again");
        }
        Ok(())
    }

    /// Cancels the session's tasks, its subagents and its turn. dsh refuses to stop what is not running.
    async fn stop(&self, client: &Client, session_id: &SessionId) -> Result<(), GatewayError> {
        // The last first, or cancelling the running one would start the next.
        let mut unfinished = self.tasks.unfinished(session_id).await?;
        unfinished.sort_by_key(|record| Reverse(record.created_at));
        for record in unfinished {
            if let Err(Rejection::Error(error @ (A2aError::Busy(_) | A2aError::Unavailable(_)))) =
                self.registry.ask(Ask::Cancel(record), None, Until::Terminal).await
            {
                return Err(error.into());
            }
        }
        let (running, mut outcomes) = (self.directory.running().await?, Vec::new());
        for child in self
            .directory
            .descendants(session_id)
            .await?
            .iter()
            .filter(|child| running.contains(&child.id))
        {
            outcomes.push(client.interrupt_child(&child.parent_id, &child.id).await);
        }
        outcomes.push(client.cancel_turn(session_id).await);
        let failure = outcomes
            .into_iter()
            .filter_map(Result::err)
            .find(|error| !matches!(error, DshError::Refused(_)));
        failure.map_or(Ok(()), |error| Err(error.into()))
    }
}
