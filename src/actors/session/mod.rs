//! The actor of one dsh session. It owns the session's [`Conversation`], feeds it what happens and
//! carries out what it asks for, and never waits on I/O itself.
//!
//! actix's supervisor does not survive a panic, so every input is handled under `catch_unwind`, and
//! a panic becomes an ordinary stop. The restarted actor rebuilds from the store and dsh's log.

mod calls;
mod commands;
mod effects;
mod leasing;
mod sequencer;
mod subscribers;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::oneshot;
use tracing::{error, warn};

use super::audit::Audit;
use super::journal::Journal;
use super::pool::{Home, Lease, Pool};
use super::repos::Repos;
use super::worker::Observation;
use super::worker::feed::FeedItem;
use crate::domain::context::Namespace;
use crate::domain::task::{Conversation, TaskRecord};
use crate::dsh::DshError;
use crate::ids::{SessionId, WorkerId};
use crate::metrics::Metrics;
use crate::retry::Backoff;
use crate::stores::StoreError;
use crate::stores::files::PresentedFiles;
use crate::time::Timestamp;
pub use commands::{Ask, Command};
use sequencer::Sequencer;
pub use sequencer::TaskStorage;
pub use subscribers::{Delivery, Listener, Rejection, Until};

const TICK: Duration = Duration::from_secs(1);
/// A task that has crashed its session this often in a row would do so for ever.
const MAX_PANICS: u32 = 3;

/// Starts sessions, and holds what they work with.
pub struct SessionFactory {
    pub pool: Pool,
    pub storage: Arc<TaskStorage>,
    pub files: Arc<PresentedFiles>,
    pub repos: Repos,
    pub journal: Journal,
    pub audit: Audit,
    pub metrics: Arc<Metrics>,
}

impl SessionFactory {
    pub fn start(
        self: &Rc<Self>,
        namespace: &Namespace,
        id: SessionId,
        registry: Recipient<Idle>,
    ) -> Option<Recipient<Command>> {
        let session = Session {
            id,
            home: self.pool.home(namespace)?,
            shared: self.clone(),
            registry,
            sequencer: Sequencer::start(self.storage.clone(), self.metrics.clone()),
            commands: VecDeque::new(),
            commands_seen: 0,
            panics: 0,
            retired: false,
            observed: None,
            volatile: Volatile::default(),
        };
        Some(Supervisor::start(|_| session).recipient())
    }
}

/// A session has nothing to do and nothing left to write.
#[derive(Message)]
#[rtype("()")]
pub struct Idle {
    pub session_id: SessionId,
    pub commands_seen: u64,
}

struct Session {
    id: SessionId,
    home: Arc<Home>,
    shared: Rc<SessionFactory>,
    registry: Recipient<Idle>,
    sequencer: Sequencer,
    /// These wait for the conversation to be restored.
    commands: VecDeque<Command>,
    commands_seen: u64,
    panics: u32,
    retired: bool,
    /// Set while the session is followed for the journal, whether or not it has tasks.
    observed: Option<Observation>,
    volatile: Volatile,
}

/// Everything that a panic may have left half changed, and that a restart resets.
#[derive(Default)]
struct Volatile {
    conversation: Option<Conversation>,
    /// Held while a task is first.
    lease: Option<Lease>,
    /// Waits for the lease, and then for its end.
    leasing: Option<SpawnHandle>,
    lease_number: u64,
    /// The worker of the latest feed, and what listens to its requests.
    followed_on: Option<(WorkerId, SpawnHandle)>,
    feed: Option<SpawnHandle>,
    /// Tells the current feed's items from those that a cancelled one still delivers.
    feed_number: u64,
    feed_delay: Duration,
    checkout: Option<SpawnHandle>,
    child_feeds: HashMap<SessionId, SpawnHandle>,
    /// The caller whose reply to a request is on its way to dsh.
    replying: Option<Listener>,
    /// Those who wait for it to halt, or to abandon its context.
    finishing: Vec<oneshot::Sender<()>>,
    reported_idle_at: Option<u64>,
}

