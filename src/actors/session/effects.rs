//! Carries out the conversation's effects, and reports back how each went.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;
use tracing::debug;

use super::{Input, Session};
use crate::actors::Services;
use crate::actors::archiver::RestoreError;
use crate::actors::feed::{self, FeedItem, Follow};
use crate::actors::link::Dsh;
use crate::actors::outbox::Step;
use crate::domain::task::prompt::Piece;
use crate::domain::task::{self, Call, Effect, Presentation, Prompt, Restored};
use crate::dsh::frames::FollowItem;
use crate::dsh::{DshError, PromptBlock, PromptMode, Refusal};
use crate::files;
use crate::ids::SessionId;
use crate::retry::Backoff;

/// Keeps a prompt that cannot be sent from being tried in a tight loop.
const REFOLLOW_DELAY: Duration = Duration::from_millis(500);

impl Session {
    pub(super) fn carry_out_effects(&mut self, ctx: &mut Context<Self>) {
        let effects =
            self.life.conversation.as_mut().map(|conversation| conversation.take_effects());
        for effect in effects.into_iter().flatten() {
            self.carry_out(effect, ctx);
        }
    }

    fn carry_out(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        match effect {
            Effect::Publish { task_id, update } => self.outbox.push(Step::Publish(task_id, update)),
            Effect::Save(record) => self.outbox.push(Step::Save(record, None)),
            Effect::SaveBaseline(record) => {
                let (task_id, (done, saved)) = (record.task.id.clone(), oneshot::channel());
                self.outbox.push(Step::Save(record, Some(done)));
                let report = async move {
                    let Ok(saved) = saved.await else { return Input::Panicked };
                    let saved = saved.map_err(|error| error.to_string());
                    Input::report(move |conversation| conversation.baseline_saved(&task_id, saved))
                };
                Self::await_input(report, ctx);
            }
            Effect::Replied(admission) => {
                if let Some(listener) = self.life.replying.take() {
                    self.admit(admission, listener, ctx);
                }
            }
            Effect::Prompt(prompt) => {
                let (services, id) = (self.services.clone(), self.id.clone());
                let report = async move {
                    let result = send_prompt(&services, &id, &prompt).await;
                    Input::report(move |conversation| {
                        conversation.prompted(&prompt.request_id, result)
                    })
                };
                Self::await_input(report, ctx);
            }
            Effect::Call(call) => {
                let (dsh, id) = (self.services.dsh.clone(), self.id.clone());
                let report = async move {
                    let result = make_call(&dsh, &id, &call).await;
                    if let Err(error) = &result {
                        debug!(session = id.as_str(), %error, "a call to dsh failed");
                    }
                    Input::report(move |conversation| conversation.called(&call, &result))
                };
                Self::await_input(report, ctx);
            }
            Effect::Present(presented) => {
                Self::await_input(present(self.services.clone(), presented), ctx)
            }
            Effect::Archive(record) => self.outbox.push(Step::Archive(record)),
            Effect::Restore { task_id, context } => {
                let (services, packed) = (self.services.clone(), self.outbox.flushed());
                let report = async move {
                    let _ = packed.await;
                    let restored = restore(&services, &context).await;
                    Input::report(move |conversation| conversation.restored(&task_id, restored))
                };
                Self::await_input(report, ctx);
            }
            Effect::StopAbandonedTurn => {
                drop(actix::spawn(stop_turn(self.services.dsh.clone(), self.id.clone())))
            }
            Effect::Refollow => self.close_feed(REFOLLOW_DELAY, ctx),
            Effect::FollowChild { child_id, address, start } => {
                let follow = Follow { address, start, deltas: false, journal: None, create: None };
                let items = feed::follow(self.services.dsh.clone(), follow).map(Some);
                let id = child_id.clone();
                let inputs = items
                    .chain(stream::iter([None]))
                    .map(move |item| child_input(id.clone(), item));
                self.life.child_feeds.insert(child_id, Self::listen(inputs, ctx));
            }
            Effect::UnfollowChildren => {
                for (_, feed) in self.life.child_feeds.drain() {
                    ctx.cancel_future(feed);
                }
            }
        }
    }
}

fn child_input(child_id: SessionId, item: Option<Result<FeedItem, DshError>>) -> Input {
    Input::report(move |conversation| match item {
        Some(Ok(FeedItem::CaughtUp(catch_up))) => {
            conversation.child_events(&child_id, &catch_up.events)
        }
        Some(Ok(FeedItem::Items(items))) => {
            let event =
                |item| if let FollowItem::Event(event) = item { Some(*event) } else { None };
            conversation
                .child_events(&child_id, &items.into_iter().filter_map(event).collect::<Vec<_>>());
        }
        Some(Err(error)) if error.is_outage() => {}
        Some(Err(_)) => conversation.child_lost(&child_id, true),
        None => conversation.child_lost(&child_id, false),
    })
}

