//! Answers a launched dsh's checks: its tool calls by the agent's rules, and its model calls by their owner's budgets.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::link::Link;
use crate::actors::audit::Audit;
use crate::actors::directory::Directory;
use crate::actors::ledger::{EventCounter, Ledger, Refused, Work};
use crate::config::LiveSettings;
use crate::domain::agent::AgentProfile;
use crate::domain::audit::{Action, Entry};
use crate::domain::rules::{self, DecidedBy, Finding, Ruling, Situation};
use crate::domain::task::task_of_request;
use crate::dsh::DshError;
use crate::dsh::checks::{Answer, Check, ModelCall, Outcome, Poll, ToolCall, Wanted};
use crate::ids::{CallerId, SessionId};
use crate::metrics::Metrics;
use crate::retry::Backoff;
use crate::sandbox::Meter;
use crate::stores::StoreError;

const POLL: Duration = Duration::from_secs(30);
/// What each check counts towards a sandbox's rate.
const CHECK_COST: usize = 16 << 10;
/// Past this many undecided checks, the next wait in dsh.
const MAX_UNDECIDED: usize = 256;
/// Most checks are decided within this, and their answers then go with the next poll.
const QUICK: Duration = Duration::from_millis(20);
/// How long a model call waits for the reply before it to be counted: by following, and then by a sweep.
const FOLLOW_PATIENCE: Duration = Duration::from_secs(2);
const SWEEP_PATIENCE: Duration = Duration::from_mins(1);

pub struct Checker {
    pub agent: Arc<AgentProfile>,
    /// Its caller and its rate, for a worker in a sandbox.
    pub sandbox: Option<(CallerId, Meter)>,
    pub link: Link,
    pub sweep_wanted: Arc<Notify>,
    pub settings: LiveSettings,
    pub directory: Directory,
    pub ledger: Ledger,
    pub events: EventCounter,
    pub audit: Audit,
    pub metrics: Arc<Metrics>,
}

impl Checker {
    /// Fails if there is something to check, and dsh has not loaded the plugin.
    pub async fn confirm(&self) -> Result<(), DshError> {
        let wanted = self.wanted();
        let poll = Poll { wanted, answers: &[], undecided: &BTreeSet::new(), wait: Duration::ZERO };
        let polled = self.link.connection()?.client.poll_checks(poll).await;
        if wanted == Wanted::default() { Ok(()) } else { polled.map(drop) }
    }

    /// Ends only if there is something to check, and dsh has no plugin for it.
    pub async fn run(self) -> DshError {
        let (mut settings, mut backoff) = (self.settings.clone(), Backoff::default());
        let (mut deciding, mut undecided) = (FuturesUnordered::new(), BTreeSet::new());
        let mut answers: Vec<Answer> = Vec::new();
        loop {
            settings.mark_unchanged();
            answers.extend(std::iter::from_fn(|| deciding.next().now_or_never().flatten()));
            answers.iter().for_each(|answer| _ = undecided.remove(&answer.id));
            let wanted = self.wanted();
            let is_needed = wanted != Wanted::default() || !undecided.is_empty();
            let wait = if is_needed { POLL } else { Duration::ZERO };
            let polling = async {
                let poll = Poll { wanted, answers: &answers, undecided: &undecided, wait };
                self.link.connected(|_, _| false).await?.client.poll_checks(poll).await
            };
            let polled = tokio::select! {
                polled = polling, if undecided.len() < MAX_UNDECIDED => polled,
                Ok(()) = settings.changed() => continue,
                Some(answer) = deciding.next() => {
                    answers.push(answer);
                    continue;
                }
            };
            match polled {
                Ok(checks) if checks.is_empty() && !is_needed => {
                    answers.clear();
                    while settings.changed().await.is_err() {
                        std::future::pending::<()>().await;
                    }
                }
                Ok(checks) => {
                    backoff.reset();
                    // Also for none, or a sandbox that answers at once would keep this busy.
                    if let Some((_, meter)) = &self.sandbox {
                        meter.charge(CHECK_COST * checks.len().max(1)).await;
                    }
                    let new = checks.into_iter().filter(|check| undecided.insert(check.id));
                    deciding.extend(new.map(|check| self.answer(check)));
                    answers = Vec::from_iter(timeout(QUICK, deciding.next()).await.ok().flatten());
                }
                Err(error @ DshError::Protocol(_)) if wanted != Wanted::default() => return error,
                Err(error) => {
                    if is_needed && !error.is_outage() {
                        warn!(agent = %self.agent.id, %error, "cannot check dsh's calls against rules and budgets");
                    }
                    sleep(backoff.next_wait()).await;
                }
            }
        }
    }

    /// The model proxy holds a sandbox to all budgets but that of a task, which only dsh can tell from the next.
    fn wanted(&self) -> Wanted {
        let tools = !self.settings.borrow().rules_of(&self.agent.id).is_empty();
        let models = match &self.sandbox {
            Some((caller, _)) => self.ledger.budget(caller).tokens_per_task.is_some(),
            None => self.ledger.has_budgets(),
        };
        Wanted { tools, models }
    }

