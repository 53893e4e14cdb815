//! Carries out the conversation's effects, and reports back how each went.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use backon::Retryable;
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;
use tracing::debug;

use super::calls::{make_call, send_prompt, stop_turn};
use super::sequencer::Step;
use super::{Input, Session};
use crate::actors::archiver::{Archiver, RestoreError};
use crate::actors::mailbox::into_stream;
use crate::actors::pool::Lease;
use crate::actors::repos::CheckoutNews;
use crate::actors::worker::feed::{self, FeedItem, Follow};
use crate::domain::task::{self, Effect, Presentation, Restored};
use crate::dsh::DshError;
use crate::dsh::frames::FollowItem;
use crate::ids::{SessionId, TaskId};
use crate::retry;
use crate::stores::files::PresentedFiles;
use crate::stores::workspace::Workspace;

/// Keeps a prompt that cannot be sent from being tried in a tight loop.
const REFOLLOW_DELAY: Duration = Duration::from_millis(500);

impl Session {
    pub(super) fn carry_out_effects(&mut self, ctx: &mut Context<Self>) {
        let effects =
            self.volatile.conversation.as_mut().map(|conversation| conversation.take_effects());
        for effect in effects.into_iter().flatten() {
            self.carry_out(effect, ctx);
        }
    }

    pub(super) fn stop_checkout(&mut self, ctx: &mut Context<Self>) {
        self.volatile.checkout.take().map(|checkout| ctx.cancel_future(checkout));
    }

    fn lease(&self) -> Result<Lease, DshError> {
        self.volatile.lease.clone().ok_or(DshError::NotRunning)
    }

