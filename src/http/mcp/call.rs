//! One call of a tool: starts or finds its task, and follows that until there is something to return.

use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{
    CallToolResponse, ElicitRequest, ElicitResult, InputRequest, InputRequiredResult,
    InputResponses, ProgressNotificationParam, ProtocolVersion,
};
use rmcp::service::RequestContext;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use super::server::McpServer;
use super::tools::{Ask, Reply, Tool};
use super::{PATH, elicitation, result};
use crate::a2a::{A2aError, Message, Part};
use crate::actors::stream::KEEP_ALIVE;
use crate::domain::task::reply;
use crate::dsh::request::{Request, Verdict};
use crate::ids::TaskId;
use crate::services::agents::{AgentClient, Following, NoAgent, RequestHead, Standing, Step};
use crate::services::body_memory::Reservation;

/// The official clients give a call up at its tenth round of input.
const MAX_ROUNDS: u32 = 8;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Agent(#[from] NoAgent),
    #[error(transparent)]
    Refused(#[from] A2aError),
    #[error("the call was canceled")]
    Canceled,
}

pub struct Call<'a> {
    server: &'a McpServer,
    head: RequestHead,
    context: &'a RequestContext<RoleServer>,
    progress: f64,
    next_progress: Instant,
}

/// What a client without a session sends back with the user's input. It is not signed, since the tool `reply` can do all that it can.
#[derive(Serialize, Deserialize)]
struct RequestState {
    task: TaskId,
    rounds: u32,
}

impl<'a> Call<'a> {
    pub fn new(
        server: &'a McpServer,
        head: RequestHead,
        context: &'a RequestContext<RoleServer>,
    ) -> Self {
        Self { server, head, context, progress: 0.0, next_progress: Instant::now() }
    }

    pub async fn run(
        mut self,
        (tool, memory): (Tool, Reservation),
        state: Option<String>,
        inputs: InputResponses,
    ) -> Result<CallToolResponse, CallError> {
        let (wait, mut rounds, mut memory) = (tool.wait(), 0, Some(memory));
        let (client, following) = match (state, tool) {
            (Some(state), _) => {
                let not_ours = |_| A2aError::params("requestState", "is not one of this server's");
                let state: RequestState = serde_json::from_str(&state).map_err(not_ours)?;
                let (client, known) = self.find(&state.task).await?;
                let input = reply::waiting(&known.task).and_then(|request| {
                    Some((
                        ElicitResult::deserialize(inputs.get(&request.request_id)?).ok()?,
                        request,
                    ))
                });
                let following = match input {
                    Some((input, request)) => match elicitation::verdict(&request, input) {
                        Some(verdict) => answer(&client, &known, &request, &verdict).await?,
                        None => return Ok(result::of(&client, &known).await.into()),
                    },
                    None => client.follow(known).await?,
                };
                rounds = state.rounds;
                (client, following)
            }
            (None, Tool::Ask(ask)) => self.ask(ask, memory.take().unwrap_or_default()).await?,
            (None, Tool::Reply(reply)) => self.reply(reply).await?,
            (None, Tool::Wait(wait)) => {
                let (client, known) = self.find(&wait.task_id).await?;
                let following = client.follow(known).await?;
                (client, following)
            }
            (None, Tool::Cancel(cancel)) => {
                let (client, _) = self.find(&cancel.task_id).await?;
                let mut result = result::of(&client, &client.cancel(&cancel.task_id).await?).await;
                result.is_error = Some(false);
                return Ok(result.into());
            }
        };
        drop(memory);
        let (task_id, context) = (following.task.id.clone(), self.context);
        let finishing = self.finish(&client, following, Instant::now() + wait, rounds);
        match context.ct.run_until_cancelled(finishing).await {
            Some(finished) => finished,
            None => {
                // A task outlives a restart, and its caller can pick it up again.
                if !self.server.stopping.is_cancelled() {
                    client.cancel(&task_id).await?;
                }
                Err(CallError::Canceled)
            }
        }
    }

    async fn ask(
        &self,
        ask: Ask,
        memory: Reservation,
    ) -> Result<(AgentClient, Following), CallError> {
        let (agents, caller) = (&self.server.agents, &self.head.requester.caller);
        let endpoint = match ask.agent.as_deref().unwrap_or_default() {
            "" if let Some(first) = agents.offered_to(caller).next() => first,
            id => agents.find(caller, id)?,
        };
        let admitted = agents.admit(self.head.clone(), endpoint, &format!("POST {PATH}"));
        let (client, repo) = (admitted.map_err(NoAgent::from)?, ask.repo());
        if ask.prompt.trim().is_empty() {
            return Err(A2aError::params("prompt", "is blank").into());
        }
        let (context_id, parts) =
            (ask.context_id.unwrap_or_default(), vec![Part::text(ask.prompt)]);
        let message = Message { context_id, parts, ..Message::default() };
        match client.send(message, repo, memory).await {
            // `repo` and `contextId` have the same names here, at the top.
            Err(A2aError::InvalidParams { field, problem }) => {
                Err(A2aError::params(field.rsplit('.').next().unwrap_or_default(), problem).into())
            }
            sent => Ok((client, sent?)),
        }
    }

