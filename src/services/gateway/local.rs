//! Carries out a browser's calls and streams on this node's workers.

use std::cmp::Reverse;
use std::collections::HashMap;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Items;
use super::call::{Answer, AnswerOutcome, Call, addressed_session, strings_in};
use super::error::GatewayError;
use crate::actors::cluster::Cluster;
use crate::actors::directory::Directory;
use crate::actors::journal::Journal;
use crate::actors::quota::{Quota, Work};
use crate::actors::registry::Registry;
use crate::actors::tasks::Tasks;
use crate::actors::worker::switchboard::{OfferedRequest, StreamCut};
use crate::actors::worker::{Lease, Pool};
use crate::config::{Approvals, Role};
use crate::domain::caller::{Audience, Caller};
use crate::dsh::frames::Summary;
use crate::dsh::request::{Ask, Decision, Verdict};
use crate::dsh::{Address, DshError, Outcome};
use crate::ids::SessionId;

#[derive(Clone)]
pub struct LocalGateway {
    /// The agents that it serves. The first gets the new sessions.
    pub pool: Pool,
    pub directory: Directory,
    pub quota: Quota,
    pub registry: Registry,
    /// These three are for making and deleting a session.
    pub tasks: Tasks,
    pub journal: Journal,
    pub cluster: Option<Cluster>,
}

/// The value of `session/list`, with each session as dsh described it.
#[derive(Default, Serialize, Deserialize)]
pub struct SessionList {
    pub items: Vec<Box<RawValue>>,
}

impl LocalGateway {
    /// `call` is what was read from `method` and `args`.
    pub(super) async fn call(
        &self,
        caller: &Caller,
        call: Call,
        method: &str,
        args: Value,
    ) -> Result<Outcome, GatewayError> {
        for text in strings_in(&args) {
            if !self.directory.may_refer(caller, text).await? {
                let problem = "the text refers to a session that is not yours, or not on this node";
                return Err(GatewayError::Forbidden(problem.into()));
            }
        }
        match call {
            Call::Create(new) => self.create(caller, new).await,
            Call::Delete(session_id) => self.delete(caller, session_id).await,
            Call::List => {
                let items = self.list(caller).await?.into_iter().map(|(_, json)| json).collect();
                Ok(Outcome::of(SessionList { items }))
            }
            Call::Prompt(session_id) => self.prompt(caller, &session_id, args).await,
            Call::Answer(answer) => self.answer(caller, answer, &args["outcome"]).await,
            Call::About(session_id) => {
                let worker = self.worker_of(caller, &session_id).await?;
                let outcome = worker.link.connection()?.client.exchange(method, args).await?;
                // dsh does not announce a new title, so the journal would get it only with the next sweep.
                if outcome.ok && method == "session/rename" {
                    self.registry.observe(worker.agent.id.clone(), Address::session(&session_id));
                }
                Ok(outcome)
            }
        }
    }

    pub(super) async fn upload(
        &self,
        caller: &Caller,
        session_id: &SessionId,
        name: &str,
        bytes: Bytes,
    ) -> Result<Outcome, GatewayError> {
        let worker = self.worker_of(caller, session_id).await?;
        Ok(worker.link.connection()?.client.send_file(session_id, name, bytes).await?)
    }

    pub async fn follow(&self, caller: &Caller, args: Value) -> Result<Items, GatewayError> {
        let worker = self.worker_of(caller, &addressed_session(&args)?).await?;
        worker.link.connection()?;
        let mut subscription = worker.link.follow(args).await?;
        let items = async_stream::try_stream! {
            while let Some(item) = subscription.items.recv().await {
                yield item.map_err(GatewayError::Dsh)?;
            }
            worker.link.connection()?;
            Err(StreamCut::FellBehind)?;
        };
        Ok(items.boxed_local())
    }

    /// Someone else's session looks exactly like a missing one.
    pub async fn require(
        &self,
        caller: &Caller,
        session_id: &SessionId,
    ) -> Result<Audience, GatewayError> {
        let audience = self.directory.audience(session_id).await?;
        audience
            .includes(caller)
            .then_some(audience)
            .ok_or_else(|| GatewayError::NotFound(session_id.clone()))
    }

    /// The worker that has a session of the caller's.
    pub async fn worker_of(
        &self,
        caller: &Caller,
        session_id: &SessionId,
    ) -> Result<Lease, GatewayError> {
        self.worker_for(&self.require(caller, session_id).await?)
    }

    pub fn worker_for(&self, audience: &Audience) -> Result<Lease, GatewayError> {
        let Some(agent) = &audience.agent else { return Ok(self.pool.first().clone()) };
        self.pool.lease(agent).ok_or_else(|| {
            GatewayError::Forbidden(format!(
                "the session is of the agent {agent}, which this route does not serve"
            ))
        })
    }

