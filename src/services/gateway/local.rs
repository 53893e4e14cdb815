//! Carries out a browser's calls and streams on this node's workers.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::Items;
use super::call::{Answer, AnswerOutcome, Call, addressed_session};
use super::error::GatewayError;
use crate::actors::audit::Audit;
use crate::actors::cluster::Cluster;
use crate::actors::directory::Directory;
use crate::actors::journal::Journal;
use crate::actors::mailbox::to_completion;
use crate::actors::pool::{Home, Homes, Lease, LeaseRequest, Pool, Purpose, Wanted};
use crate::actors::quota::{Quota, Work};
use crate::actors::registry::Registry;
use crate::actors::repos::Repos;
use crate::actors::tasks::Tasks;
use crate::actors::worker::switchboard::{OfferedRequest, StreamCut};
use crate::actors::worker::{Observation, Worker};
use crate::config::{Approvals, Role};
use crate::domain::audit::{Action, Entry};
use crate::domain::caller::{Audience, Caller};
use crate::domain::task::prompt::session_references;
use crate::dsh::frames::Summary;
use crate::dsh::listing::{Listed, SessionList};
use crate::dsh::request::{Ask, Decision, Verdict};
use crate::dsh::{Address, Outcome};
use crate::ids::{CallerId, SessionId};
use crate::json::strings_in;