    async fn reply(&self, given: Reply) -> Result<(AgentClient, Following), CallError> {
        let (client, known) = self.find(&given.task_id).await?;
        let meant = given.request_id.unwrap_or_default();
        let request =
            reply::waiting(&known.task).filter(|it| meant.is_empty() || it.request_id == meant);
        let request = request.ok_or_else(|| {
            A2aError::params(
                "taskId",
                "that request is not waiting; call wait to see where the task is",
            )
        })?;
        let verdict = reply::from_words(&request, &given.answer).ok_or_else(|| {
            A2aError::params(
                "answer",
                format!("does not fit the request. {}", reply::in_words(&request)),
            )
        })?;
        let following = answer(&client, &known, &request, &verdict).await?;
        Ok((client, following))
    }

    /// A task's id does not say which agent has it.
    async fn find(&self, task_id: &TaskId) -> Result<(AgentClient, Following), A2aError> {
        let agents = &self.server.agents;
        for endpoint in Vec::from_iter(agents.offered_to(&self.head.requester.caller)) {
            let client = agents.client(self.head.clone(), endpoint);
            match client.get(task_id).await {
                Err(A2aError::TaskNotFound(_)) => {}
                found => return found.map(|known| (client, known)),
            }
        }
        Err(A2aError::TaskNotFound(task_id.clone()))
    }

    async fn finish(
        &mut self,
        client: &AgentClient,
        mut following: Following,
        deadline: Instant,
        rounds: u32,
    ) -> Result<CallToolResponse, CallError> {
        loop {
            self.follow(&mut following, deadline).await?;
            let Standing::Waiting(request) = following.standing() else { break };
            let Some(form) = elicitation::form(&request).filter(|_| self.can_elicit()) else {
                break;
            };
            if self.context.protocol_version() >= Some(ProtocolVersion::V_2026_07_28) {
                if rounds >= MAX_ROUNDS {
                    return Ok(result::paused(client, &following).await.into());
                }
                let state = RequestState { task: following.task.id, rounds: rounds + 1 };
                let input =
                    (request.request_id, InputRequest::Elicitation(ElicitRequest::new(form)));
                let state = serde_json::to_string(&state).ok();
                return Ok(InputRequiredResult::new(Some([input].into()), state).into());
            }
            let (context, patience) = (self.context, client.endpoint.agent.request_timeout);
            let asking = context.peer.create_elicitation_with_timeout(form, Some(patience));
            let input = tokio::select! {
                input = asking => input,
                () = self.keep_reporting(&following.task.id) => break,
            };
            following = match input.ok().and_then(|input| elicitation::verdict(&request, input)) {
                Some(verdict) => answer(client, &following, &request, &verdict).await?,
                None => {
                    return Ok(result::of(client, &client.get(&following.task.id).await?)
                        .await
                        .into());
                }
            };
        }
        Ok(result::of(client, &following).await.into())
    }

    /// Until the task is no longer at work, or the deadline.
    async fn follow(
        &mut self,
        following: &mut Following,
        deadline: Instant,
    ) -> Result<(), A2aError> {
        let (task_id, mut activity) = (following.task.id.clone(), "working".to_owned());
        while following.task.status.state.is_active() {
            self.report(&task_id, &activity).await;
            let steps = tokio::select! {
                steps = following.next() => steps?,
                () = sleep_until(deadline) => None,
            };
            let Some(steps) = steps else { break };
            for step in steps {
                if let Step::Activity(now) = step {
                    (activity, self.next_progress) = (now, Instant::now());
                }
            }
        }
        Ok(())
    }

    /// Some clients start their timeout afresh at each.
    async fn keep_reporting(&mut self, task_id: &TaskId) {
        loop {
            tokio::time::sleep(KEEP_ALIVE).await;
            self.report(task_id, "waiting for the user").await;
        }
    }

    async fn report(&mut self, task_id: &TaskId, activity: &str) {
        let is_due = Instant::now() >= self.next_progress;
        let Some(token) = self.context.meta.get_progress_token().filter(|_| is_due) else { return };
        (self.progress, self.next_progress) =
            (self.progress + 1.0, Instant::now() + Duration::from_secs(1));
        let progress = ProgressNotificationParam::new(token, self.progress);
        let progress = progress.with_message(format!("task {task_id}: {activity}"));
        let _ = self.context.peer.notify_progress(progress).await;
    }

    /// A capability that names no mode means forms.
    fn can_elicit(&self) -> bool {
        let elicitation = self.context.client_capabilities().and_then(|it| it.elicitation);
        elicitation.is_some_and(|modes| modes.form.is_some() || modes.url.is_none())
    }
}

/// If the request has been settled meanwhile, this goes on with the task all the same.
async fn answer(
    client: &AgentClient,
    waiting: &Following,
    request: &Request,
    verdict: &Verdict,
) -> Result<Following, A2aError> {
    let (task_id, memory) = (&waiting.task.id, Reservation::default());
    let refusal = match client
        .send(reply::message(task_id, &request.request_id, verdict), None, memory)
        .await
    {
        Ok(following) => return Ok(following),
        Err(refusal) => refusal,
    };
    let now = client.get(task_id).await?;
    match reply::waiting(&now.task) {
        Some(still) if still.request_id == request.request_id => Err(refusal),
        _ => client.follow(now).await,
    }
}