    fn carry_out(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        match effect {
            Effect::Publish { task_id, update } => {
                self.sequencer.push(Step::Publish(task_id, update))
            }
            Effect::Save(record) => self.sequencer.push(Step::Save(record, None)),
            Effect::SaveBaseline(record) => {
                let (task_id, (done, saved)) = (record.task.id.clone(), oneshot::channel());
                self.sequencer.push(Step::Save(record, Some(done)));
                let report = async move {
                    let Ok(saved) = saved.await else { return Input::Panicked };
                    let saved = saved.map_err(|error| error.to_string());
                    Input::report(move |conversation| conversation.baseline_saved(&task_id, saved))
                };
                Self::await_input(report, ctx);
            }
            Effect::Replied(admission) => {
                if let Some(listener) = self.volatile.replying.take() {
                    self.admit(admission, listener, ctx);
                }
            }
            Effect::Prompt(prompt) => {
                let (home, lease, id) = (self.home.clone(), self.lease(), self.id.clone());
                let files = self.shared.files.store.clone();
                let report = async move {
                    let result =
                        async { send_prompt((&home, &lease?), &files, &id, &prompt).await }.await;
                    Input::report(move |conversation| {
                        conversation.prompted(&prompt.request_id, result)
                    })
                };
                Self::await_input(report, ctx);
            }
            Effect::Call(call) => {
                let (lease, id) = (self.lease(), self.id.clone());
                let report = async move {
                    let result = async { make_call(&lease?, &id, &call).await }.await;
                    if let Err(error) = &result {
                        debug!(session = id.as_str(), %error, "a call to dsh failed");
                    }
                    Input::report(move |conversation| conversation.called(&call, &result))
                };
                Self::await_input(report, ctx);
            }
            Effect::Present(presented) => {
                let workspace = self.home.workspace(presented.workspace.as_ref());
                Self::await_input(present(self.shared.files.clone(), presented, workspace), ctx)
            }
            Effect::ConfirmFiles(places) if self.home.is_launched() => {
                let (saved, lease, id) = (self.sequencer.flushed(), self.lease(), self.id.clone());
                // Without it, dsh goes on after a while.
                actix::spawn(async move {
                    let _ = saved.await;
                    lease?.link.connection()?.client.confirm_files(&id, &places).await
                });
            }
            Effect::ConfirmFiles(_) => {}
            Effect::Archive(record) => {
                let workspace = self.home.workspace(&record.context.workspace);
                let lease = self.home.is_launched().then(|| self.lease());
                self.sequencer.push(Step::Archive(record, workspace, lease));
            }
            Effect::Restore { task_id, context } => {
                let (storage, packed) = (self.shared.storage.clone(), self.sequencer.flushed());
                let (workspace, patience) =
                    (self.home.workspace(&context.workspace), self.home.agent.outage_timeout);
                let report = async move {
                    let _ = packed.await;
                    let restored =
                        restore(storage.archiver.as_ref(), (&context, &workspace), patience).await;
                    Input::report(move |conversation| conversation.restored(&task_id, restored))
                };
                Self::await_input(report, ctx);
            }
            Effect::CheckOut(order) => {
                self.stop_checkout(ctx);
                let task_id = order.task_id.clone();
                let news = into_stream(self.shared.repos.check_out(self.home.clone(), order));
                let inputs = news.map(move |news| checkout_input(task_id.clone(), news));
                self.volatile.checkout = Some(Self::listen(inputs, ctx));
            }
            Effect::Diff(order) => {
                let task_id = order.task_id.clone();
                let diffed = stream::once(self.shared.repos.clone().diff(self.home.clone(), order));
                let inputs = diffed.flat_map(stream::iter).map(move |diffed| {
                    let task_id = task_id.clone();
                    Input::report(move |conversation| conversation.diffed(&task_id, diffed))
                });
                Self::listen(inputs, ctx);
            }
            Effect::StopAbandonedTurn => {
                drop(actix::spawn(stop_turn(self.home.clone(), self.id.clone())))
            }
            Effect::Audit(entry) => self.shared.audit.record(*entry),
            Effect::Refollow => self.close_feed(REFOLLOW_DELAY, ctx),
            Effect::FollowChild { child_id, address, start } => {
                let follow = Follow { address, start, deltas: false, journal: None, create: None };
                let links = stream::iter(self.lease().map(|lease| (lease.link.clone(), follow)));
                let items = links.flat_map(|(link, follow)| feed::follow(link, follow)).map(Some);
                let id = child_id.clone();
                let inputs = items
                    .chain(stream::iter([None]))
                    .map(move |item| child_input(id.clone(), item));
                self.volatile.child_feeds.insert(child_id, Self::listen(inputs, ctx));
            }
            Effect::UnfollowChildren => {
                for (_, feed) in self.volatile.child_feeds.drain() {
                    ctx.cancel_future(feed);
                }
            }
        }
    }
}

fn checkout_input(task_id: TaskId, news: CheckoutNews) -> Input {
    Input::report(move |conversation| match news {
        CheckoutNews::Progress(text) => conversation.checkout_progress(&task_id, &text),
        CheckoutNews::Done(result) => conversation.checked_out(&task_id, result),
    })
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
async fn restore(
    archiver: Option<&Archiver>,
    (context, workspace): (&task::Context, &Workspace),
    patience: Duration,
) -> Restored {
    let Some(archiver) = archiver else { return Restored::Nothing };
    let started = Instant::now();
    let may_pass = |error: &RestoreError| error.is_outage() && started.elapsed() < patience;
    match (|| archiver.restore(context, workspace)).retry(retry::POLICY).when(may_pass).await {
        Ok(source) => source.map_or(Restored::Nothing, Restored::FromTask),
        Err(error @ RestoreError::Gone(_)) => Restored::Gone(error.to_string()),
        Err(error) => Restored::Failed(error.to_string()),
    }
}

async fn present(
    files: Arc<PresentedFiles>,
    presented: Presentation,
    workspace: Workspace,
) -> Input {
    let (task_id, path) = (presented.task_id.clone(), presented.file.path.clone());
    let reading = tokio::task::spawn_blocking(move || files.to_artifact(&presented, &workspace));
    let Ok(file) = reading.await else { return Input::Panicked };
    let file = file.map_err(|error| format!("the presented file {path} is not delivered: {error}"));
    Input::report(move |conversation| conversation.presented(&task_id, file))
}