    async fn answer(&self, mut check: Check) -> Answer {
        let (tool, call) = (check.tool.take(), check.call.take());
        let deciding = async {
            let (owner, work) = self.work_of(&check).await?;
            match (tool, call) {
                (Some(tool), _) => self.check_tool(&owner, work, tool).await,
                (_, Some(call)) => Ok((self.check_model(&owner, work, &check, call).await, None)),
                (None, None) => Err(StoreError("it is of no known kind".to_owned())),
            }
        };
        let (outcome, rule) = deciding.await.unwrap_or_else(|StoreError(problem)| {
            (Outcome::Deny(format!("the relay cannot check this call: {problem}")), None)
        });
        Answer { id: check.id, outcome, rule }
    }

    /// Whatever a sandbox names, its calls are its own caller's.
    async fn work_of(&self, check: &Check) -> Result<(CallerId, Work), StoreError> {
        let owner = self.directory.owner_of(&check.root_id).await?;
        if let Some((caller, _)) =
            self.sandbox.as_ref().filter(|(caller, _)| owner.as_ref() != Some(caller))
        {
            return Ok((caller.clone(), Work::default()));
        }
        let session_id = Some(check.root_id.clone()).filter(|id| !id.is_empty());
        let work =
            Work { session_id, task_id: task_of_request(&check.request_id), ..Work::default() };
        Ok((owner.unwrap_or(CallerId::Anonymous), work))
    }

    async fn check_model(
        &self,
        owner: &CallerId,
        work: Work,
        check: &Check,
        call: ModelCall,
    ) -> Outcome {
        let is_counted_from_events =
            self.sandbox.is_none() && self.ledger.budget(owner).counts_all_work();
        if let Some(seq) = call.last_reply.filter(|_| is_counted_from_events)
            && !self.is_journaled(&check.session_id, seq).await
        {
            let problem = "the journal is full, or takes no events".to_owned();
            return Outcome::Deny(Refused::Unknown(problem).to_string());
        }
        let task_tokens = call.task_tokens.unwrap_or_default() as u64;
        let work = Work { task_tokens, model: Some(call.model), ..work };
        match self.events.admit(&self.agent.namespace(owner), work).await {
            Ok(()) => Outcome::Allow,
            Err(refused) => Outcome::Deny(refused.to_string()),
        }
    }

    async fn is_journaled(&self, session_id: &SessionId, seq: u64) -> bool {
        if self.events.await_event(session_id, seq, FOLLOW_PATIENCE).await {
            return true;
        }
        self.sweep_wanted.notify_one();
        self.events.await_event(session_id, seq, SWEEP_PATIENCE).await
    }

    async fn check_tool(
        &self,
        owner: &CallerId,
        work: Work,
        call: ToolCall,
    ) -> Result<(Outcome, Option<Finding>), StoreError> {
        let ToolCall { name, call_id, arguments, is_subagents } = call;
        let (settings, agent, tool) =
            (self.settings.borrow().clone(), self.agent.id.clone(), name.clone());
        // A long shell line takes milliseconds, and the sessions share this thread.
        let finding = spawn_blocking(move || {
            let arguments =
                arguments.and_then(|json| serde_json::from_str::<Value>(json.get()).ok());
            rules::find(settings.rules_of(&agent), &tool, arguments.as_ref())
        });
        let finding = finding.await.map_err(|panic| StoreError(panic.to_string()))?;
        let ruling = rules::decide(Situation {
            rule: finding.as_ref().map(|finding| finding.decision),
            dsh_asks: false,
            approvals: self.agent.approvals,
            // dsh rejects every approval of a subagent.
            unattended: is_subagents,
        });
        let rule = finding.as_ref().map(ToString::to_string).unwrap_or_default();
        let outcome = match ruling {
            Ruling::Allow(_) => Outcome::Allow,
            Ruling::Ask => Outcome::Ask(format!("required by {rule}")),
            Ruling::Deny(cause) => {
                let entry = Entry::new(Action::RuleRefusal)
                    .of(owner)
                    .agent(&self.agent.id)
                    .decided_by(cause);
                let entry = work.describe(entry);
                let named = finding.as_ref().map_or("", |finding| &finding.rule);
                self.audit
                    .record(entry.with("tool", &name).with("callId", &call_id).with("rule", named));
                self.metrics
                    .rule_refusals
                    .get_or_create(&[("agent", self.agent.id.to_string())])
                    .inc();
                Outcome::Deny(match cause {
                    DecidedBy::Rule => format!("this call is forbidden by {rule}"),
                    DecidedBy::Approvals => {
                        format!("this agent gets no approvals, and one is required by {rule}")
                    }
                    _ => format!(
                        "a subagent gets no approvals, so leave this call to the main agent; one is required by {rule}"
                    ),
                })
            }
        };
        Ok((outcome, finding))
    }
}
