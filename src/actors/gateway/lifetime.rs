//! Making and deleting a session.

use std::cmp::Reverse;

use serde_json::json;
use tracing::debug;
use uuid::Uuid;

use super::Gateway;
use crate::actors::Services;
use crate::actors::cluster::Subject;
use crate::config::Role;
use crate::domain::caller::Caller;
use crate::domain::task::{Context, is_plain_id};
use crate::dsh::{Client, Outcome};
use crate::gateway::{GatewayError, NewSession};
use crate::ids::SessionId;

impl Gateway {
    /// A repeat gives the same session, where dsh would make another once the first has been used.
    pub(super) async fn create(
        &self,
        caller: &Caller,
        new: NewSession,
    ) -> Result<Outcome, GatewayError> {
        let Services { config, directory, dsh, model, .. } = self.services();
        let client = &dsh.connection()?.client;
        let id = new.session_id.unwrap_or_else(|| format!("session-{}", Uuid::new_v4()).into());
        let audience = directory.audience(&id).await?;
        match (client.has_session(&id).await?, audience.includes(caller)) {
            (true, true) => return Ok(Outcome::of(json!({ "sessionId": id }))),
            (true, false) => return Err(GatewayError::Taken(id)),
            (false, _) => {}
        }
        let mut context = self.operations.new_context(&caller.id, &id.as_str().into(), id.clone());
        if let Some(cwd) = new.cwd.filter(|_| caller.has(Role::Admin)) {
            context.workspace = cwd.into();
        }
        // A session of the caller's that dsh lacks is one whose making was cut short.
        if audience.owner.as_ref() != Some(&caller.id) || !audience.includes(caller) {
            self.claim(&context).await?;
        }
        let mut request = json!({ "sessionId": id, "cwd": context.workspace.to_string_lossy() });
        let preset = Some(config.agent.preset.clone()).filter(|preset| !preset.is_empty());
        if let Some(preset) = preset.or(new.agent_preset) {
            request["agentPreset"] = preset.into();
        }
        let created = client.exchange("session/create", json!({ "request": request })).await?;
        if let Some(model) = model.as_ref().filter(|_| created.ok) {
            client.select_model(&id, model).await?;
        }
        Ok(created)
    }

    /// Stores the owner before dsh hears of the session.
    async fn claim(&self, context: &Context) -> Result<(), GatewayError> {
        let Services { cluster, directory, journal, tasks, .. } = self.services();
        let id = &context.session_id;
        if !is_plain_id(id) {
            let rule = "args.request.sessionId must be 1 to 100 of A-Z, a-z, 0-9, - and _";
            return Err(GatewayError::BadRequest(rule.to_owned()));
        }
        // The rows and traces of another dsh's session would become the caller's.
        let mut is_free = journal.store.length(id).await?.is_none();
        if let Some(cluster) = cluster.as_ref().filter(|_| is_free) {
            let subjects = [Subject::session(id), Subject::context(&context.owner, &context.id)];
            // A released node's session keeps its id, and comes back with the node.
            let was_released =
                cluster.look(Subject::session(id)).await?.is_some_and(|claim| claim.moved);
            is_free = !was_released && cluster.take_all(subjects).await?.is_empty();
        }
        if !is_free || !tasks.store.add_context(context).await? {
            return Err(GatewayError::Taken(id.clone()));
        }
        Ok(directory.store.mark_as_gateways(id).await?)
    }

    /// dsh keeps the session, so all that can be done is to hide it and to stop it.
    pub(super) async fn delete(
        &self,
        caller: &Caller,
        session_id: &SessionId,
    ) -> Result<Outcome, GatewayError> {
        let Services { directory, dsh, tasks, .. } = self.services();
        let audience = self.require(caller, session_id).await?;
        if directory.root_of(session_id) != *session_id {
            return Err(GatewayError::BadRequest("a subagent is deleted with its session".into()));
        }
        let client = &dsh.connection()?.client;
        if audience.owner.is_none() && !client.has_session(session_id).await? {
            return Err(GatewayError::NotFound(session_id.clone()));
        }
        let children = directory.descendants(session_id);
        let family = children.iter().map(|(child, _)| child.clone()).chain([session_id.clone()]);
        let callers: Vec<_> = audience.owner.iter().chain([&caller.id]).cloned().collect();
        directory.store.delete(&family.collect::<Vec<_>>(), &callers).await?;
        self.switchboard.announce_removal(session_id, audience);
        // The last first, or cancelling the running one would start the next.
        let mut unfinished = tasks.unfinished(session_id).await?;
        unfinished.sort_by_key(|record| Reverse(record.created_at));
        for record in unfinished {
            let owner = Caller { id: record.context.owner, ..caller.clone() };
            drop(self.operations.cancel(&owner, &record.task.id).await);
        }
        self.stop(client, session_id, &children).await;
        Ok(Outcome::of(json!({ "accepted": true })))
    }

    async fn stop(
        &self,
        client: &Client,
        session_id: &SessionId,
        children: &[(SessionId, SessionId)],
    ) {
        let is_running =
            |(child, _): &&(SessionId, SessionId)| self.services().directory.is_running(child);
        let mut outcomes = Vec::new();
        for (child, parent) in children.iter().filter(is_running) {
            outcomes.push(client.interrupt_child(parent, child).await);
        }
        outcomes.push(client.cancel_turn(session_id).await);
        for error in outcomes.into_iter().filter_map(Result::err) {
            debug!(session = session_id.as_str(), %error, "cannot stop a deleted session");
        }
    }
}
