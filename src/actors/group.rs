//! The actors that the relay cannot do without. If one ends, the relay must exit; when the relay
//! stops, all end before their stores are closed.

use std::panic::AssertUnwindSafe;

use actix::dev::channel;
use actix::prelude::*;
use futures_util::FutureExt;
use tokio::sync::watch;

/// Only `Addr::send` waits for this. Each actor states the bound of its own queue.
const MAILBOX_CAPACITY: usize = 16;

/// An actor of the group has panicked or stopped.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("the {0} has stopped, and the relay cannot go on without it; the log above has the cause")]
pub struct ActorFailure(pub &'static str);

/// Starts actors, reports the first that fails, and stops them together.
#[derive(Clone, Default)]
pub struct ActorGroup {
    /// Each running actor holds a receiver.
    stopping: watch::Sender<bool>,
    failure: watch::Sender<Option<ActorFailure>>,
}

impl ActorGroup {
    /// A group that is stopped by itself, and whose failures are this group's too.
    pub fn subgroup(&self) -> Self {
        Self { stopping: watch::Sender::default(), failure: self.failure.clone() }
    }

    /// Starts an actor on the current thread.
    pub fn start<A: Actor<Context = Context<A>>>(
        &self,
        name: &'static str,
        make: impl FnOnce(&mut Context<A>) -> A,
    ) -> Addr<A> {
        let mut ctx = Context::new();
        let (address, actor) = (ctx.address(), make(&mut ctx));
        actix::spawn(self.clone().watch(name, self.stopping.subscribe(), ctx.into_future(actor)));
        address
    }

    /// Runs a loop that has no mailbox, and that ends only with the group, on the current thread.
    pub fn run(&self, name: &'static str, work: impl Future<Output = ()> + 'static) {
        actix::spawn(self.clone().watch(name, self.stopping.subscribe(), work));
    }

    /// Starts an actor on a thread of its own.
    pub fn start_on_new_thread<A: Actor<Context = Context<A>>>(
        &self,
        name: &'static str,
        make: impl FnOnce(&mut Context<A>) -> A + Send + 'static,
    ) -> Addr<A> {
        let (sender, mailbox) = channel::channel(MAILBOX_CAPACITY);
        let (group, stopping) = (self.clone(), self.stopping.subscribe());
        Arbiter::new().spawn_fn(move || {
            let running = async move {
                let mut ctx = Context::with_receiver(mailbox);
                let actor = make(&mut ctx);
                ctx.into_future(actor).await;
            };
            actix::spawn(group.watch(name, stopping, running));
        });
        Addr::new(sender)
    }

    /// Waits for an actor to end before it was told to.
    pub async fn failure(&self) -> ActorFailure {
        let mut failure = self.failure.subscribe();
        loop {
            if let Some(failure) = *failure.borrow_and_update() {
                return failure;
            }
            let _ = failure.changed().await;
        }
    }

    /// Returns once no actor of the group runs any more.
    pub async fn stop(&self) {
        self.tell_to_stop();
        self.stopping.closed().await;
    }

    pub fn tell_to_stop(&self) {
        self.stopping.send_replace(true);
    }

    async fn watch(
        self,
        name: &'static str,
        mut stopping: watch::Receiver<bool>,
        actor: impl Future<Output = ()>,
    ) {
        tokio::select! {
            biased;
            _ = stopping.wait_for(|stopping| *stopping) => {}
            _ = AssertUnwindSafe(actor).catch_unwind() => {
                self.failure.send_modify(|first| _ = first.get_or_insert(ActorFailure(name)));
            }
        }
    }
}