#[derive(Clone)]
pub struct LocalGateway {
    /// The agents that it serves.
    pub pool: Pool,
    pub directory: Directory,
    pub quota: Quota,
    pub registry: Registry,
    pub audit: Audit,
    /// The rest are for making and deleting a session.
    pub repos: Repos,
    pub tasks: Tasks,
    pub journal: Journal,
    pub cluster: Option<Cluster>,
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
                let all = self.list(caller, &|_| true, usize::MAX).await?;
                Ok(Outcome::of(SessionList { items: all.into_iter().map(|it| it.json).collect() }))
            }
            Call::Prompt(session_id) => self.prompt(caller, &session_id, args).await,
            Call::Answer(answer) => self.answer(caller, answer, &args["outcome"]).await,
            Call::About(session_id) => {
                let worker = self.lease(caller, &session_id, Purpose::Call, &args).await?;
                let entry = match method {
                    "session/cancel" => Some(Entry::new(Action::Cancel)),
                    "userQuestions/answer" => Some(Entry::new(Action::Answer)),
                    "session/updateQueue" => {
                        let change = args["request"]["action"]["kind"].as_str().unwrap_or_default();
                        let action = if change == "remove" { Action::Cancel } else { Action::Send };
                        Some(Entry::new(action).with("queue", change))
                    }
                    _ => None,
                };
                let outcome = match entry {
                    Some(entry) => {
                        self.act(&worker, (method, args), entry, caller, &session_id).await?
                    }
                    None => worker.link.connection()?.client.exchange(method, args).await?,
                };
                // dsh does not announce a new title, so the journal would get it only with the next sweep.
                if outcome.ok && method == "session/rename" {
                    let (link, address) = (worker.link.clone(), Address::session(&session_id));
                    self.registry.observe(Observation { link, address });
                }
                Ok(outcome)
            }
        }
    }

    /// Calls dsh, and records `entry` if dsh agrees. A caller who hangs up does not stay out of the audit log.
    async fn act(
        &self,
        worker: &Worker,
        (method, args): (&str, Value),
        entry: Entry,
        caller: &Caller,
        session_id: &SessionId,
    ) -> Result<Outcome, GatewayError> {
        let (gateway, connection) = (self.clone(), worker.link.connection()?);
        let (method, caller, session_id) = (method.to_owned(), caller.clone(), session_id.clone());
        to_completion(async move {
            let outcome = connection.client.exchange(&method, args).await?;
            if outcome.ok {
                gateway.note(entry, &caller, &session_id).await;
            }
            Ok(outcome)
        })
        .await
    }

    /// Records in the audit log what the caller has done to a session, and whose that is if it is another's.
    pub(super) async fn note(&self, entry: Entry, caller: &Caller, session_id: &SessionId) {
        let Audience { owner, agent, .. } =
            self.directory.audience(session_id).await.unwrap_or_default();
        let owner = owner.filter(|owner| *owner != caller.id);
        let entry = agent.iter().fold(entry.by(caller).session(session_id), Entry::agent);
        self.audit
            .record_durably(entry.with("owner", owner.as_ref().map_or("", |it| it.as_stored())))
            .await;
    }

    /// The agents of this route that the caller may use. The first gets their new sessions.
    pub fn agents_of(&self, caller: &Caller) -> impl Iterator<Item = &Arc<Homes>> {
        self.pool.all().filter(|homes| caller.may_use(&homes.agent.id))
    }

    pub(super) async fn upload(
        &self,
        caller: &Caller,
        session_id: &SessionId,
        name: &str,
        bytes: Bytes,
    ) -> Result<Outcome, GatewayError> {
        let worker = self.worker_of(caller, session_id).await?;
        let home = self.home_for(&self.require(caller, session_id).await?)?;
        let _uploading = home.uploading().await;
        Ok(worker.link.connection()?.client.send_file(session_id, name, bytes.into()).await?)
    }

    pub async fn follow(&self, caller: &Caller, args: Value) -> Result<Items, GatewayError> {
        let session_id = addressed_session(&args)?;
        let worker = self.lease(caller, &session_id, Purpose::Watch, &Value::Null).await?;
        let subscription = worker.link.follow(args).await?;
        let items = async_stream::try_stream! {
            let (mut subscription, mut revoked) = (subscription, std::pin::pin!(worker.revoked()));
            loop {
                let item = tokio::select! {
                    biased;
                    item = subscription.items.next() => item,
                    () = &mut revoked => None,
                };
                let Some(item) = item else { break };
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

    /// The worker for a call about a session of the caller's.
    pub async fn worker_of(
        &self,
        caller: &Caller,
        session_id: &SessionId,
    ) -> Result<Lease, GatewayError> {
        self.lease(caller, session_id, Purpose::Call, &Value::Null).await
    }

    /// Also brings back the sessions that `args` refer to.
    async fn lease(
        &self,
        caller: &Caller,
        session_id: &SessionId,
        purpose: Purpose,
        args: &Value,
    ) -> Result<Lease, GatewayError> {
        let home = self.home_for(&self.require(caller, session_id).await?)?;
        let references = strings_in(args).into_iter().flat_map(session_references).collect();
        let request =
            LeaseRequest { references, ..LeaseRequest::new(purpose, &caller.id, session_id) };
        Ok(home.lease(request).await?)
    }

    pub fn home_for(&self, audience: &Audience) -> Result<Arc<Home>, GatewayError> {
        let (Some(agent), Some(owner)) = (&audience.agent, &audience.owner) else {
            return Ok(self.pool.first().base.clone());
        };
        self.pool.agent(agent).map(|homes| homes.of(owner)).ok_or_else(|| {
            GatewayError::Forbidden(format!(
                "the session is of the agent {agent}, which this route does not serve"
            ))
        })
    }

    /// The items of `$events` from every agent that is up. It is cut when one goes down or comes back.
    pub(super) async fn events(
        &self,
        caller: &Caller,
        client_id: &str,
    ) -> Result<Items, GatewayError> {
        let (mut streams, mut causes) = (Vec::new(), Vec::new());
        for homes in self.agents_of(caller) {
            let items = homes.notices.subscribe(
                caller.clone(),
                client_id.to_owned(),
                homes.offered(caller),
            );
            let (items, home) = (items.await, homes.of(&caller.id));
            match home.check() {
                Ok(()) => streams.push(items.err_into().boxed_local()),
                Err(cause) => {
                    causes.push(cause);
                    let comes_back = async move {
                        home.recovered(|_, _| false).await?;
                        Err(StreamCut::FellBehind.into())
                    };
                    streams.push(stream::once(comes_back).boxed_local());
                }
            }
        }
        match causes.len() == streams.len() {
            true => Err(causes.into_iter().next().map_or_else(GatewayError::no_agent, Into::into)),
            false => Ok(stream::select_all(streams).boxed_local()),
        }
    }

    /// The sessions that the caller may see and that fit, the most recently used first. An agent that is
    /// down is left out, unless all are.
    pub async fn list(
        &self,
        caller: &Caller,
        fits: &dyn Fn(&Summary) -> bool,
        limit: usize,
    ) -> Result<Vec<Listed>, GatewayError> {
        let visibility = self.directory.visibility(caller).await?;
        let roots = visibility.own.as_ref().map(|own| Vec::from_iter(own.iter().cloned()));
        let keep = |it: &Listed| visibility.includes(&it.root) && fits(&it.summary);
        let wanted = Wanted { roots: roots.as_deref(), keep: &keep, limit };
        let list = async |homes: &Arc<Homes>| homes.sessions(&homes.seen_by(caller), &wanted).await;
        let mut lists = join_all(self.agents_of(caller).map(list)).await;
        if !lists.is_empty() && lists.iter().all(Result::is_err) {
            lists.swap_remove(0)?;
        }
        let mut sessions: Vec<_> = lists.into_iter().flatten().flatten().collect();
        sessions.sort_by_key(|session| Reverse(session.summary.updated_at));
        sessions.truncate(limit);
        Ok(sessions)
    }

    async fn prompt(
        &self,
        caller: &Caller,
        session_id: &SessionId,
        args: Value,
    ) -> Result<Outcome, GatewayError> {
        let _held = self.directory.hold(session_id).await;
        let worker = self.lease(caller, session_id, Purpose::Call, &args).await?;
        worker.link.connection()?;
        let activity = self.directory.activity(session_id).await?;
        if !activity.is_running && !activity.has_browser_turn {
            let owner = self.directory.owner_of(session_id).await?;
            let namespace = worker.agent.namespace(&owner.unwrap_or(CallerId::Anonymous));
            let _permit =
                self.quota.acquire(caller, &namespace, Work::Turn(session_id.clone())).await?;
            self.directory.begin_turn(session_id, &caller.id);
        }
        let (call, entry) = (("session/prompt", args), Entry::new(Action::Send));
        let outcome = self.act(&worker, call, entry, caller, session_id).await?;
        if !outcome.ok {
            self.directory.withdraw_turn(session_id);
        }
        Ok(outcome)
    }

    /// A worker that is down may be the one with the request.
    async fn find_request(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<(Arc<Worker>, OfferedRequest), GatewayError> {
        let outage = self.pool.all().find_map(|homes| homes.of(&caller.id).check().err());
        let error = outage.map_or(GatewayError::NoSuchRequest, GatewayError::from);
        // The caller's own first, since another's sandbox may give a request any id.
        let mut homes: Vec<_> = self.pool.all().flat_map(|homes| homes.all()).collect();
        homes.sort_by_key(|home| home.id.caller.as_ref().is_some_and(|owner| *owner != caller.id));
        for worker in homes.iter().flat_map(|home| home.workers()) {
            let offered = worker.switchboard.offered().await;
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
        let (worker, request) = self.find_request(caller, &answer.event_id).await?;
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
        let verdict = match answer.outcome {
            AnswerOutcome::Result { value } => value,
            _ => Verdict::Approval(Decision::Rejected),
        };
        let (entry, session_id) =
            (Entry::of_verdict(&request.pending.request, &verdict), &request.pending.session_id);
        let result = self.act(&worker, ("$events/result", args), entry, caller, session_id).await?;
        if result.ok {
            worker.switchboard.answered(&answer.event_id, &answer.client_id);
        }
        Ok(result)
    }
}
