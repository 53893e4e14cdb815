//! Answers a chat whose client sends all its messages each time, in the context that it has had so far.

mod opening;
mod text;

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;
use tokio::sync::mpsc;
use tracing::{debug, warn};

use super::agents::{AgentClient, Following, Standing, Step};
use super::body_memory::Reservation;
use crate::a2a::{A2aError, Answers};
use crate::config::{LiveSettings, Retention};
use crate::domain::chat::{Chat, ChatKey};
use crate::domain::task::reply;
use crate::dsh::event::Usage;
use crate::ids::{ContextId, TaskId};
use crate::stores::{ChatStore, LastTurn};
use opening::Opened;
use text::AssistantText;

/// How long a chat is recognised after its last turn, unless retention removes its context sooner.
const KEEP: Duration = Duration::from_hours(90 * 24);

#[derive(Clone)]
pub struct Chats {
    pub store: ChatStore,
    pub settings: LiveSettings,
}

/// Comes at least every two seconds, so both may be empty.
#[derive(Default)]
pub struct Delta {
    pub content: String,
    pub reasoning: String,
}

pub enum ChatEvent {
    Delta(Delta),
    End(Ending),
}

/// Its JSON is what OpenAI's API has no place for.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Ending {
    context_id: ContextId,
    task_id: TaskId,
    files: Value,
    not_delivered: Vec<String>,
    #[serde(skip)]
    pub usage: Usage,
    #[serde(skip)]
    pub is_cut_off: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ChatError {
    #[error(transparent)]
    Refused(#[from] A2aError),
    /// The task has run, so sending it again unasked could repeat what it did.
    #[error("{text}")]
    Stopped { reason: String, text: String },
}

pub type ChatEvents = mpsc::Receiver<Result<ChatEvent, ChatError>>;
type Output = mpsc::Sender<Result<ChatEvent, ChatError>>;

impl Chats {
    /// The last event is the end or an error. Dropping the receiver before that cancels the task. Without
    /// `is_live`, no text comes that may still be withdrawn.
    pub fn answer(
        &self,
        client: AgentClient,
        chat: Chat,
        is_live: bool,
        memory: Reservation,
    ) -> ChatEvents {
        let ((output, events), chats) = (mpsc::channel(1), self.clone());
        let is_live = is_live && client.endpoint.agent.answers != Some(Answers::Whole);
        actix::spawn(async move {
            let answering = async {
                let opened = chats.open(&client, &chat, memory).await.map_err(about_messages)?;
                let (key, can_resume) = (chat.key(), !chat.resumptions().is_empty());
                drop(chat);
                match chats.run_turn(&client, (key, opened), is_live, &output).await {
                    Err(ChatError::Refused(error)) if !can_resume => Err(ChatError::Stopped {
                        reason: "cut-off".into(),
                        text: error.to_string(),
                    }),
                    ended => ended,
                }
            };
            let last = answering.await.map(ChatEvent::End);
            let _ = output.send(last).await;
        });
        events
    }

    async fn run_turn(
        &self,
        client: &AgentClient,
        (key, opened): (ChatKey, Opened),
        is_live: bool,
        output: &Output,
    ) -> Result<Ending, ChatError> {
        let Opened { mut following, turn, notice } = opened;
        // At once, so that the chat keeps its context however this turn ends.
        self.remember(&key, &turn).await;
        let mut text = AssistantText::new(turn.shown_bytes, notice);
        let followed = tokio::select! {
            followed = follow(&mut following, is_live.then_some(&mut text), output) => followed,
            () = output.closed() => Ok(()),
        };
        let request = match (followed, following.standing()) {
            (Ok(()), Standing::Completed) if !output.is_closed() => None,
            (Ok(()), Standing::Waiting(request)) if !output.is_closed() => Some(request),
            (followed, standing) => {
                if output.is_closed() {
                    let canceled = client.cancel(&turn.task_id).await.map(drop);
                    debug!(task = %turn.task_id, ?canceled, "a chat's client has hung up");
                }
                followed?;
                let text = if let Standing::Stopped(why) = standing { why } else { String::new() };
                return Err(ChatError::Stopped { reason: following.reason().to_owned(), text });
            }
        };
        let mut content = text.catch_up(&following.answer, true);
        content
            .extend(request.as_ref().map(|request| text.add_paragraph(&reply::in_words(request))));
        // If another request has taken the turn over, the context is now that chat's.
        let is_own = self.store.remove(&key.0, &turn).await.unwrap_or(true);
        let shown_bytes = turn.shown_bytes.max(following.answer.len());
        let turn = LastTurn { request_id: request.map(|it| it.request_id), shown_bytes, ..turn };
        if is_own {
            // Before the client has the whole answer, so that its next request finds this.
            self.remember(&key.with_answer(text.whole()), &turn).await;
        }
        let _ = output.send(Ok(ChatEvent::Delta(Delta { content, ..Delta::default() }))).await;
        Ok(Ending {
            files: serde_json::json!(following.files(client)),
            not_delivered: following.not_delivered(),
            usage: following.usage().unwrap_or_default(),
            is_cut_off: following.reason() == "max-tokens",
            context_id: following.task.context_id,
            task_id: turn.task_id,
        })
    }

    async fn remember(&self, key: &ChatKey, turn: &LastTurn) {
        let Retention { tasks, workspaces, .. } = self.settings.borrow().retention;
        let keep = [tasks, workspaces].into_iter().flatten().map(|time| *time).fold(KEEP, Ord::min);
        if let Err(error) = self.store.put(&key.0, turn, keep).await {
            warn!(task = %turn.task_id, "a chat will go on in a new context: {error}");
        }
    }
}

/// A chat's client knows nothing of the A2A message that was made of them.
fn about_messages(error: A2aError) -> A2aError {
    match error {
        A2aError::InvalidParams { problem, .. } => A2aError::params("messages", problem),
        other => other,
    }
}

/// Until the task is no longer at work.
async fn follow(
    following: &mut Following,
    mut text: Option<&mut AssistantText>,
    output: &Output,
) -> Result<(), A2aError> {
    let mut steps = Some(Vec::new());
    while let Some(taken) = steps {
        let (mut delta, mut is_replaced) = (Delta::default(), false);
        for step in taken {
            match step {
                Step::Thought(thought) => delta.reasoning.push_str(&thought),
                Step::Replaced => is_replaced = true,
                Step::Activity(_) => {}
            }
        }
        delta
            .content
            .extend(text.as_mut().map(|text| text.catch_up(&following.answer, is_replaced)));
        let _ = output.send(Ok(ChatEvent::Delta(delta))).await;
        steps = following.next().await?;
    }
    Ok(())
}
