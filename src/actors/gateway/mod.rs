//! Carries out a browser's calls and streams on this node's dsh, as far as its token allows.

mod lifetime;
pub mod mux;
mod switchboard;

use bytes::Bytes;
use futures_util::Stream;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Services;
use super::registry::Observe;
use super::rpc::Operations;
use crate::config::{Approvals, Role};
use crate::domain::caller::Audience;
use crate::domain::caller::Caller;
use crate::dsh::frames::Summary;
use crate::dsh::request::{Ask, Decision, Verdict};
use crate::dsh::{Address, DshError, Outcome};
use crate::gateway::{Answer, Call, GatewayError, Reply, addressed_session, strings_in};
use crate::ids::SessionId;
use switchboard::Switchboard;

#[derive(Clone)]
pub struct Gateway {
    pub operations: Operations,
    pub switchboard: Switchboard,
}

/// The value of `session/list`, with each session as dsh described it.
#[derive(Default, Serialize, Deserialize)]
pub struct SessionList {
    pub items: Vec<Box<RawValue>>,
}

impl Gateway {
    pub fn start(operations: Operations) -> Self {
        let switchboard =
            Switchboard::start(operations.services.clone(), operations.registry.clone());
        Self { operations, switchboard }
    }

    pub fn services(&self) -> &Services {
        &self.operations.services
    }

    /// `call` is what was read from `method` and `args`.
    pub async fn call(
        &self,
        caller: &Caller,
        call: Call,
        method: &str,
        args: Value,
    ) -> Result<Outcome, GatewayError> {
        let Services { directory, dsh, .. } = self.services();
        if let Call::Prompt(session_id) | Call::About(session_id) = &call {
            self.require(caller, session_id).await?;
        }
        for text in strings_in(&args) {
            if !directory.may_refer(caller, text).await? {
                return Err(GatewayError::Forbidden(
                    "the text refers to a session that is not yours, or not on this node".into(),
                ));
            }
        }
        match call {
            Call::Create(new) => self.create(caller, new).await,
            Call::Delete(session_id) => self.delete(caller, &session_id).await,
            Call::List => self.list(caller).await.map(Outcome::of),
            Call::Prompt(session_id) => self.prompt(caller, &session_id, args).await,
            Call::Answer(answer) => self.answer(caller, answer, &args["outcome"]).await,
            Call::About(session_id) => {
                let outcome = dsh.connection()?.client.exchange(method, args).await?;
                // dsh does not announce a new title, so the journal would get it only with the next sweep.
                if outcome.ok && method == "session/rename" {
                    self.operations.registry.do_send(Observe(Address::session(&session_id)));
                }
                Ok(outcome)
            }
        }
    }

    pub async fn upload(
        &self,
        caller: &Caller,
        session_id: &SessionId,
        name: &str,
        bytes: Bytes,
    ) -> Result<Outcome, GatewayError> {
        self.require(caller, session_id).await?;
        Ok(self.services().dsh.connection()?.client.send_file(session_id, name, bytes).await?)
    }

    pub async fn follow(
        &self,
        caller: &Caller,
        args: Value,
    ) -> Result<impl Stream<Item = Result<String, GatewayError>> + use<>, GatewayError> {
        self.require(caller, &addressed_session(&args)?).await?;
        let dsh = self.services().dsh.clone();
        dsh.connection()?;
        let mut subscription =
            dsh.open("session/follow", args).await.ok_or(DshError::NotRunning)?;
        Ok(async_stream::try_stream! {
            while let Some(item) = subscription.items.recv().await {
                yield item.map_err(GatewayError::Dsh)?;
            }
            dsh.connection()?;
            Err(fell_behind())?;
        })
    }

    /// Someone else's session looks exactly like a missing one.
    pub async fn require(
        &self,
        caller: &Caller,
        session_id: &SessionId,
    ) -> Result<Audience, GatewayError> {
        let audience = self.services().directory.audience(session_id).await?;
        audience
            .includes(caller)
            .then_some(audience)
            .ok_or_else(|| GatewayError::NotFound(session_id.clone()))
    }

    pub async fn list(&self, caller: &Caller) -> Result<SessionList, GatewayError> {
        let Services { directory, dsh, .. } = self.services();
        let list: SessionList =
            dsh.connection()?.client.call("session/list", json!({ "_request": {} })).await?;
        let read =
            |json: Box<RawValue>| Some((serde_json::from_str::<Summary>(json.get()).ok()?, json));
        let sessions: Vec<_> = list.items.into_iter().filter_map(read).collect();
        sessions.iter().for_each(|(session, _)| directory.learn(session));
        let is_visible = directory.filter_for(caller).await?;
        let visible = sessions.into_iter().filter(|(session, _)| is_visible(&session.session_id));
        Ok(SessionList { items: visible.map(|(_, json)| json).collect() })
    }

    async fn prompt(
        &self,
        caller: &Caller,
        session_id: &SessionId,
        args: Value,
    ) -> Result<Outcome, GatewayError> {
        let services @ Services { directory, dsh, .. } = self.services();
        let connection = dsh.connection()?;
        let is_new_turn = !directory.is_running(session_id);
        if is_new_turn && !directory.has_browser_turn(session_id) {
            let _entering = self.operations.quota.enter(caller, session_id, services).await?;
            directory.note_turn(session_id, caller);
        }
        let outcome = connection.client.exchange("session/prompt", args).await?;
        if !outcome.ok && !directory.is_running(session_id) {
            directory.set_running(session_id, false);
        }
        Ok(outcome)
    }

    async fn answer(
        &self,
        caller: &Caller,
        answer: Answer,
        outcome: &Value,
    ) -> Result<Outcome, GatewayError> {
        let Services { config, dsh, .. } = self.services();
        let offer = self.switchboard.find(&answer.event_id)?.ok_or(GatewayError::NoSuchRequest)?;
        if !offer.audience.includes(caller) {
            return Err(GatewayError::Forbidden(
                "the request is of a session that is not yours".into(),
            ));
        }
        let may_allow = config.agent.approvals != Approvals::Reject || caller.has(Role::Admin);
        match (&offer.standing.request.ask, &answer.outcome) {
            // With no other client, dsh would fail the request.
            (_, Reply::Next {}) => return Ok(Outcome::DONE),
            (_, Reply::Result { value: Verdict::Approval(Decision::AllowedOnce) })
                if !may_allow =>
            {
                return Err(GatewayError::Forbidden("agent.approvals is \"reject\"".into()));
            }
            (Ask::Approval(_), Reply::Result { value: Verdict::Answers { .. } })
            | (Ask::Questions { .. }, Reply::Result { value: Verdict::Approval(_) }) => {
                let problem = "args.outcome.value answers another kind of request";
                return Err(GatewayError::BadRequest(problem.into()));
            }
            _ => {}
        }
        let link = dsh.connection()?;
        let args =
            json!({ "clientId": link.client_id, "eventId": answer.event_id, "outcome": outcome });
        let result = link.client.exchange("$events/result", args).await?;
        if result.ok {
            self.switchboard.settle(&answer.event_id, &answer.client_id);
            dsh.withdraw_request(&answer.event_id);
        }
        Ok(result)
    }
}

fn fell_behind() -> GatewayError {
    GatewayError::Unavailable("the stream has been cut, so open it again".to_owned())
}