/// Something that has happened, other than a command.
enum Input {
    Restored(Result<Vec<TaskRecord>, StoreError>),
    Lease(u64, Option<Result<Lease, DshError>>),
    /// `None` is the end of the feed.
    Feed(u64, Option<Result<FeedItem, DshError>>),
    /// The result of an effect, or other news for the conversation.
    Report(Box<dyn FnOnce(&mut Conversation)>),
    Unloaded,
    Tick,
    Panicked,
}

impl Input {
    fn report(report: impl FnOnce(&mut Conversation) + 'static) -> Self {
        Self::Report(Box::new(report))
    }
}

impl Actor for Session {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if !self.retired {
            self.restore(ctx);
        }
    }
}

impl Supervised for Session {
    fn restarting(&mut self, _: &mut Context<Self>) {
        self.volatile = Volatile::default();
    }
}

impl Session {
    /// Hands the actor every item of `inputs`, or `Panicked` if making one panics.
    fn listen(inputs: impl Stream<Item = Input> + 'static, ctx: &mut Context<Self>) -> SpawnHandle {
        ctx.add_stream(
            AssertUnwindSafe(inputs).catch_unwind().map(|input| input.unwrap_or(Input::Panicked)),
        )
    }

    fn await_input(input: impl Future<Output = Input> + 'static, ctx: &mut Context<Self>) {
        Self::listen(stream::once(input), ctx);
    }

    fn restore(&self, ctx: &mut Context<Self>) {
        let mut backoff = Backoff::default();
        let delay = (1..self.panics).map(|_| backoff.next_wait()).last();
        let (flushed, tasks, id) =
            (self.sequencer.flushed(), self.shared.storage.tasks.clone(), self.id.clone());
        let restoring = async move {
            pause(delay.unwrap_or_default()).await;
            let _ = flushed.await;
            Input::Restored(tasks.unfinished(&id).await)
        };
        Self::await_input(restoring, ctx);
    }

    fn restored(&mut self, unfinished: Vec<TaskRecord>, ctx: &mut Context<Self>) {
        let mut conversation =
            Conversation::new(self.home.agent.clone(), unfinished, Timestamp::now());
        if self.shared.repos.has_checkout(&self.id) {
            conversation.found_checkout();
        }
        if self.panics >= MAX_PANICS {
            self.panics = 0;
            conversation
                .give_up("The relay failed repeatedly on this task. Its log has the details.");
        }
        self.volatile.conversation = Some(conversation);
        ctx.run_interval(TICK, |session, ctx| StreamHandler::handle(session, Input::Tick, ctx));
    }

    /// Runs `step`, then whatever follows from it.
    fn guarded(
        &mut self,
        ctx: &mut Context<Self>,
        step: impl FnOnce(&mut Self, &mut Context<Self>),
    ) {
        if ctx.state() != ActorState::Running && ctx.state() != ActorState::Started {
            return;
        }
        let work = AssertUnwindSafe(|| {
            if let Some(conversation) = &mut self.volatile.conversation {
                conversation.set_time(Timestamp::now());
            }
            step(self, ctx);
            self.carry_out_effects(ctx);
            while self.volatile.conversation.is_some()
                && let Some(command) = self.commands.pop_front()
            {
                self.execute(command, ctx);
                self.carry_out_effects(ctx);
            }
            self.commands.shrink_to_fit();
            self.finish_if_asked();
            if !self.volatile.conversation.as_ref().is_some_and(Conversation::is_checking_out) {
                self.stop_checkout(ctx);
            }
            self.lease_if_wanted(ctx);
            self.follow_if_wanted(ctx);
            self.report_if_idle();
        });
        if catch_unwind(work).is_err() {
            self.crash(ctx);
        }
    }

    fn crash(&mut self, ctx: &mut Context<Self>) {
        error!(session = self.id.as_str(), "restarting a session after a panic");
        self.shared.metrics.session_panics.inc();
        self.panics += 1;
        self.volatile.conversation = None;
        ctx.stop();
    }