    /// The items of `$events` from every worker that is up. It is cut when one goes down or comes back.
    pub(super) async fn events(
        &self,
        caller: &Caller,
        client_id: &str,
    ) -> Result<Items, GatewayError> {
        let (mut streams, mut causes) = (Vec::new(), Vec::new());
        for worker in self.pool.all() {
            match worker.switchboard.subscribe(caller.clone(), client_id.to_owned()).await {
                Ok(items) => streams.push(items.err_into().boxed_local()),
                Err(cause) => {
                    causes.push(cause);
                    let link = worker.link.clone();
                    let comes_back = async move {
                        link.connected(|_, _| false).await?;
                        Err(StreamCut::FellBehind.into())
                    };
                    streams.push(stream::once(comes_back).boxed_local());
                }
            }
        }
        match causes.len() == streams.len() {
            true => Err(causes.swap_remove(0).into()),
            false => Ok(stream::select_all(streams).boxed_local()),
        }
    }

    /// The sessions that the caller may see, each also as dsh described it, and the most recently used
    /// first. A worker that is down is left out, unless all are.
    pub async fn list(
        &self,
        caller: &Caller,
    ) -> Result<Vec<(Summary, Box<RawValue>)>, GatewayError> {
        let list_of = async |worker: &Lease| -> Result<SessionList, DshError> {
            worker.link.connection()?.client.call("session/list", json!({ "_request": {} })).await
        };
        let mut lists = join_all(self.pool.all().map(list_of)).await;
        if lists.iter().all(Result::is_err) {
            lists.swap_remove(0)?;
        }
        let read =
            |json: Box<RawValue>| Some((serde_json::from_str::<Summary>(json.get()).ok()?, json));
        let mut sessions: Vec<_> =
            lists.into_iter().flatten().flat_map(|list| list.items).filter_map(read).collect();
        sessions.sort_by_key(|(session, _)| Reverse(session.updated_at));
        let summaries = || sessions.iter().map(|(session, _)| session);
        // The caller may ask for a subagent of this list before the switchboard has learned of it.
        self.directory.learn_parents(summaries());
        let parents: HashMap<_, _> = summaries()
            .filter_map(|s| Some((s.session_id.clone(), s.delegating_session()?.clone())))
            .collect();
        let visibility = self.directory.visibility(caller).await?;
        sessions.retain(|(session, _)| {
            // The limit ends a loop of parents.
            let lineage = std::iter::successors(Some(&session.session_id), |id| parents.get(*id));
            lineage.take(parents.len() + 1).last().is_some_and(|root| visibility.includes(root))
        });
        Ok(sessions)
    }

    async fn prompt(
        &self,
        caller: &Caller,
        session_id: &SessionId,
        args: Value,
    ) -> Result<Outcome, GatewayError> {
        let worker = self.worker_of(caller, session_id).await?;
        let (connection, activity) =
            (worker.link.connection()?, self.directory.activity(session_id).await?);
        if !activity.is_running && !activity.has_browser_turn {
            let _permit = self.quota.acquire(&caller.id, Work::Turn(session_id.clone())).await?;
            self.directory.begin_turn(session_id, &caller.id);
        }
        let outcome = connection.client.exchange("session/prompt", args).await?;
        if !outcome.ok {
            self.directory.withdraw_turn(session_id);
        }
        Ok(outcome)
    }

    /// A worker that is down may be the one with the request.
    async fn find_request(&self, id: &str) -> Result<(&Lease, OfferedRequest), GatewayError> {
        let mut error = GatewayError::NoSuchRequest;
        for worker in self.pool.all() {
            let offered = worker.switchboard.offered().await.map_err(|cause| error = cause.into());
            if let Some(request) = offered
                .into_iter()
                .flatten()
                .find(|offered| offered.pending.request.request_id == id)
            {
                return Ok((worker, request));
            }
        }
        Err(error)
    }

    async fn answer(
        &self,
        caller: &Caller,
        answer: Answer,
        outcome: &Value,
    ) -> Result<Outcome, GatewayError> {
        let (worker, request) = self.find_request(&answer.event_id).await?;
        if !request.audience.includes(caller) {
            return Err(GatewayError::Forbidden(
                "the request is of a session that is not yours".into(),
            ));
        }
        let may_allow = worker.agent.approvals != Approvals::Reject || caller.has(Role::Admin);
        match (&request.pending.request.ask, &answer.outcome) {
            // With no other client, dsh would fail the request.
            (_, AnswerOutcome::Next {}) => return Ok(Outcome::DONE),
            (_, AnswerOutcome::Result { value: Verdict::Approval(Decision::AllowedOnce) })
                if !may_allow =>
            {
                return Err(GatewayError::Forbidden("agent.approvals is \"reject\"".into()));
            }
            (Ask::Approval(_), AnswerOutcome::Result { value: Verdict::Answers { .. } })
            | (Ask::Questions { .. }, AnswerOutcome::Result { value: Verdict::Approval(_) }) => {
                let problem = "args.outcome.value answers another kind of request";
                return Err(GatewayError::BadRequest(problem.into()));
            }
            _ => {}
        }
        let connection = worker.link.connection()?;
        let args = json!({ "clientId": connection.client_id, "eventId": answer.event_id, "outcome": outcome });
        let result = connection.client.exchange("$events/result", args).await?;
        if result.ok {
            worker.switchboard.answered(&answer.event_id, &answer.client_id);
        }
        Ok(result)
    }
}