/// It waits for a bucket that is out of reach: a task in an empty workspace would replace the archive.
async fn restore(services: &Services, context: &task::Context) -> Restored {
    let Some(archiver) = &services.archiver else { return Restored::Nothing };
    let (started, mut backoff) = (Instant::now(), Backoff::default());
    loop {
        match archiver.restore(context).await {
            Ok(source) => return source.map_or(Restored::Nothing, Restored::FromTask),
            Err(error @ RestoreError::Gone(_)) => {
                return Restored::Gone(error.to_string());
            }
            Err(error)
                if error.is_outage() && started.elapsed() < services.config.dsh.outage_timeout =>
            {
                tokio::time::sleep(backoff.next_wait()).await;
            }
            Err(error) => return Restored::Failed(error.to_string()),
        }
    }
}

async fn send_prompt(
    services: &Services,
    session_id: &SessionId,
    prompt: &Prompt,
) -> Result<(), DshError> {
    let connection = services.dsh.connection()?;
    let client = &connection.client;
    if prompt.mode == PromptMode::Queue {
        ensure_folder(prompt.workspace.clone()).await;
        if let Some(model) = &services.model {
            client.select_model(session_id, model).await?;
        }
    }
    let mut content = Vec::new();
    let mut images = Vec::new();
    for piece in prompt.pieces.iter().cloned() {
        content.push(match piece {
            Piece::Text(text) => PromptBlock::Text { text },
            Piece::Image { label, media_type, data } => {
                images.push(label);
                PromptBlock::Image { media_type, data }
            }
            Piece::File { label, name, data } => {
                let uploaded = client.upload(session_id, &name, data.0).await;
                PromptBlock::File { receipt_id: uploaded.map_err(|error| blame(error, &label))? }
            }
        });
    }
    client.prompt(session_id, &prompt.request_id, prompt.mode, &content).await.map_err(|error| {
        match &error {
            DshError::Refused(refusal) if refusal.code.contains("attachment") => {
                blame(error, &images.join(" or "))
            }
            _ => error,
        }
    })
}

/// dsh makes the workspace with the session, but not again after someone has removed it.
async fn ensure_folder(workspace: PathBuf) {
    if let Err(error) = tokio::fs::create_dir_all(&workspace).await {
        debug!(%error, workspace = %workspace.display(), "cannot make the workspace");
    }
}

/// Names the part that dsh refused.
fn blame(error: DshError, label: &str) -> DshError {
    match error {
        DshError::Refused(Refusal { code, message }) => {
            Refusal { code, message: format!("{label}: {message}") }.into()
        }
        other => other,
    }
}

async fn stop_turn(dsh: Dsh, session_id: SessionId) {
    let mut backoff = Backoff::default();
    while make_call(&dsh, &session_id, &Call::CancelTurn)
        .await
        .is_err_and(|error| error.is_outage())
    {
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

async fn make_call(dsh: &Dsh, session_id: &SessionId, call: &Call) -> Result<(), DshError> {
    let connection = dsh.connection()?;
    let client = &connection.client;
    match call {
        Call::CancelTurn => client.cancel_turn(session_id).await,
        Call::RemoveQueued { item_id } => client.remove_queued(session_id, item_id).await,
        Call::InterruptChild { parent_id, child_id } => {
            client.interrupt_child(parent_id, child_id).await
        }
        Call::KillJob { session_id, job_id } => client.kill_job(session_id, job_id).await,
        Call::PauseGoal { id, revision } => client.pause_goal(session_id, id, *revision).await,
        Call::ConfirmGoal => match client.goal(session_id).await? {
            Some(goal) if goal.phase == "active" && goal.activation == "armed" => Ok(()),
            _ => {
                Err(Refusal { code: "goal/disarmed".into(), message: "no goal is armed".into() }
                    .into())
            }
        },
        Call::Answer { request_id, verdict } => {
            client.answer(&connection.client_id, request_id, verdict).await?;
            dsh.forget_request(request_id);
            Ok(())
        }
    }
}

async fn present(services: Services, presented: Presentation) -> Input {
    let (task_id, path) = (presented.task_id.clone(), presented.file.path.clone());
    let reading =
        tokio::task::spawn_blocking(move || files::to_artifact(&services.config, &presented));
    let Ok(file) = reading.await else { return Input::Panicked };
    let file = file.map_err(|error| format!("the presented file {path} is not delivered: {error}"));
    Input::report(move |conversation| conversation.presented(&task_id, file))
}