    fn take(&mut self, input: Input, ctx: &mut Context<Self>) {
        match (input, &mut self.volatile.conversation) {
            (Input::Panicked, _) => self.crash(ctx),
            (Input::Restored(Ok(unfinished)), _) => self.restored(unfinished, ctx),
            (Input::Restored(Err(error)), _) => {
                warn!(session = self.id.as_str(), %error, "cannot read a session's tasks");
                for command in self.commands.drain(..) {
                    command.reject(Rejection::Error(error.clone().into()));
                }
                ctx.run_later(TICK, |session, ctx| session.restore(ctx));
            }
            (Input::Unloaded, _) => self.unloaded(ctx),
            (Input::Report(report), Some(conversation)) => report(conversation),
            (Input::Tick, Some(conversation)) => {
                conversation.tick(self.home.check().err().map(|cause| cause.to_string()));
            }
            (Input::Lease(number, lease), Some(_)) if number == self.volatile.lease_number => {
                self.take_lease(lease, ctx);
            }
            (Input::Feed(number, item), Some(_)) if number == self.volatile.feed_number => {
                self.take_feed_item(item, ctx);
            }
            _ => {}
        }
    }

    fn take_feed_item(
        &mut self,
        item: Option<Result<FeedItem, DshError>>,
        ctx: &mut Context<Self>,
    ) {
        let Some(conversation) = &mut self.volatile.conversation else { return };
        match item {
            Some(Ok(FeedItem::CaughtUp(catch_up))) => conversation.caught_up(&catch_up),
            Some(Ok(FeedItem::Items(items))) => conversation.items(&items),
            Some(Err(error)) => {
                warn!(session = self.id.as_str(), %error, "cannot follow a session");
                // A follow that only observed did not offer to make the session.
                let has_only_observed = self.observed.take().is_some();
                // It may have been handed over by a worker that has yet to let go.
                let may_pass = self.home.is_launched() && error.is_held_elsewhere();
                if !has_only_observed && !may_pass {
                    conversation.cannot_follow(&error);
                }
                self.close_feed(TICK, ctx);
            }
            None => {
                // Following would wake the agent in a dsh that has restarted. A sweep catches up instead.
                self.observed.take_if(|observed| observed.link.connection().is_err());
                self.close_feed(Duration::ZERO, ctx);
            }
        }
    }

    fn close_feed(&mut self, reopen_after: Duration, ctx: &mut Context<Self>) {
        self.volatile.feed.take().map(|feed| ctx.cancel_future(feed));
        self.volatile.feed_number += 1;
        self.volatile.feed_delay = reopen_after;
        if let Some(conversation) = &mut self.volatile.conversation {
            conversation.lost();
        }
    }

    fn report_if_idle(&mut self) {
        let is_idle = self.volatile.conversation.as_ref().is_some_and(|conversation| {
            conversation.is_idle() && (self.observed.is_none() || conversation.is_between_turns())
        });
        if is_idle
            && self.volatile.reported_idle_at.replace(self.commands_seen)
                != Some(self.commands_seen)
        {
            self.panics = 0;
            let idle = Idle { session_id: self.id.clone(), commands_seen: self.commands_seen };
            let (flushed, registry) = (self.sequencer.flushed(), self.registry.clone());
            actix::spawn(async move {
                let _ = flushed.await;
                registry.do_send(idle);
            });
        }
    }
}

/// Unlike a sleep of no time, this does not wait for the timer's next millisecond.
async fn pause(delay: Duration) {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
}

impl StreamHandler<Input> for Session {
    fn handle(&mut self, input: Input, ctx: &mut Context<Self>) {
        self.guarded(ctx, |session, ctx| session.take(input, ctx));
    }

    /// By default the end of a stream stops the actor.
    fn finished(&mut self, _: &mut Context<Self>) {}
}

impl Handler<Command> for Session {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        self.commands_seen += 1;
        self.commands.push_back(command);
        self.guarded(ctx, |_, _| {});
    }
}
