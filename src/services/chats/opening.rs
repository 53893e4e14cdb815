//! Finds the context of a chat, and sends it the new messages as a prompt or as a reply.

use super::Chats;
use super::text::{TOO_LATE, UNCLEAR, is_start_of};
use crate::a2a::{A2aError, Message};
use crate::domain::chat::{After, Chat, Resumption};
use crate::domain::task::reply;
use crate::services::agents::{AgentClient, Following, Standing};
use crate::services::body_memory::Reservation;
use crate::stores::LastTurn;

pub struct Opened {
    pub following: Following,
    /// What to keep if this turn is cut short.
    pub turn: LastTurn,
    pub notice: Option<&'static str>,
}

impl Opened {
    fn new_task(following: Following) -> Self {
        let turn = LastTurn { task_id: following.task.id.clone(), ..LastTurn::default() };
        Self { following, turn, notice: None }
    }
}

impl Chats {
    pub(super) async fn open(
        &self,
        client: &AgentClient,
        chat: &Chat,
        mut memory: Reservation,
    ) -> Result<Opened, A2aError> {
        for point in chat.resumptions() {
            let Some(turn) = self.store.take(&point.key.0).await? else { continue };
            match resume(client, chat, (point, turn.clone()), &mut memory).await {
                Ok(Some(opened)) => return Ok(opened),
                // The task or its context has been removed.
                Err(error)
                    if matches!(error.reason(), "TASK_NOT_FOUND" | "UNSUPPORTED_OPERATION") => {}
                unused => {
                    self.remember(&point.key, &turn).await;
                    unused?;
                }
            }
        }
        let message = Message { parts: chat.all_parts(), ..Message::default() };
        client.send(message, None, memory).await.map(Opened::new_task)
    }
}

/// `None` if that turn was another chat's.
async fn resume(
    client: &AgentClient,
    chat: &Chat,
    (point, mut turn): (Resumption, LastTurn),
    memory: &mut Reservation,
) -> Result<Option<Opened>, A2aError> {
    let last = client.get(&turn.task_id).await?;
    if point.after == After::PartialAnswer {
        let answer = last.answer.get(turn.shown_bytes..).unwrap_or_default();
        if !is_start_of(chat.answer_before(point.first_new), answer) {
            return Ok(None);
        }
        turn.request_id = None;
    }
    let words = chat.words_from(point.first_new).unwrap_or_default();
    let (following, notice) = match (last.standing(), &turn.request_id) {
        (Standing::Waiting(request), Some(asked)) if request.request_id == *asked => {
            match reply::from_words(&request, &words) {
                Some(verdict) => {
                    let message = reply::message(&turn.task_id, asked, &verdict);
                    (client.send(message, None, Reservation::default()).await?, None)
                }
                None => (last, Some(UNCLEAR)),
            }
        }
        // The client tries again, and the prompt must not run twice.
        (Standing::Working | Standing::Waiting(_) | Standing::Completed, _)
            if point.after == After::Attempt =>
        {
            (client.follow(last).await?, None)
        }
        // The user has not seen this one, so their words must not answer it.
        (Standing::Waiting(_), asked) => {
            (last, Some(if asked.is_some() { TOO_LATE } else { UNCLEAR }))
        }
        (_, Some(_)) if reply::decision_in(&words).is_some() => {
            (client.follow(last).await?, Some(TOO_LATE).filter(|_| point.after == After::Answer))
        }
        _ => {
            let (context_id, parts) = (last.task.context_id, chat.parts_from(point.first_new));
            let message = Message { context_id, parts, ..Message::default() };
            let following = client.send(message, None, std::mem::take(memory)).await?;
            return Ok(Some(Opened::new_task(following)));
        }
    };
    Ok(Some(Opened { following, turn, notice }))
}
